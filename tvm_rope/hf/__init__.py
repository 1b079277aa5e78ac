"""Switches a transformers model to this library's kernels, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from . import deberta, rotary
from .switching import Patched, has_foreign_forward, original_class, planned_switch, restore

__all__ = ["patch", "unpatch"]

Parts = dict[str, type[Patched]]


def _decoder(prefix: str, attention: type[Patched] = rotary.Attention) -> Parts:
    return {f"{prefix}Attention": attention, f"{prefix}RotaryEmbedding": rotary.Embedding}


# Each verified backbone, and the mixin for each class inside it. Only these exact classes count:
# many architectures share a name or a base class with one of them and compute something else.
_BACKBONES: dict[str, Parts] = {
    "DebertaModel": {"DisentangledSelfAttention": deberta.V1, "DebertaEncoder": deberta.Encoder},
    "DebertaV2Model": {
        "DisentangledSelfAttention": deberta.V2,
        "DebertaV2Encoder": deberta.Encoder,
    },
    "DeepseekV3Model": _decoder("DeepseekV3", rotary.DeepseekV3),
    "Gemma2Model": _decoder("Gemma2"),
    "Gemma3TextModel": _decoder("Gemma3", rotary.Gemma3),
    "Glm4Model": _decoder("Glm4", rotary.Glm),
    "GlmModel": _decoder("Glm", rotary.Glm),
    "GPTJModel": {"GPTJAttention": rotary.GptJ},
    "GPTNeoXModel": _decoder("GPTNeoX"),
    "LlamaModel": _decoder("Llama"),
    "MistralModel": _decoder("Mistral"),
    "Phi3Model": _decoder("Phi3"),
    "Qwen2Model": _decoder("Qwen2"),
    "Qwen2VisionTransformerPretrainedModel": {"VisionAttention": rotary.Qwen2VlVision},
    "Qwen2VLTextModel": _decoder("Qwen2VL"),
    "Qwen3Model": _decoder("Qwen3", rotary.Qwen3),
}


def patch[Model: torch.nn.Module](model: Model) -> Model:
    """Switches this one model to the kernels, for inference and training, and returns it.

    Raises ValueError, and changes nothing, if the model holds no verified architecture.
    """
    backbones = [module for module in _modules(model) if _stock_name(module) in _BACKBONES]
    if not backbones:
        raise ValueError(
            f"model is a {type(model).__name__}, which holds no verified architecture; "
            f"expected one built on transformers' own {', '.join(_BACKBONES)}"
        )
    for switch in [switch for backbone in backbones for switch in _switches(backbone)]:
        switch()
    return model


def unpatch[Model: torch.nn.Module](model: Model) -> Model:
    """Undoes `patch` and returns the model. A model that is not patched stays as it is."""
    for module in _modules(model):
        if isinstance(module, Patched):
            restore(module)
    return model


def _modules(model: object) -> list[Any]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.modules())


def _stock_name(module: Any) -> str:
    """The name of the module's class if transformers itself defines it, else ''."""
    kind = original_class(module)
    return kind.__name__ if kind.__module__.startswith("transformers.models.") else ""


def _switches(backbone: Any) -> list[Callable[[], None]]:
    owner = _stock_name(backbone)
    layer_lists = (m for m in backbone.modules() if isinstance(m, torch.nn.ModuleList))
    layers = len(next(layer_lists))
    switches = []
    for name, mixin in _BACKBONES[owner].items():
        found = [module for module in backbone.modules() if _stock_name(module) == name]
        expected = layers if name.endswith("Attention") else 1
        if len(found) != expected:
            raise ValueError(
                f"model's {owner} must hold {expected} of transformers' own {name}, "
                f"got {len(found)}; a replaced module is not verified"
            )
        if any(map(has_foreign_forward, found)):
            raise ValueError(f"another library has replaced the forward method of model's {name}")
        switches += [planned_switch(module, mixin) for module in found]
    return switches
