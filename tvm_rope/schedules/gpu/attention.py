"""Disentangled attention on NVIDIA tensor cores, sm_80 and later."""

from dataclasses import replace

from tvm import tirx

from ...spec import Knobs, Regimes
from ...spec.attention import AttentionSpec
from ...te.attention import define
from ...te.attention_tiles import Tiling
from .. import Hardware
from .attention_instructions import MMA_ROWS
from .attention_pipeline import Pipeline
from .attention_storage import PATCH


def defaults(spec: AttentionSpec, hardware: Hardware) -> Regimes:
    return {0: {"warps": 4, "warp_rows": 32, "keys": 64, "batch": 2, "resident": 2}}


def lower(spec: AttentionSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    tiling = Tiling(knobs["warps"] * knobs["warp_rows"], knobs["keys"], MMA_ROWS)
    # Tensor cores take bits, so TVM need not know bfloat16.
    definition = define(spec, replace(hardware.machine, native_bfloat16=False), tiling)
    sources = {
        "query_rows": spec.q,
        "keys": spec.k,
        "values": spec.v,
        "key_band": spec.pos_key,
        "query_band": spec.pos_query,
    }
    aligned = {
        name
        for name, array in sources.items()
        if array and array.contiguous and array.lanes % PATCH == 0
    }
    half = {"float16": "f16", "bfloat16": "bf16"}[spec.q.dtype]
    return Pipeline(definition, half, aligned, knobs).lower()
