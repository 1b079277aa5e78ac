"""Matrix products by groups of four warps (``wgmma``), for sm_90.

They run in the background, take their right operand straight from shared memory, and give 64 rows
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


class WarpgroupProducts:
    """Up to `batch` strips of a band are under way while an earlier one is stored."""

    def __init__(self, instructions: Instructions, knobs: Knobs) -> None:
        self.instructions, self.batch, self.width = instructions, knobs["batch"], knobs["strip"]
        self.threads, self.storage = instructions.threads, instructions.storage
        # After a broadcast the compiler knows that branches on this value never divide a warp.
        warp = keep(T.tvm_warp_shuffle(ALL_LANES, self.threads.warp, 0, WARP, WARP))
        self.group, self.rank = keep(warp >> 2), keep(warp & 3)
        self.window = keep(self.threads.address.window % (1 << 18) // 16)
        self.meanwhile: Callable[[], None] = lambda: None
        self.pending: deque[Callable[[], None]] = deque()

    def accumulate(self, block: Block, meanwhile: Callable[[], None]) -> None:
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
        self.leave_behind(block, self.c2p_squares(block, GROUP_ROWS, store=False))

    def positions(self, blocks: dict[str, Block], meanwhile: Callable[[], None]) -> None:
        """Writes p2c and c2p to shared memory, and reads c2p back along its diagonals.

        The next tile of keys is 64 distances on, so a group's 128 columns of c2p are 64 new ones
        and the 64 that were new last time.
        """
        self.meanwhile = meanwhile
        if "p2c" in blocks:
            self.p2c(blocks["p2c"])
        if "c2p" in blocks:
            squares = self.c2p_squares(blocks["c2p"], 0, store=True)
            self.threads.warp_barrier()
            self.instructions.emit(blocks["skew"])
            self.threads.warp_barrier()
            self.leave_behind(blocks["c2p"], squares)
        self.finish(0)

    def p2c(self, block: Block) -> None:
        """Every group takes all the keys, and its share of the band."""
        keys, band = (self.storage[load.source] for load in (block.term.a, block.term.b))
        target, threads = self.storage[block.target], self.threads
        first_key = threads.warp % GROUP_WARPS * SQUARE
        # Its own 64 rows at either end of the band, and its half of any between them.
        pieces = [(self.group * (band.rows - GROUP_ROWS), GROUP_ROWS)]
        if threads.warps == GROUP_WARPS:
            pieces.append((tirx.const(GROUP_ROWS), GROUP_ROWS))
        else:
            pieces.append((self.group * (GROUP_ROWS // 2) + GROUP_ROWS, GROUP_ROWS // 2))

        def store(row: Expr, whole: bool, sums: list[Expr]) -> None:
            for n in range(len(sums) // 8):
                across, words = (
                    row // SQUARE + self.rank + (n + 1 - GROUP_WARPS),
                    self.pack(sums, n),
                )
                inside = keep(across.astype("uint32")) < target.columns // SQUARE
                with when(whole or inside):
                    self.store(target, first_key, across, words)

        for first, rows in pieces:
            for strip in range(0, rows, self.width):
                then = partial(store, first + strip, rows < GROUP_ROWS)
                self.strip(keys, band, first + strip, min(rows, self.width), then)

    def c2p_squares(self, block: Block, first: int, store: bool) -> Squares:
        """The group's queries times 64 rows of the band, `first` rows past the group's own."""
        queries, band = (self.storage[load.source] for load in (block.term.a, block.term.b))
        squares: Squares = []

        def collect(sums: list[Expr]) -> None:
            for n in range(len(sums) // 8):
                across = len(squares) - self.rank
                squares.append(self.pack(sums, n))
                if store:
                    with T.If(across >= 0), T.Then():
                        self.store_c2p(block, across, squares[-1])

        for strip in range(first, first + GROUP_ROWS, self.width):
            self.strip(queries, band, self.group * GROUP_ROWS + strip, self.width, collect)
        self.finish(0)
        return squares

    def leave_behind(self, block: Block, squares: Squares) -> None:
        for n, square in enumerate(squares):
            with T.If(n <= self.rank), T.Then():
                self.store_c2p(block, GROUP_WARPS + n - self.rank, square)

    def store_c2p(self, block: Block, across: Expr, words: list[Expr]) -> None:
        self.store(self.storage[block.target], self.threads.warp * SQUARE, across, words)

    def pack(self, sums: list[Expr], square: int) -> list[Expr]:
        return [self.threads.pack(*sums[n : n + 2]) for n in range(8 * square, 8 * square + 8, 2)]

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

    def strip(
        self,
        left: Operand,
        band: Swizzled,
        row: Expr,
        width: int,
        then: Callable[[list[Expr]], None],
    ) -> None:
        sums = list_of(registers(width // 2, "float32"))
        self.start(sums, left, band, row, then=partial(then, sums))
        self.meanwhile()
        self.meanwhile = lambda: None
        self.finish(self.batch)

    def start(
        self,
        sums: list[Expr],
        left: Operand,
        right: Swizzled,
        row: Expr,
        add: bool = False,
        by_rows: bool = False,
        then: Callable[[], None] = lambda: None,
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
