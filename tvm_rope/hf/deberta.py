"""DeBERTa's attention through the disentangled operators.

No S x S mask or distances are built. Where the fused kernel cannot serve, the scores operator
runs between PyTorch's products.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ..ops import by_device
from ..plans.attention import DTYPES
from ..spec.attention import HEAD_DIMS, TABLES
from ..torch_ops import attention
from .remembering import Remembering

_FUSED_DTYPES = {target: [getattr(torch, n) for n in names] for target, names in DTYPES.items()}


def split_heads(projected: Tensor, size: int) -> Tensor:
    batch, length, width = projected.shape
    return projected.view(batch, length, width // size, size).transpose(1, 2)


def _refuse_other_distances(query_states: Any, relative_pos: Any) -> None:
    if query_states is not None or relative_pos is not None:
        raise ValueError(
            "query_states and relative_pos of a patched DeBERTa must be None; "
            "unpatch the model to use them"
        )


class Encoder(Remembering):
    def get_attention_mask(self, attention_mask: Tensor) -> Tensor:
        if attention_mask.dim() != 2:
            raise ValueError(
                "attention_mask of a patched DeBERTa must be a padding mask [batch, length], "
                f"got shape {list(attention_mask.shape)}; unpatch the model for other masks"
            )
        return attention_mask.bool()

    def get_rel_pos(
        self, hidden_states: Tensor, query_states: Any = None, relative_pos: Any = None
    ) -> None:
        _refuse_other_distances(query_states, relative_pos)

    def get_rel_embedding(self) -> Any:
        weight = self.rel_embeddings.weight
        if "layer_norm" not in getattr(self, "norm_rel_ebd", ()):
            return weight
        norm = self.LayerNorm
        return self.remember(lambda: norm(weight), weight, [norm], nn.LayerNorm)


class _Attention(Remembering):
    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        terms = sorted(module.pos_att_type)
        if not module.relative_attention or terms not in (["c2p"], ["p2c"], ["c2p", "p2c"]):
            raise ValueError(
                "model must use relative_attention with a pos_att_type of c2p, p2c or both, got "
                f"relative_attention={module.relative_attention} and pos_att_type={terms}"
            )
        if getattr(module, "talking_head", False):
            raise ValueError("model uses talking_head attention, which is not verified")
        return super().prepare(module)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor,
        output_attentions: bool = False,
        query_states: Tensor | None = None,
        relative_pos: Tensor | None = None,
        rel_embeddings: Any = None,
    ) -> tuple[Tensor, Tensor | None]:
        _refuse_other_distances(query_states, relative_pos)
        q, k, v = self.project(hidden_states)
        layers = self.position_layers()

        def project_positions() -> dict[str, Tensor]:
            embeddings = self.pos_dropout(rel_embeddings)[None]
            size = self.attention_head_size
            return {name: split_heads(it(embeddings), size)[0] for name, it in layers.items()}

        tables = self.remember(project_positions, rel_embeddings, layers.values(), nn.Linear)
        scale = (self.attention_head_size * (1 + len(self.pos_att_type))) ** -0.5
        dropout = self.dropout.p if self.dropout.training else 0.0
        max_distance, weights = self.max_distance(), None
        if output_attentions or not _has_fused_kernel(q):
            arrays = {"q": q, "k": k, "v": v, "mask": attention_mask, **tables}
            weights = attention.weights(by_device._executor, (scale, max_distance, dropout), arrays)
            context = weights @ v
        else:
            options = {"scale": scale, "max_distance": max_distance, "dropout": dropout}
            context = by_device.disentangled_attention(
                q, k, v, *map(tables.get, TABLES), mask=attention_mask, **options
            )
        return context.transpose(1, 2).flatten(2), weights if output_attentions else None

    def position_layers(self) -> dict[str, Any]:
        """The projections to `pos_key` and `pos_query`, for the terms that the model has."""
        names = zip(("c2p", "p2c"), TABLES, self.position_layer_names(), strict=True)
        terms = self.pos_att_type
        return {table: getattr(self, layer) for term, table, layer in names if term in terms}


def _has_fused_kernel(q: Tensor) -> bool:
    target = "llvm" if q.is_cpu else "rocm" if torch.version.hip else "cuda"
    return q.shape[-1] in HEAD_DIMS and q.dtype in _FUSED_DTYPES.get(target, ())


class V1(_Attention):
    def project(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        size = self.attention_head_size
        q, k, v = split_heads(self.in_proj(hidden), 3 * size).chunk(3, dim=-1)
        q_bias, v_bias = (bias.view(-1, 1, size).to(q.dtype) for bias in (self.q_bias, self.v_bias))
        return q + q_bias, k, v + v_bias

    def position_layer_names(self) -> tuple[str, str]:
        return "pos_proj", "pos_q_proj"

    def max_distance(self) -> int | None:
        return None


class V2(_Attention):
    def project(self, hidden: Tensor) -> list[Tensor]:
        layers = (self.query_proj, self.key_proj, self.value_proj)
        return [split_heads(layer(hidden), self.attention_head_size) for layer in layers]

    def position_layer_names(self) -> tuple[str, str]:
        if self.share_att_key:
            return "key_proj", "query_proj"
        return "pos_key_proj", "pos_query_proj"

    def max_distance(self) -> Any:
        return self.max_relative_positions if self.position_buckets > 0 else None
