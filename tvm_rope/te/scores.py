"""out[i, j] = scale * (c2c[i, j] + c2p[i, slot(i - j)] + p2c[j, slot(i - j)]), tile by tile.

A `tile` is made of patches. The blocks of a `patch`, in order:

- `content` reads c2c;
- `slots` looks up the slot of each of the tile's diagonals;
- `query_window` and `key_window`, if asked for, copy the parts of c2p and p2c that the tile uses;
- `by_query` and `by_key` gather, each along the rows of its source, so `by_key` is transposed;
- `score` adds and scales, and `store` writes.

`slots` and the windows are the same for all patches of a tile, which may share the work.
Each element of `out` is written after its own element of c2c is read, so they may be one array.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx

from ..spec import ArraySpec
from ..spec.scores import ScoresSpec
from .builder import Buffer, Expr, Machine, store, when
from .numbers import compute_type, narrow, widen
from .scores_tiles import Tiled, tiles_over
from .slots import slot_of

Lookup = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    patch_rows: int
    patch_columns: int
    run: int = 1
    """A patch's columns come in runs of this many, dealt out in turn. It divides the length."""
    window_run: int = 0
    """If not 0, windows are copied, in aligned runs of this many. Needs `ScoresSpec.gradual`."""
    trim: int = 0
    """A tile that overhangs the matrix rereads the last row and run. With `trim`, a tile is one
    patch and is cut short instead, its gathers to a multiple of `trim`. `store` then does the work
    of `content` and `score` too."""


def define(spec: ScoresSpec, machine: Machine, tiling: Tiling) -> tirx.PrimFunc:
    return _Scores(spec, machine, tiling).define()


class _Scores:
    def __init__(self, spec: ScoresSpec, machine: Machine, tiling: Tiling) -> None:
        self.kernel = kernel = Tiled("scores", machine, spec.leading, spec.wide)
        self.tiling, self.dtype, self.real = tiling, spec.c2c.dtype, compute_type(spec.c2c.dtype)
        self.length, self.scale = kernel.scalar("length"), kernel.scalar("scale", self.real)
        self.arrays = {
            name: kernel.array(name, array, [*kernel.batch, self.length, kernel.scalar(last)])
            for name, array, last in (
                ("c2c", spec.c2c, "length"),
                ("c2p", spec.c2p, "width"),
                ("p2c", spec.p2c, "width"),
                ("out", spec.out, "length"),
            )
            if array
        }
        quantised = self.arrays if self.dtype == "int8" else ()
        self.units = {name: kernel.scalar(f"{name}_unit", self.real) for name in quantised}
        self.table = None
        if spec.c2p or spec.p2c:
            self.reach = kernel.scalar("reach")
            self.table = kernel.array("table", ArraySpec("int32"), [2 * self.reach + 1])

    def define(self) -> tirx.PrimFunc:
        self.kernel.statement(self.emit_tiles)
        return self.kernel.finish()

    def score(self, terms: dict[str, Expr]) -> Expr:
        dtype, machine = self.dtype, self.kernel.machine
        values = {name: widen(term, dtype, machine, self.real) for name, term in terms.items()}
        if not self.units:
            return narrow(reduce(add, values.values()) * self.scale, dtype, machine)
        total = reduce(add, (value * self.units[name] for name, value in values.items()))
        nearest = tirx.nearbyint(total * self.scale / self.units["out"])
        return tirx.max(tirx.min(nearest, 127.0), -128.0).astype("int32").astype(dtype)

    def emit_tiles(self) -> None:
        kernel, tiling = self.kernel, self.tiling
        tiles = [tiles_over(self.length, size) for size in (tiling.rows, tiling.columns)]
        across = tiling.columns // tiling.patch_columns
        with (
            kernel.each("tile", [*kernel.batch, *tiles]) as (*matrix, tile_row, tile_column),
            kernel.repeat("patch", tiling.rows // tiling.patch_rows * across) as patch,
        ):
            self.matrix = matrix
            self.top, self.left = tile_row * tiling.rows, tile_column * tiling.columns

            def row(r: Expr) -> Expr:
                return r if tiling.trim else patch // across * tiling.patch_rows + r

            def column(c: Expr) -> Expr:
                return (c // tiling.run * across + patch % across) * tiling.run + c % tiling.run

            self.emit_patch(row, column)

    def emit_patch(self, row: Callable[[Expr], Expr], column: Callable[[Expr], Expr]) -> None:
        """`row` and `column` lead from a place in the patch to its place in the tile."""
        kernel, tiling, length = self.kernel, self.tiling, self.length
        size = [tiling.patch_rows, tiling.patch_columns]
        exact = gathered = size
        if tiling.trim:
            exact = [tirx.min(length - self.top, size[0]), tirx.min(length - self.left, size[1])]
            gathered = [tiles_over(extent, tiling.trim) * tiling.trim for extent in exact]

        def run_of(c: Expr) -> Expr:
            return (self.left + column(c // tiling.run * tiling.run)) // tiling.run

        def read_content(r: Expr, c: Expr) -> Expr:
            i, j = self.top + row(r), self.left + column(c)
            if not tiling.trim:
                last_run = length // tiling.run - 1
                i, j = self.clamp(i), tirx.min(run_of(c), last_run) * tiling.run + c % tiling.run
            return self.arrays["c2c"][(*self.matrix, i, j)]

        def hold(name: str, value: Lookup, order: int = 1) -> Lookup:
            held = kernel.held(size[::order], self.dtype)
            kernel.fill(name, held, lambda *at: value(*at[::order]), gathered[::order])
            return lambda *at: held[at[::order]]

        terms = {"c2c": read_content if tiling.trim else hold("content", read_content)}
        if self.table is not None:
            slot = self.look_up_slots(gathered[0] if tiling.trim else tiling.rows)
            last_row, last_column = tiling.rows - 1, tiling.columns - 1
            # A row's lowest and highest slots are at its two ends.
            c2p = self.source("c2p", self.top, lambda i: (slot(i, last_column), slot(i, 0)))
            p2c = self.source("p2c", self.left, lambda j: (slot(0, j), slot(last_row, j)))
        if "c2p" in self.arrays:
            terms["c2p"] = hold("by_query", lambda r, c: c2p(row(r), slot(row(r), column(c))))
        if "p2c" in self.arrays:
            terms["p2c"] = hold("by_key", lambda r, c: p2c(column(c), slot(row(r), column(c))), -1)

        def compute(r: Expr, c: Expr) -> Expr:
            return self.score({name: term(r, c) for name, term in terms.items()})

        score = compute if tiling.trim else hold("score", compute)

        def write(r: Expr, c: Expr) -> None:
            i, j = self.top + row(r), self.left + column(c)
            with when(bool(tiling.trim) or tirx.all(i < length, run_of(c) < length // tiling.run)):
                store(self.arrays["out"], [*self.matrix, i, j], score(r, c))

        kernel.step("store", exact, write)

    def clamp(self, token: Expr) -> Expr:
        return tirx.min(token, self.length - 1)

    def look_up_slots(self, rows: Expr) -> Lookup:
        """Gives the slot of a place in the tile's first `rows` rows."""
        kernel, columns = self.kernel, self.tiling.columns
        nearest = self.top - self.left - (columns - 1)
        slots = kernel.fill(
            "slots",
            kernel.held([self.tiling.rows + columns], "int32"),
            lambda step: slot_of(self.table, self.reach, nearest + step),
            [rows + columns],
        )
        return lambda i, j: kernel.index(slots[i - j + (columns - 1)])

    def source(self, name: str, first: Expr, ends: Callable[[Expr], tuple[Expr, Expr]]) -> Lookup:
        """Gives an element of c2p or p2c, from its slot and its token's place after `first`."""
        kernel, tiling, run = self.kernel, self.tiling, self.tiling.window_run

        def directly(token: Expr, slot: Expr) -> Expr:
            return self.arrays[name][(*self.matrix, self.clamp(first + token), slot)]

        if not run or name not in self.arrays:
            return directly

        def copy(token: Expr, x: Expr) -> Expr:
            low, high = (end // run for end in ends(token))
            # Rereading the last run that is needed costs less than a branch.
            return directly(token, tirx.min(low + x // run, high) * run + x % run)

        side, tokens, others = ("query", tiling.rows, tiling.columns)
        if name == "p2c":
            side, tokens, others = ("key", tiling.columns, tiling.rows)
        shape = [tokens, tiles_over(others + run - 1, run) * run]
        window: Buffer = kernel.fill(f"{side}_window", kernel.held(shape, self.dtype), copy)
        return lambda token, slot: window[token, slot - ends(token)[0] // run * run]
