"""The disentangled scores and their gradient, straight from the formula."""

import functools
from fractions import Fraction
from typing import Any

import numpy as np

from . import values


def slot(distance: int, span: int, max_distance: int | None) -> int:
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


def scores(c2c: Any, c2p: Any, p2c: Any, scale: float, max_distance: int | None) -> np.ndarray:
    total = values(c2c).astype(np.float64)
    queries, keys = np.indices((total.shape[-1],) * 2, sparse=True)
    for term, owners in ((c2p, queries), (p2c, keys)):
        if term is not None:
            slots = _slot_matrix(total.shape[-1], term.shape[-1] // 2, max_distance)
            total += values(term)[..., owners, slots]
    return total * scale


def gradients(grad: Any, width: int, scale: float, max_distance: int | None) -> list[np.ndarray]:
    """d_c2c, d_c2p and d_p2c."""
    d_c2c = values(grad) * scale
    length = d_c2c.shape[-1]
    slots, results = _slot_matrix(length, width // 2, max_distance), [d_c2c]
    for owners in np.indices((length, length), sparse=True):
        places = (owners * width + slots).ravel()
        sums = [np.bincount(places, it, length * width) for it in d_c2c.reshape(-1, length**2)]
        results.append(np.reshape(sums, (*d_c2c.shape[:-1], width)))
    return results


@functools.lru_cache(maxsize=8)
def _slot_matrix(length: int, span: int, max_distance: int | None) -> np.ndarray:
    by_distance = np.array([slot(d, span, max_distance) for d in range(-length, length)])
    queries, keys = np.indices((length, length), sparse=True)
    return by_distance[queries - keys + length]
