"""Disentangled attention on NVIDIA tensor cores, sm_80 and later."""

import re
from dataclasses import replace

from tvm import tirx

from ...spec import Knobs, Regimes
from ...spec.attention import AttentionSpec
from ...te.attention import define
from ...te.attention_tiles import Tiling
from .. import Hardware
from .attention_pipeline import Pipeline
from .attention_storage import PATCH, SQUARE

# Shared memory that one block may have, by compute capability. Other GPUs allow 99 KiB.
_LARGE_SHARED_MEMORY = (80, 87, 90, 100, 103, 110)


def defaults(spec: AttentionSpec, hardware: Hardware) -> Regimes:
    """A block takes `warps` x `warp_rows` queries; registers are rationed for `resident` blocks."""
    capability, wide = _capability(hardware), spec.head_dim > 64
    knobs = {"warpgroups": 0, "warps": 4, "warp_rows": 16, "keys": 64, "batch": 2, "resident": 1}
    if capability == 90:
        return {
            0: knobs
            | {"warpgroups": 1, "warps": 8, "batch": 1, "strip": 64, "resident": 1 if wide else 2}
        }
    if capability in _LARGE_SHARED_MEMORY:
        return {0: knobs if wide else knobs | {"warp_rows": 32}}
    return {0: knobs | {"keys": 32} if wide else knobs}


def choices(spec: AttentionSpec, hardware: Hardware) -> dict[str, list[int]]:
    if _capability(hardware) == 90:
        return {"warps": [4, 8], "batch": [0, 1, 2]}
    return {"batch": [1, 2, 4]}


def _capability(hardware: Hardware) -> int:
    found = re.fullmatch(r"sm_(\d+)[af]?", hardware.arch)
    if not found or int(found[1]) < 80:
        raise ValueError(
            f"disentangled_attention has no kernel for {hardware.arch}; expected sm_80 or later. "
            "Use disentangled_scores between your own matmuls"
        )
    return int(found[1])


def lower(spec: AttentionSpec, hardware: Hardware, knobs: Knobs) -> tirx.PrimFunc:
    tiling = Tiling(knobs["warps"] * knobs["warp_rows"], knobs["keys"], SQUARE)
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
