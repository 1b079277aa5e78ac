"""Cuts a batch of matrices into independent tiles, for the scores and their gradient.

A gather's footprint depends on a table, so TVM cannot infer it and move stages under a tile loop.
The definitions therefore state their stages per tile, and the knobs only say how large a tile is.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tvm import tirx
from tvm.tirx.script import builder as T

from .builder import Buffer, Definition, Expr, Machine, let, store

Lookup = Callable[..., Expr]


class Tiled(Definition):
    """A definition whose scratch and stages are emitted at once, inside the current tile."""

    def __init__(self, name: str, machine: Machine, leading: int, wide: bool) -> None:
        super().__init__(name, machine if wide else replace(machine, index="int32"))
        self.batch = [self.scalar(f"batch{axis}") for axis in range(leading)]

    @contextmanager
    def repeat(self, name: str, extent: Expr) -> Iterator[Expr]:
        """A loop around a block `name`, which holds further blocks."""
        with T.serial(self.index(0), self.index(extent)) as loop, T.sblock(name):
            count = T.axis.spatial(self.index(extent), loop, self.machine.index)
            T.reads()
            T.writes()
            yield count

    @contextmanager
    def each(self, name: str, extents: Sequence[Expr]) -> Iterator[list[Expr]]:
        """The same with one loop over several extents; yields the coordinates."""
        with self.repeat(name, math.prod(extents)) as flat:
            # TVM would paste the divisions into every index; it leaves loaded values alone.
            place = self.held([len(extents)], self.machine.index)
            with T.sblock(f"{name}_place"):
                unsigned = f"u{self.machine.index}"  # divides faster
                rest = flat.astype(unsigned)
                for axis in range(len(extents) - 1, 0, -1):
                    extent = self.index(extents[axis]).astype(unsigned)
                    store(place, [axis], self.index(tirx.truncmod(rest, extent)))
                    rest = tirx.truncdiv(rest, extent)
                store(place, [0], self.index(rest))
            yield [let(place[axis]) for axis in range(len(extents))]

    def held(self, shape: Sequence[int], dtype: str) -> Buffer:
        """Scratch that lives as long as the enclosing block."""
        return T.sblock_alloc_buffer([self.index(n) for n in shape], self.machine.storage(dtype))

    def step(self, name: str, extents: Sequence[Expr], body: Callable[..., None]) -> None:
        """A block over `extents`, whose iterations are independent."""
        self.stage(name, extents, body)
        self._statements.pop()()

    def fill(
        self, name: str, buffer: Buffer, value: Callable[..., Expr], extents: Sequence[Expr] = ()
    ) -> Buffer:
        """A block that sets `buffer`, or its first `extents`, to `value` of the coordinates."""
        self.step(name, extents or buffer.shape, lambda *at: store(buffer, at, value(*at)))
        return buffer


def tiles_over(extent: Expr, size: int) -> Expr:
    return (extent + (size - 1)) // size
