"""The gradient kernel on every target, reached through autograd."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scores_reference import SCALE, assert_gradients
from torch import bfloat16, float16, float32, float64

from tvm_rope.reference import scores as reference
from tvm_rope.reference import values


def gradients(backend, grad, span, max_distance, wanted=(0, 1, 2)):
    """d_c2c, d_c2p and d_p2c, with None for those that are not wanted."""
    terms = [
        grad.new_zeros(*grad.shape[:-1], width).requires_grad_(number in wanted)
        for number, width in enumerate((grad.shape[-1], 2 * span, 2 * span))
    ]
    backend.ops.disentangled_scores(*terms, scale=SCALE, max_distance=max_distance).backward(grad)
    assert [term.grad is not None for term in terms] == [n in wanted for n in range(3)]
    return [term.grad for term in terms]


def check(backend, grad, span, max_distance, wanted=(0, 1, 2)):
    results = gradients(backend, grad, span, max_distance, wanted)
    assert_gradients(results, grad, 2 * span, max_distance)


@pytest.mark.parametrize("dtype", [float16, bfloat16, float32, float64], ids=str)
def test_every_type(backend, dtype):
    backend.require(dtype)
    check(backend, backend.randn(2, 3, 136, 136, dtype=dtype), 16, 64)


@pytest.mark.parametrize(
    ("length", "span", "max_distance"),
    [
        (1, 1, None),
        (63, 1, None),
        (65, 32, 18),
        (383, 256, 512),
        (704, 256, 512),
        (704, 8, 2000),
        (640, 300, None),
    ],
)
def test_one_and_many_windows_and_groups(backend, length, span, max_distance):
    check(backend, backend.randn(2, length, length, dtype=float16), span, max_distance)


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 2), (1, 2)], ids=str)
def test_only_what_is_needed(backend, wanted):
    check(backend, backend.randn(1, 600, 600), 16, 40, wanted)


def test_strided_and_broadcast_gradients(backend):
    grad = backend.randn(2, 3, 40, 40)
    for view in (grad.mT, grad[0, 0, 0, 0].expand(grad.shape), grad.transpose(0, 1)):
        check(backend, view, 8, None)


def test_more_matrices_than_a_grid_axis_holds(backend):
    check(backend, backend.randn(65_537, 2, 2), 2, None)


def test_the_same_bits_on_every_call(backend):
    grad = backend.randn(4, 256, 256)
    first, second = (gradients(backend, grad, 16, 64) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_nan_and_infinity_reach_only_their_own_sums(backend):
    grad = backend.randn(1, 72, 72, dtype=float16)
    grad[0, 0, 71], grad[0, 71, 70], grad[0, 30, 0] = torch.nan, torch.inf, -torch.inf
    expected = reference.gradients(grad, 32, SCALE, 40)
    for result, wanted in zip(gradients(backend, grad, 16, 40), expected, strict=True):
        special = ~np.isfinite(wanted)
        assert np.isfinite(values(result)[~special]).all()
        np.testing.assert_array_equal(values(result)[special], wanted[special])


def test_empty_input(backend):
    results = gradients(backend, backend.randn(0, 8, 8), 5, None)
    assert [result.shape for result in results] == [(0, 8, 8), (0, 8, 10), (0, 8, 10)]


@settings(max_examples=25)
@given(st.integers(1, 150), st.integers(4, 160), st.none() | st.integers(2, 150), st.integers(0, 9))
def test_random_shapes(backend, length, span, beyond, seed):
    grad = backend.randn(1 + seed % 2, length, length, seed=seed)
    check(backend, grad, span, beyond and span // 2 + beyond)
