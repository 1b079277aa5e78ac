"""DeBERTa's attention through the disentangled operators: no S x S mask or distances are built."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

import tvm_rope
from tvm_rope.hf.rotary import Attended, split_heads
from tvm_rope.hf.switching import Patched, is_plain


class _Remembering(Patched):
    """Keeps one value that follows from the weights alone, for as long as they are unchanged."""

    own_attributes = ("remembered",)
    remembered: tuple[Any, Any, Any] | None

    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        return {"remembered": None}

    def remember(
        self, compute: Callable[[], Any], source: Tensor, layers: Iterable[Any], kind: type
    ) -> Any:
        """`compute()`, which may read `source` and call `layers`, all expected to be `kind`."""
        if torch.compiler.is_compiling():
            return compute()
        stamp = None if self.training else _stamp(source, layers, kind)
        if stamp is None:
            vars(self)["remembered"] = None
            return compute()
        remembered = self.remembered
        if remembered is None or remembered[0] != stamp:
            # An ordinary tensor has a version for later stamps and is usable in every mode.
            with torch.inference_mode(False), torch.no_grad():
                remembered = (stamp, compute(), source)  # `source` is held so its id stays its own
            vars(self)["remembered"] = remembered
        return remembered[1]

    def train(self, mode: bool = True) -> Any:
        self.remembered = None
        return nn.Module.train(self, mode)  # type: ignore[arg-type]

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.remembered = None
        return nn.Module._apply(self, *args, **kwargs)  # type: ignore[arg-type,no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | {"remembered": None}  # type: ignore


def _stamp(source: Tensor, layers: Iterable[Any], kind: type) -> list[Any] | None:
    """What changes whenever the result could, or None if there is no telling."""
    if torch.is_grad_enabled() or (source.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    tensors = [source]
    for layer in layers:
        if not is_plain(layer, kind):  # an adapter or a hook has state of its own
            return None
        tensors += [tensor for tensor in layer._parameters.values() if tensor is not None]
    if any(type(x) not in (Tensor, nn.Parameter) or x.is_inference() for x in tensors):
        return None
    device = source.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return [autocast, *((id(x), x.data_ptr(), x._version) for x in tensors)]


class Encoder(_Remembering):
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
        if query_states is not None or relative_pos is not None:
            raise ValueError(
                "query_states and relative_pos of a patched DeBERTa must be None; "
                "unpatch the model to use them"
            )

    def get_rel_embedding(self) -> Any:
        weight = self.rel_embeddings.weight
        if "layer_norm" not in getattr(self, "norm_rel_ebd", ()):
            return weight
        norm = self.LayerNorm
        return self.remember(lambda: norm(weight), weight, [norm], nn.LayerNorm)


class _Attention(_Remembering):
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
    ) -> Attended:
        Encoder.get_rel_pos(self, hidden_states, query_states, relative_pos)  # type: ignore
        q, k, v = self.project(hidden_states)
        layers = self.position_layers()

        def project_positions() -> list[Tensor | None]:
            embeddings = self.pos_dropout(rel_embeddings)[None]
            size = self.attention_head_size
            return [layer and split_heads(layer(embeddings), size)[0] for layer in layers]

        pos_key, pos_query = self.remember(
            project_positions, rel_embeddings, filter(None, layers), nn.Linear
        )
        options = {
            "scale": (q.shape[-1] * (1 + len(self.pos_att_type))) ** -0.5,
            "max_distance": self.max_distance(),
            "mask": attention_mask,
            "dropout": self.dropout.p if self.dropout.training else 0.0,
        }
        context = tvm_rope.disentangled_attention(q, k, v, pos_key, pos_query, **options)
        return context.transpose(1, 2).flatten(2), None

    def position_layers(self) -> list[Any]:
        """The projections to `pos_key` and `pos_query`; None for a term that the model lacks."""
        names = zip(("c2p", "p2c"), self.position_layer_names(), strict=True)
        return [getattr(self, name) if term in self.pos_att_type else None for term, name in names]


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
