"""Machine code for a tile's gathers on x86, one vector of a source row at a time.

Neighbouring distances have the same slot or the next, so a vector of them lies within one vector
of the source row. One load and one permutation then replace a gather instruction, which is
several times slower. The keys' gather turns each square of vectors over in registers.
"""

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...te.builder import Expr, let
from ...te.scores_tiles import tiles_over
from .scores_vectors import Copy, transpose

PERMUTATIONS = {"x86-64-v4": "llvm.x86.avx512.permvar.si.512", "x86-64-v3": "llvm.x86.avx2.permd"}
_QUERIES_AHEAD = 2
_READ_INTO_ALL_DATA_CACHES = (0, 3, 1)


class Gather(Copy):
    """A nest `tile[0, ., .] = source[..., token, slots[step]]`, over patch, token and x."""

    def __init__(self, nest: tirx.For, lanes: int, arch: str) -> None:
        super().__init__(nest, lanes)
        self.permute = PERMUTATIONS[arch]

    def one_query(self) -> tirx.Stmt:
        """For a nest of one token, whose step falls as x rises."""
        lanes, zero, count = self.lanes, self.zero, tiles_over(self.loops[2].extent, self.lanes)
        row = self.at(self.block.iter_vars[1].var, zero, zero, zero)
        with IRBuilder() as builder, T.serial(zero, count) as number:
            x = (count - 1 - number) * lanes  # reads the source forward
            self.put([zero, row, x], self.permuted(zero, x, falling=True, ahead=_QUERIES_AHEAD))
        return self.wrap(builder.get(), slice(0, 1), slice(row, row + 1))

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
            for n, words in enumerate(transpose(square)):
                self.put([self.zero, x + n, token], words)
        return self.wrap(builder.get())

    def permuted(self, token: Expr, x: Expr, falling: bool, ahead: int) -> Expr:
        """The elements from x on, one in each 32-bit lane."""
        lanes, source, (*outer, slot) = self.lanes, self.load.source, self.load.indices
        lookup = slot.value if isinstance(slot, tirx.Cast) else slot
        step = self.at(lookup.indices[0], self.zero, token, x + (lanes - 1 if falling else 0))
        first = let(tirx.min(lookup.source[step].astype(self.zero.ty), source.shape[-1] - lanes))
        slots = self.vector(lookup.source, [step])
        order = let(slots - tirx.Broadcast(first.astype("int32"), lanes))
        if falling:
            order = tirx.Shuffle([order], list(reversed(range(lanes))))
        *matrix, row = (self.at(index, self.zero, token, x) for index in outer)
        # Rows are too short for the CPU to see the next coming. Outside the array this is harmless.
        later = tirx.address_of(source[(*matrix, row + ahead, first)])
        T.evaluate(tirx.call_intrin("void", "tirx.prefetch", later, *_READ_INTO_ALL_DATA_CACHES))
        words, window = f"int32x{lanes}", self.get([*matrix, row, first])
        return let(tirx.call_llvm_pure_intrin(words, self.permute, window.astype(words), order))
