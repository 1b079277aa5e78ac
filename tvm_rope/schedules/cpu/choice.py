"""Joins two schedules of one definition, so that strides can choose between them at run time."""

import tvm_ffi
from tvm import s_tir, tirx

from ...te.builder import Expr


def either(condition: Expr, special: tirx.PrimFunc, usual: tirx.PrimFunc) -> tirx.PrimFunc:
    """`condition` is written in the parameters of `usual`."""
    same = dict(zip(special.params, usual.params, strict=True))
    body = tvm_ffi.structural_map(special.body, (tirx.Var, lambda it: same.get(it, it)))
    root = s_tir.SBlock([], [], [], "either", tirx.IfThenElse(condition, body, usual.body))
    return usual.with_body(s_tir.SBlockRealize([], True, root))
