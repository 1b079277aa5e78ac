"""64-bit integers as two words, with the operators of `Word`."""

from collections.abc import Sequence

from tvm import tirx

from .vulkan_words import ONES, Word


class Pair:
    def __init__(self, low: Word, high: Word) -> None:
        self.low, self.high, self.code = low, high, low.code

    @property
    def known(self) -> int | None:
        low, high = self.low.known, self.high.known
        return None if low is None or high is None else high << 32 | low

    def __add__(self, other: "Pair | int") -> "Pair":
        other = self._pair(other)
        low = self.low + other.low
        return Pair(low, self.high + other.high + low.less(other.low).select(1, 0))

    def __sub__(self, other: "Pair") -> "Pair":
        borrow = self.low.less(other.low).select(1, 0)
        return Pair(self.low - other.low, self.high - other.high - borrow)

    def __mul__(self, other: "Pair | int") -> "Pair":
        other = self._pair(other)
        if other.known is not None and other.known.bit_count() == 1:
            return self << other.known.bit_length() - 1
        crossed = self.low * other.high + self.high * other.low
        return Pair(self.low * other.low, _high_product(self.low, other.low) + crossed)

    def __and__(self, other: "Pair") -> "Pair":
        return Pair(self.low & other.low, self.high & other.high)

    def __or__(self, other: "Pair") -> "Pair":
        return Pair(self.low | other.low, self.high | other.high)

    def __xor__(self, other: "Pair") -> "Pair":
        return Pair(self.low ^ other.low, self.high ^ other.high)

    def __invert__(self) -> "Pair":
        return Pair(~self.low, ~self.high)

    def __lshift__(self, count: "Pair | int") -> "Pair":
        far, near = self._distance(count)
        low = self.low << near
        # In two steps, since a word cannot be shifted by 32.
        high = self.high << near | self.low >> 1 >> (near ^ 31)
        return Pair(far.select(0, low), far.select(low, high))

    def __rshift__(self, count: "Pair | int") -> "Pair":
        far, near = self._distance(count)
        high = self.high >> near
        low = self.low >> near | self.high << 1 << (near ^ 31)
        return Pair(far.select(high, low), far.select(0, high))

    def shift_signed(self, count: "Pair | int") -> "Pair":
        sign = self._sign()
        return (self ^ sign) >> count ^ sign

    def equals(self, other: "Pair | int") -> Word:
        other = self._pair(other)
        return self.low.equals(other.low) & self.high.equals(other.high)

    def less(self, other: "Pair", signed: bool = False) -> Word:
        tied = self.high.equals(other.high)
        return tied.select(self.low.less(other.low), self.high.less(other.high, signed))

    def divide(self, divisor: "Pair", signed: bool) -> tuple["Pair", "Pair"]:
        """The quotient, truncated, and the remainder."""
        if not signed:
            return self._divide_unsigned(divisor)
        own, other = self._sign(), divisor._sign()
        quotient, remainder = self._negate(own)._divide_unsigned(divisor._negate(other))
        return quotient._negate(own ^ other), remainder._negate(own)

    def _divide_unsigned(self, divisor: "Pair") -> tuple["Pair", "Pair"]:
        code, zero = self.code, self.code.constant(0)
        low = [
            code.apply(node, [self.low, divisor.low], "uint32", "uint32")
            for node in ((tirx.Div, tirx.Mod) if divisor.low.known != 0 else ())
        ] or [zero, zero]
        short = Pair(low[0], zero), Pair(low[1], zero)
        is_short = (self.high | divisor.high).equals(0)
        if is_short.known:
            return short
        state = [code.allocate(1) for _ in range(4)]

        def save(pairs: Sequence[Pair]) -> None:
            words = [word for pair in pairs for word in (pair.low, pair.high)]
            for variable, word in zip(state, words, strict=True):
                code.assign(variable, word)

        def restore() -> tuple[Pair, Pair]:
            words = [code.value_of(variable) for variable in state]
            return Pair(*words[:2]), Pair(*words[2:])

        save(short)
        with code.when(~is_short):
            # Long division: the quotient's bits move in as the dividend's move out.
            save([self, self._pair(0)])
            with code.loop(code.constant(64)):
                bits, rest = restore()
                doubled = rest << 1 | bits >> 63
                fits = ~doubled.less(divisor) | rest.high.less(0, signed=True)
                bits = bits << 1 | Pair(fits.select(1, 0), zero)
                save([bits, choose(fits, doubled - divisor, doubled)])
        return restore()

    def _sign(self) -> "Pair":
        """All ones if negative, else zero."""
        sign = self.high.less(0, signed=True).select(ONES, 0)
        return Pair(sign, sign)

    def _negate(self, sign: "Pair") -> "Pair":
        return self if sign.known == 0 else (self ^ sign) - sign

    def _distance(self, count: "Pair | int") -> tuple[Word, Word]:
        bits = self._pair(count).low
        return ~bits.less(32), bits & 31

    def _pair(self, value: "Pair | int") -> "Pair":
        if isinstance(value, Pair):
            return value
        return Pair(self.code.constant(value), self.code.constant(value >> 32))


def choose(condition: Word, then: Pair, otherwise: Pair) -> Pair:
    low = condition.select(then.low, otherwise.low)
    return Pair(low, condition.select(then.high, otherwise.high))


def _high_product(a: Word, b: Word) -> Word:
    """The upper word of a * b, from products of halves."""
    a0, a1, b0, b1 = a & 0xFFFF, a >> 16, b & 0xFFFF, b >> 16
    first = a1 * b0 + (a0 * b0 >> 16)
    second = a0 * b1 + (first & 0xFFFF)
    return a1 * b1 + (first >> 16) + (second >> 16)
