"""Disentangled attention as a program over tiles: scores, mask, online softmax, product with v.

A task owns one tile of queries and visits the keys tile by tile. Every step is a named block over
small float32 buffers; where those live, and in what width, is up to a schedule.

Near the diagonal, a pair of tiles spans ``queries + keys - 1`` distances. The rows of ``pos_key``
and ``pos_query`` are gathered by distance into two bands, so each position term is a matrix product
read along its diagonals. Far from it all distances share one slot, and the terms fold into q.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer, Expr
from tvm.tirx.script import builder as T

from .builder import when

Formula = Callable[..., Expr]
ZERO = tirx.const(0.0, "float32")
HEADROOM = 8.0
"""Weights may grow to 2^8 before the sums are scaled down, which is then seldom needed."""


@dataclass(frozen=True)
class Tiling:
    """Rows in a tile of queries and of keys. `group` rows meet the same stretch of a band."""

    queries: int
    keys: int
    group: int


@dataclass(frozen=True)
class Operands:
    """The arguments, as int32 sizes and as functions from indices to float32 values."""

    batch: Expr
    heads: Expr
    length: Expr
    head_dim: int
    scale: Expr
    reach: Expr
    slot: Formula
    q: Formula
    k: Formula
    v: Formula
    pos_key: Formula | None
    pos_query: Formula | None
    keeps: Formula | None
    write: Callable[..., None]


def attend(operands: Operands, tiling: Tiling) -> None:
    """Adds the whole computation to the function being built."""
    tiles = tirx.ceildiv(operands.length, tiling.queries)
    with T.serial(0, operands.batch * operands.heads * tiles) as task, T.sblock("task"):
        _Task(operands, tiling, task // tiles, task % tiles).run()


class _Task:
    def __init__(self, operands: Operands, tiling: Tiling, matrix: Expr, tile: Expr) -> None:
        self.x, self.tiling = operands, tiling
        # Heads go outermost, so that any run of tasks has its share of long and short samples.
        self.head = T.Bind(matrix // operands.batch)
        self.sample = T.Bind(matrix % operands.batch)
        self.first_query = T.Bind(tile * tiling.queries)
        rows, dim = tiling.queries, operands.head_dim
        self.shift = _fill("shift", (rows,), lambda i: tirx.min_value("float32"))
        self.total = _fill("total", (rows,), lambda i: ZERO)
        self.context = _fill("context", (rows, dim), lambda i, d: ZERO)

    def run(self) -> None:
        x, rows, dim = self.x, self.tiling.queries, self.x.head_dim
        live, count = self.liveness("query", self.first_query, rows)
        with when(count > 0):
            self.visit_keys()
        inverse = _fill("inverse", (rows,), lambda i: 1.0 / self.total[i])
        kept = _fill("kept", (rows,), lambda i: live[i].astype("float32"))
        result = _fill(
            "result",
            (rows, dim),
            lambda i, d: tirx.Select(kept[i] > 0, self.context[i, d] * inverse[i], ZERO),
        )
        with _block("store", (rows, dim)) as (i, d), when(self.first_query + i < x.length):
            x.write(result[i, d], self.sample, self.head, self.first_query + i, d)

    def visit_keys(self) -> None:
        x, rows, keys = self.x, self.tiling.queries, self.tiling.keys
        loaded = self.load("query_rows", x.q, self.first_query, rows)
        queries = _fill("queries", loaded.shape, lambda i, d: loaded[i, d])
        tiles = tirx.ceildiv(x.length, keys)
        if x.pos_key is None and x.pos_query is None:
            self.far_keys(queries, None, 0, tiles)
            return
        near_begin = T.Bind(tirx.max(self.first_query - x.reach + 1, 0) // keys)
        near_end = T.Bind(
            tirx.min(tirx.ceildiv(self.first_query + rows - 1 + x.reach, keys), tiles)
        )
        with self.key_tile("near", near_begin, near_end) as first_key:
            self.near_scores(queries, first_key)
        with T.serial(0, 2) as side:
            begin = T.Bind(tirx.Select(side == 0, 0, near_end))
            end = T.Bind(tirx.Select(side == 0, near_begin, tiles))
            with when(begin < end):
                slot = T.Bind(x.slot(tirx.Select(side == 0, x.reach, -x.reach)))
                self.far_keys(*self.fold(queries, slot), begin, end)

    @contextmanager
    def key_tile(
        self, name: str, begin: Expr, end: Expr, bias: Buffer | None = None
    ) -> Iterator[Expr]:
        """Loops over tiles of keys. The body sets `self.scores`, which then enter the softmax."""
        keys = self.tiling.keys
        with T.serial(begin, end, annotations={"keys": name}) as tile:
            live, count = self.liveness("key", tile * keys, keys)
            with when(count > 0):
                self.keys = self.load("keys", self.x.k, tile * keys, keys)
                values = self.load("values", self.x.v, tile * keys, keys)
                yield tile * keys
                scores, hidden = self.scores, tirx.const(-math.inf, "float32")
                with when(count < keys):
                    _update(
                        "mask", scores, lambda i, j: tirx.Select(live[j] != 0, scores[i, j], hidden)
                    )
                    # A weight of zero would not cancel a NaN left in the padding.
                    _update(
                        "clear", values, lambda j, d: tirx.Select(live[j] != 0, values[j, d], ZERO)
                    )
                self.absorb(scores, bias, values)

    def near_scores(self, queries: Buffer, first_key: Expr) -> None:
        rows, keys, group = self.tiling.queries, self.tiling.keys, self.tiling.group

        def band(name: str, table: Formula) -> Buffer:
            # Query i and key j meet in row i - j + keys - 1.
            least = self.first_query - first_key - (keys - 1)
            shape = (rows + keys, self.x.head_dim)
            return _fill(name, shape, lambda u, d: table(self.head, self.x.slot(least + u), d))

        key_band = None if self.x.pos_key is None else band("key_band", self.x.pos_key)
        query_band = None if self.x.pos_query is None else band("query_band", self.x.pos_query)
        if query_band is not None:
            p2c = self.contract(
                "p2c",
                (keys, rows + group),
                lambda j, w, d: (
                    self.keys[j, d] * query_band[keys - group - j // group * group + w, d]
                ),
            )
        start = None
        if key_band is not None:
            c2p = self.contract(
                "c2p",
                (rows, keys + group),
                lambda i, w, d: queries[i, d] * key_band[i // group * group + w, d],
            )
            start = _fill("skew", (rows, keys), lambda i, j: c2p[i, i % group + keys - 1 - j])
        scores = self.content(queries, start)
        if query_band is not None:
            _update(
                "add_p2c", scores, lambda i, j: scores[i, j] + p2c[j, i + group - 1 - j % group]
            )

    def fold(self, queries: Buffer, slot: Expr) -> tuple[Buffer, Buffer | None]:
        """With one slot, q.k + q.pos_key + k.pos_query is (q + pos_query).k + a bias per query."""
        pos_key, pos_query, bias = self.x.pos_key, self.x.pos_query, None
        if pos_key is not None:
            bias = self.contract(
                "bias",
                (self.tiling.queries,),
                lambda i, d: queries[i, d] * pos_key(self.head, slot, d),
            )
        if pos_query is None:
            return queries, bias
        folded = _fill(
            "folded", queries.shape, lambda i, d: queries[i, d] + pos_query(self.head, slot, d)
        )
        return folded, bias

    def far_keys(self, queries: Buffer, bias: Buffer | None, begin: Expr, end: Expr) -> None:
        with self.key_tile("far", begin, end, bias):
            self.content(queries)

    def content(self, queries: Buffer, start: Buffer | None = None) -> Buffer:
        """The product of queries and keys, added into `start` if there is one."""

        def term(i: Expr, j: Expr, d: Expr) -> Expr:
            return queries[i, d] * self.keys[j, d]

        if start is None:
            self.scores = self.contract("scores", (self.tiling.queries, self.tiling.keys), term)
        else:
            self.scores = start
            _reduce("scores", start, self.x.head_dim, tirx.Add, term)
        return self.scores

    def absorb(self, scores: Buffer, bias: Buffer | None, values: Buffer) -> None:
        """One step of the online softmax, in base 2. `shift` trails the largest exponent so far."""
        rows, keys = (self.tiling.queries,), self.tiling.keys
        shift, total, context = self.shift, self.total, self.context
        factor = self.x.scale * math.log2(math.e)

        def biased(i: Expr, exponent: Expr) -> Expr:
            return exponent if bias is None else exponent + bias[i] * factor

        peak = _allocate("peak", rows)
        _reduce(
            "peak",
            peak,
            keys,
            tirx.max,
            lambda i, j: scores[i, j],
            lambda i: tirx.min_value("float32"),
        )

        def exponent(i: Expr) -> Expr:
            return biased(i, peak[i] * factor)

        def is_overdue(_: Expr, i: Expr) -> Expr:
            return (exponent(i) > shift[i] + HEADROOM).astype("int32")

        overdue = _allocate("overdue", (1,), "int32")
        _reduce("overdue", overdue, rows[0], tirx.Max, is_overdue, lambda _: tirx.const(0))
        with when(overdue[0] > 0):
            raised = _fill("raised", rows, lambda i: tirx.max(shift[i], exponent(i)))
            decay = _fill("decay", rows, lambda i: tirx.exp2(shift[i] - raised[i]))
            _update("raise_shift", shift, lambda i: raised[i])
            _update("decay_total", total, lambda i: total[i] * decay[i])
            _update("decay_context", context, lambda i, d: context[i, d] * decay[i])
        offset = _fill("offset", rows, lambda i: biased(i, -shift[i]))
        _update("weights", scores, lambda i, j: tirx.exp2(scores[i, j] * factor + offset[i]))
        _reduce("add_total", total, keys, tirx.Add, lambda i, j: scores[i, j])
        _reduce("add_context", context, keys, tirx.Add, lambda i, d, j: scores[i, j] * values[j, d])

    def liveness(self, name: str, first: Expr, rows: int) -> tuple[Buffer, Expr]:
        """Which tokens of a tile exist and are not padding, and how many."""

        def is_live(row: Expr) -> Expr:
            live = (first + row < self.x.length).astype("int32")
            if self.x.keeps is None:
                return live
            return live * self.x.keeps(self.sample, self.inside(first + row)).astype("int32")

        live = _fill(f"{name}_live", (rows,), is_live, "int32")
        count = _allocate(f"{name}_count", (1,), "int32")
        _reduce(
            f"{name}_count",
            count,
            rows,
            tirx.Add,
            lambda _, row: live[row],
            lambda _: tirx.const(0),
        )
        return live, count[0]

    def load(self, name: str, array: Formula, first: Expr, rows: int) -> Buffer:
        return _fill(
            name,
            (rows, self.x.head_dim),
            lambda row, d: array(self.sample, self.head, self.inside(first + row), d),
        )

    def inside(self, token: Expr) -> Expr:
        """The last tile repeats the last token, which is never live there."""
        return tirx.min(token, self.x.length - 1)

    def contract(self, name: str, shape: Sequence[int], term: Formula) -> Buffer:
        """Sums `term` over the channels of a head."""
        tile = _allocate(name, shape)
        _reduce(name, tile, self.x.head_dim, tirx.Add, term, lambda *_: ZERO)
        return tile


def _allocate(name: str, shape: Sequence[int], dtype: str = "float32") -> Buffer:
    tile = T.sblock_alloc_buffer(list(shape), dtype)
    IRBuilder.name(name, tile)
    return tile


@contextmanager
def _block(name: str, shape: Sequence[int], depth: int | None = None) -> Iterator[list[Expr]]:
    """A block over `shape`, and then over a reduction axis of `depth` if there is one."""
    extents = [*shape] if depth is None else [*shape, depth]
    with T.grid(*extents) as loops, T.sblock(name):
        kinds = "S" * len(shape) + "R" * (depth is not None)
        loops = list(loops) if len(extents) > 1 else [loops]
        axes = T.axis.remap(kinds, loops)
        yield list(axes) if len(extents) > 1 else [axes]


def _fill(name: str, shape: Sequence[int], formula: Formula, dtype: str = "float32") -> Buffer:
    tile = _allocate(name, shape, dtype)
    _update(name, tile, formula)
    return tile


def _update(name: str, tile: Buffer, formula: Formula) -> None:
    with _block(name, tile.shape) as axes:
        T.buffer_store(tile, formula(*axes), axes)


def _reduce(
    name: str,
    tile: Buffer,
    depth: int,
    combine: Formula,
    term: Formula,
    start: Formula | None = None,
) -> None:
    """Combines `term` into `tile`, beginning at `start` or else at what the tile holds."""
    with _block(name, tile.shape, depth) as (*axes, step):
        if start is not None:
            with T.init():
                T.buffer_store(tile, start(*axes), axes)
        T.buffer_store(tile, combine(tile[tuple(axes)], term(*axes, step)), axes)
