"""RoPE for PyTorch. The rotation is linear, so its backward pass is the adjoint kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plans.rope_call import LABELS, RopeOptions
from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from ..spec.rope import ANGLE_ARRAYS, SECTION_PREFIXES
from .operator import Call, Operator, Tensors
from .tensors import copy_results, empty_result, is_recorded

_LAYOUT, _ADJOINT, _INPLACE, _EPS = map(
    RopeOptions._fields.index, ("layout", "adjoint", "inplace", "eps")
)
_HEADS = ("q", "k")
_WEIGHTS = ("q_weight", "k_weight")


class Rope(Operator):
    name = "rope"
    constants = frozenset(
        prefix + name
        for prefix in SECTION_PREFIXES
        for names in ANGLE_ARRAYS.values()
        for name in names
    )

    def empty_results(self, options: Options, arrays: Arrays) -> Tensors:
        return [empty_result(arrays[name]) for name in _HEADS if name in arrays]

    def saved(self, options: Options, arrays: Arrays) -> Arrays:
        saved = arrays.copy()
        if options[_EPS] is None:
            del saved["q"]
            saved.pop("k", None)
        return saved

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        executor, options, saved, offset = call
        adjoint = _with(options, _ADJOINT, not options[_ADJOINT])
        arrays = dict(zip(_HEADS, gradients), **saved)  # noqa: B905
        return dict(zip(_HEADS, executor.call("rope", adjoint, arrays, offset)))  # noqa: B905


ROPE = Rope()


def call(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    if options[_INPLACE] or "q_out" in arrays or "v" in arrays:
        results = _write(executor, options, arrays, offset)
    else:
        results = ROPE(executor, options, arrays, offset)
    return results if len(results) == 2 else (results[0], None)


def _write(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    inplace = options[_INPLACE] and "q_out" not in arrays
    outputs = [name if inplace else f"{name}_out" for name in _HEADS if name in arrays]
    if not is_recorded([it for it in arrays.values() if isinstance(it, Tensor)]):
        if outputs[0] not in arrays:
            fresh = {out: torch.empty_like(arrays[out[0]]) for out in outputs}
            arrays = {**arrays, **fresh}
        caches = ["k_cache", "v_cache"] if "v" in arrays else []
        ROPE.write(executor, options, arrays, outputs + caches, offset)
        return tuple([arrays[name] for name in outputs])
    if "v" in arrays:
        raise ValueError("kv_cache")
    inputs = {name: it for name, it in arrays.items() if not name.endswith("_out")}
    results = ROPE(executor, _with(options, _INPLACE, False), inputs, offset)
    return copy_results(results, {LABELS.get(name, name): arrays[name] for name in outputs})


def _with(options: Options, index: int, value: Any) -> Options:
    return (*options[:index], value, *options[index + 1 :])
