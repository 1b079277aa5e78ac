"""The scores on a CPU: both gathers fill cache-sized scratch, then one streaming pass adds them."""

from functools import partial

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, Knobs, Regimes
from ...spec.scores import ScoresSpec
from ...te.scores import Tiling, define
from .. import Hardware
from ..scores_blocks import own_loops, replace_nest, sides
from .scores_gather import PERMUTATIONS, permuted_gather

_CACHE_LINE = 64
_SCALAR_SQUARE = 8
_TRIM = 16


def defaults(spec: ScoresSpec, hardware: Hardware) -> Regimes:
    rows = min(128, 256 // ITEMSIZE[spec.c2c.dtype])
    return {0: {"rows": rows, "columns": 512, "thread_bytes": 128 << 10}}


def choices(spec: ScoresSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "rows": [16, 32, 64, 128],
        "columns": [64, 128, 256, 512],
        "thread_bytes": [64 << 10, 128 << 10, 256 << 10, 512 << 10],
    }


def lower(spec: ScoresSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    size = (knobs["rows"], knobs["columns"])
    sch = s_tir.Schedule(define(spec, hardware.machine, Tiling(*size, *size, trim=_TRIM)))
    sch.parallel(own_loops(sch, "tile")[0])
    if spec.p2c:
        sch.transform_layout(sch.get_sblock("by_key"), ("write", 0), lambda p, j, i: (p, i, j))

    gathers = [f"by_{side}" for side in sides(spec)]
    itemsize = ITEMSIZE[spec.c2c.dtype]
    permutes = spec.gradual and itemsize <= 4 and hardware.arch in PERMUTATIONS
    for name in gathers:
        # Rows a power of two apart would all compete for the same cache sets.
        line = _CACHE_LINE // itemsize
        sch.storage_align(sch.get_sblock(name), 0, 1, 2 * line, line)
        if not permutes:
            _gather_by_squares(sch, name)

    function = sch.mod["main"]
    for name in gathers if permutes else ():
        lanes = hardware.vector_bytes // 4
        rewrite = partial(
            permuted_gather, arch=hardware.arch, lanes=lanes, transposed=name == "by_key"
        )
        function = replace_nest(function, name, rewrite)
    return function


def _gather_by_squares(sch: s_tir.Schedule, name: str) -> None:
    """An unrolled square looks each diagonal's slot up once."""
    (down, row), (across, x) = (
        sch.split(loop, [None, _SCALAR_SQUARE]) for loop in own_loops(sch, name)[1:]
    )
    sch.reorder(down, across, *((x, row) if name == "by_key" else (row, x)))
    sch.unroll(row)
    sch.unroll(x)
