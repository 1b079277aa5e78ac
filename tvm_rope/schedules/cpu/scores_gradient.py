"""The scores' gradient on a CPU: windows are skewed, so a diagonal is one vector to add."""

from tvm import s_tir, tirx

from ...spec import Knobs, Regimes
from ...spec.scores import ScoresGradientSpec
from ...te.scores_gradient import Strips, define, passes
from .. import Hardware
from ..scores_blocks import own_loops


def defaults(spec: ScoresGradientSpec, hardware: Hardware) -> Regimes:
    return {0: {"owners": 16, "bands": 256, "window": 256, "thread_bytes": 64 << 10}}


def choices(spec: ScoresGradientSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "owners": [16, 32],
        "bands": [64, 128, 256, 512],
        "window": [128, 256, 512],
        "thread_bytes": [32 << 10, 64 << 10, 128 << 10],
    }


def lower(spec: ScoresGradientSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    strips = Strips(knobs["owners"], knobs["bands"], knobs["window"], 1, trim=True, skew=True)
    sch = s_tir.Schedule(define(spec, hardware.machine, strips))
    sch.parallel(own_loops(sch, "strip")[0])
    for side in passes(spec):
        if side != "plain":
            sch.reorder(*reversed(own_loops(sch, f"{side}_write_inner")))
    return sch.mod["main"]
