"""The disentangled scores for PyTorch.

They are linear, and the gradient kernel is their transpose. So each of the two operators is the
other's derivative, to any order, and neither saves a tensor.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from .operator import Call, Operator, Tensors
from .tensors import copy_results, is_recorded

_TERMS = ("c2c", "c2p", "p2c")


class Scores(Operator):
    name = "scores"

    def empty_results(self, options: Options, arrays: Arrays) -> Tensors:
        return [arrays["c2c"].new_empty(arrays["c2c"].shape)]

    def remembered(self, options: Options, arrays: Arrays) -> Options:
        widths = [arrays[name].shape[-1] for name in _TERMS[1:] if name in arrays]
        return options[0], options[1], widths[0] if widths else 0

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        options = (*call.options, tuple([name in needed for name in _TERMS]))
        results = GRADIENT(call.executor, options, {"grad": gradients[0]})
        return dict(zip(_wanted(options), results, strict=True))

    def tangents(self, call: Call, tangents: Arrays) -> Tensors:
        return _apply(call, tangents)


class ScoresGradient(Operator):
    name = "scores_gradient"

    def empty_results(self, options: Options, arrays: Arrays) -> Tensors:
        grad = arrays["grad"]
        return [
            grad.new_empty(grad.shape if name == "c2c" else (*grad.shape[:-1], options[2]))
            for name in _wanted(options)
        ]

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        return {"grad": _apply(call, dict(zip(_wanted(call.options), gradients, strict=True)))[0]}

    def tangents(self, call: Call, tangents: Arrays) -> Tensors:
        return self(call.executor, call.options, tangents)


SCORES, GRADIENT = Scores(), ScoresGradient()


def call(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    if "out" not in arrays:
        return SCORES(executor, options, arrays)
    if not is_recorded([it for it in arrays.values() if isinstance(it, Tensor)]):
        SCORES.write(executor, options, arrays, ["out"])
        return (arrays["out"],)
    inputs = {name: array for name, array in arrays.items() if name != "out"}
    return copy_results(SCORES(executor, options, inputs), {"out": arrays["out"]})


def _wanted(options: tuple[Any, ...]) -> list[str]:
    return [name for name, wanted in zip(_TERMS, options[3], strict=True) if wanted]


def _apply(call: Call, terms: Arrays) -> Tensors:
    """The scores of some terms; the others are zero."""
    if "c2c" not in terms:
        term = next(iter(terms.values()))
        terms = {"c2c": term.new_zeros(()).expand(*term.shape[:-1], term.shape[-2]), **terms}
    return SCORES(call.executor, (*call.options[:2], None), terms)
