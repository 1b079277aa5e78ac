"""The scores on a GPU: a block per tile, and a thread per patch, which it keeps in registers.

Global memory is only touched in whole vectors along rows: the block copies the windows of c2p and
p2c to shared memory, and both gathers read from there. c2c is requested first, so all of a tile's
loads are in flight together.
"""

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, ArraySpec, Knobs, Regimes
from ...spec.scores import ScoresSpec
from ...te.scores import Tiling, define
from .. import Hardware
from ..scores_blocks import gathers, own_loops, place, share_out, unroll_in_runs


def defaults(spec: ScoresSpec, hardware: Hardware) -> Regimes:
    return {0: {"rows": 64, "columns": 64, "threads": 128}}


def choices(spec: ScoresSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {"rows": [16, 32, 64], "columns": [32, 64, 128], "threads": [64, 128, 256]}


def lower(spec: ScoresSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    tiling = _tiling(spec, hardware, knobs)
    threads = tiling.rows * tiling.columns // (tiling.patch_rows * tiling.patch_columns)
    sch = s_tir.Schedule(define(spec, hardware.machine, tiling))
    for name in ("tile_place", "content", *gathers(spec), "score"):
        place(sch, name, "local")
    for name in (*gathers(spec), "score"):
        unroll_in_runs(sch, name, 1)
    for name in ("content", "store"):
        unroll_in_runs(sch, name, tiling.run)
    if gathers(spec):
        place(sch, "slots", "shared")
        share_out(sch, "slots", threads, 1)
    for gather in gathers(spec) if tiling.window_run else ():
        name = f"{gather.removeprefix('by_')}_window"
        place(sch, name, "shared")
        if gather == "by_key":
            _stagger(sch, name, tiling.window_run)
        share_out(sch, name, threads, tiling.window_run)
    sch.bind(own_loops(sch, "patch")[0], "threadIdx.x")
    sch.bind(own_loops(sch, "tile")[0], "blockIdx.x")
    return sch.mod["main"]


def _tiling(spec: ScoresSpec, hardware: Hardware, knobs: Knobs) -> Tiling:
    """The knobs, cut down to what the hardware holds."""

    def run_of(array: ArraySpec | None) -> int:
        return min(array.lanes, hardware.max_lanes) if array else 0

    run, window_run = run_of(spec.c2c), run_of(spec.c2p or spec.p2c) if spec.gradual else 0
    rows, columns = knobs["rows"], knobs["columns"]
    # Where there are no narrow types, scratch holds each element in a word.
    itemsize = max(ITEMSIZE[spec.c2c.dtype], 4 if hardware.target == "vulkan" else 1)
    while 2 * (rows + 16) * (columns + 16) * itemsize > hardware.shared_bytes:
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    across = min(columns // run, 32)
    down = min(rows, max(min(knobs["threads"], hardware.max_threads) // across, 1))
    return Tiling(rows, columns, rows // down, columns // across, run, window_run)


def _stagger(sch: s_tir.Schedule, name: str, run: int) -> None:
    """Neighbouring threads read rows of the key window that would otherwise share a bank."""
    block = sch.get_sblock(name)
    sch.transform_layout(block, ("write", 0), lambda j, x: (j // 8, j % 8, x))
    sch.storage_align(block, 0, 0, 8 * run, run)
