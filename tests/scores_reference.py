"""Random inputs for the disentangled scores, and comparisons with the float64 reference."""

import numpy as np
import torch

from tvm_rope.reference import scores as reference
from tvm_rope.reference import values

SCALE = 192**-0.5


def random_terms(backend, leading, length, span, dtype=torch.float32, seed=0):
    """c2c, c2p and p2c."""
    return [
        backend.randn(*leading, length, width, dtype=dtype, seed=3 * seed + number)
        for number, width in enumerate((length, 2 * span, 2 * span))
    ]


def assert_scores(actual, terms, max_distance, scale=SCALE):
    sizes = [None if term is None else np.abs(values(term)) for term in terms]
    assert actual.dtype == terms[0].dtype
    _assert_rounded_once(
        actual,
        reference.scores(*terms, scale, max_distance),
        reference.scores(*sizes, abs(scale), max_distance),
    )


def assert_gradients(actual, grad, width, max_distance, scale=SCALE):
    """Entries of `actual` that are None are not compared."""
    expected = reference.gradients(grad, width, scale, max_distance)
    magnitudes = reference.gradients(grad.abs(), width, abs(scale), max_distance)
    for result, wanted, magnitude in zip(actual, expected, magnitudes, strict=True):
        if result is not None:
            assert result.dtype == grad.dtype
            _assert_rounded_once(result, wanted, magnitude)


def _assert_rounded_once(actual, expected, magnitude):
    """Allows one rounding to the result's type, after sums whose terms total `magnitude`."""
    stored = torch.finfo(actual.dtype)
    summed = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    rounding = stored.eps / 2 * np.maximum(np.abs(expected), stored.tiny)
    assert actual.shape == expected.shape
    error = np.abs(values(actual) - expected)
    assert (error <= rounding + 4 * summed.eps * magnitude).all(), f"off by {error.max():.3g}"
