"""Small questions about, and conversions of, the tensors in a call."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..plans import dense_strides
from ..runtime.arrays import Parameter, describe, torch_is_watching
from ..runtime.overlap import Overlaps
from ..spec.plan import Array, Arrays, Plan


def as_tensors(arrays: Arrays, written: Collection[str] = ()) -> dict[str, Tensor]:
    return {name: _as_tensor(name, array, name in written) for name, array in arrays.items()}


def _as_tensor(name: str, array: Array, written: bool) -> Tensor:
    if isinstance(array, Tensor):
        return array
    if written or not isinstance(array, np.ndarray):
        raise TypeError(
            f"{name} is a {type(array).__name__}; a recorded or traced call needs a tensor"
        )
    if torch.compiler.is_dynamo_compiling():
        return torch.from_numpy(array)
    # PyTorch cannot see changes to a NumPy array, so backward gets indices of its own.
    shared = (
        array.dtype.kind == "f" and array.flags.writeable and min(array.strides, default=0) >= 0
    )
    return torch.from_numpy(array if shared else array.copy())


def without_subclasses(tensors: list[Tensor]) -> list[Tensor]:
    """Below the dispatcher, a subclass is only a Python type around ordinary memory."""
    for index, tensor in enumerate(tensors):
        if type(tensor) is not Tensor and type(tensor) is not Parameter:
            tensors[index] = tensor.as_subclass(Tensor)
    return tensors


def in_memory(gradient: Tensor) -> Tensor:
    """Autograd may pass a tensor of zeros that has no data, or a lazily negated view."""
    if torch.compiler.is_dynamo_compiling():  # the dispatcher sees to both
        return gradient
    return gradient.clone() if gradient._is_zerotensor() or gradient.is_neg() else gradient


def is_recorded(*lists: Sequence[Tensor]) -> bool:
    """Whether autograd, in either mode, has to record a call on these tensors."""
    if torch.is_grad_enabled():
        for tensors in lists:
            for tensor in tensors:
                if tensor.requires_grad:
                    return True
    return forward_ad._current_level >= 0 and any(has_tangent(it) for each in lists for it in each)


def has_tangent(tensor: Tensor) -> bool:
    return forward_ad.unpack_dual(tensor, level=0).tangent is not None


def empty_result(like: Tensor) -> Tensor:
    """What `plans.fresh_like` describes, for `Operator.empty_results`."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    # Only the order of the axes is needed, and a size that depends on data cannot be compared.
    ranks = dense_strides([1 if guard_or_false(n == 1) else 2 for n in like.shape], like.stride())
    order = sorted(range(like.ndim), key=lambda axis: -ranks[axis])
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def copy_results(results: Sequence[Tensor], destinations: Arrays) -> tuple[Tensor, ...]:
    """Writes as autograd can record it. `destinations` are by label, and all are checked first."""
    for result, (label, destination) in zip(results, destinations.items(), strict=True):
        if not isinstance(destination, Tensor):
            kind = type(destination).__name__
            raise TypeError(f"{label} is a {kind}; a result with a gradient needs a tensor")
        if destination.shape != result.shape:
            shapes = list(destination.shape), list(result.shape)
            raise ValueError(f"{label} has shape {shapes[0]}; expected {shapes[1]}")
        if destination.dtype != result.dtype:
            raise TypeError(f"{label} has dtype {destination.dtype}; expected {result.dtype}")
        if destination.device != result.device:
            raise ValueError(f"{label} is on {destination.device}; expected {result.device}")
        if not torch.compiler.is_dynamo_compiling():
            _check_history(label, destination)
    if not torch_is_watching() and all(type(it) is Tensor for it in destinations.values()):
        _check_overlap(destinations)
    pairs = zip(destinations.values(), results, strict=True)
    return tuple([destination.copy_(result) for destination, result in pairs])


def _check_overlap(tensors: Arrays) -> None:
    infos = {label: describe(label, it, 0, 1) for label, it in tensors.items() if not it.is_meta}
    plan = Plan(None, (), written=dict.fromkeys(infos))
    Overlaps(plan, infos).check([tensors[label].data_ptr() for label in infos])


def _check_history(label: str, tensor: Tensor) -> None:
    base = tensor if tensor._base is None else tensor._base
    if torch.is_grad_enabled() and base.is_leaf and base.requires_grad:
        raise ValueError(
            f"{label} is a leaf that requires grad, or a view of one, so it cannot be written"
        )
