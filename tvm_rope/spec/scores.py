"""What the kernels for the disentangled scores and their gradient are specialised on.

Neither the length nor the span is here: DeBERTa v1 changes both with every batch.
"""

from dataclasses import dataclass

from . import ArraySpec, Spec

WINDOW = 16


@dataclass(frozen=True)
class ScoresSpec(Spec):
    operator = "scores"

    c2c: ArraySpec
    c2p: ArraySpec | None
    p2c: ArraySpec | None
    out: ArraySpec
    leading: int = 1
    """Batch and head axes, after merging those that every array lays out as one."""
    wide: bool = False
    """Whether an offset may exceed int32."""
    in_place: bool = False
    gradual: bool = False
    """Whether no slot is skipped, and c2p and p2c have contiguous rows of `WINDOW` or more."""

    @property
    def aliases(self) -> dict[str, str]:
        return {"out": "c2c"} if self.in_place else {}


@dataclass(frozen=True)
class ScoresGradientSpec(Spec):
    """The three results are dense, have the type of `grad`, and are each optional."""

    operator = "scores_gradient"

    grad: ArraySpec
    d_c2c: bool = True
    d_c2p: bool = True
    d_p2c: bool = True
    leading: int = 1
    wide: bool = False
