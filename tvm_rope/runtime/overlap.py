"""Refuses calls in which a kernel would write memory that it also reaches under another index."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace

import numpy as np

from ..spec.plan import ArrayInfo, Plan

_REMEMBERED = 64
_MAX_WORK = 100_000
_BASE = 1 << 60  # a made-up address that leaves room for negative strides; it is never read


class Overlaps:
    """The pairs of a plan's arrays that must stay apart.

    Each of `pairs` is `(i, j, low, high, cleared)`. If array j's address less array i's is outside
    (low, high) or in `cleared`, the two are apart; otherwise it takes a closer look.
    """

    def __init__(self, plan: Plan, infos: Mapping[str, ArrayInfo]) -> None:
        self._plan, self._infos, self._names = plan, infos, list(infos)
        self.pairs: list[tuple[int, int, int, int, set[int]]] = []
        spans = {name: _span(info) for name, info in infos.items() if info.size}
        done = set()
        for name in plan.written:
            if not infos[name].writable:
                raise ValueError(f"{self._label(name)} is read-only, so it cannot be written")
            if name not in spans:
                continue
            if _overlaps_itself(infos[name]):
                raise ValueError(
                    f"{self._label(name)} has elements that share memory, as a broadcast view "
                    "does, so it cannot be written"
                )
            done.add(name)
            i, (start, end) = self._names.index(name), spans[name]
            self.pairs += [
                (i, j, start - spans[other][1], end - spans[other][0], set())
                for j, other in enumerate(infos)
                if other in spans and other not in done
            ]

    def check(self, addresses: Sequence[int]) -> None:
        for i, j, low, high, cleared in self.pairs:
            distance = addresses[j] - addresses[i]
            if low < distance < high and distance not in cleared:
                self._examine(i, j, distance, cleared)

    def _examine(self, i: int, j: int, distance: int, cleared: set[int]) -> None:
        names = self._names[i], self._names[j]
        first, second = (self._infos[name] for name in names)
        identical = (
            self._plan.written[names[0]] == names[1]
            and distance == 0
            and _steps(first) == _steps(second)
        )
        if not identical and _share(_phantom(first, 0), _phantom(second, distance)):
            written, other = map(self._label, names)
            raise ValueError(f"{written} is written, but overlaps {other} in memory")
        if len(cleared) >= _REMEMBERED:
            cleared.clear()
        cleared.add(distance)

    def _label(self, name: str) -> str:
        return self._plan.labels.get(name, name)


def _steps(info: ArrayInfo) -> Sequence[tuple[int, int]]:
    return [
        (stride, size) for size, stride in zip(info.shape, info.strides, strict=True) if size > 1
    ]


def _span(info: ArrayInfo) -> tuple[int, int]:
    """The bytes that an array's elements lie between, from its address."""
    start, end = 0, 1
    for stride, size in _steps(info):
        if stride < 0:
            start += stride * (size - 1)
        else:
            end += stride * (size - 1)
    return start * info.itemsize, end * info.itemsize


def _overlaps_itself(info: ArrayInfo) -> bool:
    reach = 0
    for stride, size in sorted((abs(stride), size) for stride, size in _steps(info)):
        if stride <= reach:
            break
        reach += stride * (size - 1)
    else:
        return False
    # Two equal addresses first differ along some axis, where one of them can be moved to index 0.
    rest = _phantom(info, 0)
    while rest.ndim:
        if _share(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


def _phantom(info: ArrayInfo, distance: int) -> np.ndarray:
    interface = {
        "version": 3,
        "data": (_BASE + distance, True),
        "typestr": f"<u{info.itemsize}",
        "shape": info.shape,
        "strides": tuple(stride * info.itemsize for stride in info.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _share(first: np.ndarray, second: np.ndarray) -> bool:
    try:
        return np.shares_memory(first, second, max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True
