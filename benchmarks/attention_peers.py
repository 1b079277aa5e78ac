"""Implementations of disentangled attention, each as a call on ready q, k, v and tables.

All use DeBERTa-v3's distances, and include their products with the position tables.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tvm_rope import disentangled_attention

HEADS, HEAD_DIM, SPAN, MAX_DISTANCE = 12, 64, 256, 512
SCALE = (3 * HEAD_DIM) ** -0.5
Call = Callable[[], torch.Tensor]


@dataclass
class Inputs:
    """Laid out as a model's projections leave them. Every call returns ``[B, H, S, D]``."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    pos_key: torch.Tensor
    pos_query: torch.Tensor
    mask: torch.Tensor

    @classmethod
    def random(cls, batch: int, length: int, dtype: torch.dtype, device: str) -> "Inputs":
        def heads(*rows: int) -> torch.Tensor:
            return torch.randn(*rows, HEADS, HEAD_DIM, device=device).to(dtype).transpose(-2, -3)

        mask = torch.ones(batch, length, dtype=torch.bool, device=device)
        q, k, v = (heads(batch, length) for _ in range(3))
        return cls(q, k, v, heads(2 * SPAN), heads(2 * SPAN), mask)


def tvm_rope(x: Inputs) -> Call:
    return lambda: disentangled_attention(
        x.q, x.k, x.v, x.pos_key, x.pos_query, scale=SCALE, max_distance=MAX_DISTANCE, mask=x.mask
    )


def flashdeberta(x: Inputs) -> Call:
    from flashdeberta.ops.flash_attention import flash_attention_with_disentangled

    lengths = None if x.mask.all() else x.mask.sum(1, dtype=torch.int32)
    tables = x.pos_key[None], x.pos_query[None]
    return lambda: flash_attention_with_disentangled(
        x.q, x.k, x.v, lengths, *tables, False, SCALE, SPAN, MAX_DISTANCE
    )


def disentangled_flash(x: Inputs, tuning: str = "auto") -> Call:
    """Its inference module, with the projections taken out."""
    from disentangled_flash import KernelTuningOptions
    from disentangled_flash._reference import DebertaAttentionConfig
    from disentangled_flash.kernel import InferenceDisentangledSelfAttention

    module = InferenceDisentangledSelfAttention(
        DebertaAttentionConfig(),
        tuning=KernelTuningOptions(mode=tuning),
        assume_unpadded=bool(x.mask.all()),
    )
    module = module.to(x.q).eval()
    projected = [array.transpose(1, 2).flatten(2) for array in (x.q, x.k, x.v)]
    module._project_qkv = lambda _: projected
    module._cached_pos_key, module._cached_pos_query = x.pos_key, x.pos_query
    plan = module.prepare_shape(x.q.shape[2])

    def call() -> torch.Tensor:
        context, _ = module.forward_prepared(projected[0], x.mask, plan)
        return context.unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2)

    return call


def transformers(x: Inputs) -> Call:
    """Its attention module with the projections taken out, and the mask and distances ready."""
    from transformers import DebertaV2Config
    from transformers.models.deberta_v2 import modeling_deberta_v2 as modeling

    config = DebertaV2Config(
        hidden_size=HEADS * HEAD_DIM,
        num_attention_heads=HEADS,
        relative_attention=True,
        position_buckets=SPAN,
        max_relative_positions=MAX_DISTANCE,
        pos_att_type=["c2p", "p2c"],
    )
    module = modeling.DisentangledSelfAttention(config).eval()
    ready = {"query": x.q, "key": x.k, "value": x.v}
    ready |= {"pos_key": x.pos_key[None], "pos_query": x.pos_query[None]}
    for name, array in ready.items():
        delattr(module, f"{name}_proj")
        setattr(module, f"{name}_proj", lambda _, array=array: array.transpose(1, 2).flatten(2))
    mask = x.mask[:, None, None] & x.mask[:, None, :, None]
    distances = modeling.build_relative_position(x.q, x.k, SPAN, MAX_DISTANCE)

    def call() -> torch.Tensor:
        context, _ = module(x.q, mask, relative_pos=distances, rel_embeddings=x.pos_key[0])
        return context.unflatten(2, (HEADS, HEAD_DIM)).transpose(1, 2)

    return call


def plain_attention(x: Inputs) -> Call:
    """A lower bound rather than a peer: it has no position terms."""
    return lambda: torch.nn.functional.scaled_dot_product_attention(x.q, x.k, x.v, scale=SCALE)
