"""Matrix products by single warps (``mma.sync``), for sm_80 and later.

A block's sum of products is read for its operands, which are given to the tensor cores.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import product

from tvm.tirx import Expr

from ...spec import Knobs
from ..attention_blocks import Block, keep, substitute
from .attention_instructions import Instructions
from .attention_storage import PATCH, SQUARE, PackedFragment, Shared, Swizzled, ptx


class WarpProducts:
    """`batch` strips of a band are multiplied at a time."""

    def __init__(self, instructions: Instructions, knobs: Knobs) -> None:
        self.instructions, self.batch = instructions, knobs["batch"]
        self.threads, self.storage = instructions.threads, instructions.storage
        self.warp_rows = instructions.warp_rows

    def mma(self, sums: list[Expr], left: list[Expr], right: list[Expr]) -> None:
        half = self.threads.half
        ptx(f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32", *sums, *left, *right, *sums)

    def accumulate(self, block: Block, meanwhile: Callable[[], None]) -> None:
        """Registers += registers x shared memory."""
        meanwhile()
        target = self.storage[block.target]
        left, right = (self.storage[load.source] for load in (block.term.a, block.term.b))
        if block.start is not None:
            self.instructions.elementwise(block, block.start, target)
        tiles, patches = range(target.rows // 2), block.shape[1] // PATCH

        def multiply(operands: list[list[Expr]], patch: int, words: list[Expr]) -> None:
            for tile in tiles:
                self.mma(target.patch_pair(tile, patch), operands[tile], words)

        if block.term.b.indices[0].same_as(block.step):
            for step in range(block.depth // SQUARE):
                operands = [left.square(tile, step) for tile in tiles]
                for patch in range(0, patches, 2):
                    words = right.load_square(step * SQUARE, patch * PATCH, transposed=True)
                    multiply(operands, patch, words[:2])
                    multiply(operands, patch + 1, words[2:])
            return
        for step, patch in product(range(0, block.depth // SQUARE, 2), range(patches)):
            words = right.load_strip(patch * PATCH, step * SQUARE)
            for n in range(2):
                operands = [left.square(tile, step + n) for tile in tiles]
                multiply(operands, patch, words[2 * n : 2 * n + 2])

    def begin_c2p(self, block: Block) -> None:
        """Nothing is carried from one tile of keys to the next."""

    def positions(self, blocks: dict[str, Block], meanwhile: Callable[[], None]) -> None:
        """Writes p2c and c2p to shared memory, and reads c2p back along its diagonals."""
        meanwhile()
        for name in ("p2c", "c2p"):
            if name in blocks:
                self.band(blocks[name], self.storage[blocks[name].target])
        if "skew" in blocks:
            self.threads.warp_barrier()
            self.instructions.emit(blocks["skew"])

    def band(self, block: Block, target: Shared) -> None:
        """Shared memory = rows x band, where each 16 rows meet their own stretch of the band.

        A warp loads each strip of the band once for all its rows. If the rows are too few to go
        round, warps also divide the columns.
        """
        threads, (rows, columns) = self.threads, block.shape
        left, band = (self.storage[load.source] for load in (block.term.a, block.term.b))
        warp_rows = next(
            height
            for height in (self.warp_rows, SQUARE)
            if columns * rows // height % (threads.warps * PATCH) == 0
        )
        row_warps = rows // warp_rows
        width = columns * row_warps // threads.warps
        first_row = threads.warp % row_warps * warp_rows
        first_column = threads.warp // row_warps * width
        if isinstance(left, Swizzled):
            source, left = left, PackedFragment(threads, (warp_rows * threads.warps, block.depth))
            left.load(source, first_row)

        starts = [
            substitute(
                block.term.b.indices[0],
                dict(zip(block.axes, (first_row + row, first_column), strict=True)),
            )
            for row in range(0, warp_rows, SQUARE)
        ]
        leads = [int(threads.simplify(start - starts[0])) for start in starts]
        strips = range(min(leads), max(leads) + width, PATCH)
        batches = [strips[n : n + self.batch] for n in range(0, len(strips), self.batch)]

        def load(batch: range) -> dict[int, list[Expr]]:
            return {
                strip: [
                    word
                    for channel in range(0, block.depth, 4 * PATCH)
                    for word in band.load_strip(starts[0] + strip, channel)
                ]
                for strip in batch
            }

        def multiply(loaded: dict[int, list[Expr]]) -> dict[tuple[int, int], list[Expr]]:
            sums = {}
            for strip, (tile, lead) in product(loaded, enumerate(leads)):
                if 0 <= strip - lead < width:
                    sums[strip, tile] = [keep(block.start) for _ in range(4)]
            for step, (strip, tile) in product(range(block.depth // SQUARE), sums):
                self.mma(
                    sums[strip, tile],
                    left.square(tile, step),
                    loaded[strip][2 * step : 2 * step + 2],
                )
            return sums

        def store(sums: dict[tuple[int, int], list[Expr]]) -> None:
            for ((strip, tile), values), half in product(sums.items(), range(2)):
                row = first_row + tile * SQUARE + half * PATCH + threads.lane // 4
                column = first_column + strip - leads[tile] + threads.lane % 4 * 2
                target.write_word(row, column, threads.pack(*values[2 * half : 2 * half + 2]))

        # The assembler never moves a load above a store to shared memory, so load one batch ahead.
        loaded = load(batches[0])
        finished: dict[tuple[int, int], list[Expr]] = {}
        for following in [*batches[1:], range(0)]:
            sums, loaded = multiply(loaded), load(following)
            store(finished)
            finished = sums
        store(finished)
