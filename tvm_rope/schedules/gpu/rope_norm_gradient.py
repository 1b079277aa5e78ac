"""The norm's gradient on a GPU: a block takes a strip, and a thread one piece of a head.

The weights and the running sums stay in registers. Only two numbers per thread and step pass
through shared memory.
"""

import math

from tvm import s_tir, tirx

from ...spec import ITEMSIZE, Knobs, Regimes
from ...spec.rope_norm_gradient import NormGradientSpec
from ...te.numbers import compute_type
from ...te.rope_norm_gradient import Tile, define
from .. import Hardware, largest_divisor

_LOCAL = ("weight", "clear", "locate", "load", "sum_runs", "factors", "differentiate", "round")
_SCOPES = dict.fromkeys((*_LOCAL, "add_strips"), "local")
_SCOPES |= dict.fromkeys(("sum_piece", "gather", "partial"), "shared")
_MAX_ROWS = 32


def defaults(spec: NormGradientSpec, hardware: Hardware) -> Regimes:
    return {0: {"channels": 16, "threads": 128}}


def choices(spec: NormGradientSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {"channels": [8, 16, 32], "threads": [64, 128, 256]}


def lower(spec: NormGradientSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    tile = _tile(spec, hardware, knobs)
    sch = s_tir.Schedule(define(spec, hardware.machine, tile))
    for name in (*_SCOPES, "store"):
        block = sch.get_sblock(name)
        row, piece, *inner = sch.get_loops(block)
        sch.bind(row, "threadIdx.y")
        sch.bind(piece, "threadIdx.x")
        if name in ("load", "store") and tile.run > 1:
            sch.vectorize(inner.pop())
        for loop in inner:
            sch.unroll(loop)
        for output in range(len(sch.get(block).writes) if name in _SCOPES else 0):
            sch.set_scope(block, output, _SCOPES[name])
    for name, threads in (
        ("strip_sum", [tile.rows, tile.pieces]),
        ("weight_gradient", [tile.depth, tile.columns]),
    ):
        _, row, piece = sch.split(*sch.get_loops(sch.get_sblock(name)), [None, *threads])
        sch.bind(row, "threadIdx.y")
        sch.bind(piece, "threadIdx.x")
    for name in ("strip", "band"):
        sch.bind(*sch.get_loops(sch.get_sblock(name)), "blockIdx.x")
    return sch.mod["main"]


def _tile(spec: NormGradientSpec, hardware: Hardware, knobs: Knobs) -> Tile:
    threads = min(knobs["threads"], hardware.max_threads)
    widest = hardware.vector_bytes // ITEMSIZE[spec.dtype]
    run = math.gcd(widest, hardware.max_lanes, spec.heads[0].source.lanes)
    pieces = min(-(-spec.head_dim // max(knobs["channels"], run)), threads)
    # A row's sums, with their padding, pass through shared memory once, at the end of the strip.
    row_bytes = (spec.head_dim + pieces * (run + 2)) * ITEMSIZE[compute_type(spec.dtype)]
    rows = max(min(threads // pieces, hardware.shared_bytes // row_bytes, _MAX_ROWS), 1)
    columns = largest_divisor(spec.head_dim, 4)
    return Tile(rows, pieces, run, min(hardware.max_threads, 256) // 4, columns)
