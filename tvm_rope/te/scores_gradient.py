"""The gradient of the disentangled scores, a strip of tokens and a group of slots at a time.

    d_c2c[i, j] = scale * grad[i, j]
    d_c2p[i, r] = scale * sum of grad[i, j] over the j with slot(i - j) = r
    d_p2c[j, r] = scale * sum of grad[i, j] over the i with slot(i - j) = r

The last two are one computation, along rows (blocks `query_*`) and along columns (`key_*`). Call
the token that owns the result the owner, and the token summed over the other. Slots are monotone,
so each is one band of diagonals. Every sum is taken by one loop in a fixed order: no atomics, and
the same bits on every call. A side's blocks, inside `strip`:

- `fetch` reads a window of others, `content` writes d_c2c from it, and `window` lays it out;
- `edges` looks up the inner bands, and `add_inner` adds the window to them, a few diagonals each;
- `add_outer` adds it to the first and last band, which hold every distance that is left, and so
  are summed in interleaved parts;
- `round` and `write_inner`, then `parts` and `write_outer`, store the sums.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx
from tvm.tirx.script import builder as T

from ..spec import ArraySpec
from ..spec.scores import ScoresGradientSpec
from .builder import Buffer, Expr, Machine, let, store, when
from .numbers import compute_type, narrow, widen
from .scores_tiles import Lookup, Tiled, tiles_over

SQUARE = 16
_STRETCH = 64


@dataclass(frozen=True)
class Strips:
    owners: int
    bands: int
    """Slots in a group."""
    window: int
    """Others held at a time. Consecutive windows overlap by `owners`."""
    parts: int
    run: int = 1
    """`grad` is read in aligned runs of this many. It divides the length and `owners`."""
    across_owners: bool = False
    """Whether sums are vectors across the owners. `skew` then lays a window out by diagonals,
    `turn` lays the sums out by owners, and loops stop where their data ends, or at the next
    `SQUARE`. Otherwise loops have fixed lengths, and a window's runs are dealt out to the bands."""


def passes(spec: ScoresGradientSpec) -> list[str]:
    """The sides that read `grad`. The first also writes d_c2c; "plain" does nothing else."""
    sides = [side for side, wanted in (("query", spec.d_c2p), ("key", spec.d_p2c)) if wanted]
    return sides or ["plain"]


def define(spec: ScoresGradientSpec, machine: Machine, strips: Strips) -> tirx.PrimFunc:
    return _Gradient(spec, machine, strips).define()


class _Gradient:
    def __init__(self, spec: ScoresGradientSpec, machine: Machine, strips: Strips) -> None:
        self.kernel = kernel = Tiled("scores_gradient", machine, spec.leading, spec.wide)
        self.strips, self.sides = strips, passes(spec)
        self.dtype, self.real = spec.grad.dtype, compute_type(spec.grad.dtype)
        self.length, self.width = kernel.scalar("length"), kernel.scalar("width")
        self.scale = kernel.scalar("scale", self.real)
        self.grad = kernel.array("grad", spec.grad, [*kernel.batch, self.length, self.length])
        self.results = {
            side: kernel.array(
                name, ArraySpec(self.dtype, lanes), [*kernel.batch, self.length, last]
            )
            for side, name, last, lanes in (
                ("content", "d_c2c", self.length, spec.grad.lanes),
                ("query", "d_c2p", self.width, 1),
                ("key", "d_p2c", self.width, 1),
            )
            if getattr(spec, name)
        }
        if self.sides != ["plain"]:
            self.starts = kernel.array("starts", ArraySpec("int32"), [self.width + 1])

    def define(self) -> tirx.PrimFunc:
        self.kernel.statement(self.emit_strips)
        return self.kernel.finish(noalias=True)

    def emit_strips(self) -> None:
        kernel, strips, plain = self.kernel, self.strips, self.sides == ["plain"]
        size = strips.window if plain else strips.bands
        groups = tiles_over(self.length if plain else self.width, size)
        grid = [*kernel.batch, tiles_over(self.length, strips.owners), groups]
        with kernel.each("strip", grid) as (*matrix, strip, group):
            self.matrix, self.first_owner = matrix, strip * strips.owners
            if plain:
                self.fetch("plain", group * size, tirx.min(self.length - group * size, size))
                return
            for side in self.sides:
                self.sum_group(side, group * size)

    def band_start(self, side: str, band: Expr) -> Expr:
        """A band's first other, for the strip's first owner. A query meets its slots backward."""
        if side == "key":
            return self.first_owner + self.kernel.index(self.starts[band])
        return self.first_owner + 1 - self.kernel.index(self.starts[self.width - band])

    def sum_group(self, side: str, first_band: Expr) -> None:
        kernel, strips = self.kernel, self.strips
        run, across = strips.run, strips.across_owners
        owners, last_band, zero = strips.owners, self.width - 1, tirx.const(0, self.real)
        inner = kernel.held([strips.bands, owners], self.real)
        outer = kernel.held([owners, strips.parts, 2], self.real)
        kernel.fill(f"{side}_clear_inner", inner, lambda *_: zero)
        kernel.fill(f"{side}_clear_outer", outer, lambda *_: zero)

        def edge(b: Expr, which: Expr) -> Expr:
            # The clamp leaves the outer bands, and bands past the last, empty.
            return self.band_start(side, tirx.max(tirx.min(first_band + b + which, last_band), 1))

        edges = kernel.held([strips.bands, 2], kernel.machine.index)
        kernel.fill(f"{side}_edges", edges, edge)
        inner_begin = let(self.band_start(side, kernel.index(1)))
        inner_end = let(self.band_start(side, last_band))

        # A diagonal is named by where it crosses the first owner, which may be outside the matrix.
        next_band = tirx.min(first_band + strips.bands, self.width)
        begin = let(tirx.max(self.band_start(side, first_band), -owners) // run) * run
        end = let(tirx.min(self.band_start(side, next_band), self.length))
        advance, every_owner = strips.window - owners, (kernel.index(0), kernel.index(owners))
        with kernel.repeat(f"{side}_windows", tiles_over(tirx.max(end - begin, 0), advance)) as n:
            first = begin + n * advance
            diagonals = tirx.min(end - first, advance)
            term = self.load_window(side, first, diagonals)

            def clip(low: Expr, high: Expr) -> tuple[Expr, Expr]:
                """The first of these diagonals in the window, and how many of them it has."""
                low = tirx.max(low - first, 0)
                return low, tirx.min(high - first, diagonals) - low

            def add_inner(b: Expr) -> None:
                low, count = clip(edges[b, 0], edges[b, 1])
                with (
                    T.serial(kernel.index(0), count, unroll=False) as step,
                    (T.vectorized if across else T.unroll)(*every_owner) as o,
                ):
                    store(inner, [b, o], inner[b, o] + term(o, low + step))

            def add_outer(owner: Expr, part: Expr) -> None:
                bands = clip(first, inner_begin), clip(inner_end, end)
                for which, (low, count) in enumerate(bands):
                    with (
                        when(count > 0),
                        T.serial(kernel.index(0), tiles_over(count - part, strips.parts)) as step,
                        T.vectorized(*every_owner) if across else nullcontext(owner) as o,
                    ):
                        total = outer[o, part, which] + term(o, low + part + step * strips.parts)
                        store(outer, [o, part, which], total)

            kernel.step(f"{side}_add_inner", [strips.bands], add_inner)
            kernel.step(f"{side}_add_outer", [1 if across else owners, strips.parts], add_outer)
        self.write_sums(side, first_band, inner, outer)

    def write_sums(self, side: str, first_band: Expr, inner: Buffer, outer: Buffer) -> None:
        kernel, strips, last_band = self.kernel, self.strips, self.width - 1

        def write(band: Expr, owner: Expr, value: Expr) -> None:
            slot = band if side == "key" else last_band - band
            store(self.results[side], [*self.matrix, owner, slot], value)

        def write_inner(b: Expr, from_last: Expr) -> None:
            # Owners past the end need no branch: they land on the last, which is written later.
            band, o = first_band + b, strips.owners - 1 - from_last
            with when(tirx.all(band > 0, band < last_band)):
                write(band, tirx.min(self.first_owner + o, self.length - 1), rounded[b, o])

        def write_outer(o: Expr, which: Expr) -> None:
            total = reduce(add, (parts[o, part, which] for part in range(strips.parts)))
            band, owner = which * last_band, self.first_owner + o
            in_group = tirx.all(first_band <= band, band < first_band + strips.bands)
            with when(tirx.all(in_group, owner < self.length)):
                write(band, owner, self.scaled(total))

        rounded = kernel.held(inner.shape, self.dtype)
        kernel.fill(f"{side}_round", rounded, lambda *at: self.scaled(inner[at]))
        if strips.across_owners:
            turned = kernel.held(inner.shape[::-1], self.dtype)
            kernel.fill(f"{side}_turn", turned, lambda o, b: rounded[b, o])
            # This includes the outer bands, which `write_outer` then overwrites.
            kernel.step(
                f"{side}_write_inner",
                [self.owners_inside(), tirx.min(self.width - first_band, strips.bands)],
                lambda o, b: write(first_band + b, self.first_owner + o, turned[o, b]),
            )
        else:
            kernel.step(f"{side}_write_inner", inner.shape, write_inner)
        parts = kernel.held(outer.shape, self.real)
        kernel.fill(f"{side}_parts", parts, lambda *at: outer[at])
        kernel.step(f"{side}_write_outer", [strips.owners, 2], write_outer)

    def owners_inside(self) -> Expr:
        return tirx.min(self.length - self.first_owner, self.strips.owners)

    def load_window(self, side: str, first: Expr, diagonals: Expr) -> Lookup:
        """Gives an owner's element on a diagonal of the window that starts at other `first`."""
        kernel, strips, owners = self.kernel, self.strips, self.strips.owners
        if strips.across_owners:
            diagonals = tiles_over(diagonals, SQUARE) * SQUARE
        others = diagonals + owners
        window = fetched = self.fetch(side, first, others)

        def lay_out(*at: Expr) -> None:
            with when(strips.across_owners or self.start_of_run(side, *at)[1] < others):
                store(window, _oriented(side, *self.locate(side, *at)), fetched[at])

        if side == "key" or not strips.across_owners:
            window = kernel.held([owners, strips.window], self.dtype)
            kernel.step(f"{side}_window", self.extents(side, owners, others), lay_out)
        if not strips.across_owners:
            return lambda o, diagonal: self.widened(window[o, diagonal + o])
        skewed = kernel.held([strips.window, owners], self.dtype)
        kernel.fill(f"{side}_skew", skewed, lambda d, o: window[o, d + o], [diagonals, owners])
        return lambda o, diagonal: self.widened(skewed[diagonal, o])

    def fetch(self, side: str, first: Expr, others: Expr) -> Buffer:
        """The strip's part of `grad` from other `first` on, with zeros outside the matrix."""
        kernel, strips, run = self.kernel, self.strips, self.strips.run
        low, high = let(tirx.max(-first, 0)), let(tirx.min(self.length - first, others))

        def element(*at: Expr) -> tuple[list[Expr], Expr]:
            """Its indices, and whether to touch it. Owners past the end repeat the last run."""
            o, x = _oriented(side, *self.locate(side, *at))
            owner, start_x = self.first_owner + o, x
            if not strips.across_owners:
                start_o, start_x = self.start_of_run(side, *at)
                step = run if side == "key" else 1
                runs = tirx.min((self.first_owner + start_o) // step, self.length // step - 1)
                owner = runs * step + (o - start_o)
            tokens = _oriented(side, owner, first + x)
            return [*self.matrix, *tokens], tirx.all(start_x >= low, start_x < high)

        def read(*at: Expr) -> Expr:
            indices, inside = element(*at)
            value = self.grad[tuple(indices)]
            return tirx.if_then_else(inside, value, tirx.const(0, value.ty.dtype))

        def write(*at: Expr) -> None:
            indices, inside = element(*at)
            with when(inside):
                store(self.results["content"], indices, scaled[at])

        shape = self.extents(side, strips.owners, strips.window)
        extents = self.extents(side, self.owners_inside(), others)
        fetched = kernel.fill(f"{side}_fetch", kernel.held(shape, self.dtype), read, extents)
        if "content" in self.results and side == self.sides[0]:
            scaled = kernel.held(shape, self.dtype)
            kernel.fill(
                "scale", scaled, lambda *at: self.scaled(self.widened(fetched[at])), extents
            )
            kernel.step("content", extents, write)
        return fetched

    def start_of_run(self, side: str, *at: Expr) -> tuple[Expr, Expr]:
        """Its owner and other. Conditions on these hold for a whole run, which can be a vector."""
        return _oriented(side, *self.locate(side, *at[:-1], 0))

    def extents(self, side: str, owners: Expr, others: Expr) -> tuple[Expr, ...]:
        """Of the blocks that move a window: rows and columns, or band, turn and place in a run."""
        strips = self.strips
        if strips.across_owners:
            return _oriented(side, owners, others)
        return strips.bands, strips.owners * strips.window // strips.bands // strips.run, strips.run

    def locate(self, side: str, *at: Expr) -> tuple[Expr, ...]:
        """The row and column in a window, from coordinates within `extents`."""
        strips = self.strips
        if strips.across_owners:
            return at
        band, turn, lane = at
        piece = turn * strips.bands + band
        # Stretches of all rows come before the next stretch, so a short window skips whole turns.
        rows, columns = _oriented(side, strips.owners, strips.window)
        across = min(columns, _STRETCH) // strips.run
        column = piece // (across * rows) * across + piece % across
        return piece // across % rows, column * strips.run + lane

    def widened(self, stored: Expr) -> Expr:
        return widen(stored, self.dtype, self.kernel.machine, self.real)

    def scaled(self, total: Expr) -> Expr:
        return narrow(total * self.scale, self.dtype, self.kernel.machine)


def _oriented(side: str, first: Expr, second: Expr) -> tuple[Expr, Expr]:
    """Turns (owner, other) into (row, column) of `grad`, and back."""
    return (second, first) if side == "key" else (first, second)
