"""Sine and cosine that stay accurate at any angle, from integer arithmetic and a polynomial.

A phase is a 64-bit fraction of a turn. Integer overflow discards whole turns exactly, which
no hardware sine does, and the same few instructions vectorise on every machine.
"""

import math

from tvm import tirx

from ..turns import fraction_of_turn
from .builder import Expr, let
from .numbers import u32


def u64(value: int) -> Expr:
    # TVM's literals are signed 64-bit integers.
    return tirx.const(value, "uint64") if value < 2**63 else ~tirx.const(~value % 2**64, "uint64")


def pick(index: Expr, options: list[Expr]) -> Expr:
    """options[index], or the last option for any other index."""
    result = options[-1]
    for position in reversed(range(len(options) - 1)):
        result = tirx.Select(index == position, options[position], result)
    return result


def cos_sin(phase: Expr, dtype: str) -> tuple[Expr, Expr]:
    bits, terms = (64, 9) if dtype == "float64" else (32, 5)
    unsigned = f"uint{bits}"

    def word(value: int) -> Expr:
        return tirx.const(value, unsigned)

    phase = let(phase if bits == 64 else (phase >> u64(32)).astype(unsigned))
    quadrant = let((phase + word(1 << (bits - 3))) >> word(bits - 2))
    remainder = (phase << word(2)).astype(f"int{bits}").astype(dtype)
    x = let(remainder * tirx.const(math.pi / 2 ** (bits + 1), dtype))  # within +-pi/4
    square = let(x * x)

    def taylor(first_power: int) -> Expr:
        total = None
        for n in reversed(range(terms)):
            term = tirx.const((-1) ** n / math.factorial(2 * n + first_power), dtype)
            total = term if total is None else total * square + term
        return total

    cos, sin = let(taylor(0)), let(x * taylor(1))
    odd = (quadrant & word(1)) == word(1)

    def signed(value: Expr, half_turns: Expr) -> Expr:
        sign = (half_turns & word(2)) << word(bits - 2)
        return tirx.reinterpret(dtype, tirx.reinterpret(unsigned, value) ^ sign)

    return (
        signed(tirx.Select(odd, sin, cos), quadrant + word(1)),
        signed(tirx.Select(odd, cos, sin), quadrant),
    )


def phase_of_radians(radians: Expr, source: str, dtype: str) -> Expr:
    """Reduces a finite float32 or float64 to a phase that is exact to `dtype`'s precision."""
    width, stored, bias = (64, 52, 1023) if source == "float64" else (32, 23, 127)
    bits = tirx.reinterpret(f"uint{width}", radians)

    def field(shift: int, count: int) -> Expr:
        unsigned = f"uint{width}"
        mask = tirx.const((1 << count) - 1, unsigned)
        return ((bits >> tirx.const(shift, unsigned)) & mask).astype("uint32")

    exponent = field(stored, width - 1 - stored).astype("int32") - bias
    # Subnormals get a leading one as well; they are far below the last bit of a phase.
    phase = _phase_of(field(stored - 23, 23) | u32(1 << 23), exponent - 23, bias, dtype)
    if stored > 23:
        phase = phase + _phase_of(field(0, stored - 23), exponent - stored, bias, dtype)
    # TVM pastes a named value into all its uses unless it reads memory, as `radians` does here.
    return let(tirx.Select(radians < tirx.const(0, source), ~phase + u64(1), phase))


def _phase_of(mantissa: Expr, exponent: Expr, largest: int, dtype: str) -> Expr:
    """mantissa * 2^exponent radians. Only the bits of 1 / 2pi just past `exponent` matter."""
    count = 3 if dtype == "float64" else 2
    smallest = -32 * count  # from here down, the window holds only zeros
    words = [u32(fraction_of_turn(1, start, 32)) for start in range(smallest, largest + 128, 32)]
    start = (tirx.max(exponent, smallest) - smallest).astype("uint32")
    first, shift = let(start >> u32(5)), let(start & u32(31))
    choices = (largest - 23 - smallest) // 32 + 1
    near = [let(pick(first, words[i : i + choices])) for i in range(count + 1)]
    window = [
        ((near[i] << shift) | ((near[i + 1] >> u32(1)) >> (u32(31) - shift))).astype("uint64")
        for i in range(count)
    ]
    mantissa = let(mantissa).astype("uint64")
    phase = mantissa * ((window[0] << u64(32)) | window[1])
    return phase + ((mantissa * window[2]) >> u64(32)) if count == 3 else phase
