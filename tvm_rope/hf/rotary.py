"""Attention layers that rotate with `rope`, and the embedding that feeds them.

A layer runs transformers' own `forward`, in which the rotating function is one of those below.
The embedding hands it `(frequencies, position_ids)` in place of `(cos, sin)`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .. import Frequencies, Positions, RMSNorm, Table, rope
from .rebinding import rebind
from .switching import Patched, is_plain

Rotation = tuple[Frequencies, Tensor]
Pair = tuple[Tensor, Tensor]
_APPLY = "apply_rotary_pos_emb"


class Embedding(Patched):
    own_attributes = ("frequencies",)

    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        by_layer = {}
        for layer_type in getattr(module, "layer_types", [None]):
            frequencies = Frequencies.from_config(module.config, layer_type)
            _check_agreement(frequencies, module, f"{layer_type}_" if layer_type else "")
            by_layer[layer_type] = frequencies
        return {"frequencies": by_layer}

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Rotation:
        frequencies = self.frequencies[layer_type]
        if frequencies.depends_on_length:
            frequencies = _at_highest_position(frequencies, position_ids)
        if frequencies.axes:
            position_ids = position_ids.expand(3, -1, -1)  # text alone may come with one axis
        return frequencies, position_ids


@torch.compiler.disable
def _at_highest_position(frequencies: Frequencies, position_ids: Tensor) -> Frequencies:
    return frequencies.at_length(max(int(position_ids.max()) + 1, 0))


def _check_agreement(frequencies: Frequencies, module: Any, prefix: str) -> None:
    name = prefix + ("original_inv_freq" if frequencies.depends_on_length else "inv_freq")
    buffer, fixed = getattr(module, name), frequencies.at_length(1)
    agrees = math.isclose(getattr(module, f"{prefix}attention_scaling"), fixed.attention_factor)
    if not buffer.is_meta:
        ours, theirs = fixed.inverse_frequencies, buffer.detach().cpu().double().numpy()
        # `model.to(dtype)` rounds the buffer, to bfloat16's 8 bits or float16's smallest step.
        agrees &= ours.shape == theirs.shape and np.allclose(theirs, ours, rtol=2**-7, atol=2**-24)
    if not agrees:
        raise ValueError(
            f"model's {name} or attention_scaling differs from what its config describes, "
            f"{frequencies}"
        )


def _rotate(q: Tensor, k: Tensor, frequencies: Frequencies, ids: Tensor) -> Pair:
    positions = Positions(ids, axes=frequencies.axes) if frequencies.axes else ids
    return rope(q, k, frequencies, positions, layout="bhsd")


def _rotate_adjacent(q: Tensor, k: Tensor, frequencies: Frequencies, ids: Tensor) -> Pair:
    return rope(q, k, frequencies, ids, layout="bhsd", style="gptj")


def _rotate_pulled_apart(q: Tensor, k: Tensor, frequencies: Frequencies, ids: Tensor) -> Pair:
    """transformers caches DeepSeek's keys with the pairs pulled apart; its caches stay valid."""
    q, k = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (q, k))
    return _rotate(q, k, frequencies, ids)


def _normalise_and_rotate(q: Tensor, k: Tensor, rotation: Rotation, norm: RMSNorm) -> Pair:
    return rope(q, k, *rotation, layout="bhsd", norm=norm)


def _rotate_patches(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Pair:
    return rope(q, k, Table(cos, sin, q.shape[-1]))


def _rotate_one(x: Tensor, sin: Tensor, cos: Tensor) -> Tensor:
    return rope(x, None, Table(cos, sin, x.shape[-1]), layout="bshd", style="gptj")[0]


class Attention(Patched):
    functions: ClassVar[dict[str, Callable[..., Any]]] = {_APPLY: _rotate}

    @classmethod
    def members(cls, original: Any) -> dict[str, Any]:
        return {"forward": rebind(original.forward, cls.functions)}


class Glm(Attention):
    functions: ClassVar = {_APPLY: _rotate_adjacent}


class DeepseekV3(Attention):
    functions: ClassVar = {_APPLY: _rotate, f"{_APPLY}_interleave": _rotate_pulled_apart}


class Qwen2VlVision(Attention):
    """Keeps its own cos and sin, one row per patch."""

    functions: ClassVar = {f"{_APPLY}_vision": _rotate_patches}


class GptJ(Attention):
    """Keeps its own cos and sin, and rotates q and k one after the other."""

    functions: ClassVar = {_APPLY: _rotate_one}


class Qwen3(Patched):
    """Normalises each head in the same launch, unless something hooks or wraps the norms."""

    norm_name: ClassVar[str] = "Qwen3RMSNorm"

    @classmethod
    def members(cls, original: Any) -> dict[str, Any]:
        forward = partial(rebind, original.forward)
        skipped = {"q_norm": "skip_norm", "k_norm": "skip_norm"}
        return {
            "forward_apart": forward({_APPLY: _rotate}),
            "forward_fused": forward({_APPLY: _normalise_and_rotate}, skipped),
            "norm_class": getattr(inspect.getmodule(original), cls.norm_name),
        }

    def forward(
        self, hidden_states: Tensor, position_embeddings: Rotation, *args: Any, **kwargs: Any
    ) -> Any:
        q_norm, k_norm = self.q_norm, self.k_norm
        if is_plain(q_norm, self.norm_class) and is_plain(k_norm, self.norm_class):
            stages = (position_embeddings, self.fused_norm(q_norm, k_norm))
            return self.forward_fused(hidden_states, stages, *args, **kwargs)
        return self.forward_apart(hidden_states, position_embeddings, *args, **kwargs)

    def skip_norm(self, heads: Tensor) -> Tensor:
        return heads

    def fused_norm(self, q_norm: Any, k_norm: Any) -> RMSNorm:
        return RMSNorm(q_norm.weight, k_norm.weight, q_norm.variance_epsilon)


class Gemma3(Qwen3):
    norm_name = "Gemma3RMSNorm"

    def fused_norm(self, q_norm: Any, k_norm: Any) -> RMSNorm:
        # Gemma stores each weight's distance from one; the sum would lose it in 16 bits.
        return RMSNorm(q_norm.weight.float() + 1, k_norm.weight.float() + 1, q_norm.eps)
