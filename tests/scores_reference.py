"""The disentangled scores from their formula, in float64, sharing no code with the library."""

import functools
from fractions import Fraction

import torch


def slot(distance, span, max_distance):
    """The ceiling of the logarithm is found by comparing exact powers."""
    bucket, middle = abs(distance), span // 2
    if max_distance is not None and bucket > middle:
        reached, step = Fraction(bucket, middle) ** (middle - 1), Fraction(max_distance - 1, middle)
        low, high = 0, span
        while low < high:
            power = (low + high) // 2
            low, high = (low, power) if step**power >= reached else (power + 1, high)
        bucket = middle + low
    return min(max(span + (bucket if distance > 0 else -bucket), 0), 2 * span - 1)


@functools.lru_cache(maxsize=16)
def slot_matrix(length, span, max_distance):
    by_distance = torch.tensor([slot(d, span, max_distance) for d in range(-length, length)])
    tokens = torch.arange(length)
    return by_distance[tokens[:, None] - tokens[None, :] + length]


def scores(c2c, c2p, p2c, scale, max_distance):
    """Differentiable, and on the CPU wherever the arguments are."""
    total, tokens = c2c.cpu().double(), torch.arange(c2c.shape[-1])
    for term, owner in ((c2p, tokens[:, None]), (p2c, tokens[None, :])):
        if term is not None:
            slots = slot_matrix(len(tokens), term.shape[-1] // 2, max_distance)
            total = total + term.cpu().double()[..., owner, slots]
    return total * scale


def gradients(grad, width, scale, max_distance):
    """d_c2c, d_c2p and d_p2c, by PyTorch's own differentiation of `scores`."""
    shapes = (grad.shape, *[(*grad.shape[:-1], width)] * 2)
    inputs = [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    return torch.autograd.grad(scores(*inputs, scale, max_distance), inputs, grad.cpu().double())


def assert_rounded_once(actual, expected, magnitude):
    """Allows one rounding to the result's type, after sums whose terms total `magnitude`."""
    stored = torch.finfo(actual.dtype)
    summed = torch.finfo(torch.promote_types(actual.dtype, torch.float32))
    allowed = stored.eps / 2 * expected.abs().clamp(min=stored.tiny) + 4 * summed.eps * magnitude
    assert actual.shape == expected.shape
    error = (actual.detach().cpu().double() - expected).abs()
    assert (error <= allowed).all(), f"off by up to {error.max():.3g}"


def assert_scores(actual, c2c, c2p, p2c, scale, max_distance):
    terms = [None if term is None else term.detach() for term in (c2c, c2p, p2c)]
    sizes = [None if term is None else term.abs() for term in terms]
    assert actual.dtype == c2c.dtype
    assert_rounded_once(
        actual, scores(*terms, scale, max_distance), scores(*sizes, abs(scale), max_distance)
    )


def assert_gradients(actual, grad, width, scale, max_distance):
    """Entries of `actual` that are None are not compared."""
    expected = gradients(grad, width, scale, max_distance)
    magnitudes = gradients(grad.abs(), width, abs(scale), max_distance)
    for result, wanted, magnitude in zip(actual, expected, magnitudes, strict=True):
        if result is not None:
            assert result.dtype == grad.dtype
            assert_rounded_once(result, wanted, magnitude)
