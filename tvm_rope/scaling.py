"""The frequency scalings of transformers, in float64 and without state.

Each scaling is a frozen dataclass whose fields are spelled as in a config's `rope_parameters`.
"""

from __future__ import annotations

import dataclasses
import math
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]


def positive_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value!r}")
    return float(value)


def whole_number(name: str, value: Any, least: int = 1) -> int:
    # torch.compile takes a symbolic size for an int, but cannot ask for its attributes.
    if type(value) is not int and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, got {value!r}")
    return int(value)


def _unscaled(rotary_dim: int, base: float) -> Vector:
    return base ** (-np.arange(0, rotary_dim, 2, dtype=np.float64) / rotary_dim)


@dataclasses.dataclass(frozen=True)
class Scaling:
    """No scaling, and the interface of all others."""

    rope_type: ClassVar[str] = "default"

    def validate(self, rotary_dim: int, base: float) -> None:
        """Checks what no single parameter shows."""

    def depends_on_length(self) -> bool:
        return False

    def at_length(self, rotary_dim: int, base: float, length: int) -> tuple[float, Scaling]:
        """The base and scaling that hold for `length` tokens; they do not depend on length."""
        return base, self

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        return _unscaled(rotary_dim, base)

    def magnitude(self) -> float:
        """The attention factor, which multiplies cos and sin."""
        return 1.0

    def to_dict(self) -> dict[str, Any]:
        given = {name: value for name, value in vars(self).items() if value is not None}
        return {"rope_type": self.rope_type, **given}


@dataclasses.dataclass(frozen=True)
class Linear(Scaling):
    rope_type: ClassVar[str] = "linear"
    factor: float

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        return _unscaled(rotary_dim, base) / self.factor


@dataclasses.dataclass(frozen=True)
class Dynamic(Scaling):
    """Raises the base once a sequence outgrows the trained length; `alpha` raises it always."""

    rope_type: ClassVar[str] = "dynamic"
    factor: float
    max_position_embeddings: float
    alpha: float | None = None

    def validate(self, rotary_dim: int, base: float) -> None:
        if rotary_dim == 2:
            raise ValueError("dynamic scaling needs a rotary_dim of at least 4, got 2")

    def depends_on_length(self) -> bool:
        return self.alpha is None

    def at_length(self, rotary_dim: int, base: float, length: int) -> tuple[float, Scaling]:
        excess = max(length / self.max_position_embeddings - 1, 0)
        stretch = self.alpha or 1 + self.factor * excess
        return base * stretch ** (rotary_dim / (rotary_dim - 2)), Scaling()

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        raised, _ = self.at_length(rotary_dim, base, 0)
        return _unscaled(rotary_dim, raised)


@dataclasses.dataclass(frozen=True)
class Yarn(Scaling):
    """Keeps the fast pairs, divides the slow ones by `factor` and ramps between them by index."""

    rope_type: ClassVar[str] = "yarn"
    factor: float
    original_max_position_embeddings: float
    attention_factor: float | None = None
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    def validate(self, rotary_dim: int, base: float) -> None:
        if base <= 1:
            raise ValueError(f"yarn scaling needs a base above 1, got {base}")
        if self.beta_fast < self.beta_slow:
            raise ValueError(
                f"scaling['beta_fast'] must be at least beta_slow ({self.beta_slow}), "
                f"got {self.beta_fast}"
            )

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        def pair_that_turns(times: float) -> float:
            wavelength = self.original_max_position_embeddings / times
            return rotary_dim / 2 * math.log(wavelength / math.tau, base)

        first, last = pair_that_turns(self.beta_fast), pair_that_turns(self.beta_slow)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, rotary_dim - 1)
        slow: Vector = np.clip((np.arange(rotary_dim // 2) - first) / (last - first or 1e-3), 0, 1)
        return _unscaled(rotary_dim, base) * (1 - slow + slow / self.factor)

    def magnitude(self) -> float:
        if self.attention_factor is not None:
            return self.attention_factor
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return (1 + self.mscale * growth) / (1 + self.mscale_all_dim * growth)
        return 1 + growth


@dataclasses.dataclass(frozen=True)
class LongRope(Scaling):
    """One divisor per pair for sequences within the trained length, another for longer ones."""

    rope_type: ClassVar[str] = "longrope"
    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: float
    factor: float | None = None
    attention_factor: float | None = None
    short_mscale: float | None = None
    long_mscale: float | None = None

    def validate(self, rotary_dim: int, base: float) -> None:
        for name in ("short_factor", "long_factor"):
            if (count := len(getattr(self, name))) != rotary_dim // 2:
                raise ValueError(
                    f"scaling[{name!r}] must have one entry per pair ({rotary_dim // 2}), "
                    f"got {count}"
                )
        if not (self.factor or self.attention_factor or (self.short_mscale and self.long_mscale)):
            raise ValueError(
                "longrope scaling needs 'factor', 'attention_factor' or 'max_position_embeddings'"
            )
        if self.original_max_position_embeddings <= 1:
            raise ValueError(
                "scaling['original_max_position_embeddings'] must be above 1, "
                f"got {self.original_max_position_embeddings}"
            )

    def depends_on_length(self) -> bool:
        return (self.short_factor, self.short_mscale) != (self.long_factor, self.long_mscale)

    def at_length(self, rotary_dim: int, base: float, length: int) -> tuple[float, Scaling]:
        if length > self.original_max_position_embeddings:
            same = {"short_factor": self.long_factor, "short_mscale": self.long_mscale}
        else:
            same = {"long_factor": self.short_factor, "long_mscale": self.short_mscale}
        return base, dataclasses.replace(self, **same)  # type: ignore[arg-type]

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        return _unscaled(rotary_dim, base) / np.array(self.short_factor, np.float64)

    def magnitude(self) -> float:
        if given := self.short_mscale or self.attention_factor:
            return given
        return math.sqrt(
            1 + math.log(max(self.factor or 1, 1), self.original_max_position_embeddings)
        )


@dataclasses.dataclass(frozen=True)
class Llama3(Scaling):
    """As yarn, but the ramp runs over the turns that a pair makes in the trained length."""

    rope_type: ClassVar[str] = "llama3"
    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float

    def validate(self, rotary_dim: int, base: float) -> None:
        if self.high_freq_factor < self.low_freq_factor:
            raise ValueError(
                "scaling['high_freq_factor'] must be at least low_freq_factor "
                f"({self.low_freq_factor}), got {self.high_freq_factor}"
            )

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        unscaled = _unscaled(rotary_dim, base)
        above = unscaled * self.original_max_position_embeddings / math.tau - self.low_freq_factor
        ramp = self.high_freq_factor - self.low_freq_factor  # zero in Llama 4 Scout
        fast = np.clip(above / ramp, 0, 1) if ramp else (above > 0).astype(np.float64)
        return unscaled * (fast + (1 - fast) / self.factor)


@dataclasses.dataclass(frozen=True)
class Proportional(Scaling):
    """Pairs across the whole head, of which only the fastest share turns at all."""

    rope_type: ClassVar[str] = "proportional"
    partial_rotary_factor: float = 1.0
    factor: float = 1.0

    def validate(self, rotary_dim: int, base: float) -> None:
        if self.partial_rotary_factor > 1:
            raise ValueError(
                "scaling['partial_rotary_factor'] must be at most 1, "
                f"got {self.partial_rotary_factor}"
            )

    def inverse_frequencies(self, rotary_dim: int, base: float) -> Vector:
        frequencies = _unscaled(rotary_dim, base) / self.factor
        frequencies[int(self.partial_rotary_factor * rotary_dim // 2) :] = 0
        return frequencies


SCALINGS = {
    kind.rope_type: kind
    for kind in (Scaling, Linear, Dynamic, Yarn, LongRope, Llama3, Proportional)
}
_OTHER_NAMES = {"mrope": "default", "su": "longrope", "deepseek_yarn": "yarn"}
_ZERO_MEANS_ABSENT = {"mscale", "mscale_all_dim", "beta_fast", "beta_slow"}
# Keys that published configs keep beside a scaling's own. They are read elsewhere or by nobody.
_BYSTANDERS = {
    "rope_type",
    "type",
    "rope_theta",
    "partial_rotary_factor",
    "max_position_embeddings",
    "original_max_position_embeddings",
    "mrope_section",
    "mrope_interleaved",
    "interleaved",
    "finetuned",
    "llama_4_scaling_beta",
}


def scaling_type(parameters: Mapping[str, Any]) -> str:
    name = parameters.get("rope_type") or parameters.get("type")
    if name is None:
        if parameters.keys() - _BYSTANDERS:
            raise ValueError(
                f"scaling must name its 'rope_type' (one of {', '.join(SCALINGS)}), "
                f"got only {sorted(parameters)}"
            )
        return "default"
    if not isinstance(name, str) or _OTHER_NAMES.get(name, name) not in SCALINGS:
        raise ValueError(f"scaling['rope_type'] must be one of {', '.join(SCALINGS)}, got {name!r}")
    return _OTHER_NAMES.get(name, name)


def _parameter(name: str, value: Any) -> Any:
    label = f"scaling[{name!r}]"
    if name == "truncate":
        if not isinstance(value, bool):
            raise TypeError(f"{label} must be True or False, got {value!r}")
        return value
    if name in ("short_factor", "long_factor"):
        if not isinstance(value, list | tuple | np.ndarray):
            raise TypeError(f"{label} must be a list of numbers, got {value!r}")
        return tuple(positive_number(f"each entry of {label}", entry) for entry in value)
    return positive_number(label, value)


def parse_scaling(parameters: Mapping[str, Any], rotary_dim: int, base: float) -> Scaling:
    """The validated scaling that a transformers-style dict describes."""
    kind = SCALINGS[scaling_type(parameters)]
    given = {
        name: value
        for name, value in parameters.items()
        if value is not None and not (name in _ZERO_MEANS_ABSENT and value == 0)
    }
    lengths = ("max_position_embeddings", "original_max_position_embeddings")
    if kind in (Yarn, LongRope) and "factor" not in given and all(n in given for n in lengths):
        extended, trained = (_parameter(name, given[name]) for name in lengths)
        given["factor"] = extended / trained

    fields = {field.name: field for field in dataclasses.fields(kind)}
    required = [name for name, field in fields.items() if field.default is dataclasses.MISSING]
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"{kind.rope_type} scaling needs {missing}, got only {sorted(given)}")
    if unused := given.keys() - fields.keys() - _BYSTANDERS:
        warnings.warn(f"{kind.rope_type} scaling does not use {sorted(unused)}", stacklevel=3)
    scaling = kind(**{name: _parameter(name, given[name]) for name in fields if name in given})
    scaling.validate(rotary_dim, base)
    return scaling


def position_axes(parameters: Mapping[str, Any], rotary_dim: int) -> tuple[int, ...] | None:
    """The position axis of each pair (M-RoPE), or None if all pairs share one position."""
    sections = parameters.get("mrope_section")
    if sections is None:
        return None
    if not isinstance(sections, list | tuple):
        raise TypeError(f"scaling['mrope_section'] must be a list of integers, got {sections!r}")
    sizes = [whole_number("each entry of scaling['mrope_section']", n, least=0) for n in sections]
    pairs = rotary_dim // 2
    if sum(sizes) != pairs:
        raise ValueError(
            f"scaling['mrope_section'] must add up to the {pairs} pairs, got {list(sections)}"
        )
    if not (parameters.get("mrope_interleaved") or parameters.get("interleaved")):
        return tuple(axis for axis, size in enumerate(sizes) for _ in range(size))
    # The axes take turns; once an axis has had its share, its turns go to the first.
    turns = (divmod(pair, len(sizes)) for pair in range(pairs))
    return tuple(axis if cycle < sizes[axis] else 0 for cycle, axis in turns)
