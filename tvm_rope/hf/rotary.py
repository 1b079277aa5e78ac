"""Attention layers that rotate with `rope`, and the embedding that feeds them.

The embedding hands each layer `(frequencies, position_ids)` in place of `(cos, sin)`.
"""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import tvm_rope
from tvm_rope import Frequencies, Positions, RMSNorm, Table
from tvm_rope.hf.switching import Patched, is_plain

Rotation = tuple[Frequencies, Tensor]
Attended = tuple[Tensor, Tensor | None]


class Embedding(Patched):
    own_attributes = ("frequencies",)

    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        by_layer = {}
        for layer_type in getattr(module, "layer_types", [None]):
            frequencies = Frequencies.from_config(module.config, layer_type)
            name = f"{layer_type}_" if layer_type else ""
            name += "original_inv_freq" if frequencies.depends_on_length else "inv_freq"
            _check_agreement(frequencies.at_length(1), getattr(module, name))
            by_layer[layer_type] = frequencies
        return {"frequencies": by_layer}

    def forward(self, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Rotation:
        frequencies = self.frequencies[layer_type]
        if frequencies.depends_on_length:
            frequencies = _at_highest_position(frequencies, position_ids)
        return frequencies, position_ids


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _at_highest_position(frequencies: Frequencies, position_ids: Tensor) -> Frequencies:
    return frequencies.at_length(max(int(position_ids.max()) + 1, 0))


def _check_agreement(frequencies: Frequencies, buffer: Tensor) -> None:
    if buffer.is_meta:
        return
    ours, theirs = frequencies.inverse_frequencies, buffer.detach().cpu().double().numpy()
    # `model.to(dtype)` rounds the buffer, to bfloat16's 8 bits or float16's smallest step.
    if ours.shape != theirs.shape or not np.allclose(theirs, ours, rtol=2**-7, atol=2**-24):
        raise ValueError(
            f"model's inv_freq buffer differs from what its config describes, {frequencies}"
        )


class Attention(Patched):
    """Llama's layer. Each subclass states one family's departure from it."""

    style: ClassVar[str] = "neox"

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Attended:
        q, k, v = self.project(hidden_states)
        q, k = self.rotate(q, k, *position_embeddings)
        if past_key_values is not None:
            k, v = past_key_values.update(k, v, self.layer_idx)
        context, weights = self.attend(q, k, v, attention_mask, **self.options(), **kwargs)
        return self.project_out(context.flatten(2)), weights

    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v as `[B, H, S, D]`."""
        size = self.head_dim
        return (
            split_heads(self.q_proj(hidden), size),
            split_heads(self.k_proj(hidden), size),
            split_heads(self.v_proj(hidden), size),
        )

    def rotate(self, q: Tensor, k: Tensor, frequencies: Frequencies, ids: Tensor) -> Any:
        return tvm_rope.rope(q, k, frequencies, ids, layout="bhsd", style=self.style)

    def options(self) -> dict[str, Any]:
        return {}

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
        implementation = self.modeling.ALL_ATTENTION_FUNCTIONS.get_interface(
            self.config._attn_implementation, self.modeling.eager_attention_forward
        )
        dropout = self.attention_dropout if self.training else 0.0
        return implementation(self, q, k, v, mask, dropout=dropout, scaling=self.scaling, **kwargs)

    def project_out(self, context: Tensor) -> Any:
        return self.o_proj(context)


def split_heads(projected: Tensor, size: int) -> Tensor:
    batch, length, width = projected.shape
    return projected.view(batch, length, width // size, size).transpose(1, 2)


class Glm(Attention):
    style = "gptj"


class Mistral(Attention):
    def options(self) -> dict[str, Any]:
        return {"sliding_window": getattr(self.config, "sliding_window", None)}


class Phi3(Mistral):
    def project(self, hidden: Tensor) -> Any:
        heads = (self.config.num_attention_heads, *[self.num_key_value_heads] * 2)
        return split_heads(self.qkv_proj(hidden), self.head_dim).split_with_sizes(heads, dim=1)


class Qwen2(Attention):
    def options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window}


class Gemma2(Attention):
    def options(self) -> dict[str, Any]:
        return {"sliding_window": self.sliding_window, "softcap": self.attn_logit_softcapping}


class Qwen3(Qwen2):
    """Normalises each head in the same launch, unless something hooks or wraps the norms."""

    def rotate(self, q: Tensor, k: Tensor, frequencies: Frequencies, ids: Tensor) -> Any:
        q_norm, k_norm, stock = self.q_norm, self.k_norm, self.norm_class()
        if not (is_plain(q_norm, stock) and is_plain(k_norm, stock)):
            return super().rotate(*self.normalise_apart(q, k), frequencies, ids)
        norm = self.fused_norm(q_norm, k_norm)
        return tvm_rope.rope(q, k, frequencies, ids, layout="bhsd", norm=norm)

    def norm_class(self) -> Any:
        return self.modeling.Qwen3RMSNorm

    def fused_norm(self, q_norm: Any, k_norm: Any) -> RMSNorm:
        return RMSNorm(q_norm.weight, k_norm.weight, q_norm.variance_epsilon)

    def normalise_apart(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        q, k = self.q_norm(q.transpose(1, 2)), self.k_norm(k.transpose(1, 2))
        return q.transpose(1, 2), k.transpose(1, 2)


class Gemma3(Qwen3):
    def norm_class(self) -> Any:
        return self.modeling.Gemma3RMSNorm

    def fused_norm(self, q_norm: Any, k_norm: Any) -> RMSNorm:
        # Gemma stores each weight's distance from one; the sum would lose it in 16 bits.
        return RMSNorm(q_norm.weight.float() + 1, k_norm.weight.float() + 1, q_norm.eps)

    def normalise_apart(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        return self.q_norm(q), self.k_norm(k)


class Qwen2Vl(Qwen2):
    def rotate(self, q: Tensor, k: Tensor, frequencies: Frequencies, ids: Tensor) -> Any:
        return tvm_rope.rope(
            q, k, frequencies, Positions(ids, axes=frequencies.axes), layout="bhsd"
        )


class Qwen2VlVision(Patched):
    """The vision tower keeps its own float32 cos and sin, one row per patch."""

    def forward(
        self,
        hidden_states: Tensor,
        cu_seqlens: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        max_seqlen: int | None = None,
        **kwargs: Any,
    ) -> Any:
        q, k, v = self.qkv(hidden_states).unflatten(1, (3, self.num_heads, -1)).unbind(1)
        q, k = tvm_rope.rope(q, k, Table(*position_embeddings, q.shape[-1]))
        heads = [x.transpose(0, 1)[None] for x in (q, k, v)]
        if self.modeling.is_flash_attention_requested(self.config):
            longest = self.modeling.get_max_seqlen(
                cu_seqlens, self.config, kwargs={"max_seqlen": max_seqlen}
            )
            kwargs |= {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens}
            kwargs |= {"max_length_q": longest, "max_length_k": longest}
            images: Any = [heads]
        else:
            sizes = cu_seqlens.diff().tolist()
            images = zip(*(x.split_with_sizes(sizes, dim=2) for x in heads), strict=True)
        attend: Any = Attention.attend
        contexts = [attend(self, *image, None, is_causal=False, **kwargs)[0] for image in images]
        return self.proj(torch.cat(contexts, dim=1)[0].flatten(1))


class GptNeoX(Attention):
    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None,
        layer_past: Any = None,
        *,
        position_embeddings: Rotation,
        **kwargs: Any,
    ) -> Attended:
        return super().forward(
            hidden_states, position_embeddings, attention_mask, layer_past, **kwargs
        )

    def project(self, hidden: Tensor) -> Any:
        return split_heads(self.query_key_value(hidden), 3 * self.head_size).chunk(3, dim=-1)

    def project_out(self, context: Tensor) -> Any:
        return self.dense(context)


class GptJ(Attention):
    style = "gptj"
    own_attributes = ("frequencies",)

    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        return {"frequencies": Frequencies(module.pos_embd_dim)}

    def forward(  # type: ignore[override]
        self,
        hidden_states: Tensor,
        layer_past: Any = None,
        attention_mask: Tensor | None = None,
        *,
        position_ids: Tensor,
        **kwargs: Any,
    ) -> Attended:
        rotation = (self.frequencies, position_ids)
        return super().forward(hidden_states, rotation, attention_mask, layer_past)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **kwargs: Any) -> Any:
        context, weights = self._attn(q, k, v, mask)
        return context.transpose(1, 2), weights

    def project_out(self, context: Tensor) -> Any:
        return self.resid_dropout(self.out_proj(context))


class DeepseekV3(Attention):
    """Latent attention: the cache holds the compressed values and one rotated key head."""

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Rotation,
        attention_mask: Tensor | None = None,
        past_key_values: Any = None,
        **kwargs: Any,
    ) -> Attended:
        if self.q_lora_rank is None:
            q = self.q_proj(hidden_states)
        else:
            q = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden_states)))
        widths = (self.qk_nope_head_dim, self.qk_rope_head_dim)
        q_still, q = split_heads(q, self.qk_head_dim).split_with_sizes(widths, dim=-1)
        latent, k = self.kv_a_proj_with_mqa(hidden_states).split(
            (self.kv_lora_rank, self.qk_rope_head_dim), dim=-1
        )
        latent, k = self.kv_a_layernorm(latent)[:, None], k[:, None]
        if self.config.rope_interleave:
            # transformers caches keys with the pairs pulled apart; its caches must stay valid.
            q, k = (x.unflatten(-1, (-1, 2)).mT.flatten(-2) for x in (q, k))
        q, k = self.rotate(q, k, *position_embeddings)
        if past_key_values is not None:
            latent, k = past_key_values.update(latent, k, self.layer_idx)
        k, v = self.expand_kv(latent, k)
        context, weights = self.attend(torch.cat((q_still, q), -1), k, v, attention_mask, **kwargs)
        return self.project_out(context.flatten(2)), weights
