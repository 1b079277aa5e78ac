"""The scores' gradient on a CPU: windows are skewed, so a diagonal is one vector to add."""

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, Knobs, Regimes
from ...spec.scores import ScoresGradientSpec
from ...te.scores_gradient import SQUARE, Strips, define, passes
from .. import Hardware
from ..scores_blocks import own_loops, replace_nest
from .scores_vectors import Copy


def defaults(spec: ScoresGradientSpec, hardware: Hardware) -> Regimes:
    return {0: {"owners": 32, "bands": 256, "window": 288, "thread_bytes": 64 << 10}}


def choices(spec: ScoresGradientSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "owners": [16, 32],
        "bands": [64, 128, 256, 512],
        "window": [160, 288, 544],
        "thread_bytes": [32 << 10, 64 << 10, 128 << 10],
    }


def lower(spec: ScoresGradientSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    strips = Strips(knobs["owners"], knobs["bands"], knobs["window"], 1, across_owners=True)
    # TVM would refuse to vectorise a stage that reads sums which two blocks write.
    sch = s_tir.Schedule(define(spec, hardware.machine, strips), enable_check=False)
    sch.parallel(own_loops(sch, "strip")[0])
    sides = [side for side in passes(spec) if side != "plain"]
    for side in sides:
        outer = sch.get_sblock(f"{side}_clear_outer")
        sch.transform_layout(outer, ("write", 0), lambda o, part, which: (which, part, o))
        # LLVM would vectorise across the bands, with gathers and scatters.
        sch.vectorize(own_loops(sch, f"{side}_round")[-1])

    transposing = [f"{side}_{name}" for side in sides for name in ("skew", "turn")]
    lanes = min(hardware.vector_bytes // max(ITEMSIZE[spec.grad.dtype], 4), SQUARE)
    function = sch.mod["main"]
    for name in transposing + ["key_window"] * spec.d_p2c:
        function = replace_nest(function, name, lambda nest: Copy(nest, lanes).transposed())
    return function
