"""TIR's scalar operations, on words.

A float is held as its bits, a narrow integer extended to 32 bits, and a 64-bit one as a `Pair`.
"""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from tvm import tirx

from ..spec import ITEMSIZE
from .vulkan_pairs import Pair, choose
from .vulkan_words import Code, Word

Value = Any
"""A `Word` or a `Pair`, as its type decides."""

_WRAPPING = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.LShift: operator.lshift,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.And: operator.and_,
    tirx.Or: operator.or_,
}
_COMPARISONS = (tirx.EQ, tirx.NE, tirx.LT, tirx.LE, tirx.GT, tirx.GE)
BINARY = (*_WRAPPING, *_COMPARISONS, tirx.RShift, tirx.Div, tirx.Mod, tirx.Min, tirx.Max)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000
_HALVES = ((0, 2), (16, 2))


def literal(code: Code, value: Any, dtype: str) -> Value:
    if dtype.startswith("float"):  # TVM would print only seven digits, and no NaN
        with np.errstate(over="ignore"):
            value = int(np.array(value, dtype).view(f"u{ITEMSIZE[dtype]}"))
    if ITEMSIZE[dtype] == 8:
        return Pair(code.constant(value), code.constant(value >> 32))
    return code.constant(value, "bool" if dtype == "bool" else "uint32")


def binary(node: Any, a: Value, b: Value, dtype: str) -> Value:
    """`dtype` is that of the operands."""
    signed = dtype.startswith("int")
    if dtype == "float32":
        # Drivers may assume that no value differs from itself, which is how TVM tests for NaN.
        if node is tirx.NE and a is b:
            return is_nan(a)
        return a.code.apply(node, [a, b], dtype, "bool" if node in _COMPARISONS else dtype)
    if "float" in dtype:
        raise NotImplementedError(f"the vulkan target does no arithmetic in {dtype}")
    if node in _WRAPPING:
        return _wrap(_WRAPPING[node](a, b), dtype)
    if node is tirx.RShift:
        return a.shift_signed(b) if signed else a >> b
    if node in (tirx.EQ, tirx.NE):
        return a.equals(b) if node is tirx.EQ else ~a.equals(b)
    if node in _COMPARISONS:
        less = a.less(b, signed) if node in (tirx.LT, tirx.GE) else b.less(a, signed)
        return less if node in (tirx.LT, tirx.GT) else ~less
    if isinstance(a, Word):
        kind = "int32" if signed else "uint32"
        return a.code.apply(node, [a, b], kind, kind)
    if node in (tirx.Div, tirx.Mod):
        return a.divide(b, signed)[node is tirx.Mod]
    return choose(a.less(b, signed), *((a, b) if node is tirx.Min else (b, a)))


def invert(value: Value, dtype: str) -> Value:
    return _wrap(~value, dtype)


def select(condition: Word, then: Value, otherwise: Value) -> Value:
    if isinstance(then, Pair):
        return choose(condition, then, otherwise)
    return condition.select(then, otherwise)


def is_nan(bits: Word) -> Word:
    return bits.code.constant(_INFINITY).less(bits & _MAGNITUDE)


def cast(value: Value, source: str, dtype: str, packs_to_even: bool) -> Value:
    """`packs_to_even` says that the adapter's own conversion to float16 rounds correctly."""
    code = value.code
    if source == dtype:
        return value
    if source == "bool":
        return select(value, literal(code, 1, dtype), literal(code, 0, dtype))
    if dtype == "bool":
        return binary(tirx.NE, value, literal(code, 0, source), source)
    if source == "float16":
        return cast(_from_half(value), "float32", dtype, packs_to_even)
    if dtype == "float16":
        single = cast(value, source, "float32", packs_to_even)
        return _packed_half(single) if packs_to_even else _rounded_half(single)
    if "float32" in (source, dtype):
        if 8 in (ITEMSIZE[source], ITEMSIZE[dtype]):
            raise NotImplementedError(f"the vulkan target does not convert {source} to {dtype}")
        return _wrap(code.apply(tirx.Cast, [value], _register(source), _register(dtype)), dtype)
    if isinstance(value, Pair):
        return value if ITEMSIZE[dtype] == 8 else _wrap(value.low, dtype)
    if ITEMSIZE[dtype] == 8:
        return Pair(value, value.shift_signed(31) if source.startswith("int") else code.constant(0))
    widens = source.startswith("uint") and ITEMSIZE[source] < ITEMSIZE[dtype]
    return value if widens else _wrap(value, dtype)


def to_pieces(values: Sequence[Value], dtype: str, size: int) -> list[Word]:
    """The bytes of `values` as they lie in memory, `size` in each word."""
    if ITEMSIZE[dtype] == 8:
        return _regroup([word for pair in values for word in (pair.low, pair.high)], 4, size)
    if dtype == "bool":
        values = [value.select(1, 0) for value in values]
    elif dtype.startswith("int"):
        size_of = ITEMSIZE[dtype]
        values = [
            extract(*it.field) if it.field and it.field[2] == size_of else it & mask(size_of)
            for it in values
        ]
    return _regroup(values, ITEMSIZE[dtype], size)


def from_pieces(pieces: Sequence[Word], size: int, dtype: str) -> list[Value]:
    words = _regroup(pieces, size, min(ITEMSIZE[dtype], 4))
    if ITEMSIZE[dtype] == 8:
        return [Pair(*words[start : start + 2]) for start in range(0, len(words), 2)]
    if dtype == "bool":
        return [~word.equals(0) for word in words]
    return [_wrap(word, dtype) for word in words] if dtype.startswith("int") else words


def mask(size: int) -> int:
    return (1 << 8 * size) - 1


def extract(word: Word, shift: int, size: int) -> Word:
    """`size` bytes of `word`, from bit `shift`."""
    if size == 4:
        return word
    part = word >> shift if shift + 8 * size == 32 else word >> shift & mask(size)
    part.field = word, shift, size
    return part


def _regroup(words: Sequence[Word], held: int, wanted: int) -> list[Word]:
    if held == wanted:
        return list(words)
    if held > wanted:
        shifts = range(0, 8 * held, 8 * wanted)
        return [extract(word, shift, wanted) for word in words for shift in shifts]
    joined = [_join(low, high, held) for low, high in zip(words[::2], words[1::2], strict=True)]
    return _regroup(joined, 2 * held, wanted)


def _join(low: Word, high: Word, size: int) -> Word:
    if low.field and low.field[2] == size:
        word, shift, _ = low.field
        if high.field == (word, shift + 8 * size, size):
            return extract(word, shift, 2 * size)
    if low.rounded and high.rounded:
        return _pack_halves(low.rounded, high.rounded)
    return low | high << 8 * size


def _register(dtype: str) -> str:
    return dtype.rstrip("0123456789") + "32"


def _wrap(value: Value, dtype: str) -> Value:
    """Brings a narrow integer back into its range."""
    spare = 32 - 8 * ITEMSIZE[dtype]
    if spare <= 0 or dtype == "bool":
        return value
    if dtype.startswith("int"):
        extended = (value << spare).shift_signed(spare)
        if value.field and value.field[2] == ITEMSIZE[dtype]:
            extended.field = value.field
        return extended
    return value & mask(ITEMSIZE[dtype])


def _from_half(bits: Word) -> Word:
    word, shift = bits.field[:2] if bits.field and bits.field[1:] in _HALVES else (bits, 0)
    both, lane = bits.code.apply("unpack2x16float", [word], "uint32", "float32x2"), shift // 16
    return bits.code.named((both, lane), lambda: tirx.Shuffle([both.expr], [lane]), "float32")


def _packed_half(bits: Word) -> Word:
    half = _pack_halves(bits, bits) & 0xFFFF
    half.rounded = bits
    return half


def _pack_halves(low: Word, high: Word) -> Word:
    both = tirx.Shuffle([low.read_as("float32"), high.read_as("float32")], [0, 1])
    return low.code.let(tirx.call_pure_extern("uint32", "pack2x16float", both))


def _rounded_half(bits: Word) -> Word:
    """Vulkan lets `pack2x16float` truncate, and some adapters do."""
    magnitude, half = bits & _MAGNITUDE, literal(bits.code, 0.5, "float32")
    normal = magnitude + (0xFFF - (112 << 23)) + (magnitude >> 13 & 1) >> 13
    # Beside 0.5, a float32's last place is worth 2^-24: the adder rounds to float16's subnormals.
    subnormal = binary(tirx.Add, magnitude, half, "float32") - half
    finite = magnitude.less(113 << 23).select(subnormal, normal)
    rounded = magnitude.less(143 << 23).select(finite, is_nan(bits).select(0x7E00, 0x7C00))
    return rounded | bits >> 16 & 0x8000
