"""The gradient of the disentangled scores, a strip of tokens at a time.

    d_c2c[i, j] = scale * grad[i, j]
    d_c2p[i, r] = scale * sum of grad[i, j] over the j with slot(i - j) = r
    d_p2c[j, r] = scale * sum of grad[i, j] over the i with slot(i - j) = r

The last two are one computation, along rows (blocks `query_*`) and along columns (`key_*`). Call
the token that owns the result the owner, and the token summed over the other. Slots are monotone,
so each is one run of other - owner. Windows of others pass through scratch, and every sum is
taken by one loop in a fixed order: no atomics, and the same bits on every call.

An inner run is a few terms long. The two outer runs hold every distance that is left, so they are
summed in `parts` interleaved pieces first.
"""

from dataclasses import dataclass
from functools import reduce
from operator import add

from tvm import tirx
from tvm.tirx.script import builder as T

from ..spec import ArraySpec, Knobs
from ..spec.scores import ScoresGradientSpec
from .builder import Buffer, Expr, Machine, let, store, when
from .numbers import compute_type, narrow, widen
from .scores_tiles import Tiled, tiles_over


def define(spec: ScoresGradientSpec, machine: Machine, knobs: Knobs) -> tirx.PrimFunc:
    """A strip has `owners` tokens. It sums `runs` runs at once, over `window` others at a time."""
    return _Gradient(spec, machine, knobs).define()


@dataclass(frozen=True)
class _Strip:
    side: str
    matrix: list[Expr]
    first_owner: Expr


class _Gradient:
    def __init__(self, spec: ScoresGradientSpec, machine: Machine, knobs: Knobs) -> None:
        self.kernel = kernel = Tiled("scores_gradient", machine, spec.leading, spec.wide)
        self.dtype, self.real = spec.grad.dtype, compute_type(spec.grad.dtype)
        self.owners, self.runs = knobs["owners"], knobs["runs"]
        self.window, self.parts = knobs["window"], knobs["parts"]
        self.length, self.width = kernel.scalar("length"), kernel.scalar("width")
        self.scale = kernel.scalar("scale", self.real)
        self.starts = kernel.array("starts", ArraySpec("int32"), [self.width + 1])
        self.grad = kernel.array("grad", spec.grad, [*kernel.batch, self.length, self.length])
        self.results = {
            side: kernel.array(name, ArraySpec(self.dtype), [*kernel.batch, self.length, last])
            for side, name, last in (
                ("content", "d_c2c", self.length),
                ("query", "d_c2p", self.width),
                ("key", "d_p2c", self.width),
            )
            if getattr(spec, name)
        }

    def define(self) -> tirx.PrimFunc:
        self.kernel.statement(self.emit_strips)
        return self.kernel.finish(noalias=True)

    def emit_strips(self) -> None:
        kernel, owners = self.kernel, self.owners
        grid = [*kernel.batch, tiles_over(self.length, owners)]
        with kernel.each("strip", grid) as (*matrix, strip):
            if "content" in self.results and "query" not in self.results:
                rows = _Strip("content", matrix, strip * owners)
                with kernel.each("content_window", [tiles_over(self.length, self.window)]) as (n,):
                    self.load(rows, n * self.window)
            sides = [side for side in ("query", "key") if side in self.results]
            if not sides:
                return
            # Zeros on both sides of the window spare each owner its own bounds on a run.
            padded = kernel.held([owners, self.window + 2 * owners], self.dtype)
            zero = tirx.const(0, kernel.machine.storage(self.dtype))
            kernel.step(
                "margins",
                [owners, 2, owners],
                lambda o, end, x: store(padded, [o, end * (owners + self.window) + x], zero),
            )
            for side in sides:
                with kernel.each(f"{side}_group", [tiles_over(self.width, self.runs)]) as (group,):
                    self.sum_group(_Strip(side, matrix, strip * owners), group * self.runs, padded)

    def sum_group(self, strip: _Strip, first_run: Expr, padded: Buffer) -> None:
        kernel, side, owners = self.kernel, strip.side, self.owners
        last_run = self.width - 1
        zero = tirx.const(0, self.real)
        inner = kernel.held([owners, self.runs], self.real)
        outer = kernel.held([2, owners, self.parts], self.real)
        kernel.fill(f"{side}_clear_inner", inner, lambda *_: zero)
        kernel.fill(f"{side}_clear_outer", outer, lambda *_: zero)

        begin = let(tirx.max(self.run_start(strip, first_run), 0))
        next_group = tirx.min(first_run + self.runs, self.width)
        end = let(tirx.min(self.run_start(strip, next_group) + (owners - 1), self.length))
        with kernel.each(f"{side}_window", [tiles_over(end - begin, self.window)]) as (count,):
            first = begin + count * self.window
            loaded = self.load(strip, first)
            nothing = tirx.const(0, kernel.machine.storage(self.dtype))

            def pad(o: Expr, x: Expr) -> None:
                value = tirx.Select(first + x < self.length, loaded[o, x], nothing)
                store(padded, [o, owners + x], value)

            kernel.step(f"{side}_pad", loaded.shape, pad)
            self.add_window(strip, first_run, first, padded, inner, outer)

        def write(o: Expr, run: Expr, total: Expr, wanted: Expr) -> None:
            owner = strip.first_owner + o
            slot = run if side == "key" else last_run - run
            self.write(side, [*strip.matrix, owner, slot], total, wanted)

        def write_inner(o: Expr, r: Expr) -> None:
            run = first_run + r
            write(o, run, inner[o, r], tirx.all(run > 0, run < last_run))

        def write_outer(end: Expr, o: Expr) -> None:
            total = reduce(add, (pieces[end, o, part] for part in range(self.parts)))
            run = end * last_run
            write(o, run, total, tirx.all(first_run <= run, run < first_run + self.runs))

        pieces = kernel.held([2, owners, self.parts], self.real)
        kernel.fill(f"{side}_pieces", pieces, lambda *at: outer[at])
        kernel.step(f"{side}_write_inner", inner.shape, write_inner)
        kernel.step(f"{side}_write_outer", [2, owners], write_outer)

    def add_window(
        self,
        strip: _Strip,
        first_run: Expr,
        first: Expr,
        padded: Buffer,
        inner: Buffer,
        outer: Buffer,
    ) -> None:
        """Adds the window that begins at other `first` to the sums of the runs that cross it."""
        kernel, owners, last_run = self.kernel, self.owners, self.width - 1
        filled = tirx.min(self.length - first, self.window)

        def start(run: Expr) -> Expr:
            return self.run_start(strip, run) - first

        def term(o: Expr, x: Expr) -> Expr:
            return widen(padded[o, owners + x], self.dtype, kernel.machine, self.real)

        def add_inner(r: Expr) -> None:
            # The clamps leave the outer runs, and runs past the last, empty.
            low = tirx.max(start(tirx.max(tirx.min(first_run + r, last_run), 1)), 1 - owners)
            high = tirx.min(start(tirx.min(first_run + r + 1, last_run)), filled)
            with T.serial(kernel.index(0), high - low) as step:
                for o in range(owners):
                    store(inner, [o, r], inner[o, r] + term(o, low + step + o))

        def add_outer(end: Expr, o: Expr, part: Expr) -> None:
            low = tirx.Select(end == 0, kernel.index(0), tirx.max(start(last_run) + o, 0)) + part
            high = tirx.Select(end == 0, tirx.min(start(kernel.index(1)) + o, filled), filled)
            with T.serial(kernel.index(0), tiles_over(high - low, self.parts)) as step:
                total = outer[end, o, part] + term(o, low + step * self.parts)
                store(outer, [end, o, part], total)

        kernel.step(f"{strip.side}_add_inner", [self.runs], add_inner)
        kernel.step(f"{strip.side}_add_outer", outer.shape, add_outer)

    def run_start(self, strip: _Strip, run: Expr) -> Expr:
        """The first other in a run of the strip's first owner. A query meets its slots backward."""
        if strip.side == "key":
            return strip.first_owner + self.kernel.index(self.starts[run])
        return strip.first_owner + 1 - self.kernel.index(self.starts[self.width - run])

    def load(self, strip: _Strip, first: Expr) -> Buffer:
        """A window of `grad` by owner and other. Rows, while they are at hand, also give d_c2c."""
        kernel, side = self.kernel, strip.side

        def element(o: Expr, x: Expr) -> Expr:
            at = [tirx.min(token, self.length - 1) for token in (strip.first_owner + o, first + x)]
            return self.grad[(*strip.matrix, *(at[::-1] if side == "key" else at))]

        loaded = kernel.held([self.owners, self.window], self.dtype)
        kernel.fill(f"{side}_load", loaded, element)

        def write_content(o: Expr, x: Expr) -> None:
            value = widen(loaded[o, x], self.dtype, kernel.machine, self.real)
            at = [*strip.matrix, strip.first_owner + o, first + x]
            self.write("content", at, value, first + x < self.length)

        if side != "key" and "content" in self.results:
            kernel.step(f"{side}_write_content", loaded.shape, write_content)
        return loaded

    def write(self, side: str, at: list[Expr], total: Expr, wanted: Expr) -> None:
        value = narrow(let(total * self.scale), self.dtype, self.kernel.machine)
        with when(tirx.all(at[-2] < self.length, wanted)):
            store(self.results[side], at, value)
