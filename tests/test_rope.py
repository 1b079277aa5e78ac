"""RoPE's values on every target, with the inputs on which other kernels have gone wrong."""

import math

import numpy as np
import pytest
import torch

from tvm_rope import Angles, Frequencies, Grid, Positions, Table
from tvm_rope.reference import assert_rounded, values
from tvm_rope.reference.rope import rope as exact

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ROWS = 64


def table_for(backend, width, rows=ROWS):
    return Frequencies(width).table(rows, like=backend.tensor([0]))


def check(backend, q, k, angles, positions=0, inplace=False, **options):
    wanted = [exact(x, angles, positions, **options) for x in (q, k) if x is not None]
    results = backend.ops.rope(q, k, angles, positions, inplace=inplace, **options)
    for result, expected in zip(results, wanted, strict=False):
        assert_rounded(result, expected)
    return results


def unit_pairs(backend, tokens, width, dtype=torch.float32):
    """Heads whose neox pairs are all (1, 0), so that they turn into (cos, sin)."""
    return backend.tensor([[[1.0] * (width // 2) + [0.0] * (width // 2)]] * tokens, dtype)


@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_reference_is_complex_multiplication(style):
    x = np.random.default_rng(0).standard_normal((5, 2, 8))
    a, b = (x[..., :4], x[..., 4:]) if style == "neox" else (x[..., ::2], x[..., 1::2])
    z = (a + 1j * b) * np.exp(1j * np.arange(3, 8)[:, None, None] * 10.0 ** -np.arange(4))
    wanted = np.concatenate([z.real, z.imag], -1) if style == "neox" else z.view(float)
    np.testing.assert_allclose(exact(x, Frequencies(8), 3, style=style), wanted, atol=1e-14)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_views_of_a_fused_buffer(backend, dtype):
    backend.require(dtype)
    qkv = backend.randn(7, 48, 128, dtype=dtype)
    (q, k, v), before = qkv.split((32, 8, 8), 1), qkv.clone()
    results = check(backend, q, k, table_for(backend, 128), backend.tensor(range(9, 2, -1)), True)
    assert results[0] is q and results[1] is k
    assert torch.equal(v, before[:, 40:])


@pytest.mark.parametrize(
    ("head_dim", "width"), [(2, 2), (6, 6), (7, 4), (80, 20), (100, 100), (512, 64)]
)
def test_unusual_widths_copy_other_channels_bit_for_bit(backend, head_dim, width):
    q = backend.randn(3, 2, head_dim, dtype=torch.float16)
    q.view(torch.int16)[..., width::2] = 0x7C01  # a signalling NaN
    result, none = check(backend, q, None, table_for(backend, width), 5)
    assert none is None
    assert torch.equal(result.view(torch.int16)[..., width:], q.view(torch.int16)[..., width:])


def test_the_largest_head(backend):
    check(backend, backend.randn(2, 1, 4096), None, Frequencies(4096), 7)


@pytest.mark.parametrize("view", ["off by one", "last stride 2", "broadcast", "size 1"])
def test_awkward_views(backend, view):
    flat = backend.randn(4096)
    shape, strides, start = {
        "off by one": ((5, 4, 16), (64, 16, 1), 1),
        "last stride 2": ((5, 4, 16), (128, 32, 2), 0),
        "broadcast": ((5, 4, 16), (16, 0, 1), 0),
        "size 1": ((1, 4, 16), (12345, 16, 1), 0),
    }[view]
    k = backend.randn(shape[0], 2, 16)
    check(backend, flat.as_strided(shape, strides, start), k, table_for(backend, 16), 3)


@pytest.mark.parametrize("shape", [(0, 4, 16), (5, 0, 16)])
def test_empty_input_needs_no_kernel(backend, shape, monkeypatch):
    monkeypatch.setattr(backend.ops._executor, "kernel", None)
    q = backend.randn(*shape)
    results = backend.ops.rope(
        q, q.clone(), table_for(backend, 16), backend.tensor([0] * 5)[: len(q)]
    )
    assert [result.shape for result in results] == [shape, shape]


def test_k_without_heads(backend):
    check(backend, backend.randn(5, 4, 16), backend.randn(5, 0, 16), table_for(backend, 16))


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
def test_each_sample_of_one_token_has_its_own_position(backend, layout):
    q = backend.randn(*({"b": 2, "s": 1, "h": 4, "d": 16}[axis] for axis in layout))
    check(backend, q, None, table_for(backend, 16), backend.tensor([[3], [40]]), layout=layout)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("length", [127, 128, 203])
def test_long_sequences_whose_heads_lie_apart(backend, length, inplace):
    q, k = (backend.randn(2, heads, length, 20, seed=heads) for heads in (3, 1))
    ids = backend.tensor(np.random.default_rng(0).integers(0, ROWS, (2, length)))
    check(backend, q, k, table_for(backend, 16), ids, inplace, layout="bhsd")


def test_fresh_results_keep_the_order_in_memory(backend):
    q = backend.randn(2, 5, 4, 16).transpose(1, 2)
    ids = backend.tensor(range(5))
    assert (
        check(backend, q, None, table_for(backend, 16), ids, layout="bhsd")[0].stride()
        == q.stride()
    )


def test_out_may_be_the_input_itself(backend):
    q, k, table = backend.randn(5, 4, 16), backend.randn(5, 2, 16, seed=1), table_for(backend, 16)
    wanted = exact(q, table)
    backend.ops.rope(q, k, table, out=(q[:], k))
    assert_rounded(q, wanted)


@pytest.mark.parametrize("shape", [(1, 65537), (65537, 1)])
def test_more_tokens_or_sequences_than_a_grid_axis_holds(backend, shape):
    ids = backend.tensor(np.arange(65537).reshape(shape) % ROWS)
    check(backend, backend.randn(*shape, 4, 16), None, table_for(backend, 16), ids, layout="bshd")


def test_offsets_past_int32(backend):
    buffer = torch.empty(2**31 + 2**20, dtype=torch.float16, device=backend.device)
    q = buffer.as_strided((3, 2, 16), (2**30 + 2**10, 16, 1))  # touches three pages
    q.copy_(backend.randn(3, 2, 16))
    check(backend, q, None, table_for(backend, 16), inplace=True)


def test_neighbouring_positions_stay_apart_in_bfloat16(backend):
    x = unit_pairs(backend, 2, 2, torch.bfloat16)
    with torch.autocast(backend.device, torch.bfloat16):
        result = backend.ops.rope(x, None, Frequencies(2), backend.tensor([256, 257]))[0]
    np.testing.assert_allclose(
        values(result)[:, 0], [[-0.0398, -0.9992], [0.8193, -0.5734]], rtol=2**-8
    )


def test_yarn_scales_once(backend):
    yarn = {"rope_type": "yarn", "factor": 128, "original_max_position_embeddings": 64}
    frequencies, x = Frequencies(128, scaling=yarn), unit_pairs(backend, 1, 128)
    for angles in (frequencies, frequencies.table(1, like=x)):
        assert backend.ops.rope(x, None, angles)[0][0, 0, 0].item() == pytest.approx(
            1.4852, abs=1e-4
        )


def test_no_table_is_accurate_at_any_position(backend):
    ends = [0, 1, 131072, 2**20, 2**24 + 1, 2**31 - 1, -(2**31)]
    ids = backend.tensor([*ends, *np.random.default_rng(0).integers(2**31, size=500)])
    x, frequencies = unit_pairs(backend, len(ids), 128), Frequencies(128, 500000.0)
    result = backend.ops.rope(x, None, frequencies, ids)[0]
    assert np.abs(values(result) - exact(x, frequencies, ids)).max() < 3e-7


def test_positions_are_never_narrowed(backend):
    x, table = unit_pairs(backend, 1, 16), table_for(backend, 16, rows=7)
    wrapping = Table(table.cos, table.sin, 16, "wrap")
    for position in (2**32 + 1, -(2**40)):
        check(backend, x, None, wrapping, backend.tensor([position]))
        check(backend, x, None, wrapping, position)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_radians_of_any_size(backend, dtype):
    backend.require(dtype)
    sizes = np.geomspace(1e-30, torch.finfo(dtype).max / 2, 639) * np.resize([1, -1], 639)
    radians = backend.tensor([0, *sizes], dtype).view(80, 8)
    check(backend, unit_pairs(backend, 80, 16, dtype), None, Angles(radians, 16))
    radians[0, :2] = backend.tensor([math.inf, math.nan])
    result = backend.ops.rope(unit_pairs(backend, 80, 16, dtype), None, Angles(radians, 16))[0]
    assert result.isnan().nonzero()[:, 2].tolist() == [0, 1, 8, 9]


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_rounding_is_to_nearest_even_with_subnormals_and_nan(backend, dtype):
    """Multiplying (1, 0) by a table copies any float32 into the result, rounding it."""
    bits = np.random.default_rng(0).integers(2**32, size=(4096, 64), dtype=np.uint32)
    bits[::2] &= 0xFFFF9000  # ties
    bits[0, :6] = [0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7F7FFFFF, 0x00008001, 0x7F800000]
    if backend.target == "vulkan":  # whose float32 arithmetic may flush subnormals
        bits[(bits & 0x7F800000) == 0] = 0
    cos = backend.tensor(bits.view(np.float32))
    x = unit_pairs(backend, len(cos), 128, dtype)
    result = backend.ops.rope(x, None, Table(cos, torch.zeros_like(cos), 128))[0][:, 0, :64]
    torch.testing.assert_close(result, cos.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_nan_and_infinity_stay_in_their_pair(backend):
    q = backend.randn(2, 4, 16)
    q[0, 0, 1], q[1, 2, 11] = math.nan, math.inf
    result = check(backend, q, None, table_for(backend, 16), 1)[0]
    assert (~result.isfinite()).nonzero().tolist() == [[0, 0, 1], [0, 0, 9], [1, 2, 3], [1, 2, 11]]


@pytest.mark.parametrize("style", ["neox", "gptj"])
def test_adjoint_is_the_transpose_when_halves_differ(backend, style):
    table = Table(backend.randn(ROWS, 8, seed=1), backend.randn(ROWS, 8, seed=2), 8)
    x, g = backend.randn(5, 2, 12), backend.randn(5, 2, 12, seed=3)
    forward = backend.ops.rope(x, None, table, style=style, nope_first=True)[0]
    backward = backend.ops.rope(g, None, table, style=style, nope_first=True, adjoint=True)[0]
    assert (forward * g).sum().item() == pytest.approx((x * backward).sum().item(), rel=1e-5)


def test_packed_sequences_restart_and_may_be_empty(backend):
    q, table = backend.randn(9, 4, 16), table_for(backend, 16)
    starts, offsets = (
        backend.tensor([0, 0, 4, 4, 4, 9, 9]),
        backend.tensor([99, 10, 99, 99, 20, 99]),
    )
    packed = backend.ops.rope(q, None, table, Positions(offsets=offsets, cu_seqlens=starts))[0]
    assert_rounded(packed, exact(q, table, np.array([10, 11, 12, 13, 20, 21, 22, 23, 24])))


def test_a_grid_turns_each_half_as_a_head_of_its_own(backend):
    q, pair = backend.randn(6, 4, 32), (table_for(backend, 16), Frequencies(16, 50).table(3))
    pair = (pair[0], Table(backend.tensor(pair[1].cos), backend.tensor(pair[1].sin), 16))
    rows = Table(pair[0].cos, pair[0].sin, 16)
    result = backend.ops.rope(q, None, (rows, pair[1]), Grid(2, 3))[0]
    assert_rounded(result[..., :16], exact(q[..., :16], rows, np.array([0, 0, 0, 1, 1, 1])))
    assert_rounded(result[..., 16:], exact(q[..., 16:], pair[1], np.array([0, 1, 2, 0, 1, 2])))


def test_sizes_and_outer_strides_share_one_kernel(backend, monkeypatch):
    specs, kernel = set(), backend.ops._executor.kernel
    monkeypatch.setattr(
        backend.ops._executor, "kernel", lambda spec, *rest: specs.add(spec) or kernel(spec, *rest)
    )
    for batch, length, extra_heads in [(1, 1, 0), (3, 1, 0), (1, 19, 3), (2, 300, 1)]:
        q = backend.randn(batch, length, 4 + extra_heads, 16)[:, :, :4]
        ids = backend.tensor(np.arange(batch * length).reshape(length, batch)).T
        check(backend, q, None, table_for(backend, 16, 601), ids, layout="bshd")
    assert len([spec for spec in specs if spec.operator == "rope"]) == 1
