"""Position-encoding operators for transformers, written once in TVM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .angles import Angles, Table
from .frequencies import Frequencies
from .fused import KVCache, RMSNorm
from .ops import build, by_device, load
from .positions import Grid, Positions

if TYPE_CHECKING:
    from .exporting import export as export
    from .tuning.tuner import tune as tune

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
    "load",
    "rope",
]

rope = by_device.rope
disentangled_scores = by_device.disentangled_scores
disentangled_attention = by_device.disentangled_attention
del by_device


def __getattr__(name: str) -> Any:
    """These are imported on first use, since they need TVM or PyTorch."""
    if name in ("compat", "hf"):
        return import_module(f".{name}", __name__)
    if module := {"export": ".exporting", "tune": ".tuning.tuner"}.get(name):
        return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
