"""What the gradient of RoPE's RMS norm stage is specialised on."""

from dataclasses import dataclass
from typing import ClassVar

from . import ArraySpec, Spec


@dataclass(frozen=True)
class NormedHeads:
    """q or k."""

    name: str
    count: int
    source: ArraySpec
    upstream: ArraySpec
    result: ArraySpec
    weight: ArraySpec


@dataclass(frozen=True)
class NormGradientSpec(Spec):
    operator: ClassVar[str] = "rope_norm_gradient"

    heads: tuple[NormedHeads, ...]
    head_dim: int

    @property
    def dtype(self) -> str:
        return self.heads[0].source.dtype

    @property
    def head_count(self) -> int:
        return sum(heads.count for heads in self.heads)
