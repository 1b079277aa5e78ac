"""Joins two schedules of one definition, so that strides can choose between them at run time."""

from tvm import s_tir, tirx

from ...te.builder import Expr, substitute


def either(condition: Expr, special: tirx.PrimFunc, usual: tirx.PrimFunc) -> tirx.PrimFunc:
    """`condition` is written in the parameters of `usual`."""
    body = substitute(special.body, dict(zip(special.params, usual.params, strict=True)))
    root = s_tir.SBlock([], [], [], "either", tirx.IfThenElse(condition, body, usual.body))
    return usual.with_body(s_tir.SBlockRealize([], True, root))
