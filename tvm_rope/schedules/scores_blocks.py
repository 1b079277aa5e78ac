"""What the GPU and CPU rules for the scores and their gradient both need."""

from collections.abc import Callable
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from ..spec import ITEMSIZE
from ..spec.scores import ScoresSpec
from . import Hardware


def sides(spec: ScoresSpec) -> list[str]:
    return [name for name, term in (("query", spec.c2p), ("key", spec.p2c)) if term]


def shared_itemsize(dtype: str, hardware: Hardware) -> int:
    """WGSL has no narrow integers, so an element of scratch may take a word."""
    return max(ITEMSIZE[dtype], 4 if hardware.target == "vulkan" else 1)


def own_loops(sch: s_tir.Schedule, name: str) -> list[Any]:
    """The loops between a block and the block around it."""
    return list(sch.get_loops(sch.get_sblock(name)))


def place(sch: s_tir.Schedule, name: str, scope: str) -> None:
    sch.set_scope(sch.get_sblock(name), 0, scope)


def share_out(sch: s_tir.Schedule, name: str, threads: int) -> None:
    """Deals a block's elements out to a GPU's threads."""
    turn, thread = sch.split(sch.fuse(*own_loops(sch, name)), [None, threads])
    sch.unroll(turn)
    sch.bind(thread, "threadIdx.x")


def give_to_threads(sch: s_tir.Schedule, name: str, run: int = 1) -> None:
    """Binds a block's first axis to threads, and unrolls the rest down to vectors of `run`."""
    thread, *inner = own_loops(sch, name)
    sch.bind(thread, "threadIdx.x")
    if run > 1:
        inner[-1], lanes = sch.split(inner[-1], [None, run])
        sch.vectorize(lanes)
    for loop in inner:
        sch.unroll(loop)


def launch(sch: s_tir.Schedule, name: str, hardware: Hardware, resident: int) -> tirx.PrimFunc:
    """Gives each instance of a block a GPU block, with registers for `resident` of them per SM.

    Left to guess, NVIDIA's assembler saves registers by waiting for each load before the next.
    """
    sch.bind(own_loops(sch, name)[0], "blockIdx.x")
    function = sch.mod["main"]

    def bound(loop: tirx.For) -> tirx.Stmt:
        if loop.thread_binding is None or loop.thread_binding.thread_tag != "blockIdx.x":
            return loop
        body = tirx.AttrStmt(0, "tirx.launch_bounds_min_blocks_per_sm", resident, loop.body)
        return tirx.For(loop.loop_var, loop.min, loop.extent, loop.kind, body, loop.thread_binding)

    if hardware.target != "cuda":
        return function
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, bound)))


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
