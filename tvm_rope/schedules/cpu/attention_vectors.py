"""Turns tile blocks into vector code for a CPU.

Vectors run along the queries, so the softmax needs no horizontal operation, and keys and values
are only ever broadcast. No formula is written here: each block's own expression is evaluated.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var
from tvm.tirx.script import builder as T

from ..attention_blocks import (
    Block,
    Lowering,
    assign,
    find,
    is_call,
    map_loads,
    shape_of,
    substitute,
)

# Matrices stored row by row. The others are stored column by column.
BY_ROWS = ("query_rows", "keys", "values", "key_band", "p2c", "result")
TRANSPOSING = ("queries", "query_band", "result")
LINE = 16  # float32 numbers in a cache line
RUN = 32  # terms summed on their own before they join the total, which keeps rounding errors down
Values = Mapping[Var, Expr | int]


def scratch(shape: tuple[int, ...], dtype: str = "float32") -> Buffer:
    return T.alloc_buffer(
        shape, dtype, align=4 * LINE, layout=None, annotations={"disable_lower_builtin": True}
    )


def exp2(x: Expr) -> Expr:
    """2^x to float32 accuracy, in operations that vectorise. NaN stays NaN.

    Below 2^-100 the result is zero, which keeps slow subnormals out of the products that follow.
    """
    x = T.Bind(x)
    x = T.Bind(tirx.Select(x < -100.0, -127.0, tirx.Select(x > 128.0, 128.0, x)))
    # Adding 1.5 * 2^23 rounds x, and leaves the integer in the low bits.
    whole = T.Bind(tirx.reinterpret("int32", x + 1.5 * 2**23) - 0x4B400000)
    fraction = T.Bind(x - whole.astype("float32"))
    series = tirx.const(math.log(2) ** 7 / math.factorial(7), "float32")
    for power in reversed(range(7)):
        series = series * fraction + math.log(2) ** power / math.factorial(power)
    return series * tirx.reinterpret("float32", (whole + 127) << 23)


class Vectors(Lowering):
    """A product keeps `vectors` x `rows` vectors of sums in registers."""

    def __init__(self, definition: tirx.PrimFunc, lanes: int, vectors: int, rows: int) -> None:
        super().__init__(definition)
        self.lanes, self.vectors, self.rows = lanes, vectors, rows
        self.by_columns = {tile for tile in self.tiles if tile.name not in BY_ROWS}

    def emit_tasks(self) -> None:
        with T.parallel(0, self.task_loop.extent) as task:
            self.bind(self.task_loop.loop_var, task)
            # Tiles of one name belong to different loops over the keys, so they share memory.
            named = {tile.name: tile for tile in self.tiles}
            memory = {name: self.allocate(tile) for name, tile in named.items()}
            self.memory = {tile: memory[tile.name] for tile in self.tiles}
            self.emit(self.task.body)

    def allocate(self, tile: Buffer) -> Buffer:
        *outer, inner = self.stored_order(tile, shape_of(tile))
        # An odd number of cache lines per row spreads a column over all sets of the cache.
        pitch = (-(-inner // LINE) | 1) * LINE
        return scratch((*outer, pitch), str(tile.dtype))

    def stored_order(self, tile: Buffer, axes: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return axes[::-1] if tile in self.by_columns else axes

    def element(self, tile: Buffer, indices: tuple[Expr, ...]) -> ir.TensorLoad:
        return self.memory.get(tile, tile)[self.stored_order(tile, indices)]

    def scalar(self, expr: Expr) -> Expr:
        return self.evaluate(expr, {})

    def evaluate(self, expr: Expr, values: Values) -> Expr:
        return tvm_ffi.structural_map(
            substitute(expr, values),
            [
                (ir.TensorLoad, lambda load: self.element(load.source, tuple(load.indices))),
                (ir.Call, lambda call: exp2(call.args[0]) if is_call(call, "tirx.exp2") else call),
            ],
        )

    def target(self, block: Block, values: Values) -> ir.TensorLoad:
        return self.element(
            block.target, tuple(substitute(index, values) for index in block.indices)
        )

    def write(self, block: Block, values: Values, value: Expr) -> None:
        assign(self.target(block, values), value)

    def emit_block(self, block: Block) -> None:
        if block.name in TRANSPOSING:
            self.transpose(block)
        elif block.name == "skew":
            self.read_diagonals(block)
        elif block.step is None:
            self.elementwise(block)
        else:
            self.reduce(block)

    @contextmanager
    def steps(self, block: Block, along: int, across: int) -> Iterator[Callable[..., Values]]:
        """Loops over a block in patches, `along` its target's memory and `across` it.

        Yields a function from an offset within the patch to the values of the block's axes.
        """
        *outer, (axis, extent) = self.stored_order(
            block.target, tuple(zip(block.axes, block.shape, strict=True))
        )
        row_axis, rows = outer[0] if outer else (Var("none", "int32"), across)
        counts = extent // along, rows // across
        # A product reuses its vectors from the cache; everything else streams through memory.
        order = -1 if block.step is None else 1
        with T.grid(*counts[::order]) as loops:
            patch, row = list(loops)[::order]
            yield lambda offset, down=0: {
                axis: patch * along + offset,
                row_axis: row * across + down,
            }

    def elementwise(self, block: Block) -> None:
        lanes = 1 if block.name.endswith("_live") else self.lanes
        with self.steps(block, lanes, 1) as at:
            wanted = tirx.const(True) if block.guard is None else substitute(block.guard, at(0))
            with T.If(wanted), T.Then(), T.vectorized(0, lanes) as lane:
                self.write(block, at(lane), self.evaluate(block.value, at(lane)))

    def reduce(self, block: Block) -> None:
        lanes = min(self.lanes, block.shape[0])
        is_product = len(block.axes) > 1
        vectors, rows = (
            (self.vectors, self.rows) if is_product else (min(block.shape[0] // lanes, 4), 1)
        )
        places = list(product(range(rows), range(vectors)))
        is_sum = isinstance(block.value, tirx.Add)
        run = min(block.depth, RUN) if is_sum else block.depth

        def each(emit: Callable[[Values, ir.TensorLoad], None]) -> None:
            for row, vector in places:
                with T.vectorized(0, lanes) as lane:
                    emit(at(vector * lanes + lane, row), sums[row, vector, lane])

        def term(values: Values, step: Expr) -> Expr:
            return self.evaluate(block.term, {**values, block.step: step})

        with self.steps(block, vectors * lanes, rows) as at:
            sums = scratch((rows, vectors, lanes), str(block.target.dtype))
            if block.start is not None:
                each(lambda values, _: self.write(block, values, block.start))
            with T.serial(0, block.depth // run) as part:
                each(lambda values, held: assign(held, term(values, part * run)))
                with T.serial(1, run) as step:
                    each(
                        lambda values, held: assign(
                            held, block.combine(term(values, part * run + step), held)
                        )
                    )
                each(
                    lambda values, held: self.write(
                        block, values, block.combine(held, self.target(block, values))
                    )
                )

    def transpose(self, block: Block) -> None:
        """Evaluates a square across the target's memory, and turns it by interleaving its rows."""
        lanes, half = self.lanes, self.lanes // 2
        with self.steps(block, lanes, lanes) as at:
            square = scratch((lanes, lanes))
            for row in range(lanes):
                with T.vectorized(0, lanes) as lane:
                    T.buffer_store(square, self.evaluate(block.value, at(row, lane)), [row, lane])
            whole = tirx.Ramp(0, 1, lanes)
            rows = [square[row, whole] for row in range(lanes)]
            for _ in range(half.bit_length()):
                rows = [
                    T.Bind(
                        tirx.Shuffle(
                            [rows[n // 2], rows[n // 2 + half]],
                            [n % 2 * half + lane // 2 + lane % 2 * lanes for lane in range(lanes)],
                        )
                    )
                    for n in range(lanes)
                ]
            for row, vector in enumerate(rows):
                target = self.target(block, at(0, row))
                T.buffer_store(
                    target.source,
                    vector,
                    [target.indices[0], tirx.Ramp(target.indices[1], 1, lanes)],
                )

    def read_diagonals(self, block: Block) -> None:
        """An elementwise block in which a load may move down a row of memory with each lane.

        Instead of gathering, whole rows are blended: one stage for each bit of the lane's number.
        """
        lanes = self.lanes
        with self.steps(block, lanes, lanes) as at, T.vectorized(0, lanes) as lane:

            def blender(tile: Buffer, first_row: Expr, column: Expr) -> Callable[[int, int], Expr]:
                @functools.cache
                def blend(row: int, bit: int) -> Expr:
                    if bit == 0:
                        return T.Bind(tile[first_row + row, column])
                    return T.Bind(
                        tirx.Select(
                            (lane & bit) != 0, blend(row + bit, bit // 2), blend(row, bit // 2)
                        )
                    )

                return blend

            blends = {}
            for load in find(block.value, ir.TensorLoad):
                if load.source.name == "c2p":
                    row = self.evaluate(load, at(0)).indices[0]
                    stored = self.evaluate(load, at(lane))
                    blends[stored.source] = blender(stored.source, row, stored.indices[1])

            def blended(key: int, load: ir.TensorLoad) -> Expr:
                return blends[load.source](-key, lanes // 2) if load.source in blends else load

            for key in range(lanes):
                value = self.evaluate(block.value, at(lane, key))
                self.write(block, at(lane, key), map_loads(value, functools.partial(blended, key)))
