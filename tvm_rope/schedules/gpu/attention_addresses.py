"""Splits addresses in shared memory into a few registers per thread, and constants.

Left alone, the compilers work out each swizzled or skewed address anew in every iteration, which
takes more instructions than the softmax does.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tvm_ffi
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Expr, Var
from tvm.tirx.script import builder as T

from ..attention_blocks import keep, substitute

WARP = 32
ALL_LANES = tirx.const(0xFFFFFFFF, "uint32")
WINDOW_ALIGNMENT = 1024
_OPERATIONS = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.BitwiseXor: operator.xor,
}


class Addresses:
    """Turns offsets, in 16-bit numbers, into addresses in the shared memory at `window`."""

    def __init__(self, thread: Var, threads: int, window: Expr) -> None:
        self.thread, self.window = thread, window
        self.numbers = np.arange(threads)
        self.bases: list[tuple[Expr, np.ndarray]] | None = None
        self.invariants: list[tuple[Var, Expr]] = []

    @contextmanager
    def hoisted(self) -> Iterator[None]:
        """Computes the registers that the enclosed statements need, ahead of them."""
        self.bases, self.invariants = [], []
        with IRBuilder() as inner, T.prim_func():
            yield
        values = {var: self.pinned(value) for var, value in self.invariants}
        T.add_to_parent(substitute(inner.get().body, values))
        self.bases = None

    def pinned(self, value: Expr) -> Expr:
        """An exchange of a value with itself is one that no compiler sees through."""
        return keep(T.tvm_warp_shuffle(ALL_LANES, value, self.thread % WARP, WARP, WARP))

    def invariant(self, value: Expr) -> Expr:
        """A value that stays in a register throughout the enclosing `hoisted`, if there is one."""
        if self.bases is None:
            return keep(value)
        for var, known in self.invariants:
            if tvm_ffi.structural_equal(known, value):
                return var
        self.invariants.append((Var("invariant", value.ty.dtype), value))
        return self.invariants[-1][0]

    def __call__(self, offset: Expr) -> Expr:
        if self.bases is None:
            return self.window + _bytes(offset)
        own, rest = tirx.const(0), tirx.const(0)
        for term in _terms(offset):
            if self.per_thread(term) is None:
                rest += term
            else:
                own += term
        return self.from_base(own) + _bytes(rest)

    def from_base(self, own: Expr) -> Expr:
        assert self.bases is not None
        wanted = 2 * self.per_thread(own) + 0 * self.numbers
        for var, held in self.bases:
            if np.ptp(wanted - held) == 0:
                return var + _unsigned(wanted[0] - held[0])
        for var, held in self.bases:
            # Along a swizzled row, addresses differ by flipped bits.
            flips, shift = wanted % 128 ^ held % 128, wanted // 128 - held // 128
            if np.ptp(flips) == np.ptp(shift) == 0:
                return (var ^ _unsigned(flips[0])) + _unsigned(128 * shift[0])
        self.bases.append((self.invariant(self.window + _bytes(own)), wanted))
        return self.bases[-1][0]

    def per_thread(self, expr: Expr) -> Any:
        """The value in every thread, or None if it depends on more than the thread's number."""
        if isinstance(expr, tirx.IntImm):
            return expr.value
        if type(expr) not in _OPERATIONS:
            return self.numbers if expr.same_as(self.thread) else None
        a, b = self.per_thread(expr.a), self.per_thread(expr.b)
        return None if a is None or b is None else _OPERATIONS[type(expr)](a, b)


def _terms(expr: Expr) -> list[Expr]:
    return [*_terms(expr.a), *_terms(expr.b)] if isinstance(expr, tirx.Add) else [expr]


def _bytes(offset: Expr) -> Expr:
    return (offset * 2).astype("uint32")


def _unsigned(number: Any) -> Expr:
    return tirx.const(int(number) % 2**32, "uint32")
