"""The gradient of the RMS norm `y = x * scale * weight`, with `scale = (mean(x^2) + eps)^-1/2`.

    d_x      = scale * (g * weight - x * scale^2 * mean(g * weight * x))
    d_weight = the sum of g * x * scale over all tokens and heads

A strip is one head of consecutive tokens. The first pass writes d_x and each strip's part of
d_weight, and the second adds the parts up. Every sum has a fixed order, so there are no atomics.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import add
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from ..spec import ArraySpec
from ..spec.rope_norm_gradient import NormedHeads, NormGradientSpec
from .builder import Buffer, Definition, Expr, Machine, let, store, when
from .numbers import compute_type, narrow, widen


class Tile(NamedTuple):
    """A step takes `rows` tokens, each cut into `pieces` interleaved runs of `run` channels.

    The second pass adds `columns` channels at once, in `depth` interleaved partial sums.
    """

    rows: int
    pieces: int
    run: int
    depth: int
    columns: int


def define(spec: NormGradientSpec, machine: Machine, tile: Tile) -> tirx.PrimFunc:
    return _Gradient(spec, machine, tile).define()


class _Gradient:
    def __init__(self, spec: NormGradientSpec, machine: Machine, tile: Tile) -> None:
        self.spec, self.tile = spec, tile
        self.kernel = kernel = Definition("rope_norm_gradient", machine)
        self.real, self.width = compute_type(spec.dtype), spec.head_dim
        self.zero = tirx.const(0, self.real)
        self.chunks = -(-self.width // (tile.pieces * tile.run))
        self.tokens, self.length = kernel.scalar("tokens"), kernel.scalar("length")
        self.parts, self.share = kernel.scalar("parts"), kernel.scalar("share")
        self.eps = kernel.scalar("eps", self.real)
        self.arrays: dict[tuple[NormedHeads, str], Buffer] = {}
        for group in spec.heads:
            whole = [kernel.scalar("batch"), self.length, max(group.count, 1), self.width]
            for suffix, array, shape in (
                ("", group.source, whole),
                ("_upstream", group.upstream, whole),
                ("_gradient", group.result, whole),
                ("_weight", group.weight, [self.width]),
                ("_weight_gradient", ArraySpec(group.weight.dtype), [self.width]),
            ):
                self.arrays[group, suffix] = kernel.array(group.name + suffix, array, shape)
        self.heads = max(spec.head_count, 1)
        size = self.heads * self.parts * self.width
        self.strip_sums = kernel.array("strip_sums", ArraySpec(self.real), [size])

    def define(self) -> tirx.PrimFunc:
        self.kernel.statement(self.first_pass)
        self.kernel.statement(self.second_pass)
        return self.kernel.finish(noalias=True)

    def first_pass(self) -> None:
        tile = self.tile
        shape = [tile.rows, tile.pieces, self.chunks, tile.run]
        with self.repeat("strip", self.parts * self.heads) as strip:
            part, head = tirx.truncdiv(strip, self.heads), tirx.truncmod(strip, self.heads)
            weight, sums = self.held(shape), self.held(shape)

            def load_weight(*here: Expr) -> None:
                store(weight, here, self.zero)
                for group, _, channel in self.channels(head, *here[1:]):
                    value = self.arrays[group, "_weight"][channel]
                    store(weight, here, self.widen(value, group.weight.dtype))

            self.step("weight", shape, load_weight)
            self.step("clear", shape, lambda *here: store(sums, here, self.zero))
            first = part * self.share
            end = tirx.min(first + self.share, self.tokens)
            with self.repeat("step", tirx.truncdiv(end - first + tile.rows - 1, tile.rows)) as step:
                self.tokens_step(head, first + step * tile.rows, end, weight, sums)

            by_row = self.held([tile.rows, self.chunks * tile.pieces * tile.run])

            def gather(row: Expr, *inner: Expr) -> None:
                store(by_row, [row, self.channel(*inner)], sums[(row, *inner)])

            def strip_sum(channel: Expr) -> None:
                total = _sum(by_row[row, channel] for row in range(tile.rows))
                store(self.strip_sums, [(head * self.parts + part) * self.width + channel], total)

            self.step("gather", shape, gather)
            self.step("strip_sum", [self.width], strip_sum)

    def tokens_step(self, head: Expr, first: Expr, end: Expr, weight: Buffer, sums: Buffer) -> None:
        tile, dtype, machine = self.tile, self.spec.dtype, self.kernel.machine
        shape = [tile.rows, tile.pieces, self.chunks, tile.run]
        place = self.held([2, *shape[:2]], machine.index)
        stored = {suffix: self.held(shape, dtype) for suffix in ("", "_upstream")}
        runs, totals = self.held([2, *shape[:2], tile.run]), self.held([2, *shape[:2]])
        factors, exact, rounded = (
            self.held([2, *shape[:2]]),
            self.held(shape),
            self.held(shape, dtype),
        )

        def locate(row: Expr, piece: Expr) -> None:
            # Rows past the end repeat the last token, and are left out when storing.
            token = tirx.min(first + row, end - 1)
            sequence = tirx.truncdiv(token.astype("uint32"), self.length.astype("uint32"))
            store(place, [0, row, piece], self.kernel.index(sequence))
            store(place, [1, row, piece], token - place[0, row, piece] * self.length)

        def in_memory(row: Expr, piece: Expr, *inner: Expr) -> Iterator[tuple[NormedHeads, Expr]]:
            for group, own, channel in self.channels(head, piece, *inner):
                yield group, (place[0, row, piece], place[1, row, piece], own, channel)

        def load(*here: Expr) -> None:
            for buffer in stored.values():
                if self.chunks * tile.pieces * tile.run > self.width:
                    store(buffer, here, tirx.const(0, machine.storage(dtype)))
            for group, at in in_memory(*here):
                for suffix, buffer in stored.items():
                    store(buffer, here, self.arrays[group, suffix][at])

        def loaded(*here: Expr) -> list[Expr]:
            return [self.widen(buffer[here], dtype) for buffer in stored.values()]

        def sum_runs(row: Expr, piece: Expr, lane: Expr) -> None:
            places = [(row, piece, chunk, lane) for chunk in range(self.chunks)]
            terms = [(*loaded(*here), weight[here]) for here in places]
            store(runs, [0, row, piece, lane], _sum(x * x for x, _, _ in terms))
            store(runs, [1, row, piece, lane], _sum(g * w * x for x, g, w in terms))

        def sum_piece(row: Expr, piece: Expr) -> None:
            for i in range(2):
                store(
                    totals, [i, row, piece], _sum(runs[i, row, piece, n] for n in range(tile.run))
                )

        def find_factors(row: Expr, piece: Expr) -> None:
            one, per_channel = (tirx.const(it, self.real) for it in (1, 1 / self.width))
            squares, products = (
                _sum(totals[i, row, n] for n in range(tile.pieces)) for i in (0, 1)
            )
            scale = let(one / tirx.sqrt(squares * per_channel + self.eps))
            store(factors, [0, row, piece], scale)
            store(factors, [1, row, piece], products * per_channel * scale)

        def differentiate(*here: Expr) -> None:
            (x, g), scale, slope = loaded(*here), factors[(0, *here[:2])], factors[(1, *here[:2])]
            store(exact, here, scale * (g * weight[here] - x * scale * slope))
            with when(first + here[0] < end):
                store(sums, here, sums[here] + g * (x * scale))

        def write(*here: Expr) -> None:
            with when(first + here[0] < end):
                for group, at in in_memory(*here):
                    store(self.arrays[group, "_gradient"], at, rounded[here])

        self.step("locate", shape[:2], locate)
        self.step("load", shape, load)
        self.step("sum_runs", [*shape[:2], tile.run], sum_runs)
        self.step("sum_piece", shape[:2], sum_piece)
        self.step("factors", shape[:2], find_factors)
        self.step("differentiate", shape, differentiate)
        self.step("round", shape, lambda *at: store(rounded, at, narrow(exact[at], dtype, machine)))
        self.step("store", shape, write)

    def second_pass(self) -> None:
        depth, columns, groups = self.tile.depth, self.tile.columns, self.spec.heads
        bands = self.width // columns
        with self.repeat("band", len(groups) * bands) as band:
            is_first, start = band < bands, tirx.truncmod(band, bands) * columns
            counts = [self.kernel.index(n) for n in (0, groups[0].count, self.spec.head_count)]
            begin, end = (tirx.Select(is_first, *counts[i : i + 2]) * self.parts for i in (0, 1))
            running, partial = self.held([depth, columns]), self.held([depth, columns])

            def add_strips(*here: Expr) -> None:
                store(running, here, self.zero)
                with T.serial(tirx.truncdiv(end - begin - here[0] + depth - 1, depth)) as turn:
                    index = (begin + here[0] + turn * depth) * self.width + start + here[1]
                    store(running, here, running[here] + self.strip_sums[index])

            def write(column: Expr) -> None:
                total = let(_sum(partial[n, column] for n in range(depth)))
                for number, group in enumerate(groups):
                    with when(tirx.truncdiv(band, bands) == number):
                        value = narrow(total, group.weight.dtype, self.kernel.machine)
                        store(self.arrays[group, "_weight_gradient"], [start + column], value)

            self.step("add_strips", [depth, columns], add_strips)
            self.step("partial", [depth, columns], lambda *at: store(partial, at, running[at]))
            self.step("weight_gradient", [columns], write)

    def widen(self, stored: Expr, dtype: str) -> Expr:
        return widen(stored, dtype, self.kernel.machine, self.real)

    def channel(self, piece: Expr, chunk: Expr, lane: Expr) -> Expr:
        return (chunk * self.tile.pieces + piece) * self.tile.run + lane

    def channels(
        self, head: Expr, piece: Expr, chunk: Expr, lane: Expr
    ) -> Iterator[tuple[NormedHeads, Expr, Expr]]:
        """Each of q and k, with the head's index in it, inside the branch where it has both."""
        padded = self.chunks * self.tile.pieces * self.tile.run > self.width
        first = 0
        with when(self.channel(piece, chunk, 0) < self.width if padded else True):
            for group in self.spec.heads:
                owned = head >= first if first else head < group.count
                with when(owned if group.count < self.heads else True):
                    if group.count:
                        yield group, head - first, self.channel(piece, chunk, lane)
                first += group.count

    def held(self, shape: Sequence[int], dtype: str | None = None) -> Buffer:
        """Scratch that lives as long as the enclosing block."""
        storage = self.kernel.machine.storage(dtype or self.real)
        return T.sblock_alloc_buffer([self.kernel.index(size) for size in shape], storage)

    @contextmanager
    def block(self, name: str, extents: Sequence[Expr]) -> Iterator[list[Expr]]:
        sizes, index = [self.kernel.index(size) for size in extents], self.kernel.machine.index
        with T.grid(*sizes) as loops, T.sblock(name):
            pairs = zip(sizes, [loops] if len(sizes) == 1 else loops, strict=True)
            axes = [T.axis.spatial(size, loop, index) for size, loop in pairs]
            # Running sums read what they write, which TVM would take for a dependence of the loops.
            T.reads()
            yield axes

    @contextmanager
    def repeat(self, name: str, extent: Expr) -> Iterator[Expr]:
        """A loop around a block of further blocks."""
        with self.block(name, [extent]) as (count,):
            T.writes()
            yield count

    def step(self, name: str, extents: Sequence[Expr], body: Callable[..., None]) -> None:
        with self.block(name, extents) as axes:
            body(*axes)


def _sum(terms: Iterator[Expr]) -> Expr:
    """Pairwise, which keeps both the rounding error and the chain of additions short."""
    values = list(terms)
    while len(values) > 1:
        values = [reduce(add, values[i : i + 2]) for i in range(0, len(values), 2)]
    return values[0]
