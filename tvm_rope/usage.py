"""Which calls a model's config leads to: the few that are tuned, and the many that are exported."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from .config import DisentangledShape, RopeShape, model_shapes
from .frequencies import Frequencies
from .ops import Ops
from .plans import one_of
from .plans.attention import DTYPES as ATTENTION_DTYPES
from .spec import FLOATS
from .spec.attention import HEAD_DIMS
from .workloads import Inputs, RopeCall, ScoresCall, Workload

Axes = tuple[int, ...] | None
Dtypes = str | Sequence[str] | None
# Rows of whole vectors and ragged rows have kernels of their own on a GPU.
_LENGTHS = (64, 37)
_SMALL = (2, 3)


def tuned_calls(config: Any, dtype: Dtypes) -> list[Workload]:
    calls: list[Workload] = []
    for shape, name, axes in _layers(config, dtype):
        if isinstance(shape, DisentangledShape):
            calls.append(ScoresCall(shape, name))
            continue
        serving = RopeCall(shape, name, "thd", "table", "int64", inplace=True, axes=axes)
        calls += [_patched(shape, name, axes), serving, replace(serving, angles="frequencies")]
    return list(dict.fromkeys(calls))


@torch.inference_mode(False)  # type: ignore[untyped-decorator]
@torch.enable_grad()  # type: ignore[untyped-decorator]
def make_exported_calls(ops: Ops, config: Any, dtype: Dtypes) -> None:
    for shape, name, axes in _layers(config, dtype):
        if isinstance(shape, DisentangledShape):
            _call_disentangled(ops, shape, name)
            continue
        in_transformers = list(_transformers_calls(shape, name, axes))
        for call in (*in_transformers, *_direct_calls(shape, name, axes)):
            prepared = call.prepare(_SMALL, Inputs(learns=not call.inplace))
            _forward_and_back(prepared.run, ops, call in in_transformers)


def _layers(config: Any, dtype: Dtypes) -> Iterator[tuple[Any, str, Axes]]:
    given = [dtype] if dtype and not isinstance(dtype, list | tuple) else dtype
    for each in config if isinstance(config, list | tuple) else [config]:
        for shape in model_shapes(each):
            axes = None
            if isinstance(shape, RopeShape):
                axes = Frequencies.from_config(each, shape.layer_type).axes
            for chosen in given or [shape.dtype or "float32"]:
                name = str(chosen).removeprefix("torch.")
                if name not in FLOATS:
                    raise ValueError(f"dtype is {chosen!r}; expected {one_of(FLOATS)}")
                yield shape, name, axes


def _patched(shape: RopeShape, dtype: str, axes: Axes) -> RopeCall:
    """What `hf.patch` calls. With latent attention, transformers pulls the pairs apart first."""
    shape = replace(shape, style="neox") if shape.nope_first else shape
    norm = dtype if shape.qk_norm else None
    return RopeCall(shape, dtype, "bhsd", "frequencies", "int64", axes=axes, norm=norm)


def _transformers_calls(shape: RopeShape, dtype: str, axes: Axes) -> Iterator[RopeCall]:
    patched = _patched(shape, dtype, axes)
    yield patched
    yield RopeCall(shape, dtype, "bhsd", "cos and sin", "offset")
    if shape.style == "gptj" and shape.rotary_dim < shape.key_head_dim:  # GPT-J itself
        rotated_part = replace(shape, kv_heads=0, head_dim=shape.rotary_dim)
        yield RopeCall(rotated_part, dtype, "bshd", "cos and sin per pair", "offset")
    if shape.qk_norm:
        yield replace(patched, norm=None)
        yield replace(patched, norm="float32")  # as Gemma and mixed precision have it


def _direct_calls(shape: RopeShape, dtype: str, axes: Axes) -> Iterator[RopeCall]:
    norm = dtype if shape.qk_norm else None
    yield RopeCall(shape, dtype, "thd", "cache", "int64", inplace=True)
    for angles, inplace in itertools.product(("frequencies", "table"), (False, True)):
        packed = RopeCall(shape, dtype, "thd", angles, "int64", inplace, axes)
        for layout in ("thd", "bshd"):  # the layouts with a batch axis share their kernels
            yield replace(packed, layout=layout)
            yield replace(packed, layout=layout, positions="offset", axes=None)
        yield replace(packed, positions="int32")
        yield replace(packed, positions="cu_seqlens", axes=None)
        if shape.nope_first:
            whole_heads = replace(shape, kv_heads=0)
            yield replace(packed, shape=whole_heads)
            yield replace(packed, shape=replace(whole_heads, heads=1, head_dim=shape.rotary_dim))
        elif inplace:
            yield replace(packed, kv_cache=True, norm=norm)
        if norm:
            yield replace(packed, norm=norm)


def _call_disentangled(ops: Ops, shape: DisentangledShape, dtype: str) -> None:
    """Attention with gradients, or without a fused kernel, needs only the scores' kernels."""
    is_fused = dtype in ATTENTION_DTYPES.get(str(ops.target), ()) and shape.head_dim in HEAD_DIMS
    for length in _LENGTHS:
        scores = ScoresCall(shape, dtype).prepare((1, length), Inputs(learns=True))
        _forward_and_back(scores.run, ops)
    if is_fused:
        _call_attention(ops, shape, dtype)


def _call_attention(ops: Ops, shape: DisentangledShape, dtype: str) -> None:
    inputs, heads = Inputs(), (shape.heads, shape.head_dim)
    q, k, v = (inputs.random((*_SMALL, *heads), dtype).transpose(1, 2) for _ in range(3))
    pos_key, pos_query = (
        inputs.random((2 * shape.span, *heads), dtype).transpose(0, 1) if is_used else None
        for is_used in (shape.c2p, shape.p2c)
    )
    for mask in (None, *(torch.ones(_SMALL, dtype=kind) for kind in (torch.bool, torch.int64))):
        ops.disentangled_attention(
            q, k, v, pos_key, pos_query, scale=1.0, max_distance=shape.max_distance, mask=mask
        )


def _forward_and_back(run: Callable[[Any], Any], ops: Ops, eager: bool = False) -> None:
    """`eager` attention multiplies by the keys' transpose, and so returns a transposed gradient."""
    results = run(ops)
    results = results if isinstance(results, tuple) else [results]
    if learning := [it for it in results if it is not None and it.requires_grad]:
        gradients = [torch.zeros_like(it) for it in learning]
        torch.autograd.backward(learning, gradients, retain_graph=True)
        if eager:
            torch.autograd.backward(learning, [*gradients[:-1], gradients[-1].mT.contiguous().mT])
