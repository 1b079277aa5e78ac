"""What a RoPE kernel is specialised on, one record per stage."""

from dataclasses import dataclass
from typing import ClassVar

from . import ArraySpec, Spec


@dataclass(frozen=True)
class PositionSpec:
    """How a token finds its position."""

    ids: ArraySpec | None = None
    offsets: ArraySpec | None = None
    cu_seqlens: ArraySpec | None = None
    axes: tuple[int, ...] | None = None
    grid: bool = False


@dataclass(frozen=True)
class AngleSpec:
    """How a position becomes a cosine and a sine."""

    kind: str
    """"table" (cos and sin), "packed" (both in one array), "radians" or "frequencies"."""
    arrays: tuple[ArraySpec, ...]
    per_channel: bool = False
    per_token: bool = False
    out_of_range: str = "raise"


ANGLE_ARRAYS = {
    "table": ("cos", "sin"),
    "packed": ("cos_sin",),
    "radians": ("radians",),
    "frequencies": ("turns",),
}
SECTION_PREFIXES = ("", "column_")
"""A grid has two sections, each with angle arrays of its own."""


@dataclass(frozen=True)
class HeadsSpec:
    """One of q, k and v: where its heads come from and where they go."""

    name: str
    count: int
    source: ArraySpec
    result: ArraySpec | None = None
    weight: ArraySpec | None = None
    cache: ArraySpec | None = None
    cache_scale: ArraySpec | None = None


@dataclass(frozen=True)
class RopeSpec(Spec):
    operator: ClassVar[str] = "rope"

    heads: tuple[HeadsSpec, ...]
    head_dim: int
    rotary_dim: int
    positions: PositionSpec
    angles: tuple[AngleSpec, ...]
    batched: bool = False
    style: str = "neox"
    nope_first: bool = False
    adjoint: bool = False
    inplace: bool = False
    slots: ArraySpec | None = None

    @property
    def aliases(self) -> dict[str, str]:
        names = [heads.name for heads in self.heads if heads.result and self.inplace]
        return {f"{name}_out": name for name in names}

    @property
    def dtype(self) -> str:
        return self.heads[0].source.dtype

    @property
    def head_count(self) -> int:
        return sum(heads.count for heads in self.heads)

    @property
    def normed(self) -> bool:
        return self.heads[0].weight is not None

    @property
    def sections(self) -> int:
        return len(self.angles)

    @property
    def section_dim(self) -> int:
        return self.head_dim // self.sections

    @property
    def rest(self) -> int:
        """Unrotated channels of a section that the kernel has to move."""
        untouched = self.inplace and not self.normed and self.slots is None
        return 0 if untouched else self.section_dim - self.rotary_dim

    @property
    def pairs(self) -> int:
        """Pairs per section: the rotated ones, then the rest, which travel in pairs too."""
        return (self.rotary_dim + self.rest + 1) // 2
