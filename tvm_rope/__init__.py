"""Position-encoding operators for transformers, written once in TVM."""

import os
import sys
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .angles import Angles, Table
    from .exporting import export as export
    from .frequencies import Frequencies
    from .fused import KVCache, RMSNorm
    from .ops import build, by_device, load
    from .positions import Grid, Positions
    from .tuning.tuner import tune as tune

    rope = by_device.rope
    disentangled_scores = by_device.disentangled_scores
    disentangled_attention = by_device.disentangled_attention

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
# The names that `__all__` leaves out need TVM or PyTorch, and are imported on first use.
_HOMES = {
    "Angles": "angles:Angles",
    "Frequencies": "frequencies:Frequencies",
    "Grid": "positions:Grid",
    "KVCache": "fused:KVCache",
    "Positions": "positions:Positions",
    "RMSNorm": "fused:RMSNorm",
    "Table": "angles:Table",
    "build": "ops:build",
    "compat": "compat",
    "disentangled_attention": "ops:by_device.disentangled_attention",
    "disentangled_scores": "ops:by_device.disentangled_scores",
    "export": "exporting:export",
    "hf": "hf",
    "load": "ops:load",
    "rope": "ops:by_device.rope",
    "tune": "tuning.tuner:tune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, path = _HOMES[name].partition(":")
    home = import_module(f"{__name__}.{module}")
    return globals().setdefault(name, attrgetter(path)(home) if path else home)


# Importing the operators takes seconds. A program pays that here and not in its first call, but
# `tvm-rope --help` should not pay it at all.
if "tvm-rope" not in map(os.path.basename, sys.argv[:1]):
    for _name in __all__:
        __getattr__(_name)
