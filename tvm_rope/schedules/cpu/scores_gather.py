"""Machine code for a tile's gathers on x86, one vector of a source row at a time.

Neighbouring distances have the same slot or the next, so a vector of them lies within one vector
of the source row. One load and one permutation then replace a gather instruction, which is
several times slower. The keys' gather turns each square of vectors over in registers.
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...te.builder import Buffer, Expr, let, store
from ...te.scores_tiles import tiles_over

PERMUTATIONS = {"x86-64-v4": "llvm.x86.avx512.permvar.si.512", "x86-64-v3": "llvm.x86.avx2.permd"}
_QUERIES_AHEAD = 2


class Gather:
    """Takes over a nest `tile[0, ., .] = source[..., token, slots[step]]`, over patch, token, x."""

    def __init__(self, nest: tirx.For, arch: str, lanes: int) -> None:
        self.loops = [nest, nest.body, nest.body.body]
        self.realize = self.loops[-1].body
        self.block, self.arch, self.lanes = self.realize.block, arch, lanes
        self.tile, self.load = self.block.body.buffer, self.block.body.value
        self.zero = tirx.const(0, nest.loop_var.ty.dtype)
        self.bits = f"uint{tvm_ffi.dtype(self.load.ty.dtype).bits}x{lanes}"

    def one_query(self) -> tirx.Stmt:
        """For a nest of one token, whose step falls as x rises."""
        lanes, count = self.lanes, tiles_over(self.loops[2].extent, self.lanes)
        row = self.at(self.block.iter_vars[1].var, self.zero, self.zero)
        with IRBuilder() as builder, T.serial(self.zero, count) as number:
            x = (count - 1 - number) * lanes  # reads the source forward
            self.put(row, x, self.permuted(self.zero, x, falling=True, ahead=_QUERIES_AHEAD))
        return self.wrap(builder.get(), slice(row, row + 1))

    def all_keys(self) -> tirx.Stmt:
        """For a nest whose step rises with x, and whose tile is stored as [x, token]."""
        lanes, (tokens, others) = self.lanes, (loop.extent for loop in self.loops[1:])
        with (
            IRBuilder() as builder,
            T.serial(self.zero, tokens // lanes) as down,
            T.serial(self.zero, others // lanes) as across,
        ):
            token, x = down * lanes, across * lanes
            square = [self.permuted(token + n, x, falling=False, ahead=lanes) for n in range(lanes)]
            for n, words in enumerate(_transpose(square)):
                self.put(x + n, token, words)
        return self.wrap(builder.get(), slice(0, self.tile.shape[1]))

    def at(self, expr: Expr, token: Expr, x: Expr) -> Expr:
        """An expression of the block, at one iteration of its loops."""
        for names, values in (
            ([axis.var for axis in self.block.iter_vars], self.realize.iter_values),
            ([loop.loop_var for loop in self.loops], (self.zero, token, x)),
        ):
            known = dict(zip(names, values, strict=True))
            expr = tvm_ffi.structural_map(expr, (tirx.Var, lambda it, k=known: k.get(it, it)))
        return expr

    def permuted(self, token: Expr, x: Expr, falling: bool, ahead: int) -> Expr:
        """The elements from x on, one in each 32-bit lane. Prefetches for the token `ahead`."""
        lanes, source, (*outer, slot) = self.lanes, self.load.source, self.load.indices
        lookup = slot.value if isinstance(slot, tirx.Cast) else slot
        step = self.at(lookup.indices[0], token, x + (lanes - 1 if falling else 0))
        first = let(tirx.min(lookup.source[step].astype(self.zero.ty), source.shape[-1] - lanes))
        order = let(lookup.source[self.ramp(step)] - tirx.Broadcast(first.astype("int32"), lanes))
        if falling:
            order = tirx.Shuffle([order], list(reversed(range(lanes))))
        *matrix, row = (self.at(index, token, x) for index in outer)
        _prefetch(source, [*matrix, row + ahead, first])
        window = tirx.reinterpret(self.bits, source[(*matrix, row, self.ramp(first))])
        words, permute = f"int32x{lanes}", PERMUTATIONS[self.arch]
        return let(tirx.call_llvm_pure_intrin(words, permute, window.astype(words), order))

    def put(self, row: Expr, column: Expr, words: Expr) -> None:
        value = tirx.reinterpret(f"{self.load.ty.dtype}x{self.lanes}", words.astype(self.bits))
        store(self.tile, [self.zero, row, self.ramp(column)], value)

    def ramp(self, first: Expr) -> Expr:
        return tirx.Ramp(first, self.zero + 1, self.lanes)

    def wrap(self, body: tirx.Stmt, rows: slice) -> tirx.Stmt:
        """A block keeps the tile's row padding, which is an annotation on what it writes."""
        written, old = [self.tile[0:1, rows, 0 : self.tile.shape[2]]], self.block
        block = s_tir.SBlock([], [], written, old.name_hint, body, annotations=old.annotations)
        return s_tir.SBlockRealize([], True, block)


def _prefetch(array: Buffer, indices: Sequence[Expr]) -> None:
    """A hint, harmless outside the array. Rows are too short for the CPU to see it coming."""
    address = tirx.address_of(array[tuple(indices)])
    T.evaluate(tirx.call_intrin("void", "tirx.prefetch", address, 0, 3, 1))


def _transpose(rows: list[Expr]) -> list[Expr]:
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
