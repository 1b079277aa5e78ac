"""The norm's gradient on a CPU: threads take whole strips, and a run of channels is a vector."""

from tvm import s_tir, tirx

from ...spec import Knobs, Regimes
from ...spec.rope_norm_gradient import NormGradientSpec
from ...te.rope_norm_gradient import Tile, define
from .. import Hardware, largest_divisor

_VECTORISED = ("clear", "load", "sum_runs", "differentiate", "round", "store", "gather")


def defaults(spec: NormGradientSpec, hardware: Hardware) -> Regimes:
    return {0: {"run": hardware.vector_bytes // 4, "thread_bytes": 128 << 10}}


def choices(spec: NormGradientSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {"run": [4, 8, 16, 32], "thread_bytes": [64 << 10, 128 << 10, 256 << 10]}


def lower(spec: NormGradientSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    run = largest_divisor(spec.head_dim, knobs["run"])
    sch = s_tir.Schedule(define(spec, hardware.machine, Tile(1, 1, run, 4, run)))
    for name in (*_VECTORISED, "add_strips"):
        sch.vectorize(sch.get_loops(sch.get_sblock(name))[-1])
    for name in ("strip", "band"):
        sch.parallel(*sch.get_loops(sch.get_sblock(name)))
    return sch.mod["main"]
