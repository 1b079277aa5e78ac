"""Keeps compiled writes into views at the right address.

PyTorch rebuilds a written view from its base, and up to 2.13 silently misplaces it if the base
starts inside its storage or the view's offset is symbolic. Such calls are rewritten to
`tvm_rope::write_views_`, which takes the bases and builds the views itself.
"""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .registry import LIBRARY, declare

_kernels: dict[str, Callable[..., Any]] = {}


def protect_views(operator: Any) -> None:
    """`operator` takes `(signature, integers, read, written)`."""
    _kernels[operator.name()] = operator.kernel
    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, _rewrite, lib=LIBRARY)


def _rewrite(mode: Any, operator: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
    from torch._higher_order_ops.auto_functionalize import get_base

    *others, written = arguments
    owners = [view if get_base(view) is None else get_base(view) for view in written]
    if all(map(_is_safe, written, owners)):
        return mode.__torch_dispatch__(operator, types, arguments, keywords)
    bases, geometry = {}, []
    for view, base in zip(written, owners, strict=True):
        bases[id(base)] = base
        geometry += [[*bases].index(id(base)), _distance(view, base), view.ndim]
        geometry += [*view.shape, *view.stride()]
    rewritten = (operator.name(), *others, [*bases.values()], geometry)
    return mode.__torch_dispatch__(torch.ops.tvm_rope.write_views_.default, types, rewritten, {})


def _is_safe(view: Tensor, base: Tensor) -> bool:
    start, offset = base.storage_offset(), view.storage_offset()
    return view is base or (type(start) is int and start == 0 and type(offset) is int)


def _distance(view: Tensor, base: Tensor) -> int:
    """In terms of the base's strides, which inductor evaluates rightly. The indices get fixed."""
    rest, distance = view.storage_offset() - base.storage_offset(), 0
    for stride in sorted((stride for stride in base.stride() if stride), reverse=True):
        step = int(rest // stride) * stride
        rest, distance = rest - step, distance + step
    return distance + int(rest)  # type: ignore[no-any-return]


def _write_views(
    name: str,
    signature: str,
    integers: list[int],
    read: list[Tensor],
    bases: list[Tensor],
    geometry: list[int],
) -> None:
    numbers, views = iter(geometry), []
    for index in numbers:
        base, (distance, rank) = bases[index], islice(numbers, 2)
        shape, strides = [*islice(numbers, rank)], [*islice(numbers, rank)]
        views.append(base.as_strided(shape, strides, base.storage_offset() + distance))
    _kernels[name](signature, integers, read, views)


declare(
    "write_views_",
    "(str name, str signature, SymInt[] integers, Tensor[] read, Tensor(a!)[] bases, "
    "SymInt[] geometry) -> ()",
    _write_views,
    lambda *_: None,
)
