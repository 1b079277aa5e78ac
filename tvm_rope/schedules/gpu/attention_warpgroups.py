"""Matrix products by groups of four warps (``wgmma``), for sm_90.

They run in the background, take their operands straight from shared memory, and give 64 rows
the same stretch of a band. Each warp stores only the squares that its own sixteen rows will read.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import product

from tvm import tirx
from tvm.tirx import Expr
from tvm.tirx.script import builder as T

from ...spec import Knobs
from ...te.builder import when
from ..attention_blocks import Block, keep, registers
from .attention_instructions import Instructions
from .attention_storage import (
    ALL_LANES,
    PATCH,
    SQUARE,
    WARP,
    Fragment,
    Shared,
    Swizzled,
    list_of,
    ptx,
)

GROUP_WARPS = 4
GROUP_ROWS = GROUP_WARPS * SQUARE
_SWIZZLE_MODES = {64: 1, 32: 2}  # by the width of a panel
Operand = Fragment | Swizzled
Squares = list[list[Expr]]
Task = Callable[[], None]


def _nothing() -> None:
    pass


class WarpgroupProducts:
    """Up to `batch` strips of a band are under way while an earlier one is stored."""

    def __init__(self, instructions: Instructions, knobs: Knobs) -> None:
        self.instructions, self.batch = instructions, knobs["batch"]
        self.threads, self.storage = instructions.threads, instructions.storage
        # After a broadcast the compiler knows that branches on this value never divide a warp.
        warp = keep(T.tvm_warp_shuffle(ALL_LANES, self.threads.warp, 0, WARP, WARP))
        self.group, self.rank = keep(warp >> 2), keep(warp & 3)
        self.window = keep(self.threads.address.window % (1 << 18) // 16)
        self.pending: deque[Task] = deque()

    def accumulate(self, block: Block, meanwhile: Task) -> None:
        """Registers += registers x shared memory."""
        target = self.storage[block.target]
        left, right = (self.storage[load.source] for load in (block.term.a, block.term.b))
        sums = [it for n in range(block.shape[1] // PATCH) for it in target.patch_pair(0, n)]
        by_rows = block.term.b.indices[0].same_as(block.step)
        self.start(sums, left, right, tirx.const(0), block.start is None, by_rows)
        meanwhile()
        self.finish(0)

    def begin_c2p(self, block: Block) -> None:
        """Computes the part of c2p that the previous tile of keys would have left behind."""
        self.leave_behind(block, self.c2p(block, GROUP_ROWS))

    def positions(self, blocks: dict[str, Block], meanwhile: Task) -> None:
        """Writes p2c and c2p to shared memory, and reads c2p back along its diagonals.

        The next tile of keys is 64 distances on, so a group's 128 columns of c2p are 64 new ones
        and the 64 that were new last time.
        """
        if "p2c" in blocks:
            self.p2c(blocks["p2c"], meanwhile)
        if "c2p" in blocks:
            squares = self.c2p(blocks["c2p"], 0, _nothing if "p2c" in blocks else meanwhile)
            for n, square in enumerate(squares):
                with when(n >= self.rank):
                    self.store_c2p(blocks["c2p"], n - self.rank, square)
            self.threads.warp_barrier()
            self.instructions.emit(blocks["skew"])
            self.threads.warp_barrier()
            self.leave_behind(blocks["c2p"], squares)
        self.finish(0)

    def p2c(self, block: Block, meanwhile: Task) -> None:
        """Every group takes all the keys, and its share of the band."""
        keys, band = (self.storage[load.source] for load in (block.term.a, block.term.b))
        target, threads = self.storage[block.target], self.threads
        first_key = threads.warp % GROUP_WARPS * SQUARE
        # Its own 64 rows at either end of the band, and its half of any between them.
        strips = [(self.group * (band.rows - GROUP_ROWS), GROUP_ROWS)]
        if threads.warps == GROUP_WARPS:
            strips.append((tirx.const(GROUP_ROWS), GROUP_ROWS))
        else:
            strips.append((self.group * (GROUP_ROWS // 2) + GROUP_ROWS, GROUP_ROWS // 2))

        def store(row: Expr, sums: list[Expr]) -> None:
            squares = self.pack(sums)
            for n, words in enumerate(squares):
                across = row // SQUARE + self.rank + (n + 1 - GROUP_WARPS)
                inside = keep(across.astype("uint32")) < target.columns // SQUARE
                with when(len(squares) < GROUP_WARPS or inside):
                    self.store(target, first_key, across, words)

        for row, rows in strips:
            sums = list_of(registers(rows // 2, "float32"))
            self.start(sums, keys, band, row, then=partial(store, row, sums))
            if row is strips[0][0]:
                meanwhile()
            self.finish(self.batch)

    def c2p(self, block: Block, first: int, meanwhile: Task = _nothing) -> Squares:
        """The group's queries times 64 rows of the band, `first` rows past the group's own."""
        queries, band = (self.storage[load.source] for load in (block.term.a, block.term.b))
        sums = list_of(registers(GROUP_ROWS // 2, "float32"))
        self.start(sums, queries, band, self.group * GROUP_ROWS + first)
        meanwhile()
        self.finish(0)
        return self.pack(sums)

    def leave_behind(self, block: Block, squares: Squares) -> None:
        for n, square in enumerate(squares):
            with when(n <= self.rank):
                self.store_c2p(block, GROUP_WARPS + n - self.rank, square)

    def store_c2p(self, block: Block, across: Expr, words: list[Expr]) -> None:
        self.store(self.storage[block.target], self.threads.warp * SQUARE, across, words)

    def pack(self, sums: list[Expr]) -> Squares:
        words = [self.threads.pack(*sums[n : n + 2]) for n in range(0, len(sums), 2)]
        return [words[n : n + 4] for n in range(0, len(words), 4)]

    def store(self, target: Shared, row: Expr, across: Expr, words: list[Expr]) -> None:
        """Writes the square that is `across` squares along from column 0."""
        threads, zero = self.threads, tirx.const(0)
        first = target.offset(row + threads.lane % SQUARE, threads.lane // SQUARE * PATCH)
        step = int(threads.simplify(target.offset(zero, zero + SQUARE))) - target.start
        ptx(
            "stmatrix.sync.aligned.m8n8.x4.shared.b16",
            threads.address(first + across * step),
            *words,
        )

    def start(
        self,
        sums: list[Expr],
        left: Operand,
        right: Swizzled,
        row: Expr,
        add: bool = False,
        by_rows: bool = False,
        then: Task = _nothing,
    ) -> None:
        """Starts sums (+)= `left` x `right` from `row` on, which is transposed unless `by_rows`."""
        half, panel, describe = self.threads.half, right.panel, self.descriptors(right, row)
        depths = range(0, right.rows if by_rows else right.columns, SQUARE)
        if isinstance(left, Fragment):
            squares, flags = [left.square(0, depth // SQUARE) for depth in depths], [int(by_rows)]
        else:
            describe_left = self.descriptors(left, self.group * GROUP_ROWS % left.rows)
            squares, flags = [[describe_left(0, depth)] for depth in depths], [0, int(by_rows)]
        width = panel // 2 if by_rows else len(sums)
        ptx("wgmma.fence.sync.aligned")
        for (depth, square), part in product(
            zip(depths, squares, strict=True), range(len(sums) // width)
        ):
            ptx(
                f"wgmma.mma_async.sync.aligned.m64n{2 * width}k16.f32.{half}.{half}",
                *sums[part * width : (part + 1) * width],
                *square,
                describe(depth, part * panel) if by_rows else describe(0, depth),
                tirx.const(add or depth > 0),
                1,
                1,
                *flags,
            )
        ptx("wgmma.commit_group.sync.aligned")
        self.pending.append(then)

    def descriptors(self, tile: Swizzled, row: Expr) -> Callable[[int, int], Expr]:
        """Each holds an address and the step to the next eight rows, in units of 16 bytes."""
        first = keep(self.window + (tile.rows_start(row) // PATCH).astype("uint32"))
        layout = tirx.const(tile.columns | _SWIZZLE_MODES[tile.panel] << 30, "uint64") << 32

        def describe(down: int, across: int) -> Expr:
            panels, within = divmod(across, tile.panel)
            offset = down * tile.columns + panels * tile.panel * PATCH + within
            return (first + offset // PATCH).astype("uint64") | layout

        return describe

    def finish(self, leave: int) -> None:
        """Waits for all but the latest `leave` products, and does what follows each."""
        while len(self.pending) > leave:
            then = self.pending.popleft()
            ptx("wgmma.wait_group.sync.aligned", len(self.pending))
            then()
