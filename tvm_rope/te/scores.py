"""out[i, j] = scale * (c2c[i, j] + c2p[i, slot(i - j)] + p2c[j, slot(i - j)]), tile by tile.

A `tile` is divided into patches. Its blocks in order, all but `slots` with the patch as first axis:

- `content` reads c2c;
- `slots` looks up the slot of each diagonal;
- if asked for, `query_fetch` and `key_fetch` read the parts of c2p and p2c that the tile uses, and
  `query_window` and `key_window` lay them out for all patches;
- `by_query` and `by_key` gather, each along the rows of its source, so `by_key` is transposed;
- `score` adds and scales, and `store` writes;
- `far_score` and `far_store`, if asked for, follow `content` alone in tiles that use one slot.

Each element of `out` is written after its own element of c2c is read, so they may be one array.
"""

from dataclasses import dataclass
from functools import partial, reduce
from operator import add

from tvm import tirx

from ..spec import ArraySpec
from ..spec.scores import ScoresSpec
from .builder import Buffer, Expr, Machine, store, when
from .numbers import compute_type, narrow, widen
from .scores_tiles import Lookup, Tiled, tiles_over
from .slots import slot_of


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
    far_tiles: bool = False
    """Whether a tile that lies wholly in the first or last slot skips the gathers."""
    trim: int = 0
    """A tile that overhangs the matrix rereads the last row and run. With `trim`, a tile is one
    patch and is cut short instead, its gathers to a multiple of `trim`. `store` then does the work
    of `content` and `score` too."""

    @property
    def patches(self) -> int:
        return self.rows * self.columns // (self.patch_rows * self.patch_columns)

    def place(self, patch: Expr, r: Expr, c: Expr) -> tuple[Expr, Expr]:
        """The row and column in the tile of a row and column in a patch."""
        if self.patches == 1:
            return r, c
        across, run = self.columns // self.patch_columns, self.run
        column = (c // run * across + patch % across) * run + c % run
        return patch // across * self.patch_rows + r, column


@dataclass(frozen=True)
class _Side:
    """A tile's queries, with their rows of c2p, or its keys, with their rows of p2c."""

    name: str
    array: str
    first: Expr
    tokens: int
    others: int
    slot: Lookup
    """For a token, the n-th lowest of its `others` slots."""

    def runs(self, run: int) -> int:
        """How many aligned runs a token's slots can touch."""
        return int(tiles_over(self.others + run - 1, run))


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
        with kernel.each("tile", [*kernel.batch, *tiles]) as (*matrix, tile_row, tile_column):
            self.matrix = matrix
            self.top, self.left = tile_row * tiling.rows, tile_column * tiling.columns
            self.size = self.exact = self.covered = [tiling.patch_rows, tiling.patch_columns]
            if tiling.trim:
                self.exact = [
                    tirx.min(self.length - start, size)
                    for start, size in zip((self.top, self.left), self.size, strict=True)
                ]
                self.covered = [tiles_over(n, tiling.trim) * tiling.trim for n in self.exact]
            self.emit_tile()

    def emit_tile(self) -> None:
        tiling, length, run = self.tiling, self.length, self.tiling.run

        def read(p: Expr, r: Expr, c: Expr) -> Expr:
            i, j = self.top + tiling.place(p, r, c)[0], self.left + c
            if not tiling.trim:
                i, j = self.clamp(i), tirx.min(self.run_of(p, c), length // run - 1) * run + c % run
            return self.arrays["c2c"][(*self.matrix, i, j)]

        content = {"c2c": read if tiling.trim else self.hold("content", read)}
        if self.table is None:
            self.add_up("", content)
        elif not tiling.far_tiles:
            self.add_up("", content | self.gather())
        else:
            below = self.top - self.left - (tiling.columns - 1) >= self.reach
            above = self.left - self.top - (tiling.rows - 1) >= self.reach
            kernel, far = self.kernel, tirx.any(below, above)
            with when(far):
                slot = tirx.Select(below, kernel.scalar("width") - 1, kernel.index(0))
                self.add_up("far_", content | self.in_one_slot(slot))
            # A loop of at most one turn: TVM refuses to synchronise inside a branch.
            with kernel.repeat("near", tirx.Select(far, 0, 1)):
                self.add_up("", content | self.gather())

    def add_up(self, prefix: str, terms: dict[str, Lookup]) -> None:
        tiling, length = self.tiling, self.length

        def compute(*at: Expr) -> Expr:
            return self.score({name: term(*at) for name, term in terms.items()})

        score = compute if tiling.trim else self.hold(f"{prefix}score", compute)

        def write(p: Expr, r: Expr, c: Expr) -> None:
            i, j = tiling.place(p, r, c)
            inside = tirx.all(self.top + i < length, self.run_of(p, c) < length // tiling.run)
            with when(self.is_inside(p)), when(bool(tiling.trim) or inside):
                at = [*self.matrix, self.top + i, self.left + j]
                store(self.arrays["out"], at, score(p, r, c))

        self.kernel.step(f"{prefix}store", [tiling.patches, *self.exact], write)

    def run_of(self, p: Expr, c: Expr) -> Expr:
        """Which run of the matrix's row holds a patch's column."""
        run = self.tiling.run
        return (self.left + self.tiling.place(p, 0, c // run * run)[1]) // run

    def in_one_slot(self, slot: Expr) -> dict[str, Lookup]:
        def term(array: str, first: Expr, axis: int) -> Lookup:
            return lambda *at: self.element(array, first, self.tiling.place(*at)[axis], slot)

        terms = {"c2p": term("c2p", self.top, 0), "p2c": term("p2c", self.left, 1)}
        return {array: lookup for array, lookup in terms.items() if array in self.arrays}

    def hold(self, name: str, value: Lookup, transposed: bool = False) -> Lookup:
        """Computes `value` of each patch, row and column into scratch."""
        patches, order = self.tiling.patches, -1 if transposed else 1
        held = self.kernel.held([patches, *self.size[::order]], self.dtype)
        extents = [patches, *self.covered[::order]]

        def compute(p: Expr, *at: Expr) -> None:
            with when(name == "content" or self.is_inside(p)):
                store(held, [p, *at], value(p, *at[::order]))

        self.kernel.step(name, extents, compute)
        return lambda p, *at: held[(p, *at[::order])]

    def is_inside(self, patch: Expr) -> Expr:
        """Whether a patch has any row in the matrix."""
        return bool(self.tiling.trim) or self.top + self.tiling.place(patch, 0, 0)[0] < self.length

    def clamp(self, token: Expr) -> Expr:
        return tirx.min(token, self.length - 1)

    def gather(self) -> dict[str, Lookup]:
        kernel, tiling = self.kernel, self.tiling
        rows, columns = tiling.rows, tiling.columns
        nearest = self.top - self.left - (columns - 1)
        slots = kernel.fill(
            "slots",
            kernel.held([rows + columns], "int32"),
            lambda step: slot_of(self.table, self.reach, nearest + step),
            [(self.covered[0] if tiling.trim else rows) + columns],
        )

        def slot(i: Expr, j: Expr) -> Expr:
            return kernel.index(slots[i - j + (columns - 1)])

        sides = [
            _Side("query", "c2p", self.top, rows, columns, lambda i, n: slot(i, columns - 1 - n)),
            _Side("key", "p2c", self.left, columns, rows, lambda j, n: slot(n, j)),
        ]
        sides = [side for side in sides if side.array in self.arrays]
        sources: list[Lookup] = [partial(self.element, side.array, side.first) for side in sides]
        if tiling.window_run:
            fetched = [self.fetch(side) for side in sides]
            sources = [self.assemble(*each) for each in zip(sides, fetched, strict=True)]

        def by_side(side: _Side, source: Lookup) -> Lookup:
            def value(*at: Expr) -> Expr:
                i, j = tiling.place(*at)
                return source(j if side.name == "key" else i, slot(i, j))

            return self.hold(f"by_{side.name}", value, transposed=side.name == "key")

        return {s.array: by_side(s, source) for s, source in zip(sides, sources, strict=True)}

    def element(self, array: str, first: Expr, token: Expr, slot: Expr) -> Expr:
        return self.arrays[array][(*self.matrix, self.clamp(first + token), slot)]

    def piece(self, side: _Side, p: Expr, turn: Expr) -> tuple[Expr, Expr]:
        """The token, and which run of its window, that a patch fetches on a turn."""
        runs = side.runs(self.tiling.window_run)
        # Here and in `fetch`, repeating the last piece costs less than a branch.
        piece = tirx.min(turn * self.tiling.patches + p, side.tokens * runs - 1)
        return piece // runs, piece % runs

    def fetch(self, side: _Side) -> Buffer:
        patches, run = self.tiling.patches, self.tiling.window_run

        def value(p: Expr, turn: Expr, lane: Expr) -> Expr:
            token, number = self.piece(side, p, turn)
            low, high = (side.slot(token, n) // run for n in (0, side.others - 1))
            slot = tirx.min(low + number, high) * run + lane
            return self.element(side.array, side.first, token, slot)

        shape = [patches, tiles_over(side.tokens * side.runs(run), patches), run]
        return self.kernel.fill(f"{side.name}_fetch", self.kernel.held(shape, self.dtype), value)

    def assemble(self, side: _Side, fetched: Buffer) -> Lookup:
        """Gives what `element` does, from a window."""
        run = self.tiling.window_run
        window = self.kernel.held([side.tokens, side.runs(run) * run], self.dtype)

        def write(p: Expr, turn: Expr, lane: Expr) -> None:
            token, number = self.piece(side, p, turn)
            store(window, [token, number * run + lane], fetched[p, turn, lane])

        self.kernel.step(f"{side.name}_window", fetched.shape, write)
        return lambda token, slot: window[token, slot - side.slot(token, 0) // run * run]
