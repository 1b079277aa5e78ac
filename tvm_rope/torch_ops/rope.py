"""RoPE for PyTorch. The rotation is linear, so its backward pass is the adjoint kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..plans import rope_flat
from ..plans.rope_call import LABELS, RopeOptions
from ..runtime.arrays import torch_is_watching
from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from ..spec.rope import ANGLE_ARRAYS, SECTION_PREFIXES
from .operator import BareFunction, Call, Operator, Tensors
from .rope_norm import norm_gradient
from .tensors import as_tensors, copy_results, empty_result, in_memory, is_recorded

_LAYOUT, _ADJOINT, _INPLACE, _EPS = map(
    RopeOptions._fields.index, ("layout", "adjoint", "inplace", "eps")
)
_HEADS = ("q", "k")
_NORMED = (*_HEADS, "q_weight", "k_weight")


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
        if options[_EPS] is not None:
            return arrays
        saved = arrays.copy()
        del saved["q"]
        saved.pop("k", None)
        return saved

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        executor, options, saved, offset = call
        adjoint = _with(options, _ADJOINT, not options[_ADJOINT])
        if options[_EPS] is None:
            q, k = executor.call("rope", adjoint, _named(gradients) | saved, offset)
            return {"q": q, "k": k}
        arrays = _named(gradients) | _angles(saved)
        upstream = executor.call("rope", _with(adjoint, _EPS, None), arrays, offset)
        return norm_gradient(executor, (options[_LAYOUT], options[_EPS]), saved, upstream)

    def tangents(self, call: Call, tangents: Arrays) -> Tensors:
        executor, options, saved, offset = call
        heads = {name: tangents[name] for name in _HEADS if name in tangents}
        if options[_EPS] is None:
            return self(executor, options, heads | saved, offset)
        # The result is linear in the weights. Without them, the norm's Jacobian is symmetric.
        weights = {f"{name}_weight": tangents[f"{name}_weight"] for name in heads}
        by_weight = self(executor, options, saved | weights, offset)
        unweighted = saved | {name: torch.ones_like(saved[name]) for name in weights}
        norm = (options[_LAYOUT], options[_EPS])
        moved = norm_gradient(executor, norm, unweighted, [*heads.values()])
        heads = {name: (moved[name] * saved[f"{name}_weight"]).to(moved[name]) for name in heads}
        by_heads = self(executor, _with(options, _EPS, None), heads | _angles(saved), offset)
        return [first + second for first, second in zip(by_weight, by_heads, strict=True)]


class _Rotation(BareFunction):
    """`Rope` for eager training's usual call, with as little Python as possible.

    On a GPU, the host bounds a step up to thousands of tokens.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor | None, call: tuple[Any, ...]) -> Any:
        executor, options, arrays, angles, offset = call
        ctx.call = executor, options, angles and [*angles], offset
        if angles:
            ctx.save_for_backward(*angles.values())
        return executor.call("rope", options, arrays, offset, True)

    @staticmethod
    def backward(ctx: Any, q: Tensor, k: Tensor | None) -> Any:
        executor, options, names, offset = ctx.call
        arrays = {"q": in_memory(q)} if k is None else {"q": in_memory(q), "k": in_memory(k)}
        if names:
            arrays.update(zip(names, ctx.saved_tensors))  # noqa: B905 (the check is slow)
        q, k = executor.call(
            "rope", _with(options, _ADJOINT, not options[_ADJOINT]), arrays, offset
        )
        return q, k, None


ROPE, _record_rotation = Rope(), _Rotation.apply


def call(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    if options[_INPLACE] or "q_out" in arrays or "v" in arrays:
        results = _write(executor, options, arrays, offset)
    else:
        if options[_EPS] is None and not torch_is_watching():
            angles = arrays.copy()
            q, k = angles.pop("q"), angles.pop("k", None)
            usual = type(q) is Tensor and (k is None or type(k) is Tensor) and not q.is_meta
            for array in angles.values():
                usual = usual and type(array) is Tensor and not array.requires_grad
            if usual:
                return _record_rotation(q, k, (executor, options, arrays, angles, offset))
        results = _rotate(executor, options, arrays, offset)
    return results if len(results) == 2 else (results[0], None)


def call_flat(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    tensors = as_tensors(arrays, _HEADS)
    options, shapes = rope_flat.unflatten(options, {name: it.shape for name, it in tensors.items()})
    split = {name: tensors[name].view(shape) for name, shape in shapes.items()}
    return call(executor, options, tensors | split, offset)


def _rotate(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    if not _is_sharded(arrays):
        return ROPE(executor, options, arrays, offset)
    from .sharded import rotate_shards

    return rotate_shards(ROPE, executor, options, arrays, offset)


def _write(executor: Executor, options: Options, arrays: Arrays, offset: int) -> tuple[Any, ...]:
    if options[_INPLACE] and "q_out" in arrays:
        raise ValueError("inplace=True and out= both say where the results go; give only one")
    outputs = [name if options[_INPLACE] else f"{name}_out" for name in _HEADS if name in arrays]
    sharded = _is_sharded(arrays)
    recorded = is_recorded([it for it in arrays.values() if isinstance(it, Tensor)])
    if not (sharded or recorded or (torch.jit.is_tracing() and "v" not in arrays)):
        if outputs[0] not in arrays:
            arrays = as_tensors(arrays, ("k_cache", "v_cache"))
            arrays |= {out: torch.empty_like(arrays[out.removesuffix("_out")]) for out in outputs}
        caches = ["k_cache", "v_cache"] if "v" in arrays else []
        ROPE.write(executor, options, arrays, outputs + caches, offset)
        return tuple([arrays[name] for name in outputs])
    if "v" in arrays and sharded:
        raise TypeError("kv_cache= takes each rank's own tensors, not DTensors")
    if "v" in arrays:
        raise ValueError(
            "kv_cache= has no gradient, but an array requires grad: run the call under "
            "torch.no_grad() or torch.inference_mode(), or leave kv_cache out when training"
        )
    inputs = {name: it for name, it in as_tensors(arrays).items() if not name.endswith("_out")}
    if options[_EPS] is not None:  # the norm's gradient reads what may be about to be overwritten
        inputs |= {name: inputs[name].clone() for name in _HEADS if name in inputs}
    results = _rotate(executor, _with(options, _INPLACE, False), inputs, offset)
    return copy_results(results, {LABELS.get(name, name): arrays[name] for name in outputs})


def _is_sharded(arrays: Arrays) -> bool:
    for array in arrays.values():
        if type(array) is not Tensor and isinstance(array, Tensor) and hasattr(array, "placements"):
            return True
    return False


def _named(heads: Tensors) -> Arrays:
    return {"q": heads[0], "k": heads[1]} if len(heads) == 2 else {"q": heads[0]}


def _angles(arrays: Arrays) -> Arrays:
    """The arrays that decide the rotation."""
    return {name: array for name, array in arrays.items() if name not in _NORMED}


def _with(options: Options, index: int, value: Any) -> Options:
    changed = [*options]
    changed[index] = value
    return tuple(changed)
