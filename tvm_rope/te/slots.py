"""Reads the table of `tvm_rope.slots` inside a kernel."""

from tvm import tirx

from .builder import Buffer, Expr


def slot_of(table: Buffer, reach: Expr, distance: Expr) -> Expr:
    """The slot of `distance`, which is query minus key."""
    return table[tirx.max(tirx.min(distance, reach), -reach) + reach]
