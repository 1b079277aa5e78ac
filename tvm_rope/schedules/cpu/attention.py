"""Disentangled attention on a CPU: threads take tiles of queries, and sums stay in registers."""

from tvm import tirx

from ...spec import Knobs, Regimes
from ...spec.attention import AttentionSpec
from ...te.attention import define
from ...te.attention_tiles import Tiling
from .. import Hardware
from .attention_vectors import Vectors


def defaults(spec: AttentionSpec, hardware: Hardware) -> Regimes:
    # AVX-512 has 32 vector registers, and the narrower x86 sets have 16.
    rows = 8 if hardware.vector_bytes == 64 else 4
    return {0: {"queries": 64, "keys": 64, "vectors": 2, "rows": rows}}


def choices(spec: AttentionSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {"queries": [64, 128], "keys": [64, 128], "vectors": [1, 2, 4], "rows": [2, 4, 8]}


def lower(spec: AttentionSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    lanes = hardware.vector_bytes // 4
    tiling = Tiling(knobs["queries"], knobs["keys"], group=knobs["vectors"] * lanes)
    return Vectors(
        define(spec, hardware.machine, tiling), lanes, knobs["vectors"], knobs["rows"]
    ).lower()
