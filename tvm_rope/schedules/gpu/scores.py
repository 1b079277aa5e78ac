"""The scores on a GPU: a block per tile, and a thread per patch, which it keeps in registers.

Global memory is touched along rows, in whole vectors: the block copies the windows of c2p and
p2c to shared memory, and both gathers read from there. c2c is requested first, so all of a tile's
loads are in flight together.
"""

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, ArraySpec, Knobs, Regimes
from ...spec.scores import ScoresSpec
from ...te.scores import Tiling, define
from .. import Hardware, largest_divisor
from ..scores_blocks import give_to_threads, launch, place, share_out, shared_itemsize, sides

_LARGE_BYTES = 16 << 20


def defaults(spec: ScoresSpec, hardware: Hardware) -> Regimes:
    far = int(hardware.target == "cuda")  # far tiles use narrow loads, only timed there
    small = {"rows": 32, "columns": 32, "threads": 64, "resident": 1024, "far_tiles": 0}
    large = {"rows": 64, "columns": 64, "threads": 128, "resident": 768, "far_tiles": far}
    if ITEMSIZE[spec.c2c.dtype] >= 4:
        return {0: small | {"resident": 768, "far_tiles": far}}
    return {0: small, _LARGE_BYTES: large if spec.c2c.lanes > 1 else large | {"resident": 512}}


def choices(spec: ScoresSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "rows": [16, 32, 64],
        "columns": [32, 64, 128],
        "threads": [64, 128, 256],
        "resident": [512, 768, 1024],
        "far_tiles": [0, 1],
    }


def lower(spec: ScoresSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    tiling = _tiling(spec, hardware, knobs)
    # TVM cannot prove that the table-driven gathers cover what is read from them.
    sch = s_tir.Schedule(define(spec, hardware.machine, tiling), enable_check=False)
    vectors = {"content": tiling.run, "score": 1, "store": tiling.run}
    shared = ["slots"] if sides(spec) else []
    if tiling.far_tiles:
        vectors |= {"far_score": 1, "far_store": tiling.run}
    for side in sides(spec):
        vectors[f"by_{side}"] = 1
        if tiling.window_run:
            vectors |= dict.fromkeys((f"{side}_fetch", f"{side}_window"), tiling.window_run)
            shared.append(f"{side}_window")
    for name in dict.fromkeys(("tile_place", *vectors, *shared)):
        if not name.endswith("store"):
            place(sch, name, "shared" if name in shared else "local")
    if "key_window" in shared:
        _stagger(sch, "key_window", tiling.window_run)
    if shared:
        share_out(sch, "slots", tiling.patches)
    for name, run in vectors.items():
        give_to_threads(sch, name, run)
    return launch(sch, "tile", hardware, max(knobs["resident"] // tiling.patches, 1))


def _tiling(spec: ScoresSpec, hardware: Hardware, knobs: Knobs) -> Tiling:
    """The knobs, cut down to what the hardware holds."""

    def run_of(array: ArraySpec | None) -> int:
        return min(array.lanes, hardware.max_lanes) if array else 0

    # Without windows, the gathers read global memory. That measured faster in WGSL.
    windows = spec.gradual and knobs.get("windows", hardware.target != "vulkan")
    run, window_run = run_of(spec.c2c), run_of(spec.c2p or spec.p2c) if windows else 0
    rows, columns = knobs["rows"], knobs["columns"]
    itemsize = shared_itemsize(spec.c2c.dtype, hardware)
    while windows and 2 * (rows + 16) * (columns + 16) * itemsize > hardware.shared_bytes:
        rows, columns = (rows // 2, columns) if rows >= columns else (rows, columns // 2)
    # A thread has at least two columns, which share the work of addressing a row.
    across = min(columns // max(run, 2), 32)
    down = largest_divisor(rows, min(knobs["threads"], hardware.max_threads) // across)
    far_tiles = bool(sides(spec) and knobs["far_tiles"])
    return Tiling(rows, columns, rows // down, columns // across, run, window_run, far_tiles)


def _stagger(sch: s_tir.Schedule, name: str, run: int) -> None:
    """Neighbouring threads read rows of the key window that would otherwise share a bank."""
    block = sch.get_sblock(name)
    sch.transform_layout(block, ("write", 0), lambda j, x: (j // 8, j % 8, x))
    sch.storage_align(block, 0, 0, 8 * run, run)
