"""Cuts vectors of odd lengths into powers of two, because LLVM would keep them as scalars."""

from typing import Any

import tvm_ffi
from tvm import tirx

from ...te.builder import substitute


def in_powers_of_two(function: tirx.PrimFunc, widest: int) -> tirx.PrimFunc:
    def cut(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.VECTORIZED or int(loop.extent).bit_count() == 1:
            return loop
        pieces, start = [], 0
        while left := int(loop.extent) - start:
            size = min(widest, 1 << left.bit_length() - 1)
            pieces.append(_piece(loop, start, size))
            start += size
        return tirx.SeqStmt(pieces)

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, cut)))


def _piece(loop: tirx.For, start: int, size: int) -> tirx.For:
    """Part of a loop, with variables of its own."""
    defined: list[Any] = []
    tvm_ffi.structural_walk(loop.body, ((tirx.Bind, tirx.IterVar), defined.append))
    lane = tirx.Var(loop.loop_var.name, loop.loop_var.ty)
    fresh = {it.var: tirx.Var(it.var.name, it.var.ty) for it in defined}
    fresh[loop.loop_var] = lane + start
    body = substitute(loop.body, fresh)
    return tirx.For(lane, loop.min, tirx.const(size, str(lane.ty)), loop.kind, body)
