"""Angles as binary fractions of a turn, in which reducing an angle is dropping high bits."""

from collections.abc import Iterable

import numpy as np

_BITS = 1280
"""Enough bits of 1 / 2pi to reduce the largest float64."""


def _arctan_of_reciprocal(x: int, one: int) -> int:
    total, power, n = 0, one // x, 1
    while power:
        total += power // n if n % 4 == 1 else -(power // n)
        power, n = power // (x * x), n + 2
    return total


_ONE = 1 << (_BITS + 64)
_TWO_PI = 32 * _arctan_of_reciprocal(5, _ONE) - 8 * _arctan_of_reciprocal(239, _ONE)  # Machin
_TURNS_PER_RADIAN = (_ONE << _BITS) // _TWO_PI


def fraction_of_turn(radians: int, exponent: int, bits: int) -> int:
    """The first `bits` binary places of radians * 2^exponent / 2pi, rounded down."""
    return (radians * _TURNS_PER_RADIAN >> (_BITS - exponent - bits)) % (1 << bits)


def turns_per_position(frequencies: Iterable[float]) -> np.ndarray:
    """Each frequency, given in radians, as a 64-bit fraction of a turn."""
    ratios = (float(frequency).as_integer_ratio() for frequency in frequencies)
    return np.array(
        [fraction_of_turn(top, 1 - bottom.bit_length(), 64) for top, bottom in ratios], np.uint64
    )
