"""The disentangled scores on every target, against the float64 reference."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scores_reference import SCALE, assert_scores, random_terms
from torch import bfloat16, float16, float32, float64

import tvm_rope
from tvm_rope.reference import scores as reference
from tvm_rope.reference import values
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor

GUARD = 77.0


def run(backend, terms, max_distance, scale=SCALE, **options):
    return backend.ops.disentangled_scores(
        *terms, scale=scale, max_distance=max_distance, **options
    )


def check(backend, terms, max_distance):
    assert_scores(run(backend, terms, max_distance), terms, max_distance)


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, float64], ids=str)
@pytest.mark.parametrize(("length", "span", "max_distance"), [(136, 16, 64), (77, 24, None)])
def test_every_type(backend, dtype, length, span, max_distance):
    backend.require(dtype)
    check(backend, random_terms(backend, (2, 3), length, span, dtype), max_distance)


@pytest.mark.parametrize("length", [383, 512, 704])
def test_deberta_v3(backend, length):
    check(backend, random_terms(backend, (2,), length, 256, float16), 512)


@pytest.mark.parametrize(
    ("span", "max_distance"),
    [(1, None), (3, None), (77, None), (4, 4), (5, 9), (32, 18), (32, 40), (16, 1000)],
)
def test_small_odd_and_sparse_tables(backend, span, max_distance):
    check(backend, random_terms(backend, (2,), 77, span), max_distance)


@pytest.mark.parametrize("absent", [(1,), (2,), (1, 2)])
def test_position_terms_are_optional(backend, absent):
    terms = random_terms(backend, (2,), 72, 16)
    check(backend, [None if n in absent else term for n, term in enumerate(terms)], 40)


@pytest.mark.parametrize("leading", [(), (1,), (1, 1), (2, 1, 3), (2, 2, 1, 2)])
def test_any_leading_axes(backend, leading):
    check(backend, random_terms(backend, leading, 24, 8), None)


@pytest.mark.parametrize("length", [1, 8, 63, 64, 65])
@pytest.mark.parametrize("dtype", [float16, float32], ids=str)
def test_nothing_around_the_output_changes(backend, length, dtype):
    terms = random_terms(backend, (3,), length, 16, dtype)
    buffer = backend.tensor(np.full((5, length + 2, length + 16), GUARD), dtype)
    out = buffer[1:4, 1:-1, 8:-8]
    assert run(backend, terms, 40, out=out) is out
    assert_scores(out, terms, 40)
    out.fill_(GUARD)
    assert (buffer == GUARD).all()


@pytest.mark.parametrize("length", [65, 136])
def test_out_may_be_c2c(backend, length):
    terms = random_terms(backend, (3,), length, 16, float16)
    out = terms[0].clone()
    run(backend, [out, *terms[1:]], 40, out=out)
    assert torch.equal(out, run(backend, terms, 40))


def _in_a_wider_buffer(array, before):
    """Surrounded by NaN, so that using any neighbour shows."""
    buffer = array.new_full((*array.shape[:-1], array.shape[-1] + 16), torch.nan)
    return buffer.narrow(-1, before, array.shape[-1]).copy_(array)


VIEWS = {
    "sliced": lambda array: _in_a_wider_buffer(array, 8),
    "misaligned": lambda array: _in_a_wider_buffer(array, 1),
    "transposed": lambda array: array.mT.contiguous().mT,
    "heads outside batch": lambda array: array.transpose(0, 1).contiguous().transpose(0, 1),
    "tokens outside heads": lambda array: array.transpose(1, 2).contiguous().transpose(1, 2),
    "broadcast": lambda array: array[:1].expand(array.shape),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("which", [(0,), (1, 2), (2,)], ids=["c2c", "both", "p2c"])
def test_views_give_the_same_bits(backend, view, which):
    terms = random_terms(backend, (2, 3), 72, 16, float16)
    views = [VIEWS[view](term) if n in which else term for n, term in enumerate(terms)]
    before = [each.contiguous().clone() for each in views]
    result = run(backend, views, 40)
    assert result.is_contiguous()
    assert torch.equal(result, run(backend, before, 40))
    assert all(map(torch.equal, views, before))


def test_more_matrices_than_a_grid_axis_holds(backend):
    check(backend, random_terms(backend, (65_537,), 2, 2), None)


def test_offsets_past_int32(torch_device):
    """The buffer is 4 GiB of address space, of which a few pages are touched."""
    generator = torch.Generator().manual_seed(0)
    buffer = torch.empty(2**31 + 2**16, dtype=float16, device=torch_device)
    c2c, c2p, p2c, out = (
        buffer.as_strided((3, 24, 24), (2**30 + 8, 24, 1), 1024 * number) for number in range(4)
    )
    for term in (c2c, c2p, p2c):
        term.copy_(torch.randn(term.shape, generator=generator))
    tvm_rope.disentangled_scores(c2c, c2p, p2c, scale=SCALE, max_distance=None, out=out)
    assert_scores(out, [c2c, c2p, p2c], None)


@pytest.mark.parametrize(("leading", "length", "span"), [((0,), 8, 4), ((2,), 0, 4), ((2,), 0, 0)])
def test_empty_input(backend, leading, length, span):
    result = run(backend, random_terms(backend, leading, length, span), None)
    assert result.shape == (*leading, length, length)


def test_the_sum_does_not_overflow_float16(backend):
    terms = [backend.tensor(np.full((1, 32, 32), 30000), float16)] * 3
    assert (run(backend, terms, None) == 6496).all()  # 6495.2, to the nearest float16


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32], ids=str)
def test_nan_and_infinity_reach_only_their_own_scores(backend, dtype):
    terms = random_terms(backend, (2,), 72, 16, dtype)
    terms[0][0, 3, 70], terms[0][1, 71, 0] = torch.nan, -torch.inf
    terms[1][0, 40, 31], terms[1][1, 71, 31] = torch.inf, torch.inf
    terms[2][1, 50, 0], terms[2][0, 5, 16] = torch.nan, -torch.inf
    with np.errstate(invalid="ignore"):
        expected = reference.scores(*terms, SCALE, 40)
    actual = values(run(backend, terms, 40))
    special = ~np.isfinite(expected)
    assert np.isfinite(actual[~special]).all()
    np.testing.assert_array_equal(actual[special], expected[special])


@pytest.mark.parametrize("length", [72, 65])
def test_int8_rounds_to_even_and_saturates(backend, length):
    """Powers of two keep every step exact, so ties are common and nothing may differ."""
    terms = [(40 * it).clamp(-128, 127).char() for it in random_terms(backend, (2,), length, 16)]
    units = (0.5, 0.25, 2.0, 0.125)
    real = [values(term) * unit for term, unit in zip(terms, units, strict=False)]
    exact = reference.scores(*real, 0.25, 40) / units[3]
    assert (exact % 1 == 0.5).any() and exact.min() < -129 and exact.max() > 128
    result = run(backend, terms, 40, 0.25, int8_scales=units)
    assert result.dtype == torch.int8
    np.testing.assert_array_equal(values(result), np.rint(exact).clip(-128, 127))


def test_int8_with_one_term_and_any_scales(backend):
    c2c, _, p2c = [(30 * it).char() for it in random_terms(backend, (2,), 72, 16)]
    result = run(backend, [c2c, None, p2c], None, int8_scales=[0.031, None, 0.017, 0.003])
    exact = reference.scores(values(c2c) * 0.031, None, values(p2c) * 0.017, SCALE, None) / 0.003
    assert np.abs(values(result) - exact.clip(-128, 127)).max() <= 0.5 + 1e-4


def test_lengths_and_spans_share_kernels(backend):
    specs = set()

    def kernels(spec, target, arch):
        specs.add(spec)
        return cached_kernel(spec, target, arch)

    executor = Executor(backend.target, kernels)
    for length in (1, 2, 7, 8, 20, 64, 77, 130):
        for span, max_distance in ((8, None), (16, 64), (256, 512)):
            c2c, c2p, p2c = random_terms(backend, (2,), length, span, float16)
            arrays = {"c2c": c2c, "c2p": c2p, "p2c": p2c}
            executor.call("scores", (SCALE, max_distance, None), arrays)
    assert 1 <= sum(spec.operator == "scores" for spec in specs) <= 2


def test_numpy_arrays_with_negative_strides():
    generator = np.random.default_rng(0)
    terms = [generator.normal(size=(2, 40, width))[::-1, ::-1] for width in (40, 16, 16)]
    result = tvm_rope.disentangled_scores(*terms, scale=0.5, max_distance=20)
    assert isinstance(result, np.ndarray)
    np.testing.assert_allclose(result, reference.scores(*terms, 0.5, 20), rtol=0, atol=1e-15)


@settings(max_examples=40)
@given(
    length=st.integers(1, 150),
    span=st.integers(4, 48),
    beyond=st.none() | st.integers(2, 150),
    scale=st.floats(-2, 2, width=32).filter(lambda scale: abs(scale) > 1e-3),
    seed=st.integers(0, 99),
)
def test_random_shapes(backend, length, span, beyond, scale, seed):
    max_distance = beyond and span // 2 + beyond
    terms = random_terms(backend, (1 + seed % 3,), length, span, seed=seed)
    assert_scores(run(backend, terms, max_distance, scale), terms, max_distance, scale)
