"""What a disentangled attention kernel is specialised on."""

from dataclasses import dataclass

from . import ArraySpec, Spec

HEAD_DIMS = (32, 64, 128)
TABLES = ("pos_key", "pos_query")


@dataclass(frozen=True)
class AttentionSpec(Spec):
    """The batch size, head count, length, span and distance rule are run-time values."""

    operator = "attention"

    head_dim: int
    q: ArraySpec
    k: ArraySpec
    v: ArraySpec
    pos_key: ArraySpec | None
    pos_query: ArraySpec | None
    mask: ArraySpec | None
    out: ArraySpec
