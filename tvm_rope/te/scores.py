"""out[i, j] = scale * (c2c[i, j] + c2p[i, slot(i - j)] + p2c[j, slot(i - j)]), tile by tile.

Blocks, inside `tile`: `slots`, `content`, `by_query`, `by_key` and `score`. Each gather
runs along the rows of its source, so `by_key` holds the tile transposed.
"""

from functools import reduce
from operator import add

from tvm import tirx

from ..spec import ArraySpec, Knobs
from ..spec.scores import ScoresSpec
from .builder import Expr, Machine, let, store, when
from .numbers import compute_type, narrow, widen
from .scores_tiles import Tiled, tiles_over
from .slots import slot_of


def define(spec: ScoresSpec, machine: Machine, knobs: Knobs) -> tirx.PrimFunc:
    """`rows` and `columns` size a tile. Where it overhangs the matrix it rereads the last row and
    column, unless `trim` is set: then it is cut short, its gathers to a multiple of `trim`.
    """
    kernel = Tiled("scores", machine, spec.leading, spec.wide)
    dtype, real = spec.c2c.dtype, compute_type(spec.c2c.dtype)
    rows, columns, trim = knobs["rows"], knobs["columns"], knobs.get("trim", 0)
    length, width, reach = (kernel.scalar(name) for name in ("length", "width", "reach"))
    scale = kernel.scalar("scale", real)
    table = kernel.array("table", ArraySpec("int32"), [2 * reach + 1])
    c2c, c2p, p2c, out = (
        kernel.array(name, array, [*kernel.batch, length, last]) if array else None
        for name, array, last in (
            ("c2c", spec.c2c, length),
            ("c2p", spec.c2p, width),
            ("p2c", spec.p2c, width),
            ("out", spec.out, length),
        )
    )
    names = [name for name in ("c2c", "c2p", "p2c", "out") if getattr(spec, name)]
    units = {name: kernel.scalar(f"{name}_unit", real) for name in names if dtype == "int8"}

    def score(terms: dict[str, Expr]) -> Expr:
        values = {name: widen(term, dtype, machine, real) for name, term in terms.items()}
        if not units:
            return narrow(let(reduce(add, values.values()) * scale), dtype, machine)
        total = reduce(add, (value * units[name] for name, value in values.items()))
        nearest = tirx.nearbyint(total * scale / units["out"])
        return tirx.max(tirx.min(nearest, 127.0), -128.0).astype("int32").astype(dtype)

    def emit() -> None:
        grid = [*kernel.batch, tiles_over(length, rows), tiles_over(length, columns)]
        with kernel.each("tile", grid) as (*matrix, tile_row, tile_column):
            top, left = tile_row * rows, tile_column * columns
            shape = gathered = [rows, columns]
            if trim:
                shape = [tirx.min(length - top, rows), tirx.min(length - left, columns)]
                gathered = [tiles_over(extent, trim) * trim for extent in shape]

            def last(position: Expr) -> Expr:
                return tirx.min(position, length - 1)

            def content_at(i: Expr, j: Expr) -> Expr:
                at = (top + i, left + j)
                return c2c[(*matrix, *(at if trim else map(last, at)))]

            content = kernel.fill("content", kernel.held([rows, columns], dtype), content_at, shape)
            terms = {"c2c": lambda i, j: content[i, j]}
            if c2p is not None or p2c is not None:
                nearest = top - left - (columns - 1)
                slots = kernel.fill(
                    "slots",
                    kernel.held([rows + columns], "int32"),
                    lambda step: slot_of(table, reach, nearest + step),
                    [gathered[0] + columns],
                )

            def slot(i: Expr, j: Expr) -> Expr:
                return kernel.index(slots[i - j + (columns - 1)])

            if c2p is not None:
                by_query = kernel.fill(
                    "by_query",
                    kernel.held([rows, columns], dtype),
                    lambda i, j: c2p[(*matrix, last(top + i), slot(i, j))],
                    gathered,
                )
                terms["c2p"] = lambda i, j: by_query[i, j]
            if p2c is not None:
                by_key = kernel.fill(
                    "by_key",
                    kernel.held([columns, rows], dtype),
                    lambda j, i: p2c[(*matrix, last(left + j), slot(i, j))],
                    gathered[::-1],
                )
                terms["p2c"] = lambda i, j: by_key[j, i]

            def write(i: Expr, j: Expr) -> None:
                value = score({name: term(i, j) for name, term in terms.items()})
                with when(bool(trim) or tirx.all(top + i < length, left + j < length)):
                    store(out, [*matrix, top + i, left + j], value)

            kernel.step("score", shape, write)

    kernel.statement(emit)
    return kernel.finish(noalias=True)
