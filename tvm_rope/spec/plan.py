"""What passes between a planner and the runtime: descriptions of arrays, and the plan."""

import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from . import ITEMSIZE, Spec

Array = Any
Arrays = dict[str, Array]
"""A call's arrays, by the names of the kernel's parameters."""
Options = tuple[Hashable, ...]
"""The rest of a call: tuples, strings, numbers and None."""
Device = tuple[str, int]
CPU: Device = ("cpu", 0)


class ArrayInfo(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: str
    device: Device
    alignment: int = 16
    """The largest power of two that divides the address, up to what the target can use."""
    writable: bool = True

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]


@dataclass
class Plan:
    """All that follows from a call's options and `ArrayInfo`s, and so is worked out once."""

    spec: Spec | None
    """None if there is nothing to compute."""
    results: tuple[str | None, ...]
    """The names of the arrays that the call returns."""
    scalars: Mapping[str, int | float] = field(default_factory=dict)
    """By name. The scalar "offset" is not here: it comes with each call."""
    fresh: Mapping[str, ArrayInfo] = field(default_factory=dict)
    """Dense arrays to allocate for each call, beside its first array."""
    constants: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Small read-only arrays, copied to the device once."""
    written: Mapping[str, str | None] = field(default_factory=dict)
    """The given arrays that the kernel writes, each with an input that it may be identical to."""
    work: int = 0
    """Bytes moved, or their equivalent in time. It picks the regime and the CPU's thread count."""
    check: Callable[[Arrays, int], None] | None = None
    """Raises if the values in a call's CPU arrays, or its offset, are not allowed."""
    labels: Mapping[str, str] = field(default_factory=dict)
    """What errors call an array, where that is not its name."""
