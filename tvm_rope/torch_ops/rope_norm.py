"""The derivatives of RoPE's norm stage."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from .operator import Call, Operator, Tensors
from .tensors import empty_result


class NormGradient(Operator):
    name = "rope_norm_gradient"

    def empty_results(self, options: Options, arrays: Arrays) -> Tensors:
        return [empty_result(arrays[name]) for name in _differentiated(arrays)]

    def saved(self, options: Options, arrays: Arrays) -> Arrays:
        return arrays

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        """Second derivatives are rare enough to be left to PyTorch's operators."""
        arrays, given = call.arrays, dict(zip(_differentiated(call.arrays), gradients, strict=True))
        real = torch.promote_types(arrays["q"].dtype, torch.float32)
        found: Arrays = {}
        for name in ("q", "k") if "k" in arrays else ("q",):
            names = (name, f"{name}_weight", f"{name}_upstream")
            values = [arrays[it] for it in names] + [given[it] for it in names[:2]]
            parts = _second_order(call.options[1], *(value.to(real) for value in values))
            found |= {it: part.to(arrays[it].dtype) for it, part in zip(names, parts, strict=True)}
        return found


_NORM_GRADIENT = NormGradient()


def norm_gradient(executor: Executor, options: Options, saved: Arrays, upstream: Tensors) -> Arrays:
    """The gradients of q, k and their weights, from those of the normalised q and k."""
    arrays: Arrays = {}
    for name, gradient in zip(("q", "k"), upstream, strict=False):
        if gradient is not None:
            weight = f"{name}_weight"
            arrays |= {name: saved[name], weight: saved[weight], f"{name}_upstream": gradient}
    results = _NORM_GRADIENT(executor, options, arrays)
    return dict(zip(_differentiated(arrays), results, strict=True))


def _differentiated(arrays: Arrays) -> tuple[str, ...]:
    return ("q", "k", "q_weight", "k_weight") if "k" in arrays else ("q", "q_weight")


def _second_order(
    eps: object, x: Tensor, weight: Tensor, upstream: Tensor, of_x: Tensor, of_weight: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of `of_x . d_x + of_weight . d_weight` by x, the weight and `upstream`."""

    def mean(first: Tensor, second: Tensor) -> Tensor:
        return (first * second).mean(-1, keepdim=True)

    def through_norm(vector: Tensor) -> Tensor:
        return scale * (vector - unit * mean(vector, unit))

    scale = torch.rsqrt(mean(x, x) + eps)
    unit, weighted = x * scale, upstream * weight
    along, weighted_along, moved = mean(of_x, unit), mean(weighted, unit), through_norm(of_x)
    curvature = unit * (mean(of_x, weighted) - 3 * along * weighted_along)
    curvature = curvature + of_x * weighted_along + weighted * along
    return (
        through_norm(upstream * of_weight) - scale * scale * curvature,
        (upstream * moved).sum_to_size(weight.shape),
        weight * moved + of_weight * unit,
    )
