"""Rewrites loops that copy elements into vector loads, shuffles and stores."""

from collections.abc import Sequence

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...te.builder import Buffer, Expr, let, store, substitute


class Copy:
    """A nest of loops around a block `target[...] = source[...]`."""

    def __init__(self, nest: tirx.For, lanes: int) -> None:
        self.loops, self.lanes = [nest], lanes
        while isinstance(self.loops[-1].body, tirx.For):
            self.loops.append(self.loops[-1].body)
        self.realize = self.loops[-1].body
        self.block = self.realize.block
        self.target, self.load = self.block.body.buffer, self.block.body.value
        self.zero = tirx.const(0, nest.loop_var.ty.dtype)
        self.bits = f"uint{tvm_ffi.dtype(self.load.ty.dtype).bits}x{lanes}"

    def transposed(self) -> tirx.Stmt:
        """For two loops, of whole vectors: the source runs along the first or the second, as
        does the target along the other.
        """
        outer, inner = (loop.extent // self.lanes for loop in self.loops)
        along_outer = self.block.body.indices[-1].same_as(self.block.iter_vars[0].var)
        with (
            IRBuilder() as builder,
            T.serial(self.zero, outer) as a,
            T.serial(self.zero, inner) as b,
        ):

            def indices(access: Expr, n: int, down: bool) -> list[Expr]:
                at = (a * self.lanes + n * down, b * self.lanes + n * (not down))
                return [self.at(index, *at) for index in access.indices]

            square = [let(self.get(indices(self.load, n, along_outer))) for n in range(self.lanes)]
            for n, vector in enumerate(transpose(square)):
                self.put(indices(self.block.body, n, not along_outer), vector)
        return self.wrap(builder.get())

    def at(self, expr: Expr, *iteration: Expr) -> Expr:
        """An expression of the block, at one iteration of its loops."""
        for names, values in (
            ([axis.var for axis in self.block.iter_vars], self.realize.iter_values),
            ([loop.loop_var for loop in self.loops], iteration),
        ):
            known = dict(zip(names, values, strict=True))
            expr = substitute(expr, known)
        return expr

    def vector(self, array: Buffer, indices: Sequence[Expr]) -> Expr:
        return array[self._ramp(indices)]

    def get(self, indices: Sequence[Expr]) -> Expr:
        return tirx.reinterpret(self.bits, self.vector(self.load.source, indices))

    def put(self, indices: Sequence[Expr], integers: Expr) -> None:
        value = tirx.reinterpret(f"{self.load.ty.dtype}x{self.lanes}", integers.astype(self.bits))
        store(self.target, self._ramp(indices), value)

    def wrap(self, body: tirx.Stmt, *start: slice) -> tirx.Stmt:
        """The new block. It writes all of the target, but for the ranges in `start`."""
        rest = [slice(0, extent) for extent in self.target.shape[len(start) :]]
        written, old = [self.target[(*start, *rest)]], self.block
        # The annotations hold the padding of the target's rows.
        block = s_tir.SBlock([], [], written, old.name_hint, body, annotations=old.annotations)
        return s_tir.SBlockRealize([], True, block)

    def _ramp(self, indices: Sequence[Expr]) -> tuple[Expr, ...]:
        return *indices[:-1], tirx.Ramp(indices[-1], self.zero + 1, self.lanes)


def transpose(rows: list[Expr]) -> list[Expr]:
    """Interleaving each row with the one half a square below, log2(n) times, transposes it."""
    lanes, half = len(rows), len(rows) // 2
    for _ in range(lanes.bit_length() - 1):
        rows = [
            let(
                tirx.Shuffle([upper, lower], [start + k // 2 + k % 2 * lanes for k in range(lanes)])
            )
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for start in (0, half)
        ]
    return rows
