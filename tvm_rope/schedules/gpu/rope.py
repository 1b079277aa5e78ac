"""RoPE on a GPU: a thread owns a few pairs of a few heads, and keeps them in registers.

A block is a tile of tokens x heads x chunks of pairs. Every thread issues its loads of q and k
first, so that the dependent chain from position to angle hides behind them.
"""

import math

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, ArraySpec, Knobs, Regimes
from ...spec.rope import RopeSpec
from ...te.rope import define
from .. import Hardware, largest_divisor
from ..rope_blocks import (
    Loop,
    block_names,
    extent,
    run_of_pairs,
    scheduled_function,
    split_pairs,
    unroll_below,
    vectorize_channels,
)

_THREAD_AXES = ("threadIdx.z", "threadIdx.y", "threadIdx.x")
_PREFILL_BYTES = 4 << 20


def defaults(spec: RopeSpec, hardware: Hardware) -> Regimes:
    # A table row is cheaper to reread from cache than to share; a computed angle is not.
    share = int(spec.angles[0].kind in ("radians", "frequencies") or bool(spec.positions.axes))
    decode = {"vector_bytes": 16, "heads_per_thread": 1, "threads": 128, "share_angles": share}
    return {0: decode, _PREFILL_BYTES: decode | {"heads_per_thread": 2}}


def choices(spec: RopeSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "vector_bytes": [8, 16],
        "heads_per_thread": [n for n in (1, 2, 3, 4) if spec.head_count % n == 0],
        "threads": [n for n in (64, 128, 256, 512) if n <= hardware.max_threads],
        "share_angles": [0, 1],
    }


def lower(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    sch = s_tir.Schedule(define(spec, hardware.machine))
    _apply(sch, spec, hardware, knobs)
    return scheduled_function(sch)


def _apply(sch: s_tir.Schedule, spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> None:
    def lanes_of(*arrays: ArraySpec | None) -> int:
        """The widest access that all of `arrays` allow at the start of every run of pairs."""
        present = [array for array in arrays if array]
        widest = min(knobs["vector_bytes"] // ITEMSIZE[array.dtype] for array in present)
        starts = (spec.section_dim, spec.rotary_dim // (2 if spec.style == "neox" else 1))
        return math.gcd(max(widest, 1), hardware.max_lanes, *starts, *(a.lanes for a in present))

    data = [array for heads in spec.heads for array in (heads.source, heads.result, heads.cache)]
    lanes = lanes_of(*data)
    width = math.gcd(run_of_pairs(spec), lanes if spec.style == "neox" else max(lanes // 2, 1))
    # A whole head belongs to one block, whatever its size.
    width *= -(-spec.sections * spec.pairs // (width * min(hardware.max_threads, 256)))
    chunks = spec.sections * -(-spec.pairs // width)
    per_thread = largest_divisor(spec.head_count, knobs["heads_per_thread"])
    tile = _tile(spec, hardware, knobs, chunks, spec.head_count // per_thread)

    store = sch.get_sblock("store")
    token, head, section = sch.get_loops(store)[:3]
    chunk = split_pairs(sch, spec, store, width)[0]
    token_tile, token = sch.split(token, [None, tile[0]])
    head_tile, head, own_head = sch.split(head, [None, tile[1], per_thread])
    sch.reorder(token_tile, head_tile, token, head, section, chunk, own_head)

    names = block_names(spec)
    shared: dict[str, list[str]] = {}  # computed once per block, with the stages that feed them
    if knobs["share_angles"]:
        shared["angle"] = ["fetch", "position"]
    if spec.normed:
        shared["norm_sum_rf"] = ["norm_load"]
        _split_norm(sch, spec, math.gcd(spec.head_dim, 2 * width))
    threads = [token, head, sch.fuse(section, chunk) if spec.sections > 1 else chunk]
    for loop, axis in zip(threads, _THREAD_AXES, strict=True):
        sch.bind(loop, axis)
    depth = len(sch.get_loops(store)) - 3

    # Consumers first. Each block lands just before its first consumer's, or at the very front.
    order = ["quantise", "round", "rotate", "norm_scale", "norm_sum", "norm_sum_rf", "norm_weight"]
    order += ["angle", "fetch", "position", "slot", "load", "locate"]
    feeders = {name for producers in shared.values() for name in producers}
    private = [name for name in order if name in names - feeders - set(shared)]
    for name in order:
        if name in private or name in shared:
            _place(sch, name, threads[-1], "shared" if name in shared else "local")
    for name, producers in shared.items():
        spread = _spread(sch, name, depth, tile)
        for producer in producers:
            _place(sch, producer, spread, "local")

    for name in ("load", "store"):
        vectorize_channels(sch, spec, name, lanes)
    if "fetch" in private and not spec.positions.axes:
        tables = [array for angles in spec.angles for array in angles.arrays]
        vectorize_channels(sch, spec, "fetch", lanes_of(*tables))
    if spec.normed:
        vectorize_channels(sch, spec, "norm_weight", lanes_of(*(h.weight for h in spec.heads)))
        channels = sch.get_loops(sch.get_sblock("norm_load"))[-1]
        sch.vectorize(sch.split(channels, [None, math.gcd(lanes, extent(sch, channels))])[1])
    for name in ("store", *private, *shared, *feeders):
        unroll_below(sch, name, depth)
    sch.bind(sch.fuse(token_tile, head_tile), "blockIdx.x")


def _tile(spec: RopeSpec, hardware: Hardware, knobs: Knobs, chunks: int, rows: int) -> list[int]:
    """Threads along tokens, heads and chunks: full warps, and near the wanted block size."""
    wanted = min(knobs["threads"], hardware.max_threads)
    most = min(max(2 * wanted, chunks), hardware.max_threads)

    def cost(tile: list[int]) -> float:
        size = math.prod(tile)
        idle = -size % hardware.warp_size / size
        # One token per block shares its table row; one head per block follows dense bhsd memory.
        scattered = tile[1] if spec.heads_outermost and not knobs["share_angles"] else tile[0]
        return 4 * idle + abs(math.log2(size / wanted)) / 2 + math.log2(scattered) / 4

    angle_bytes = 4 * spec.sections * spec.pairs * max(ITEMSIZE[spec.dtype], 4)
    tokens = min(64, max(hardware.shared_bytes // 2 // angle_bytes, 1))
    tiles = [
        [count, heads, chunks]
        for heads in range(1, rows + 1)
        for count in range(1, tokens + 1)
        if rows % heads == 0 and count * heads * chunks <= most
    ]
    return min(tiles, key=cost)


def _split_norm(sch: s_tir.Schedule, spec: RopeSpec, run: int) -> None:
    """Each thread sums the squares of `run` channels; then every thread adds up the parts."""
    total = sch.get_sblock("norm_sum")
    part, _ = sch.split(sch.get_loops(total)[-1], [None, run])
    sch.rfactor(part, factor_axis=2)


def _place(sch: s_tir.Schedule, name: str, loop: Loop, scope: str) -> None:
    block = sch.get_sblock(name)
    for output in range(len(sch.get(block).writes)):
        sch.set_scope(block, output, scope)
    sch.compute_at(block, loop, preserve_unit_loops=True, index=-2)


def _spread(sch: s_tir.Schedule, name: str, depth: int, tile: list[int]) -> Loop:
    """Deals a shared block's elements out to all threads; returns the innermost thread loop."""
    block = sch.get_sblock(name)
    spatial = sum(axis.iter_type == 0 for axis in sch.get(block).iter_vars)
    loops = sch.split(sch.fuse(*sch.get_loops(block)[depth : depth + spatial]), [None, *tile])
    for loop, axis in zip(loops[1:], _THREAD_AXES, strict=True):
        sch.bind(loop, axis)
    return loops[-1]
