"""RoPE on a GPU: a thread owns a few pairs of a few heads, and keeps them in registers.

A block is a tile of tokens x heads x chunks of pairs. Every thread issues its loads of q and k
first, so that the dependent chain from position to angle hides behind them.
"""

import math
from functools import partial

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, ArraySpec, Knobs, Regimes
from ...spec.rope import RopeSpec
from ...te.rope import define
from .. import Hardware, largest_divisor
from ..rope_blocks import (
    Loop,
    block_names,
    run_of_pairs,
    scheduled_function,
    split_pairs,
    unroll_below,
    vectorize_channels,
)
from .barriers import with_barrier

_THREAD_AXES = ("threadIdx.z", "threadIdx.y", "threadIdx.x")
_PREFILL_BYTES = 6_000_000
_BYTES_IN_FLIGHT = 32  # per thread; fewer leave the memory bus idle
# In the order in which they run. All that is shared is written before `_READERS` begin.
_WRITERS = ("norm_weight", "fetch", "slot", "angle", "norm_sum_rf")
_READERS = ("norm_sum", "norm_scale", "rotate", "round", "quantise", "store")
_BY_CHUNK = {"load", "norm_weight", "fetch", "angle", "rotate", "round", "quantise"}


def defaults(spec: RopeSpec, hardware: Hardware) -> Regimes:
    # A table row is cheaper to reread from cache than to share; a computed angle is not.
    share = int(spec.angles[0].kind in ("radians", "frequencies") or bool(spec.positions.axes))
    base = {"vector_bytes": 16, "heads_per_thread": 1, "share_angles": share, "position_first": 0}
    prefill = _prefill(spec, hardware, base)
    base = dict.fromkeys(prefill, 1) | base
    # Small calls are fastest when no block spans tokens.
    sized = [base | {"threads": threads} for threads in (64, 32, 128, 256)]
    decode = next((knobs for knobs in sized if _tile(spec, hardware, knobs)[0] == 1), sized[0])
    return {0: decode, _PREFILL_BYTES: prefill}


def _prefill(spec: RopeSpec, hardware: Hardware, base: Knobs) -> Knobs:
    """Only the heads that gain from `store_bytes` or `tokens` have that knob."""
    itemsize = ITEMSIZE[spec.dtype]
    gaps = spec.rotary_dim + spec.rest < spec.section_dim
    # A second head shares a thread's way to its angles, but scatters accesses to partial lines.
    whole_lines = spec.pairs * itemsize % 64 == 0 or (spec.style == "gptj" and not gaps)
    if gaps and not whole_lines:
        return base | {"threads": 256}
    busy = base["share_angles"] and spec.normed
    heads = 2 + spec.head_count % 2 if whole_lines and not busy else 1
    if gaps or spec.normed:
        return base | {"heads_per_thread": heads, "threads": 128}

    access_bytes = 2 * _width(spec, hardware, base) * itemsize
    heads = max(heads, min(_BYTES_IN_FLIGHT // access_bytes, 4))
    knobs = base | {"heads_per_thread": heads, "threads": 128}
    vector = access_bytes // 2 if spec.style == "neox" else access_bytes
    store_bytes = math.gcd(16, *(array.lanes * itemsize for array in _data(spec) if array))
    fits = hardware.target == "cuda" and spec.head_dim <= 512 and not (spec.slots or spec.rest % 2)
    if fits and store_bytes > vector and (vector <= 4 or spec.rest):
        return knobs | {"store_bytes": store_bytes}
    # In `bhsd`, a head's neighbours in its lines are the same head of other tokens.
    return knobs | {"tokens": 4} if spec.batched and spec.head_dim * itemsize % 64 else knobs


def choices(spec: RopeSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "vector_bytes": [16],
        "heads_per_thread": [n for n in (1, 2, 3, 4) if _shareable_heads(spec, hardware) % n == 0],
        "threads": [n for n in (32, 64, 128, 256, 512) if n <= hardware.max_threads],
        "share_angles": [0, 1],
        "position_first": [0, 1],
    }


def lower(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    sch = s_tir.Schedule(define(spec, hardware.machine, _regroups(knobs)))
    _apply(sch, spec, hardware, knobs)
    function = scheduled_function(sch).with_attr({"own_barriers": True, "merge_branches": True})
    # TVM would leave the barrier out wherever the writer's and the reader's index look the same.
    if spec.normed or knobs["share_angles"]:
        function = with_barrier(function, _READERS)
    return with_barrier(function, ["write"])


def _regroups(knobs: Knobs) -> bool:
    """Whether results pass through shared memory, to leave it `store_bytes` at a time."""
    return knobs.get("store_bytes", 1) > 1


def _lanes(spec: RopeSpec, hardware: Hardware, knobs: Knobs, *arrays: ArraySpec | None) -> int:
    """The widest access that all of `arrays` allow at the start of every run of pairs."""
    present = [array for array in arrays if array]
    widest = min(knobs["vector_bytes"] // ITEMSIZE[array.dtype] for array in present)
    starts = (spec.section_dim, spec.rotary_dim // (2 if spec.style == "neox" else 1))
    return math.gcd(max(widest, 1), hardware.max_lanes, *starts, *(a.lanes for a in present))


def _data(spec: RopeSpec) -> list[ArraySpec | None]:
    return [array for heads in spec.heads for array in (heads.source, heads.result, heads.cache)]


def _width(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> int:
    """How many pairs of one head a thread owns."""
    lanes = _lanes(spec, hardware, knobs, *_data(spec))
    width = math.gcd(run_of_pairs(spec), lanes if spec.style == "neox" else max(lanes // 2, 1))
    # A whole head belongs to one block, whatever its size.
    return width * -(-spec.sections * spec.pairs // (width * min(hardware.max_threads, 256)))


def _apply(sch: s_tir.Schedule, spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> None:
    lanes_of = partial(_lanes, spec, hardware, knobs)
    width = _width(spec, hardware, knobs)
    per_thread, tile = _heads_per_thread(spec, hardware, knobs), _tile(spec, hardware, knobs)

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
        vectorize_channels(sch, spec, name, lanes_of(*_data(spec)))
    if not feeders and not spec.positions.axes:
        tables = [array for angles in spec.angles for array in angles.arrays]
        vectorize_channels(sch, spec, "fetch", lanes_of(*tables))
    if spec.normed:
        vectorize_channels(sch, spec, "norm_weight", lanes_of(*(h.weight for h in spec.heads)))
    for name in names:
        unroll_below(sch, name, depth)


def _shareable_heads(spec: RopeSpec, hardware: Hardware) -> int:
    """Only NVIDIA's compiler keeps a thread in registers that has heads of both q and k."""
    counts = [heads.count for heads in spec.heads]
    return sum(counts) if hardware.target == "cuda" else math.gcd(*counts)


def _heads_per_thread(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> int:
    return largest_divisor(_shareable_heads(spec, hardware), knobs["heads_per_thread"])


def _place_parts(sch: s_tir.Schedule, head: Loop) -> None:
    """Shared between the threads of a head, yet each part comes from its own thread's registers."""
    parts = sch.get_sblock("norm_sum_rf")
    sch.set_scope(parts, 0, "local")
    sch.compute_at(parts, head, preserve_unit_loops=True, index=0)
    sch.set_scope(parts, 0, "shared")


def _tile(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> list[int]:
    """Threads along tokens, heads and chunks: full warps, and near the wanted block size."""
    chunks = spec.sections * -(-spec.pairs // _width(spec, hardware, knobs))
    rows = spec.head_count // _heads_per_thread(spec, hardware, knobs)
    wanted = min(knobs["threads"], hardware.max_threads)
    most = min(max(2 * wanted, chunks), hardware.max_threads)

    def cost(tile: list[int]) -> float:
        size = math.prod(tile)
        idle = -size % hardware.warp_size / size
        # The heads of one token share its row of the table.
        spread = abs(math.log2(tile[0] / knobs.get("tokens", 1)))
        return 4 * idle + abs(math.log2(size / wanted)) / 2 + spread / 4

    angle_bytes = 4 * spec.sections * spec.pairs * max(ITEMSIZE[spec.dtype], 4)
    tokens = min(64, max(hardware.shared_bytes // 2 // angle_bytes, 1))
    tiles = [
        [count, heads, chunks]
        for heads in range(1, min(rows, most) + 1)
        for count in range(1, tokens + 1)
        if rows % heads == 0 and count * heads * chunks <= most
    ]
    return min(tiles, key=cost)


def _spread(sch: s_tir.Schedule, name: str, depth: int, tile: list[int]) -> Loop:
    """Deals a shared block's elements out to all threads; returns the innermost thread loop."""
    loops = sch.split(sch.fuse(*sch.get_loops(sch.get_sblock(name))[depth:]), [None, *tile])
    for loop, axis in zip(loops[1:], _THREAD_AXES, strict=True):
        sch.bind(loop, axis)
    return loops[-1]
