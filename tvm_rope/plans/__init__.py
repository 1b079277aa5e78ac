"""Per operator, `plan(options, arrays, target) -> Plan`: checks a call and chooses its kernel.

Planners are pure functions of shapes, strides and types. The executor remembers their answers.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from ..spec import ITEMSIZE, ArraySpec, stride_name
from ..spec.plan import ArrayInfo

_VECTOR_BYTES = 16


class Scalars(dict[str, int | float]):
    """A kernel's run-time numbers, as a planner collects them."""

    def array(self, name: str, info: ArrayInfo, lanes: int | None = None) -> ArraySpec:
        """Records the strides of an array whose axes are in the kernel's order."""
        lanes = lanes or lanes_of([info])
        *outer, last = _strides_in_use(info)
        for axis, stride in enumerate(outer):
            self[stride_name(name, axis)] = stride // lanes
        self[stride_name(name, len(outer))] = last
        return ArraySpec(info.dtype, lanes, _is_contiguous(info))

    def indices(self, name: str, info: ArrayInfo) -> ArraySpec:
        """The same for an array that is read one element at a time: any strides share a kernel."""
        self.array(name, info, lanes=1)
        return ArraySpec(info.dtype, 1, contiguous=False)


def lanes_of(arrays: Iterable[ArrayInfo]) -> int:
    """The widest access that is aligned at the start of every row of all `arrays`."""
    lanes = _VECTOR_BYTES
    for info in arrays:
        if not _is_contiguous(info):
            return 1
        widest = max(info.alignment // ITEMSIZE[info.dtype], 1)
        # The width takes part so that one row and many dense rows share a kernel.
        lanes = math.gcd(lanes, widest, info.shape[-1], *_strides_in_use(info)[:-1])
    return lanes


def pick_axes(info: ArrayInfo, axes: Sequence[int | None]) -> ArrayInfo:
    """A view with the given axes in that order; None adds one of size 1."""
    shape = tuple(1 if axis is None else info.shape[axis] for axis in axes)
    strides = tuple(0 if axis is None else info.strides[axis] for axis in axes)
    return ArrayInfo(shape, strides, *info[2:])


def dense_strides(shape: Sequence[Any], like: Sequence[Any] | None = None) -> tuple[Any, ...]:
    """Strides without gaps: row-major, or with the outer axes ordered like the strides `like`."""
    outer = list(range(len(shape) - 1))
    if like is not None:
        moving = [axis for axis in outer if shape[axis] != 1 and like[axis] != 0]
        by_stride = iter(sorted(moving, key=lambda axis: -abs(like[axis])))
        outer = [next(by_stride) if axis in moving else axis for axis in outer]
    strides, step = [1] * len(shape), shape[-1]
    for axis in reversed(outer):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def fresh_like(info: ArrayInfo) -> ArrayInfo:
    """A result for `info`. It keeps the order in memory, so a transposed view stays one."""
    strides = dense_strides(info.shape, info.strides)
    return ArrayInfo(info.shape, strides, info.dtype, info.device)


def require_dtype(label: str, info: ArrayInfo, allowed: Collection[str]) -> None:
    if info.dtype not in allowed:
        raise TypeError(f"{label} has dtype {info.dtype}; expected {one_of(allowed)}")


def require_shape(label: str, info: ArrayInfo, *allowed: tuple[int, ...], why: str = "") -> None:
    if info.shape not in allowed:
        expected = one_of(dict.fromkeys(str(list(shape)) for shape in allowed))
        raise ValueError(f"{label} has shape {list(info.shape)}; expected {expected} {why}".strip())


def one_of(options: Iterable[str]) -> str:
    *others, last = options
    return f"{', '.join(others)} or {last}" if others else last


def _strides_in_use(info: ArrayInfo) -> list[int]:
    """The stride of an axis of size 1 is arbitrary, and 0 where the axis is broadcast."""
    return [
        stride if size > 1 else 0 for size, stride in zip(info.shape, info.strides, strict=True)
    ]


def _is_contiguous(info: ArrayInfo) -> bool:
    return info.strides[-1] == 1 or info.shape[-1] == 1
