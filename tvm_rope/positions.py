"""`Positions` and `Grid`: where each token stands."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .scaling import whole_number
from .spec.plan import Array, Arrays

_SCALARS = (int, float, np.generic)
OFFSET_LIMIT = 2**62
"""Below this size, an offset plus a token's index cannot overflow int64."""


class Positions:
    """Position = (`ids`, else the token's index in its sequence) + `offsets`.

    `offsets` is an integer or an array: per token with `ids`, per sequence without.
    `cu_seqlens` cuts the tokens of layout "thd" into sequences. `axes` gives each pair's position
    axis, and `ids` then has a leading dimension for the axes (M-RoPE).
    """

    __slots__ = ("_arrays", "_offset", "axes")

    def __init__(
        self,
        ids: Array | None = None,
        offsets: int | Array | None = 0,
        cu_seqlens: Array | None = None,
        axes: Iterable[int] | None = None,
    ) -> None:
        self._arrays: Arrays = {} if ids is None else {"ids": ids}
        self._offset = 0
        if is_array(offsets):
            self._arrays["offsets"] = offsets
        elif offsets is not None:
            self._offset = check_offset("offsets", offsets)
        if cu_seqlens is not None:
            self._arrays["cu_seqlens"] = cu_seqlens
        if axes is not None and ids is None:
            raise ValueError("axes picks among the leading dimension of ids, but ids is None")
        self.axes = axes if axes is None or type(axes) is tuple else _as_tuple(axes)

    @property
    def ids(self) -> Array | None:
        return self._arrays.get("ids")

    @property
    def offsets(self) -> int | Array:
        return self._arrays.get("offsets", self._offset)

    @property
    def cu_seqlens(self) -> Array | None:
        return self._arrays.get("cu_seqlens")


@dataclass(frozen=True)
class Grid:
    """The tokens are an image, row by row. Half of each head turns by row, and half by column."""

    height: int
    width: int

    def __post_init__(self) -> None:
        for name in ("height", "width"):
            if not is_symbol(size := getattr(self, name)):
                object.__setattr__(self, name, whole_number(name, size, least=0))


def is_array(value: object) -> bool:
    # torch.compile cannot ask a symbolic number for its attributes; NumPy's scalars speak DLPack.
    return not isinstance(value, _SCALARS) and hasattr(value, "__dlpack__")


def is_symbol(value: object) -> bool:
    """Whether `value` is an integer that a tracer has to keep variable."""
    return type(value).__name__ == "SymInt"


def check_offset(name: str, value: Any) -> Any:
    if is_symbol(value):
        return value
    offset: int = value if type(value) is int else whole_number(name, value, least=-OFFSET_LIMIT)
    if not -OFFSET_LIMIT < offset < OFFSET_LIMIT:
        raise ValueError(f"{name} is {offset}; the limit is 2^62 in either direction")
    return offset


def _as_tuple(axes: Any) -> tuple[int, ...]:
    values = axes.tolist() if hasattr(axes, "tolist") else axes
    if not isinstance(values, Iterable):
        raise TypeError(f"axes is {axes!r}; expected one integer per pair")
    return tuple(values)
