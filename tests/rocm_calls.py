"""Calls that between them reach every stage of every operator that the rocm target has."""

import torch
from torch import bfloat16, float8_e4m3fn, float16, float32, float64, int8, int32, int64

from tvm_rope import Angles, Frequencies, Grid, KVCache, Positions, RMSNorm, Table

TOKENS = 24


def zeros(*shape, dtype=float32):
    return torch.zeros(shape, dtype=dtype)


def heads(dtype=bfloat16, width=128, lead=(TOKENS,), counts=(32, 8)):
    return [zeros(*lead, count, width, dtype=dtype) for count in counts]


def table(rotary_dim, width, dtype=float32, policy="raise"):
    return Table(zeros(64, width, dtype=dtype), zeros(64, width, dtype=dtype), rotary_dim, policy)


def ids(*shape, dtype=int64):
    return zeros(*shape, TOKENS, dtype=dtype)


def norm(dtype=bfloat16):
    return RMSNorm(zeros(128, dtype=dtype), zeros(128, dtype=dtype), 1e-6)


def kv_cache(dtype, *scales):
    caches = [zeros(4, 16, 8, 128, dtype=dtype) for _ in "kv"]
    return KVCache(*caches, heads()[1], torch.arange(TOKENS), *scales)


def scores(ops, dtype, length=128, terms=("c2p", "p2c"), grad=False, in_place=False, **options):
    c2c = zeros(2, 3, length, length, dtype=dtype).requires_grad_(grad)
    c2p, p2c = (
        zeros(2, 3, length, 64, dtype=dtype).requires_grad_(grad) if name in terms else None
        for name in ("c2p", "p2c")
    )
    out = ops.disentangled_scores(
        c2c, c2p, p2c, scale=0.125, max_distance=96, out=c2c if in_place else None, **options
    )
    if grad:
        out.backward(torch.zeros_like(out))


def norm_gradient(ops, dtype):
    q, k = (it.requires_grad_() for it in heads(dtype))
    weights = [zeros(128, dtype=dtype).requires_grad_() for _ in "qk"]
    results = ops.rope(q, k, Frequencies(128), norm=RMSNorm(*weights, 1e-6))
    torch.autograd.backward(results, [torch.zeros_like(it) for it in results])


ALIGNED = {
    "rope-frequencies": lambda ops: ops.rope(*heads(), Frequencies(128), 2**40 + 3, inplace=True),
    "rope-packed": lambda ops: ops.rope(
        *heads(float16), Table.packed(zeros(64, 128, dtype=float16)), ids(), inplace=True
    ),
    "rope-gptj-adjoint": lambda ops: ops.rope(
        *heads(float32),
        table(128, 128, policy="clamp"),
        ids(dtype=int32),
        style="gptj",
        adjoint=True,
    ),
    "rope-partial-sequences": lambda ops: ops.rope(
        *heads(width=192),
        table(64, 32, policy="wrap"),
        Positions(offsets=zeros(2, dtype=int32), cu_seqlens=torch.tensor([0, 5, TOKENS])),
        nope_first=True,
    ),
    "rope-radians": lambda ops: ops.rope(
        *heads(lead=(TOKENS, 2)), Angles(zeros(64, 1, 1, 64), 128), layout="sbhd"
    ),
    "rope-float64": lambda ops: ops.rope(
        *heads(float64), Frequencies(128), Positions(ids(), ids())
    ),
    "rope-axes": lambda ops: ops.rope(
        *(it.transpose(1, 2) for it in heads(lead=(2, TOKENS))),
        Frequencies(128),
        Positions(ids(3, 2), axes=[0] * 16 + [1] * 24 + [2] * 24),
        layout="bhsd",
    ),
    "rope-grid": lambda ops: ops.rope(
        *heads(float16, lead=(2, TOKENS)), (table(64, 32), table(64, 32)), Grid(4, 6), layout="bshd"
    ),
    "rope-norm-cache": lambda ops: ops.rope(
        *heads(), Frequencies(128), ids(), inplace=True, norm=norm(), kv_cache=kv_cache(bfloat16)
    ),
    "rope-odd-heads": lambda ops: ops.rope(*heads(float16, 64, counts=(9, 3)), Frequencies(64)),
    "rope-norm-few-heads": lambda ops: ops.rope(*heads(counts=(4, 2)), table(128, 64), norm=norm()),
    "scores-float16": lambda ops: scores(ops, float16),
    "scores-bfloat16-in-place": lambda ops: scores(ops, bfloat16, in_place=True),
    "scores-float32-one-term": lambda ops: scores(ops, float32, terms=["p2c"]),
}
"""All of their data can move 16 bytes at a time."""

OTHERS = {
    "rope-float8-cache": lambda ops: ops.rope(
        *heads(), table(128, 64), ids(), kv_cache=kv_cache(float8_e4m3fn, 0.5, torch.ones(1))
    ),
    "rope-odd-strided": lambda ops: ops.rope(heads(float16, 14)[0][..., ::2], None, Frequencies(4)),
    "rope-norm-gradient": lambda ops: norm_gradient(ops, bfloat16),
    "scores-int8": lambda ops: scores(ops, int8, int8_scales=(0.5, 0.25, 2.0, 4.0)),
    "scores-odd-float64": lambda ops: scores(ops, float64, length=65),
    "scores-gradient": lambda ops: scores(ops, bfloat16, grad=True),
}
