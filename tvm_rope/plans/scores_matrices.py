"""Describes batches of matrices to the kernels for the scores and their gradient."""

import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from ..spec.plan import ArrayInfo
from . import Scalars, dense_strides, lanes_of

MAX_LENGTH = 1 << 24
# Kernels number their tiles, none smaller than this square, in int32.
_SMALLEST_TILE = 16
_INT32_MAX = 2**31 - 1
_VECTOR_BYTES, _MOST_LANES = 16, 8


def require_square(label: str, info: ArrayInfo) -> None:
    if len(info.shape) < 2 or info.shape[-1] != info.shape[-2]:
        raise ValueError(f"{label} has shape {list(info.shape)}; expected [..., S, S]")
    *leading, length, _ = info.shape
    tiles = math.prod(leading) * math.ceil(length / _SMALLEST_TILE) ** 2
    if length > MAX_LENGTH or tiles > _INT32_MAX:
        raise ValueError(
            f"{label} has shape {list(info.shape)}; the limits are a length of {MAX_LENGTH} "
            f"and {_INT32_MAX} tiles of {_SMALLEST_TILE} x {_SMALLEST_TILE}"
        )


def finite_number(label: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{label} is {value!r}; expected a number")
    if not math.isfinite(value):
        raise ValueError(f"{label} is {value!r}; expected a finite number")
    return float(value)


def dense_like(info: ArrayInfo, width: int) -> ArrayInfo:
    """A row-major result with the rows of `info`, each `width` long."""
    shape = (*info.shape[:-1], width)
    return ArrayInfo(shape, dense_strides(shape), info.dtype, info.device)


def merge_leading(arrays: Mapping[str, ArrayInfo], scalars: Scalars) -> dict[str, ArrayInfo]:
    """Views with as few leading axes as all of `arrays` allow, but at least one."""
    infos = list(arrays.values())
    sizes: list[int] = []
    strides: list[list[int]] = []
    for axis, size in enumerate(infos[0].shape[:-2]):
        steps = [info.strides[axis] for info in infos]
        if size == 1:
            continue
        if strides and strides[-1] == [step * size for step in steps]:
            sizes[-1], strides[-1] = sizes[-1] * size, steps
        else:
            sizes.append(size)
            strides.append(steps)
    sizes, strides = sizes or [1], strides or [[0] * len(infos)]
    scalars.update({f"batch{axis}": size for axis, size in enumerate(sizes)})
    return {
        name: info._replace(shape=(*sizes, *info.shape[-2:]), strides=(*outer, *info.strides[-2:]))
        for (name, info), outer in zip(arrays.items(), zip(*strides, strict=True), strict=True)
    }


def whole_lanes(arrays: list[ArrayInfo]) -> int:
    """A full vector or a single element, so that two kernels serve all lengths."""
    full = min(_VECTOR_BYTES // arrays[0].itemsize, _MOST_LANES)
    return full if lanes_of(arrays) >= full else 1


def needs_int64(arrays: Iterable[ArrayInfo], target: str) -> bool:
    """32-bit offsets only save time on a GPU."""
    return target == "llvm" or any(
        sum(
            abs(step) * size
            for size, step in zip(info.shape, info.strides, strict=True)
            if size > 1
        )
        > _INT32_MAX
        for info in arrays
    )
