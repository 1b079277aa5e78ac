"""The scores on a CPU. The keys' gather fills a tile of scratch that stays in cache; then each row
is gathered for its query, added up and written in one streaming pass.
"""

from functools import partial

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, Knobs, Regimes
from ...spec.scores import ScoresSpec
from ...te.scores import Tiling, define
from .. import Hardware
from ..scores_blocks import own_loops, replace_nest
from .scores_gather import PERMUTATIONS, Gather

_CACHE_LINE = 64
_SCALAR_SQUARE = 8
_TRIM = 16


def defaults(spec: ScoresSpec, hardware: Hardware) -> Regimes:
    return {0: {"rows": 128, "columns": 512, "thread_bytes": 128 << 10}}


def choices(spec: ScoresSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "rows": [32, 64, 128, 256],
        "columns": [256, 512],
        "thread_bytes": [64 << 10, 128 << 10, 256 << 10, 512 << 10],
    }


def lower(spec: ScoresSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    size = (knobs["rows"], knobs["columns"])
    tiling = Tiling(*size, *size, trim=_TRIM)
    # TVM cannot prove that the table-driven gathers cover what is read from them.
    sch = s_tir.Schedule(define(spec, hardware.machine, tiling), enable_check=False)
    sch.parallel(own_loops(sch, "tile")[0])
    itemsize = ITEMSIZE[spec.c2c.dtype]
    permutes = spec.gradual and itemsize <= 4 and hardware.arch in PERMUTATIONS
    if spec.p2c:
        by_key, line = sch.get_sblock("by_key"), _CACHE_LINE // itemsize
        sch.transform_layout(by_key, ("write", 0), lambda p, j, i: (p, i, j))
        # Rows a power of two apart would all compete for the same cache sets.
        sch.storage_align(by_key, 0, 1, 2 * line, line)
        if not permutes:
            _gather_by_squares(sch, "by_key")
    if spec.c2p:
        row = own_loops(sch, "store")[1]
        sch.compute_at(sch.get_sblock("by_query"), row, preserve_unit_loops=True)

    function = sch.mod["main"]
    gather = partial(Gather, arch=hardware.arch, lanes=hardware.vector_bytes // 4)
    if permutes and spec.c2p:
        function = replace_nest(function, "by_query", lambda nest: gather(nest).one_query())
    if permutes and spec.p2c:
        function = replace_nest(function, "by_key", lambda nest: gather(nest).all_keys())
    return function


def _gather_by_squares(sch: s_tir.Schedule, name: str) -> None:
    """An unrolled square looks each diagonal's slot up once."""
    (down, row), (across, x) = (
        sch.split(loop, [None, _SCALAR_SQUARE]) for loop in own_loops(sch, name)[1:]
    )
    sch.reorder(down, across, x, row)
    sch.unroll(row)
    sch.unroll(x)
