"""RoPE on a CPU: a token's angles are computed once, then its heads stream through registers."""

import math

from tvm import s_tir, tirx

from ...spec import Knobs, Regimes, stride_name
from ...spec.rope import RopeSpec
from ...te.rope import define
from .. import Hardware, largest_divisor
from ..rope_blocks import (
    block_names,
    run_of_pairs,
    scheduled_function,
    split_pairs,
    unroll_below,
    vectorize_channels,
)
from .choice import either
from .rope_vectors import in_powers_of_two

_UNROLLED_CHUNKS = 8
# A loop over both rotated and unrotated chunks stays scalar, which is ten times as slow.
_UNROLLED_MIXED_CHUNKS = 64
_RUN_TOKENS, _RUN_PAIRS = 32, 2048  # the angles of a run of tokens stay in the L1 cache


def defaults(spec: RopeSpec, hardware: Hardware) -> Regimes:
    vectors = 2 if spec.style == "neox" and not spec.normed else 1
    return {
        0: {"pairs": vectors * hardware.vector_bytes // 4, "tokens": 1, "thread_bytes": 256 << 10}
    }


def choices(spec: RopeSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "pairs": [8, 16, 32, 64],
        "tokens": [1, 2, 4],
        "thread_bytes": [32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10],
    }


def lower(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    usual = _lower(spec, hardware, knobs)
    run = min(_RUN_TOKENS, _RUN_PAIRS // (spec.sections * spec.pairs))
    if not spec.batched or run <= knobs["tokens"]:
        return usual
    # In dense bhsd memory each head is a stream of its own, and a prefetcher follows only a few.
    name, scalar = spec.heads[0].name, {it.name: it for it in usual.params}
    heads_apart = scalar[stride_name(name, 1)] < scalar[stride_name(name, 2)]
    in_runs = _lower(spec, hardware, knobs | {"tokens": run})
    return either(tirx.all(heads_apart, scalar["length"] >= 4 * run), in_runs, usual)


def _lower(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    sch = s_tir.Schedule(define(spec, hardware.machine))
    _apply(sch, spec, hardware, knobs)
    return in_powers_of_two(scheduled_function(sch), hardware.vector_bytes // 4)


def _apply(sch: s_tir.Schedule, spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> None:
    width = _vector_width(run_of_pairs(spec), knobs["pairs"])
    names = block_names(spec)
    store = sch.get_sblock("store")
    token, head = sch.get_loops(store)[:2]
    chunk = split_pairs(sch, spec, store, width)[0]
    tile, token = sch.split(token, [None, knobs["tokens"]])
    sch.reorder(head, token)
    sch.parallel(tile)
    if spec.normed:
        lane = split_pairs(sch, spec, sch.get_sblock("norm_sum"), width)[-2:]
        sch.rfactor(lane[1] if spec.style == "neox" else sch.fuse(*lane), factor_axis=2)

    # The norm needs a whole head before the first of its chunks can turn.
    per_chunk = ("encode", "round", "rotate", "norm_weight", *(() if spec.normed else ["load"]))
    per_head = ("norm_scale", "norm_sum", "norm_sum_rf", "load") if spec.normed else ()
    per_tile = ("angle", "fetch", "position", "slot", "locate")
    for loop, group in ((chunk, per_chunk), (token, per_head), (tile, per_tile)):
        for name in group:
            if name in names:
                sch.compute_at(sch.get_sblock(name), loop, preserve_unit_loops=True)

    depth = len(sch.get_loops(store)) - 2
    for name in names & {"store", *per_chunk}:
        if name == "round" and not spec.rest and 4 * width == hardware.vector_bytes:
            # Both members at once fill a vector of 16-bit lanes.
            sch.vectorize(sch.fuse(*sch.get_loops(sch.get_sblock(name))[-2:]))
        else:
            vectorize_channels(sch, spec, name, 2 * width)
        unroll_below(sch, name, depth)
    if spec.pairs // width <= (_UNROLLED_MIXED_CHUNKS if spec.rest else _UNROLLED_CHUNKS):
        sch.unroll(chunk)

    # Angles move from the table to their cosines in registers too.
    angle = sch.get_sblock("angle")
    angle_chunk = split_pairs(sch, spec, angle, width)[0]
    sch.compute_at(sch.get_sblock("fetch"), angle_chunk, preserve_unit_loops=True)
    for name in ("fetch", "angle"):
        vectorize_channels(sch, spec, name, 2 * width)
    unroll_below(sch, "fetch", 4)
    if spec.positions.axes and spec.pairs // width <= _UNROLLED_CHUNKS:
        sch.unroll(angle_chunk)  # which makes each pair's axis a constant

    if spec.normed:
        _vectorize_norm(sch, spec, width)


def _vectorize_norm(sch: s_tir.Schedule, spec: RopeSpec, width: int) -> None:
    """Sums the squares in one vector, whose lanes are added at the end."""
    split_pairs(sch, spec, sch.get_sblock("load"), width)
    vectorize_channels(sch, spec, "load", 2 * width)
    lane, *steps = sch.get_loops(sch.get_sblock("norm_sum_rf"))[3:]
    sch.reorder(*steps, lane)
    sch.vectorize(lane)
    if spec.pairs // width <= _UNROLLED_CHUNKS:
        for name in ("load", "norm_sum_rf"):
            unroll_below(sch, name, 3)


def _vector_width(run: int, preferred: int) -> int:
    """An odd width is cut into long vectors later, which beats needlessly short ones."""
    power_of_two = math.gcd(run, preferred)
    return power_of_two if 2 * power_of_two >= preferred else largest_divisor(run, 4 * preferred)
