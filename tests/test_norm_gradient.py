"""The kernel that differentiates RoPE's norm stage, against PyTorch in float64."""

import pytest
import torch

from tvm_rope import Frequencies, RMSNorm, Table, reference

EPS = 1e-5


def norm_gradients(backend, inputs, upstream, layout="thd"):
    """With a table that does not turn, so that nothing is rounded between the two kernels."""
    inputs, count = [it.detach().requires_grad_() for it in inputs], len(upstream)
    q, k, q_weight, k_weight = inputs if count == 2 else (inputs[0], None, inputs[1], None)
    still = Table.packed(backend.tensor([[1.0, 0.0]]), out_of_range="clamp")
    results = backend.ops.rope(q, k, still, layout=layout, norm=RMSNorm(q_weight, k_weight, EPS))
    return torch.autograd.grad(results[:count], inputs, upstream)


def check(backend, sources, weight_dtype=None, layout="thd"):
    width, dtype = sources[0].shape[-1], sources[0].dtype
    weights = [
        backend.randn(width, dtype=weight_dtype or dtype, seed=i) for i in range(len(sources))
    ]
    upstream = [backend.randn(*it.shape, dtype=dtype, seed=9) for it in sources]
    found = norm_gradients(backend, [*sources, *weights], upstream, layout)
    for i, (source, weight) in enumerate(zip(sources, weights, strict=True)):
        x, w = (it.cpu().double().requires_grad_() for it in (source, weight))
        normed = x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * w
        by_x, by_weight = torch.autograd.grad(normed, (x, w), upstream[i].cpu().double())
        reference.assert_rounded(found[i], by_x.numpy(), scale=16)
        terms = source.numel() // width
        reference.assert_rounded(found[len(sources) + i], by_weight.numpy(), scale=terms**0.5)


@pytest.mark.parametrize(
    ("width", "dtype", "weight_dtype"),
    [
        (128, torch.bfloat16, None),
        (80, torch.float16, torch.float32),
        (7, torch.bfloat16, None),
        (100, torch.float32, None),
        (512, torch.float64, None),
    ],
    ids=str,
)
def test_views_of_a_fused_buffer(width, dtype, weight_dtype, backend):
    backend.require(dtype)
    for tokens in (1, 0, 77):
        qkv = backend.randn(tokens, 7, width, dtype=dtype)
        check(backend, [qkv[:, :3], qkv[:, 3:5]], weight_dtype)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
def test_layouts_without_k(layout, backend):
    check(backend, [backend.randn(3, 3, 3, 16)], layout=layout)


def test_a_last_stride_other_than_one(backend):
    check(backend, [backend.randn(5, 3, 32)[..., 1::2]])


def test_many_tokens(backend):
    check(backend, [backend.randn(65537, 3, 16)])


def test_no_heads_of_k(backend):
    check(backend, [backend.randn(5, 3, 16), backend.randn(5, 0, 16)])


def test_the_bits_do_not_depend_on_the_run_or_the_threads(backend):
    q, weight = backend.randn(3000, 3, 16).requires_grad_(), backend.randn(16).requires_grad_()
    frequencies, threads, found = Frequencies(16), torch.get_num_threads(), []
    try:
        for count in (1, 3, 3):
            torch.set_num_threads(count)
            result, _ = backend.ops.rope(q, None, frequencies, norm=RMSNorm(weight, None, EPS))
            found.append(torch.autograd.grad(result, (q, weight), q.detach()))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(found[1:], found[:2], rtol=0, atol=0)
