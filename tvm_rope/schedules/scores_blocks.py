"""What the GPU and CPU rules for the scores and their gradient both need."""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from ..spec.scores import ScoresGradientSpec, ScoresSpec


def sides(spec: ScoresSpec) -> list[str]:
    return [name for name, term in (("query", spec.c2p), ("key", spec.p2c)) if term]


def summed_sides(spec: ScoresGradientSpec) -> list[str]:
    return [side for side, wanted in (("query", spec.d_c2p), ("key", spec.d_p2c)) if wanted]


def row_side(spec: ScoresGradientSpec) -> str | None:
    """The side whose pass over the rows writes d_c2c."""
    if not spec.d_c2c:
        return None
    return "query" if spec.d_c2p else "content"


def own_loops(sch: s_tir.Schedule, name: str) -> list[Any]:
    """The loops between a block and the block around it."""
    return list(sch.get_loops(sch.get_sblock(name)))


def place(sch: s_tir.Schedule, name: str, scope: str) -> None:
    sch.set_scope(sch.get_sblock(name), 0, scope)


def share_out(sch: s_tir.Schedule, name: str, threads: int, run: int) -> None:
    """Deals a block's vectors of `run` out to a GPU's threads."""
    turn, thread = sch.split(sch.fuse(*outside_vectors(sch, name, run)), [None, threads])
    sch.unroll(turn)
    sch.bind(thread, "threadIdx.x")


def outside_vectors(sch: s_tir.Schedule, name: str, run: int) -> list[Any]:
    """Vectorises runs of `run` along a block's last axis, and gives the loops around them."""
    loops = own_loops(sch, name)
    if run > 1:
        loops[-1], lanes = sch.split(loops[-1], [None, run])
        sch.vectorize(lanes)
    return loops


def replace_nest(
    function: tirx.PrimFunc, name: str, rewrite: Callable[[tirx.For], tirx.Stmt]
) -> tirx.PrimFunc:
    """Replaces the outermost loop around nothing but block `name`."""

    def holds_only_block(loop: tirx.For) -> bool:
        body = loop.body
        while isinstance(body, tirx.For):
            body = body.body
        return isinstance(body, s_tir.SBlockRealize) and body.block.name_hint == name

    loops: list[tirx.For] = []
    tvm_ffi.structural_walk(function.body, (tirx.For, loops.append))
    nest = [loop for loop in loops if holds_only_block(loop)][-1]

    def swap(loop: tirx.For) -> tirx.Stmt:
        return rewrite(loop) if loop.loop_var.same_as(nest.loop_var) else loop

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, swap)))
