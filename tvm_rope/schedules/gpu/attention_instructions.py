"""Turns tile blocks into warp instructions, by their form and by where their tiles live.

No formula is written here: a block's own expression is evaluated at the rows and columns that each
thread holds, and a sum of products is read for its operands and given to the tensor cores.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var
from tvm.tirx.script import builder as T

from ..attention_blocks import Block, find, is_call, keep, map_loads, registers, substitute
from .attention_storage import (
    PATCH,
    WARP,
    Flags,
    Fragment,
    PackedFragment,
    Place,
    Shared,
    Threads,
    Uniform,
    list_of,
    ptx,
)

MMA_ROWS = MMA_DEPTH = 16
ALL_LANES = tirx.const(0xFFFFFFFF, "uint32")


class Instructions:
    def __init__(
        self, threads: Threads, storage: Mapping[Buffer, Any], warp_rows: int, batch: int
    ) -> None:
        self.threads, self.storage, self.warp_rows, self.batch = threads, storage, warp_rows, batch

    def emit(self, block: Block) -> None:
        target = self.storage[block.target]
        if isinstance(target, Flags):
            self.vote(block, target)
        elif isinstance(target, Uniform):
            self.count(block, target)
        elif block.step is None:
            self.elementwise(block, block.value, target)
        elif len(block.axes) == 1:
            self.reduce_rows(block, target)
        elif isinstance(target, Shared):
            self.band_product(block, target)
        else:
            self.accumulate_product(block, target)

    def evaluate(
        self, expr: Expr, values: Mapping[Var, Expr | int], place: Place = Place(0)
    ) -> Expr:
        def read(load: ir.TensorLoad) -> Expr:
            tile = self.storage.get(load.source)
            return load if tile is None else tile.read(place, list(load.indices))

        def approximate(call: ir.Call) -> Expr:
            if not is_call(call, "tirx.exp2"):
                return call
            power = registers(1, "float32")[0]
            ptx("ex2.approx.ftz.f32", power, call.args[0])
            return power

        return tvm_ffi.structural_map(
            substitute(expr, values), [(ir.TensorLoad, read), (ir.Call, approximate)]
        )

    def coordinates(self, place: Place) -> tuple[Expr, Expr]:
        warp, lane = self.threads.warp, self.threads.lane
        row = warp * self.warp_rows + place.row * PATCH + lane // 4
        return row, place.column // 2 * PATCH + lane % 4 * 2 + place.column % 2

    def value_at(self, expr: Expr, axes: tuple[Var, ...], place: Place) -> Expr:
        return self.evaluate(expr, dict(zip(axes, self.coordinates(place), strict=False)), place)

    def elementwise(self, block: Block, expr: Expr, target: Fragment | Shared) -> None:
        rows = range(self.warp_rows // PATCH)
        if isinstance(target, PackedFragment) and isinstance(expr, ir.TensorLoad):
            self.load_fragment(
                self.storage[expr.source], target, self.threads.warp * self.warp_rows
            )
        elif isinstance(target, PackedFragment | Shared):
            for patch, row in product(range(block.shape[1] // PATCH), rows):
                places = [Place(row, 2 * patch + n) for n in range(2)]
                low, high = (self.value_at(expr, block.axes, place) for place in places)
                if isinstance(target, Shared):
                    target.write_word(*self.coordinates(places[0]), self.threads.pack(low, high))
                else:
                    self.threads.pack(low, high, into=target.word(row, patch))
        else:
            for column, row in product(range(target.columns), rows):
                target.write(
                    Place(row, column), self.value_at(expr, block.axes, Place(row, column))
                )

    def reduce_rows(self, block: Block, target: Fragment) -> None:
        """Each lane combines its own columns, and two exchanges join the four lanes of a row."""
        axes = (*block.axes, block.step)
        if block.start is not None:
            self.elementwise(block, block.start, target)
        partial = registers(target.rows, "float32")
        for column, row in product(range(block.depth // 4), range(target.rows)):
            term = self.value_at(block.term, axes, Place(row, column))
            T.buffer_store(partial, block.combine(partial[row], term) if column else term, [row])
        for distance, row in product((1, 2), range(target.rows)):
            other = keep(T.tvm_warp_shuffle_xor(ALL_LANES, partial[row], distance, WARP, WARP))
            T.buffer_store(partial, block.combine(partial[row], other), [row])
        for row in range(target.rows):
            target.write(Place(row), block.combine(target.read(Place(row)), partial[row]))

    def vote(self, block: Block, target: Flags) -> None:
        lane = self.threads.lane
        flags = [
            keep(self.evaluate(block.value, {block.axes[0]: word * WARP + lane}))
            for word in range(target.count)
        ]
        for word, flag in enumerate(flags):
            T.buffer_store(target.words, T.cuda.ballot_sync(ALL_LANES, flag), [word])

    def count(self, block: Block, target: Uniform) -> None:
        flags = self.storage[block.term.source]
        counts = (tirx.popcount(flags.words[word]).astype("int32") for word in range(flags.count))
        T.buffer_store(target.value, sum(counts, block.start), [0])

    def load_fragment(self, source: Shared, target: PackedFragment, first_row: Expr) -> None:
        for row, patch in product(range(0, target.rows, 2), range(0, source.columns // PATCH, 2)):
            words = self.load_square(source, first_row + row * PATCH, patch * PATCH)
            for n, word in enumerate(words):
                into = target.word(row + n % 2, patch + n // 2)
                T.buffer_store(into.source, word, list(into.indices))

    def load_square(
        self, source: Shared, row: Expr | int, column: int, transposed: bool = False
    ) -> list[Expr]:
        """The four patches of a 16 x 16 square, down first and then across."""
        lane = self.threads.lane
        return self.threads.load_patches(
            source.offset(row + lane % 16, column + lane // 16 * PATCH), transposed
        )

    def load_strip(self, source: Shared, row: Expr | int, column: int) -> list[Expr]:
        """Four patches side by side."""
        lane = self.threads.lane
        return self.threads.load_patches(
            source.offset(row + lane % PATCH, column + lane // PATCH * PATCH)
        )

    def mma(self, sums: list[Expr], left: list[Expr], right: list[Expr]) -> None:
        half = self.threads.half
        ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32", *sums, *left, *right, *sums)

    @staticmethod
    def left_operand(source: Fragment, tile: int, step: int) -> list[Expr]:
        return [source.word(2 * tile + n % 2, 2 * step + n // 2) for n in range(4)]

    def accumulate_product(self, block: Block, target: Fragment) -> None:
        """Registers += registers x shared memory."""
        left, right = (self.storage[load.source] for load in (block.term.a, block.term.b))
        if block.start is not None:
            self.elementwise(block, block.start, target)
        tiles, patches = range(target.rows // 2), block.shape[1] // PATCH

        def multiply(operands: list[list[Expr]], patch: int, words: list[Expr]) -> None:
            for tile in tiles:
                sums = [target.read(Place(2 * tile + n // 2, 2 * patch + n % 2)) for n in range(4)]
                self.mma(sums, operands[tile], words)

        if block.term.b.indices[0].same_as(block.step):
            for step in range(block.depth // MMA_DEPTH):
                operands = [self.left_operand(left, tile, step) for tile in tiles]
                for patch in range(0, patches, 2):
                    words = self.load_square(
                        right, step * MMA_DEPTH, patch * PATCH, transposed=True
                    )
                    multiply(operands, patch, words[:2])
                    multiply(operands, patch + 1, words[2:])
            return
        for step, patch in product(range(0, block.depth // MMA_DEPTH, 2), range(patches)):
            words = self.load_strip(right, patch * PATCH, step * MMA_DEPTH)
            for n in range(2):
                operands = [self.left_operand(left, tile, step + n) for tile in tiles]
                multiply(operands, patch, words[2 * n : 2 * n + 2])

    def band_product(self, block: Block, target: Shared) -> None:
        """Shared memory = rows x band, where each 16 rows meet their own stretch of the band.

        A warp loads each strip of the band once for all its rows. If the rows are too few to go
        round, warps also divide the columns.
        """
        threads, (rows, columns) = self.threads, block.shape
        left, band = (self.storage[load.source] for load in (block.term.a, block.term.b))
        warp_rows = next(
            height
            for height in (self.warp_rows, MMA_ROWS)
            if columns * rows // height % (threads.warps * PATCH) == 0
        )
        row_warps = rows // warp_rows
        width = columns * row_warps // threads.warps
        first_row = threads.warp % row_warps * warp_rows
        first_column = threads.warp // row_warps * width
        if isinstance(left, Shared):
            source, left = left, PackedFragment(threads, (warp_rows * threads.warps, block.depth))
            self.load_fragment(source, left, first_row)

        starts = [
            substitute(
                block.term.b.indices[0],
                dict(zip(block.axes, (first_row + row, first_column), strict=True)),
            )
            for row in range(0, warp_rows, MMA_ROWS)
        ]
        leads = [int(threads.simplify(start - starts[0])) for start in starts]
        strips = range(min(leads), max(leads) + width, PATCH)
        batches = [strips[n : n + self.batch] for n in range(0, len(strips), self.batch)]

        def load(batch: range) -> dict[int, list[Expr]]:
            return {
                strip: [
                    word
                    for channel in range(0, block.depth, 4 * PATCH)
                    for word in self.load_strip(band, starts[0] + strip, channel)
                ]
                for strip in batch
            }

        def multiply(loaded: dict[int, list[Expr]]) -> dict[tuple[int, int], list[Expr]]:
            sums = {}
            for strip, (tile, lead) in product(loaded, enumerate(leads)):
                if 0 <= strip - lead < width:
                    sums[strip, tile] = [keep(block.start) for _ in range(4)]
            for step, (strip, tile) in product(range(block.depth // MMA_DEPTH), sums):
                self.mma(
                    sums[strip, tile],
                    self.left_operand(left, tile, step),
                    loaded[strip][2 * step : 2 * step + 2],
                )
            return sums

        def store(sums: dict[tuple[int, int], list[Expr]]) -> None:
            for ((strip, tile), values), half in product(sums.items(), range(2)):
                row = first_row + tile * MMA_ROWS + half * PATCH + threads.lane // 4
                column = first_column + strip - leads[tile] + threads.lane % 4 * 2
                target.write_word(row, column, threads.pack(*values[2 * half : 2 * half + 2]))

        # The assembler never moves a load above a store to shared memory, so load one batch ahead.
        loaded, finished = load(batches[0]), {}
        for following in [*batches[1:], range(0)]:
            sums, loaded = multiply(loaded), load(following)
            store(finished)
            finished = sums
        store(finished)

    def pieces(self, block: Block, rows: int) -> list[dict[Var, Expr]]:
        """This thread's share of the first `rows` rows, as the starts of 16-byte pieces."""
        across, thread = block.shape[1] // PATCH, self.threads.thread
        return [
            dict(zip(block.axes, (first + thread // across, thread % across * PATCH), strict=True))
            for first in range(0, rows, self.threads.count // across)
        ]

    def prepare_fetch(self, block: Block, rows: int, whole_pieces: bool) -> Callable[[Expr], None]:
        """Looks up the rows that a copy needs. The function returned starts it, if told `wanted`."""
        target, value, live = self.storage[block.target], block.value, tirx.const(True)
        if isinstance(value, tirx.Select):
            live, value = value.condition, value.true_value
        load = find(value, ir.TensorLoad)[-1]
        pieces = self.pieces(block, rows)
        source_rows = [
            keep(substitute(load.indices[-2], piece).astype("uint32")) for piece in pieces
        ]

        def start(wanted: Expr) -> None:
            *outer, _, column = (substitute(index, pieces[0]) for index in load.indices)
            pointer = _row_pointers(load.source, outer, column)
            for piece, row in zip(pieces, source_rows, strict=True):
                offset = target.offset(*piece.values())
                needed = tirx.And(wanted, self.evaluate(live, piece))
                if whole_pieces:
                    size = tirx.Select(needed, 16, 0).astype("uint32")
                    ptx(
                        "cp.async.cg.shared.global",
                        self.threads.address(offset),
                        pointer(row),
                        16,
                        size,
                    )
                    continue
                with T.serial(0, PATCH) as n:
                    bits = tirx.reinterpret(
                        "uint16", load.source[(*outer, row.astype("int64"), column + n)]
                    )
                    bits = tirx.Select(needed, bits, tirx.const(0, "uint16"))
                    T.buffer_store(self.threads.shared, bits, [offset + n])

        return start

    def write_back(self, block: Block) -> None:
        """Copies a shared tile, which is already rounded, to an aligned output."""
        source = self.storage[find(block.value, ir.TensorLoad)[0].source]
        pieces = self.pieces(block, block.shape[0])
        *outer, _, column = (substitute(index, pieces[0]) for index in block.indices)
        pointer = _row_pointers(block.target, outer, column)
        for piece in pieces:
            words = list_of(registers(4, "uint32"))
            ptx("ld.shared.v4.b32", *words, self.threads.address(source.offset(*piece.values())))
            row = substitute(block.indices[-2], piece).astype("uint32")
            with T.If(substitute(block.guard, piece)), T.Then():
                ptx("st.global.v4.b32", pointer(row), *words)


def _row_pointers(array: Buffer, outer: list[Expr], column: Expr) -> Callable[[Expr], Expr]:
    """Addresses down one column of a 16-bit array, at two multiplications each."""
    first = keep(tirx.reinterpret("uint64", tirx.address_of(array[(*outer, 0, column)])))
    stride = keep((array.strides[-2] * 2).astype("uint64"))
    return lambda row: first + row.astype("uint64") * stride
