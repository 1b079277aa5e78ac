"""Disentangled attention for PyTorch: the fused kernel, or for training a composed equivalent."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plans.attention import check
from ..runtime.executor import Executor
from ..spec.plan import ArrayInfo, Arrays, Options
from .operator import Call, Operator, Tensors
from .scores import SCORES
from .tensors import as_tensors, empty_result, is_recorded


class Attention(Operator):
    name = "attention"
    constants = ("mask",)

    def empty_results(self, options: Options, arrays: Arrays) -> Tensors:
        return [empty_result(arrays["q"])]

    def saved(self, options: Options, arrays: Arrays) -> Arrays:
        return arrays

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        """For a call that did not look like training: in an exported graph, or under `vmap`."""

        def attend(varied: Arrays) -> Tensor:
            return composed(call.executor, call.options, call.arrays | varied)

        pull_back = torch.func.vjp(attend, {name: call.arrays[name] for name in needed})[1]
        return dict(pull_back(gradients[0])[0])


ATTENTION = Attention()


def call(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    if not isinstance(arrays["q"], Tensor):
        raise TypeError(
            f"q is a {type(arrays['q']).__name__}; dropout, gradients and tracing need a tensor"
        )
    arrays = as_tensors(arrays)
    if options[2] or is_recorded(list(arrays.values())):
        return (composed(executor, options, arrays),)
    return ATTENTION(executor, options, arrays)


def composed(executor: Executor, options: Options, arrays: Arrays) -> Tensor:
    """What the fused kernel computes, and dropout, from operators that autograd knows."""
    with torch.autocast(arrays["q"].device.type, enabled=False):
        context = weights(executor, options, arrays) @ _unpadded(arrays["v"], arrays)
    return _unpadded(context, arrays)


def weights(executor: Executor, options: Options, arrays: Arrays) -> Tensor:
    """The `[B, H, S, S]` attention weights, after dropout. Those of padded queries are finite."""
    _check(options, arrays)
    scale, max_distance, dropout = options
    # Scaled before the products, which could overflow float16 otherwise.
    q, k = _unpadded(arrays["q"], arrays) * scale, _unpadded(arrays["k"], arrays)
    terms = {"c2c": q @ k.mT}
    if "mask" in arrays:
        padding = arrays["mask"] == 0
        # A softmax over no keys at all would be NaN.
        hidden = padding & ~padding.all(-1, keepdim=True)
        terms["c2c"] += q.new_zeros(()).masked_fill(hidden, -math.inf)[:, None, None]
    if "pos_key" in arrays:
        terms["c2p"] = q @ arrays["pos_key"].mT
    if "pos_query" in arrays:
        terms["p2c"] = k @ (arrays["pos_query"] * scale).mT
    scores = terms["c2c"]
    if len(terms) > 1:
        scores = SCORES(executor, (1.0, max_distance, None), terms)[0]
    return torch.dropout(scores.softmax(-1), dropout, True)  # type: ignore[arg-type]


def _unpadded(rows: Tensor, arrays: Arrays) -> Tensor:
    if "mask" not in arrays:
        return rows
    return torch.where(arrays["mask"][:, None, :, None] == 0, 0, rows)


def _check(options: Options, arrays: Arrays) -> None:
    infos, device = {}, arrays["q"].device
    for name, array in arrays.items():
        if array.device != device:
            raise ValueError(f"{name} is on {array.device}, but q is on {device}")
        dtype = str(array.dtype)[len("torch.") :]
        infos[name] = ArrayInfo(tuple(array.shape), (), dtype, (device.type, 0))
    check(options, infos)
