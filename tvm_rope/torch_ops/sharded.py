"""RoPE on DTensors: each rank rotates its own shard, at the positions that it has in the whole."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from ..plans import dense_strides
from ..plans.rope import LAYOUTS
from ..plans.rope_call import LABELS, RopeOptions
from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from .operator import Operator
from .tensors import as_tensors


class Cut(NamedTuple):
    """This rank's part of one axis."""

    mesh_dims: tuple[int, ...]
    start: int
    size: int
    whole: int
    broadcasts: bool = False
    """Whether an array that follows this axis may have a single entry instead."""


def rotate_shards(
    rope: Operator, executor: Executor, options: Options, arrays: Arrays, offset: int
) -> tuple[Tensor, ...]:
    fields: tuple[Any, ...] = options
    call, arrays, q = RopeOptions(*fields), as_tensors(arrays), arrays["q"]
    order = LAYOUTS.get(call.layout, ())
    heads: list[str] = [name for name in ("q", "k") if name in arrays]
    for name in heads:
        _check_heads(name, arrays[name], q, call.layout, order)
    tokens = _cut(q, order[-3])
    batch = Cut(*_cut(q, order[0])[:4], True) if len(order) == 4 else Cut((), 0, 1, 1)
    if call.grid is not None and tokens.mesh_dims:
        raise ValueError("q is sharded by sequence, which a Grid cannot be; shard batch or heads")

    local = {name: arrays[name].to_local() for name in heads}
    per_token = False
    for name, array in arrays.items():
        if name.endswith("_weight"):
            local[name] = _local_weight(name, array, arrays.get(name[0], q))
        elif name in rope.constants and array.ndim == 3:
            local[name], per_token = _local(name, array, q, {0: batch, 1: tokens}), True
        elif array.ndim and "ids" in arrays and name in ("ids", "offsets"):
            last = array.ndim - 1
            batched = last > (name == "ids" and call.axes is not None)
            cuts = {last - 1: batch, last: tokens} if batched else {last: tokens}
            local[name] = _local(name, array, q, cuts)
        elif name not in heads:
            by_batch = name == "offsets" and array.ndim == 1
            local[name] = _local(name, array, q, {0: batch} if by_batch else {})
    if tokens.mesh_dims and not per_token and "ids" not in local:
        offset = _skip_tokens(local, offset, tokens)

    results = rope(executor, options, local, offset)
    return tuple([_like(result, arrays[name]) for name, result in zip(heads, results, strict=True)])


def _check_heads(name: str, array: Any, q: DTensor, layout: str, order: tuple[int, ...]) -> None:
    if not isinstance(array, DTensor) or array.device_mesh != q.device_mesh:
        raise TypeError(f"{name} must be a DTensor, on the same mesh as the call's others")
    if array.ndim != len(order):
        raise ValueError(f"{name} has shape {list(array.shape)}, which is not layout {layout!r}")
    for placement in array.placements:
        by_token = type(placement) is Shard and placement.dim in order[:-2]
        if not (placement.is_replicate() or by_token or getattr(placement, "dim", -1) == order[-2]):
            raise ValueError(
                f"{name} has placement {placement!r}; expected it to be replicated, or sharded "
                "by batch, sequence or head"
            )
    if any(_cut(array, axis) != _cut(q, axis) for axis in order[:-2]):
        raise ValueError(
            f"{name} has shape {list(array.shape)} and placements {array.placements}; expected "
            f"the tokens of q, which has {list(q.shape)} and {q.placements}"
        )


def _cut(array: DTensor, axis: int) -> Cut:
    """Each mesh dimension in turn cuts what is left as `torch.chunk` does."""
    mesh, start, size = array.device_mesh, 0, array.shape[axis]
    dims = [dim for dim, placement in enumerate(array.placements) if placement.is_shard(axis)]
    for dim in dims:
        chunk = (size + mesh.size(dim) - 1) // mesh.size(dim)
        skipped = min(chunk * mesh.get_local_rank(dim), size)
        start, size = start + skipped, min(chunk, size - skipped)
    return Cut(tuple(dims), start, size, array.shape[axis])


def _local(name: str, array: Tensor, q: DTensor, cuts: Mapping[int, Cut]) -> Tensor:
    """This rank's part of a plain tensor, which holds the whole, or of a DTensor."""
    label, shape, done = LABELS.get(name, name), list(array.shape), []
    if isinstance(array, DTensor):
        done = [axis for axis in cuts if _cut(array, axis).mesh_dims]
        sharded = [it for it in array.placements if not it.is_replicate()]
        if (
            array.device_mesh != q.device_mesh
            or any(type(it) is not Shard or it.dim not in done for it in sharded)
            or any(_cut(array, axis)[:4] != cuts[axis][:4] for axis in done)
        ):
            raise ValueError(
                f"{label} has placements {array.placements}; expected it to be on q's mesh, and "
                f"replicated or sharded like the tokens of q, which has {q.placements}"
            )
        array = array.to_local()
    for axis, cut in cuts.items():
        if cut.mesh_dims and axis not in done and not (cut.broadcasts and shape[axis] == 1):
            if shape[axis] != cut.whole:
                raise ValueError(
                    f"{label} has shape {shape}; expected {cut.whole} on axis {axis}, as the whole "
                    "of q has"
                )
            array = array.narrow(axis, cut.start, cut.size)
    return array


def _local_weight(name: str, weight: Tensor, heads: DTensor) -> Tensor:
    """A weight is the same on every rank, and its gradient the sum over the shards of `heads`."""
    mesh = heads.device_mesh
    if not isinstance(weight, DTensor):
        weight = DTensor.from_local(weight, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if weight.device_mesh != mesh or not all(it.is_replicate() for it in weight.placements):
        raise ValueError(f"{name} has placements {weight.placements}; expected it to be replicated")
    summed = [Replicate() if it.is_replicate() else Partial() for it in heads.placements]
    return weight.to_local(grad_placements=summed)


def _skip_tokens(local: Arrays, offset: int, tokens: Cut) -> int:
    """Moves positions that count from a sequence's start past the tokens of earlier ranks."""
    skipped: Any = tokens.start
    if "cu_seqlens" in local:
        starts = local["cu_seqlens"] - tokens.start
        local["cu_seqlens"], skipped = starts.clamp(0, tokens.size), (-starts[:-1]).clamp(min=0)
    elif "offsets" not in local:
        return offset + tokens.start
    given = local.get("offsets")
    local["offsets"] = skipped + (offset if given is None else given)
    return 0


def _like(local: Tensor, whole: DTensor) -> DTensor:
    strides = dense_strides(whole.shape, whole.stride())
    return DTensor.from_local(
        local, whole.device_mesh, whole.placements, shape=whole.shape, stride=strides
    )
