"""Rounds vectors to bfloat16 with AVX-512's own instruction, a sixth of the integer arithmetic.

The instruction flushes subnormals to zero, so a vector in which it leaves any zero is redone.
"""

from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ..te.builder import Expr

_CONVERT = "llvm.x86.avx512bf16.cvtneps2bf16.512"
_CONVERT_TWO = "llvm.x86.avx512bf16.cvtne2ps2bf16.512"
_LANES = 16


def use_native_rounding(function: tirx.PrimFunc) -> tirx.PrimFunc:
    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.Cast, _replace)))


def _replace(rounding: tirx.Cast) -> Expr:
    value = _rounded_value(rounding)
    lanes = tvm.DataType(str(rounding.ty)).lanes
    if value is None or lanes not in (_LANES, 2 * _LANES):
        return rounding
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
