"""RoPE on a GPU: a thread owns a few pairs of a few heads, and keeps them in registers.

A block is a tile of tokens x heads x chunks of pairs. Every thread issues its loads of q and k
first, so that the dependent chain from position to angle hides behind them.
"""

from functools import partial

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, Knobs
from ...spec.rope import RopeSpec
from ...te.rope import define
from .. import Hardware
from ..rope_blocks import (
    Loop,
    block_names,
    scheduled_function,
    split_pairs,
    unroll_below,
    vectorize_channels,
)
from .barriers import with_barrier
from .rope_knobs import choices, defaults
from .rope_tiles import access_lanes, block_tile, chunk_width, data_arrays, heads_per_thread

__all__ = ["choices", "defaults", "lower"]

_THREAD_AXES = ("threadIdx.z", "threadIdx.y", "threadIdx.x")
# In the order in which they run. All that is shared is written before `_READERS` begin.
_WRITERS = ("norm_weight", "fetch", "slot", "angle", "norm_sum_rf")
_READERS = ("norm_sum", "norm_scale", "rotate", "round", "encode", "store")
_BY_CHUNK = {"load", "norm_weight", "fetch", "angle", "rotate", "round", "encode"}


def lower(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    sch = s_tir.Schedule(define(spec, hardware.machine, _regroups(knobs), slot_per_head=True))
    _apply(sch, spec, hardware, knobs)
    function = scheduled_function(sch).with_attr({"own_barriers": True, "merge_branches": True})
    # TVM would leave the barrier out wherever the writer's and the reader's index look the same.
    if spec.normed or knobs["share_angles"]:
        function = with_barrier(function, _READERS)
    return with_barrier(function, ["write"])


def _regroups(knobs: Knobs) -> bool:
    """Whether results pass through shared memory, to leave it `store_bytes` at a time."""
    return knobs.get("store_bytes", 1) > 1


def _apply(sch: s_tir.Schedule, spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> None:
    lanes_of = partial(access_lanes, spec, hardware, knobs)
    width = chunk_width(spec, hardware, knobs)
    per_thread, tile = heads_per_thread(spec, hardware, knobs), block_tile(spec, hardware, knobs)

    def chunk_loop(name: str) -> Loop:
        """Splits a block's pairs, and returns the loop over all the chunks of a head."""
        block = sch.get_sblock(name)
        section = sch.get_loops(block)[-3]
        return sch.fuse(section, split_pairs(sch, spec, block, width)[0])

    def bind_chunks(name: str, chunk: Loop) -> None:
        outer = sch.get_loops(sch.get_sblock(name))[depth:]
        others = [loop for loop in outer if not sch.get(loop).same_as(sch.get(chunk))]
        sch.reorder(chunk, *others)
        sch.bind(chunk, _THREAD_AXES[-1])

    token, head = sch.get_loops(sch.get_sblock("store"))[:2]
    token_tile, token = sch.split(token, [None, tile[0]])
    head_tile, head, _ = sch.split(head, [None, tile[1], per_thread])
    sch.reorder(token_tile, head_tile, token, head)
    if _regroups(knobs):
        sch.reverse_compute_at(sch.get_sblock("write"), head, preserve_unit_loops=True)
        sch.set_scope(sch.get_sblock("store"), 0, "shared")
    sch.bind(sch.fuse(token_tile, head_tile), "blockIdx.x")
    for loop, axis in zip((token, head), _THREAD_AXES, strict=False):
        sch.bind(loop, axis)
    depth = 3
    if spec.normed:
        # Each thread sums the squares of its own channels; then every thread adds up the parts.
        sch.rfactor(chunk_loop("norm_sum"), factor_axis=2)

    first = ("position", "load") if knobs["position_first"] else ("load", "position")
    order = ("locate", *first, *_WRITERS, *_READERS)
    names = [name for name in order if name in block_names(spec)]
    shared = {"norm_sum_rf", *(["angle"] if knobs["share_angles"] else [])}
    feeders = ("fetch", "position") if knobs["share_angles"] else ()
    for name in reversed(names[:-1]):
        block = sch.get_sblock(name)
        for output in range(len(sch.get(block).writes)):
            sch.set_scope(block, output, "shared" if name in shared else "local")
        if name == "norm_sum_rf":
            _place_parts(sch, head)
        elif name not in feeders:
            sch.compute_at(block, head, preserve_unit_loops=True, index=0)
    if knobs["share_angles"]:
        spread = _spread(sch, "angle", depth, tile)
        for name in feeders:
            sch.compute_at(sch.get_sblock(name), spread, preserve_unit_loops=True, index=0)
    for name in names:
        if name == "norm_sum_rf":
            bind_chunks(name, sch.get_loops(sch.get_sblock(name))[depth])
        elif name in {"store", *_BY_CHUNK} - shared - set(feeders):
            bind_chunks(name, chunk_loop(name))

    if _regroups(knobs):
        channel = sch.get_loops(sch.get_sblock("write"))[-1]
        lanes = knobs["store_bytes"] // ITEMSIZE[spec.dtype]
        _, chunk, lane = sch.split(channel, [None, tile[2], lanes])
        bind_chunks("write", chunk)
        sch.vectorize(lane)
        unroll_below(sch, "write", depth)
    for name in ("load", "store"):
        vectorize_channels(sch, spec, name, lanes_of(*data_arrays(spec)))
    if not feeders and not spec.positions.axes:
        tables = [array for angles in spec.angles for array in angles.arrays]
        vectorize_channels(sch, spec, "fetch", lanes_of(*tables))
    if spec.normed:
        vectorize_channels(sch, spec, "norm_weight", lanes_of(*(h.weight for h in spec.heads)))
    for name in names:
        unroll_below(sch, name, depth)


def _place_parts(sch: s_tir.Schedule, head: Loop) -> None:
    """Shared between the threads of a head, yet each part comes from its own thread's registers."""
    parts = sch.get_sblock("norm_sum_rf")
    sch.set_scope(parts, 0, "local")
    sch.compute_at(parts, head, preserve_unit_loops=True, index=0)
    sch.set_scope(parts, 0, "shared")


def _spread(sch: s_tir.Schedule, name: str, depth: int, tile: list[int]) -> Loop:
    """Deals a shared block's elements out to all threads; returns the innermost thread loop."""
    loops = sch.split(sch.fuse(*sch.get_loops(sch.get_sblock(name))[depth:]), [None, *tile])
    for loop, axis in zip(loops[1:], _THREAD_AXES, strict=True):
        sch.bind(loop, axis)
    return loops[-1]
