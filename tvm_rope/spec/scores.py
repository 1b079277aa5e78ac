"""What the kernels for the disentangled scores and their gradient are specialised on.

Neither the length nor the span is here: DeBERTa v1 changes both with every batch.
"""

from dataclasses import dataclass

from . import ArraySpec, Spec

MIN_GRADUAL_WIDTH = 16


@dataclass(frozen=True)
class ScoresSpec(Spec):
    """`c2c` and `out` have the same lanes, and so have `c2p` and `p2c`."""

    operator = "scores"

    c2c: ArraySpec
    c2p: ArraySpec | None
    p2c: ArraySpec | None
    out: ArraySpec
    leading: int = 1
    """Batch and head axes, after merging those that every array lays out as one."""
    wide: bool = False
    """Whether an offset may exceed int32."""
    gradual: bool = False
    """Whether n consecutive distances always lie within n adjacent elements of c2p and p2c: no
    slot is skipped, and rows are contiguous and have at least `MIN_GRADUAL_WIDTH` elements."""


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
