"""Turns tile blocks other than matrix products into each thread's instructions.

No formula is written here: a block's own expression is evaluated at the rows and columns that each
thread holds.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import product
from typing import Any

import tvm_ffi
from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var
from tvm.tirx.script import builder as T

from ..attention_blocks import Block, assign, is_call, keep, map_loads, registers, substitute
from .attention_storage import (
    ALL_LANES,
    PATCH,
    WARP,
    Flags,
    Fragment,
    PackedFragment,
    Place,
    Shared,
    Threads,
    Uniform,
    ptx,
)

FIRST = Place(0)


class Instructions:
    def __init__(self, threads: Threads, storage: Mapping[Buffer, Any], warp_rows: int) -> None:
        self.threads, self.storage, self.warp_rows = threads, storage, warp_rows

    def emit(self, block: Block) -> None:
        target = self.storage[block.target]
        if isinstance(target, Flags):
            self.vote(block, target)
        elif isinstance(target, Uniform):
            (self.any_row if isinstance(block.value, tirx.Max) else self.count)(block, target)
        elif block.step is None:
            self.elementwise(block, block.value, target)
        else:
            self.reduce_lanes(block, target)
            self.join_lanes(block.combine, target)

    def evaluate(self, expr: Expr, values: Mapping[Var, Expr | int], place: Place = FIRST) -> Expr:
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
            target.load(self.storage[expr.source], self.threads.warp * self.warp_rows)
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

    def reduce_lanes(self, block: Block, target: Fragment) -> None:
        """Each lane combines the columns that it holds of a row."""
        axes = (*block.axes, block.step)
        if block.start is not None:
            self.elementwise(block, block.start, target)
        for row in range(target.rows):
            # Two chains of operations, so that one need not wait for the other.
            chains = [self.value_at(block.term, axes, Place(row, column)) for column in range(2)]
            for column in range(2, block.depth // 4):
                term = self.value_at(block.term, axes, Place(row, column))
                chains[column % 2] = keep(block.combine(chains[column % 2], term))
            whole = block.combine(*chains)
            target.write(Place(row), block.combine(target.read(Place(row)), whole))

    def join_lanes(self, combine: Callable[[Expr, Expr], Expr], target: Fragment) -> None:
        """Two exchanges combine the four lanes of a row."""
        for distance, row in product((1, 2), range(target.rows)):
            own = target.read(Place(row))
            other = keep(T.tvm_warp_shuffle_xor(ALL_LANES, own, distance, WARP, WARP))
            assign(own, combine(own, other))

    def vote(self, block: Block, target: Flags, ready: Mapping[Buffer, list[Expr]] = {}) -> None:
        """`ready` has this lane's elements, one per word, of arrays that were read earlier."""

        def flag(word: int) -> Expr:
            value = map_loads(block.value, lambda load: ready[load.source][word] if ready else load)
            return keep(substitute(value, {block.axes[0]: word * WARP + self.threads.lane}))

        for word, bit in enumerate([flag(word) for word in range(target.count)]):
            assign(target.words[word], T.cuda.ballot_sync(ALL_LANES, bit))

    def count(self, block: Block, target: Uniform) -> None:
        flags = self.storage[block.term.source]
        counts = (tirx.popcount(flags.words[word]).astype("int32") for word in range(flags.count))
        T.buffer_store(target.value, reduce(operator.add, counts), [0])

    def any_row(self, block: Block, target: Uniform) -> None:
        """Each warp answers for its own rows."""
        rows = range(self.warp_rows // PATCH)
        flag = reduce(
            operator.or_, (self.value_at(block.term, (block.step,), Place(n)) for n in rows)
        )
        assign(target.value[0], (T.cuda.ballot_sync(ALL_LANES, flag) != 0).astype("int32"))
