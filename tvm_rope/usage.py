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
from .plans.attention import DTYPES as ATTENTION_TARGETS
from .spec import FLOATS
from .workloads import Inputs, RopeCall, ScoresCall, Workload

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


def make_exported_calls(ops: Ops, config: Any, dtype: Dtypes) -> None:
    for shape, name, axes in _layers(config, dtype):
        if isinstance(shape, DisentangledShape):
            _call_disentangled(ops, shape, name)
            continue
        for call in _rope_calls(shape, name, axes):
            _forward_and_back(call.prepare(_SMALL, Inputs()).run, ops)
            if not call.inplace:
                _forward_and_back(call.prepare(_SMALL, Inputs(learns=True)).run, ops)


def _layers(config: Any, dtype: Dtypes) -> Iterator[tuple[Any, str, tuple[int, ...] | None]]:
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


def _patched(shape: RopeShape, dtype: str, axes: tuple[int, ...] | None) -> RopeCall:
    """What `hf.patch` calls. With latent attention, transformers pulls the pairs apart first."""
    shape = replace(shape, style="neox") if shape.nope_first else shape
    norm = dtype if shape.qk_norm else None
    return RopeCall(shape, dtype, "bshd", "frequencies", "int64", axes=axes, norm=norm)


def _rope_calls(shape: RopeShape, dtype: str, axes: tuple[int, ...] | None) -> Iterator[RopeCall]:
    patched = _patched(shape, dtype, axes)
    yield patched
    yield RopeCall(shape, dtype, "bhsd", "cos and sin", "offset")
    yield RopeCall(shape, dtype, "thd", "cache", "int64", inplace=True)
    if shape.qk_norm:
        yield replace(patched, norm=None)
        yield replace(patched, norm="float32")  # as Gemma and mixed precision have it
    for angles, inplace in itertools.product(("frequencies", "table"), (False, True)):
        packed = RopeCall(shape, dtype, "thd", angles, "int64", inplace, axes)
        for layout in ("thd", "bshd", "bhsd"):  # sbhd shares bshd's kernels
            yield replace(packed, layout=layout)
            yield replace(packed, layout=layout, positions="offset", axes=None)
        yield replace(packed, positions="int32")
        yield replace(packed, positions="cu_seqlens", axes=None)
        if shape.nope_first:
            whole_heads = replace(shape, kv_heads=0)
            yield replace(packed, shape=whole_heads)
            yield replace(packed, shape=replace(whole_heads, heads=1, head_dim=shape.rotary_dim))
        elif inplace:
            yield replace(packed, kv_cache=True, norm=patched.norm)
        if shape.qk_norm:
            yield replace(packed, norm=dtype)


def _call_disentangled(ops: Ops, shape: DisentangledShape, dtype: str) -> None:
    for batch, length, learns in itertools.product((1, 2), _LENGTHS, (False, True)):
        inputs = Inputs(learns=learns)
        _forward_and_back(ScoresCall(shape, dtype).prepare((batch, length), inputs).run, ops)
        if ops.target not in ATTENTION_TARGETS:
            continue
        for mask in (None, torch.ones(batch, length, dtype=torch.bool)):
            _call_attention(ops, shape, dtype, (batch, length), inputs, mask)
        _call_attention(ops, shape, dtype, (batch, length), inputs, mask.long())


def _call_attention(
    ops: Ops, shape: DisentangledShape, dtype: str, size: Sequence[int], inputs: Inputs, mask: Any
) -> None:
    heads = (shape.heads, shape.head_dim)
    q, k, v = (inputs.random((*size, *heads), dtype).transpose(1, 2) for _ in range(3))
    pos_key, pos_query = (
        inputs.random((2 * shape.span, *heads), dtype).transpose(0, 1) if is_used else None
        for is_used in (shape.c2p, shape.p2c)
    )
    options = {"scale": 1.0, "max_distance": shape.max_distance, "mask": mask}
    _forward_and_back(
        lambda ops: ops.disentangled_attention(q, k, v, pos_key, pos_query, **options), ops
    )


def _forward_and_back(run: Callable[[Any], Any], ops: Ops) -> None:
    with torch.inference_mode(False), torch.enable_grad():
        results = run(ops)
        results = results if isinstance(results, tuple) else [results]
        if learning := [it for it in results if it is not None and it.requires_grad]:
            torch.autograd.backward(learning, [torch.zeros_like(it) for it in learning])
