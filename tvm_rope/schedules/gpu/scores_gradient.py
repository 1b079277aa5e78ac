"""The scores' gradient on a GPU: a block per strip and group of slots, and a thread per slot.

A thread keeps its slot's sums for all the strip's tokens in registers. `grad` is read in whole
vectors along its rows, and reaches the threads through shared memory, transposed for the keys.
"""

from tvm import s_tir, tirx

from ...spec import Knobs, Regimes
from ...spec.scores import ScoresGradientSpec
from ...te.scores_gradient import Strips, define, passes
from .. import Hardware
from ..scores_blocks import give_to_threads, launch, own_loops, place, share_out, shared_itemsize
from .barriers import with_barrier


def defaults(spec: ScoresGradientSpec, hardware: Hardware) -> Regimes:
    threads = 128 if spec.grad.lanes > 1 else 256
    return {0: {"owners": 16, "window": 256, "threads": threads, "resident": 1024}}


def choices(spec: ScoresGradientSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "owners": [16, 32],
        "window": [128, 256, 512],
        "threads": [128, 256],
        "resident": [512, 768, 1024],
    }


def lower(spec: ScoresGradientSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    strips = _strips(spec, hardware, knobs)
    # TVM would refuse to bind the sums' loops, because two blocks write each sum.
    sch = s_tir.Schedule(define(spec, hardware.machine, strips), enable_check=False)
    place(sch, "strip_place", "local")
    for number, side in enumerate(passes(spec)):
        _move_window(sch, side, strips, writes_content=spec.d_c2c and not number)
        if side != "plain":
            _sum_window(sch, side, strips)
    function = launch(sch, "strip", hardware, max(knobs["resident"] // strips.bands, 1))
    # The keys' parts reuse the queries' memory. TVM counts on a barrier in the loop over windows,
    # but a group of slots that lies outside the matrix has no window.
    return with_barrier(function, ["key_parts"]) if spec.d_c2p and spec.d_p2c else function


def _strips(spec: ScoresGradientSpec, hardware: Hardware, knobs: Knobs) -> Strips:
    """The knobs, cut down to what the hardware holds."""
    owners, window = knobs["owners"], knobs["window"]
    threads = min(knobs["threads"], hardware.max_threads)
    run = min(spec.grad.lanes, hardware.max_lanes)
    if hardware.target == "cuda" and hardware.machine.storage(spec.grad.dtype) == "uint16":
        run = min(run, 4)  # TVM prints invalid CUDA for a vector of eight 16-bit zeros
    itemsize = shared_itemsize(spec.grad.dtype, hardware)
    # Each side has a padded window, and two sums per thread.
    side_bytes = hardware.shared_bytes // 2 - 2 * threads * max(itemsize, 4)
    while owners * (window + 8) * itemsize > side_bytes:
        window //= 2
    if run == 1:
        window = min(window, 16 * threads // owners)  # every element takes a register
    run = min(run, owners * window // threads)
    return Strips(owners, threads, window, threads // owners, run)


def _move_window(sch: s_tir.Schedule, side: str, strips: Strips, writes_content: bool) -> None:
    place(sch, f"{side}_fetch", "local")
    give_to_threads(sch, f"{side}_fetch", strips.run)
    if writes_content:
        place(sch, "scale", "local")
        give_to_threads(sch, "scale")
        give_to_threads(sch, "content", strips.run)
    if side != "plain":
        name = f"{side}_window"
        place(sch, name, "shared")
        # Rows start in different banks, as far as whole vectors allow.
        sch.storage_align(sch.get_sblock(name), 0, 0, 16, 2 if side == "key" else 8)
        give_to_threads(sch, name, 1 if side == "key" else strips.run)


def _sum_window(sch: s_tir.Schedule, side: str, strips: Strips) -> None:
    for name in ("clear_inner", "clear_outer", "edges", "round"):
        place(sch, f"{side}_{name}", "local")
    place(sch, f"{side}_parts", "shared")
    for name in ("clear_outer", "add_outer", "parts"):
        sch.fuse(*own_loops(sch, f"{side}_{name}")[:2])
        give_to_threads(sch, f"{side}_{name}")
    for name in ("clear_inner", "edges", "add_inner", "round", "write_inner"):
        give_to_threads(sch, f"{side}_{name}")
    share_out(sch, f"{side}_write_outer", strips.bands)
