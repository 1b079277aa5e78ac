"""Position-encoding operators for transformers, written once in TVM."""

from .angles import Angles, Table
from .frequencies import Frequencies
from .fused import KVCache, RMSNorm
from .ops import build, by_device
from .positions import Grid, Positions

__version__ = "0.1.0"
__all__ = [
    "Angles",
    "Frequencies",
    "Grid",
    "KVCache",
    "Positions",
    "RMSNorm",
    "Table",
    "build",
    "disentangled_attention",
    "disentangled_scores",
    "rope",
]

rope = by_device.rope
disentangled_scores = by_device.disentangled_scores
disentangled_attention = by_device.disentangled_attention
del by_device
