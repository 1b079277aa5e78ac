"""`Frequencies`: angles as a rule of the position, with no table and no maximum length."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from .angles import Table
from .config import rope_parameters
from .scaling import (
    Scaling,
    Vector,
    parse_scaling,
    position_axes,
    positive_number,
    whole_number,
)

_DEFAULT_BASE = 10000.0
_MAX_ROTARY_DIM = 1 << 16
_TABLE_ROWS_PER_STEP = 4096  # bounds the float64 scratch of a long table


class Frequencies:
    """Pair j turns by `position * base ** (-2j / rotary_dim)` radians, changed by `scaling`.

    `scaling` is a transformers-style dict such as `{"rope_type": "linear", "factor": 4}`.
    Instances are immutable and hashable.

    Attributes:
        axes: the position axis of each pair if `scaling` has an `mrope_section`, else None.
        depends_on_length: whether `at_length` must be called before use.
        key: a string that identifies every value; `from_key` rebuilds the instance from it.
    """

    rotary_dim: int
    base: float
    axes: tuple[int, ...] | None
    depends_on_length: bool
    key: str
    _scaling: Scaling
    _options: tuple[str, str]
    _arrays: ClassVar[dict[str, Any]] = {}

    def __init__(
        self,
        rotary_dim: int,
        base: float = _DEFAULT_BASE,
        scaling: Mapping[str, Any] | None = None,
    ) -> None:
        rotary_dim = whole_number("rotary_dim", rotary_dim, least=2)
        if rotary_dim % 2 or rotary_dim > _MAX_ROTARY_DIM:
            raise ValueError(
                f"rotary_dim must be even and at most {_MAX_ROTARY_DIM}, got {rotary_dim}"
            )
        if scaling is None:
            scaling = {}
        elif not isinstance(scaling, Mapping):
            raise TypeError(f"scaling must be a dict or None, got {scaling!r}")
        base = _choose_base(base, scaling.get("rope_theta"))
        rule = parse_scaling(scaling, rotary_dim, base)
        self._fill(rotary_dim, base, rule, position_axes(scaling, rotary_dim))

    def _fill(
        self, rotary_dim: int, base: float, scaling: Scaling, axes: tuple[int, ...] | None
    ) -> Frequencies:
        key = json.dumps([rotary_dim, base, scaling.to_dict(), axes], separators=(",", ":"))
        vars(self).update(
            rotary_dim=rotary_dim,
            base=base,
            axes=axes,
            depends_on_length=scaling.depends_on_length(),
            key=key,
            _options=("frequencies", key),
            _scaling=scaling,
        )
        return self

    @classmethod
    def from_config(cls, config: Any, layer_type: str | None = None) -> Frequencies:
        """Reads a config object, a dict, or the path of a `config.json` or of its folder.

        `layer_type` chooses among layers that rotate differently, as in Gemma 3.
        """
        rotary_dim, parameters = rope_parameters(config, layer_type)
        return cls(rotary_dim, scaling=parameters)

    @staticmethod
    def from_key(key: str) -> Frequencies:
        return _from_key(key)

    def at_length(self, length: int) -> Frequencies:
        """The frequencies for a sequence whose highest position is `length - 1`."""
        length = whole_number("length", length, least=0)
        return _at_length(self, length) if self.depends_on_length else self

    @property
    def inverse_frequencies(self) -> Vector:
        """Radians per position for each pair: float64 `[rotary_dim / 2]`."""
        return self._fixed_scaling().inverse_frequencies(self.rotary_dim, self.base)

    @property
    def attention_factor(self) -> float:
        """What the rotated channels are multiplied by."""
        return self._fixed_scaling().magnitude()

    def table(self, rows: int, like: Any = None) -> Table:
        """A float32 table for positions 0 to `rows - 1`, on the device of `like` (None: NumPy)."""
        from .runtime.arrays import place_beside

        rows = whole_number("rows", rows)
        frequencies, factor = self.inverse_frequencies, self.attention_factor
        cache = np.empty((rows, self.rotary_dim), np.float32)
        for start in range(0, rows, _TABLE_ROWS_PER_STEP):
            stop = min(start + _TABLE_ROWS_PER_STEP, rows)
            radians = np.outer(np.arange(start, stop), frequencies)
            cache[start:stop] = factor * np.hstack([np.cos(radians), np.sin(radians)])
        return Table.packed(place_beside(cache, like))

    def _fixed_scaling(self) -> Scaling:
        if self.depends_on_length:
            raise ValueError(
                f"{self._scaling.rope_type} scaling depends on the sequence length: "
                "use frequencies.at_length(n), with n the highest position plus one"
            )
        return self._scaling

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"Frequencies is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"Frequencies is immutable: cannot delete {name!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frequencies) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return Frequencies.from_key, (self.key,)

    def __repr__(self) -> str:
        scaling = "" if self._scaling == Scaling() else f", scaling={self._scaling.to_dict()}"
        axes = "" if self.axes is None else f", axes={self.axes}"
        return f"Frequencies({self.rotary_dim}, base={self.base}{scaling}{axes})"


def _choose_base(base: float, rope_theta: object) -> float:
    given = positive_number("base", base)
    if rope_theta is None:
        return given
    theta = positive_number("rope_theta", rope_theta)
    if base is not _DEFAULT_BASE and given != theta:
        raise ValueError(f"base is {given} but scaling['rope_theta'] is {theta}; give only one")
    return theta


@functools.lru_cache(maxsize=256)
def _from_key(key: str) -> Frequencies:
    rotary_dim, base, parameters, axes = json.loads(key)
    scaling = parse_scaling(parameters, rotary_dim, base)
    return object.__new__(Frequencies)._fill(rotary_dim, base, scaling, axes and tuple(axes))


@functools.lru_cache(maxsize=256)
def _at_length(source: Frequencies, length: int) -> Frequencies:
    return _fixed(source, *source._scaling.at_length(source.rotary_dim, source.base, length))


@functools.lru_cache(maxsize=256)
def _fixed(source: Frequencies, base: float, scaling: Scaling) -> Frequencies:
    """Lengths that give equal values share one instance, so decoding builds no new key."""
    return object.__new__(Frequencies)._fill(source.rotary_dim, base, scaling, source.axes)
