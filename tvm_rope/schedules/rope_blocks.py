"""What the GPU and CPU rules for RoPE both need to know about its blocks."""

import math
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx

from ..spec.rope import RopeSpec

Loop = Any


def block_names(spec: RopeSpec) -> set[str]:
    names = {"position", "fetch", "angle", "load", "rotate", "round", "store"}
    if spec.batched:
        names.add("locate")
    if spec.normed:
        names |= {"norm_sum", "norm_sum_rf", "norm_scale", "norm_weight"}
    if spec.slots:
        names |= {"slot", "encode"}
    return names


def run_of_pairs(spec: RopeSpec) -> int:
    """The longest run of pairs that never straddles the end of the rotated channels."""
    return 1 if spec.rest % 2 else math.gcd(spec.rotary_dim // 2, spec.pairs)


def split_pairs(sch: s_tir.Schedule, spec: RopeSpec, block: Any, width: int) -> tuple[Loop, ...]:
    """Cuts a block's pairs into chunks of `width`; returns the chunk loop and the two inside it."""
    first, second = sch.get_loops(block)[-2:]
    member, pair = (first, second) if spec.style == "neox" else (second, first)
    chunk, lane = sch.split(pair, [None, width])
    inner = (member, lane) if spec.style == "neox" else (lane, member)
    sch.reorder(chunk, *inner)
    return (chunk, *inner)


def vectorize_channels(sch: s_tir.Schedule, spec: RopeSpec, name: str, lanes: int) -> None:
    """Vectorises the channels that are neighbours in memory among a block's last two loops."""
    loops = sch.get_loops(sch.get_sblock(name))
    run = loops[-1] if spec.style == "neox" else sch.fuse(*loops[-2:])
    lanes = math.gcd(lanes, extent(sch, run))
    if lanes > 1:
        sch.vectorize(sch.split(run, [None, lanes])[1])


def unroll_below(sch: s_tir.Schedule, name: str, depth: int) -> None:
    """Unrolls what is left serial below `depth` loops, so that scratch becomes registers."""
    for loop in sch.get_loops(sch.get_sblock(name))[depth:]:
        if int(sch.get(loop).kind) == 0:
            sch.unroll(loop)


def scheduled_function(sch: s_tir.Schedule) -> tirx.PrimFunc:
    """Tests for the last token without sign, which TVM does not analyse.

    Otherwise it tries to shrink scratch to a ragged tile, fails, and allocates it for all tokens.
    """

    def without_sign(test: tirx.LT) -> Any:
        if isinstance(test.b, tirx.Var) and test.b.name == "tokens":
            return test.a.astype("uint32") < test.b.astype("uint32")
        return test

    function = sch.mod["main"].with_attr({"separate_scratch": True, "safe_selects": True})
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.LT, without_sign)))


def extent(sch: s_tir.Schedule, loop: Loop) -> int:
    return int(sch.get(loop).extent)
