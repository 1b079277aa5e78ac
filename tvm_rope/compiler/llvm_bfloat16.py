"""Rounds vectors to bfloat16 in fewer instructions than the definitions' integer arithmetic."""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..schedules.llvm import has_feature
from ..te.builder import Expr

_CONVERT = "llvm.x86.avx512bf16.cvtneps2bf16.512"
_CONVERT_TWO = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
_LANES = 16


def use_native_rounding(function: tirx.PrimFunc, arch: str) -> tirx.PrimFunc:
    converts = has_feature(arch, "avx512bf16")
    only_avx2 = has_feature(arch, "avx2") and not has_feature(arch, "avx512f")

    def replace(rounding: tirx.Cast) -> Expr:
        value = _rounded_value(rounding)
        if value is None:
            return rounding
        lanes = tvm.DataType(str(rounding.ty)).lanes
        if converts and lanes in (_LANES, 2 * _LANES):
            return _converted(value, rounding, lanes)
        return _in_half_words(value) if only_avx2 and lanes == _LANES else rounding

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Cast, replace)))


def _in_half_words(value: Expr) -> Expr:
    """One register holds the upper halves of all 16 numbers, and another the lower ones."""
    words, high = tirx.Var("words", "uint16x32"), tirx.Var("high", "uint16x16")
    # In this order no half word leaves its 128 bits, which costs AVX2 an instruction more.
    order = [*range(4), *range(8, 12), *range(4, 8), *range(12, 16)]
    low, upper = (tirx.Shuffle([words], [2 * it + half for it in order]) for half in (0, 1))

    def all_of(number: int) -> Expr:
        return tirx.Broadcast(tirx.const(number, "uint16"), _LANES)

    past_half = (low | high & all_of(1)) > all_of(0x8000)  # a tie counts if `high` is odd
    step = tirx.Select(past_half, all_of(0xFFFF), all_of(0))
    # A computed NaN is quiet, so it stays one unless the carry passes 0x7FFF or 0xFFFF.
    raised = tirx.call_llvm_pure_intrin("uint16x16", "llvm.ssub.sat", high, step)
    rounded = tirx.Shuffle([tirx.max(raised, high)], order)
    return tirx.Let(words, tirx.reinterpret("uint16x32", value), tirx.Let(high, upper, rounded))


def _converted(value: Expr, rounding: tirx.Cast, lanes: int) -> Expr:
    """AVX-512's instruction flushes subnormals, so a vector in which it leaves a zero is redone."""
    halves = [
        tirx.Shuffle([value], list(range(start, start + _LANES)))
        for start in reversed(range(0, lanes, _LANES))
    ]
    # TVM has no vector of bfloat16, and needs only the size here.
    call = tirx.call_llvm_pure_intrin(
        f"float16x{lanes}", _CONVERT if lanes == _LANES else _CONVERT_TWO, *halves
    )
    bits = tirx.Var("bits", rounding.ty)
    # With the last bit in the mask, LLVM would make this a slow comparison of floats.
    zeros = (bits & tirx.const(0x7FFE, "uint16")) == tirx.const(0, "uint16")
    any_zero = tirx.call_llvm_pure_intrin("bool", "llvm.vector.reduce.or", zeros)
    exact = tirx.if_then_else(any_zero, rounding, bits)
    return tirx.Let(bits, tirx.reinterpret(rounding.ty, call), exact)


def _rounded_value(cast: tirx.Cast) -> Any:
    """The float32 that `cast` rounds, if it is the expression that `te.numbers.narrow` writes."""
    if not str(cast.ty).startswith("uint16x") or not isinstance(cast.value, tirx.RShift):
        return None
    choice = cast.value.a
    if isinstance(choice, tirx.Select) and isinstance(choice.condition, tvm.ir.Call):
        return choice.condition.args[0] if choice.condition.op.name == "tirx.isnan" else None
    return None
