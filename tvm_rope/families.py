"""What a model's config leaves unsaid because its code fixes it, by `model_type`.

A family is a set of defaults for config keys. Saved configs, nested ones above all, omit the
values that equal their class's defaults. `rope_interleave` (the gptj style), `qk_norm` (RMSNorm
on each head before rotating) and `scaled_layers` stand for what only the code says.
"""

from __future__ import annotations

from typing import Any

_PLAIN: dict[str, Any] = {"rope_theta": 10000.0}
_LLAMA = {**_PLAIN, "hidden_size": 4096, "num_attention_heads": 32}
_ADJACENT = {**_PLAIN, "rope_interleave": True}
_HALF = {**_PLAIN, "partial_rotary_factor": 0.5}
_QUARTER = {**_PLAIN, "partial_rotary_factor": 0.25}
_GLM = {**_HALF, "rope_interleave": True, "head_dim": 128}
_GEMMA2 = {**_PLAIN, "head_dim": 256, "num_attention_heads": 8, "num_key_value_heads": 4}
_GEMMA3 = {
    **_GEMMA2,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "scaled_layers": ("full_attention",),
    "qk_norm": True,
}
_QWEN2_VL = {"rope_theta": 1e6, "mrope_section": [16, 24, 24]}
_QWEN3_VL = {"rope_theta": 5e5, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
_QWEN3_5 = {**_QUARTER, "mrope_section": [11, 11, 10], "mrope_interleaved": True, "qk_norm": True}
_MODERNBERT = {"rope_theta": 160000.0, "rope_local_base_freq": 1e4}

FAMILIES: dict[str, dict[str, Any]] = {
    "baichuan": _PLAIN,
    "chatglm": _GLM,
    "codegen": _ADJACENT,
    "cohere": {**_ADJACENT, "rope_theta": 5e5},
    "cohere2": _ADJACENT,
    "deepseek_v2": _ADJACENT,
    "deepseek_v3": _ADJACENT,
    "deepseek_v32": _ADJACENT,
    "ernie4_5": {**_ADJACENT, "rope_theta": 5e5},
    "ernie4_5_moe": {**_ADJACENT, "rope_theta": 5e5},
    "falcon": _PLAIN,
    "gemma": {**_PLAIN, "head_dim": 256},
    "gemma2": _GEMMA2,
    "gemma3": _GEMMA3,
    "gemma3n": _GEMMA3,
    "gemma4": {"head_dim": 256, "global_head_dim": 512, "qk_norm": True},
    "glm": _GLM,
    "glm4": _GLM,
    "glm4_moe": _HALF,
    "glm4v": {**_ADJACENT, "mrope_section": [8, 12, 12]},
    "glm4v_moe": {**_HALF, "mrope_section": [8, 12, 12]},
    "gpt_neox": _QUARTER,
    "gpt_oss": {"rope_theta": 150000.0},
    "gptj": {**_ADJACENT, "rotary_dim": 64},
    "helium": {**_ADJACENT, "rope_theta": 1e5},
    "internlm": _PLAIN,
    "kimi_k2": _ADJACENT,
    "llama": _LLAMA,
    "llama4": {**_ADJACENT, "rope_theta": 5e5},
    "longcat_flash": {**_ADJACENT, "rope_theta": 1e7},
    "mistral": {**_LLAMA, "num_key_value_heads": 8},
    "mixtral": {"rope_theta": 1e6},
    "modernbert": _MODERNBERT,
    "modernbert-decoder": _MODERNBERT,
    "nemotron": _HALF,
    "olmo3": {"rope_theta": 5e5, "scaled_layers": ("full_attention",)},
    "persimmon": _HALF,
    "phi": _HALF,
    "phi3": {**_PLAIN, "original_max_position_embeddings": 4096},
    "qwen2": _LLAMA,
    "qwen2_5_omni": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen2_vl": _QWEN2_VL,
    "qwen3": {**_PLAIN, "head_dim": 128, "qk_norm": True},
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_moe": {**_PLAIN, "qk_norm": True},
    "qwen3_next": {**_QUARTER, "qk_norm": True},
    "qwen3_omni_moe": {**_QWEN3_VL, "rope_theta": 1e6, "qk_norm": True},
    "qwen3_vl": {**_QWEN3_VL, "head_dim": 128, "qk_norm": True},
    "qwen3_vl_moe": {**_QWEN3_VL, "qk_norm": True},
    "stablelm": _QUARTER,
}

# These reorder their frequencies or pair channels in a way that no `Frequencies` describes.
UNDESCRIBED = {
    "cohere_compass",
    "dinov3_vit",
    "eomt_dinov3",
    "ernie4_5_vl_moe",
    "hunyuan_vl",
    "neomme",
}
