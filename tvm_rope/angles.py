"""`Table` and `Angles`: rotations that are looked up by position."""

from __future__ import annotations

from typing import Any

from .scaling import whole_number
from .spec.plan import Array, Arrays

_POLICIES = ("raise", "clamp", "wrap")


class _Rows:
    """Holds its arrays without copying them. Their shapes are checked against each call."""

    __slots__ = ("_arrays", "_options")
    _arrays: Arrays
    _options: tuple[str, Any, str]

    def _hold(self, kind: str, arrays: Arrays, rotary_dim: int, out_of_range: str) -> None:
        if type(rotary_dim) is not int or rotary_dim < 2:
            rotary_dim = whole_number("rotary_dim", rotary_dim, least=2)
        if rotary_dim % 2:
            raise ValueError(f"rotary_dim must be even, got {rotary_dim}")
        if out_of_range not in _POLICIES:
            raise _unknown_policy(out_of_range)
        self._arrays, self._options = arrays, (kind, rotary_dim, out_of_range)

    @property
    def rotary_dim(self) -> int:
        width: int = self._options[1] or self._arrays["cos_sin"].shape[-1]
        return width

    @property
    def out_of_range(self) -> str:
        return self._options[2]


class Table(_Rows):
    """Cosines and sines of shape `[rows, w]`, `[rows, 1, 1, w]`, or per token `[B or 1, S, w]`.

    `w` is `rotary_dim / 2` for one value per pair, or `rotary_dim` for one per channel.
    `out_of_range` says what a position outside the rows does: "raise", "clamp" or "wrap".
    """

    __slots__ = ()

    def __init__(
        self, cos: Array, sin: Array, rotary_dim: int, out_of_range: str = "raise"
    ) -> None:
        self._hold("table", {"cos": cos, "sin": sin}, rotary_dim, out_of_range)

    @staticmethod
    def packed(cache: Array, out_of_range: str = "raise") -> Table:
        """A table whose rows hold the cosine of each pair, then the sine of each pair."""
        if out_of_range not in _POLICIES:
            raise _unknown_policy(out_of_range)
        table = object.__new__(Table)
        table._arrays, table._options = {"cos_sin": cache}, ("packed", None, out_of_range)
        return table

    @property
    def cos(self) -> Array:
        return self._part("cos", slice(self.rotary_dim // 2))

    @property
    def sin(self) -> Array:
        return self._part("sin", slice(self.rotary_dim // 2, None))

    def _part(self, name: str, columns: slice) -> Array:
        return self._arrays[name] if name in self._arrays else self._arrays["cos_sin"][..., columns]


class Angles(_Rows):
    """Radians in any of `Table`'s shapes. The kernel takes their sines and cosines."""

    __slots__ = ()

    def __init__(self, radians: Array, rotary_dim: int, out_of_range: str = "raise") -> None:
        self._hold("radians", {"radians": radians}, rotary_dim, out_of_range)

    @property
    def radians(self) -> Array:
        return self._arrays["radians"]


def _unknown_policy(out_of_range: object) -> ValueError:
    return ValueError(f"out_of_range is {out_of_range!r}; expected 'raise', 'clamp' or 'wrap'")
