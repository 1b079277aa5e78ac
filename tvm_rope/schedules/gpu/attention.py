"""Disentangled attention on NVIDIA tensor cores, sm_80 and later."""

import re
from dataclasses import replace

from tvm import tirx

from ...spec import ITEMSIZE, Knobs, Regimes
from ...spec.attention import AttentionSpec
from ...te.attention import define
from ...te.attention_tiles import Tiling
from .. import Hardware
from .attention_pipeline import Pipeline
from .attention_storage import PATCH, SQUARE

# From here on there are several blocks of 128 queries for every place that a large GPU has for one.
_MANY_ROWS = {64: 80_000, 128: 8_000}
_LARGE_SHARED_MEMORY = (100, 103, 110)  # besides Hopper: 227 KiB for one block
_MEDIUM_SHARED_MEMORY = (80, 87)  # 163 KiB; all others allow 99


def defaults(spec: AttentionSpec, hardware: Hardware) -> Regimes:
    """A block takes `warps` x `warp_rows` queries; registers are rationed for `resident` blocks.

    Larger blocks share more of their copies, and smaller ones spread more evenly over the GPU.
    """
    capability, width = _capability(hardware), spec.head_dim
    knobs = {"warpgroups": 0, "warps": 4, "warp_rows": 16, "keys": 64, "batch": 2, "resident": 1}
    if capability == 90:
        small = knobs | {"warpgroups": 1, "batch": 1, "resident": {32: 4, 64: 3, 128: 1}[width]}
        if width not in _MANY_ROWS:
            return {0: small}
        large = small | {"warps": 8, "resident": 128 // width}
        return {0: small, _MANY_ROWS[width] * width * ITEMSIZE[spec.q.dtype] * 4: large}
    if width < 128:
        return {0: knobs | {"warp_rows": 32} if capability in _LARGE_SHARED_MEMORY else knobs}
    fits = capability in _LARGE_SHARED_MEMORY + _MEDIUM_SHARED_MEMORY
    return {0: knobs if fits else knobs | {"keys": 32}}


def choices(spec: AttentionSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {"batch": [0, 1, 2] if _capability(hardware) == 90 else [1, 2, 4]}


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
