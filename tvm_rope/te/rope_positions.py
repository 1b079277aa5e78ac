"""RoPE's position stage: each token's rows, always safe to read, and its gain."""

import math
from typing import NamedTuple

from tvm import tirx
from tvm.tirx.script import builder as T

from ..spec.rope import SECTION_PREFIXES
from .builder import Buffer, Expr, let, store
from .rope_coordinates import Coordinates


class Rows(NamedTuple):
    rows: list[Buffer]
    """One buffer per M-RoPE axis or grid section."""
    gain: Buffer
    """The factor on a token's cosines: 1, or NaN if its position is invalid."""


def define_positions(at: Coordinates) -> Rows:
    spec, kernel, source = at.spec, at.kernel, at.spec.positions
    axis_count = max(source.axes) + 1 if source.axes else 1
    offset = kernel.scalar("offset", "int64")
    sequences = kernel.scalar("sequences")
    if source.ids:
        shape = [axis_count, *at.token_shape] if source.axes else at.token_shape
        ids = kernel.array("ids", source.ids, shape)
    if source.offsets:
        shape = at.token_shape if source.ids else [sequences]
        offsets = kernel.array("offsets", source.offsets, shape)
    if source.cu_seqlens:
        starts = kernel.array("cu_seqlens", source.cu_seqlens, [sequences + 1])
        steps = kernel.scalar("search_steps")
    width = kernel.scalar("grid_width").astype("uint32") if source.grid else None
    bounded = spec.angles[0].kind != "frequencies"
    prefixes = SECTION_PREFIXES[: spec.sections]
    limits = [kernel.scalar(f"{name}rows").astype("int64") for name in prefixes]

    row_type = kernel.machine.index if bounded else "int64"
    count = max(axis_count, spec.sections)
    rows = [kernel.scratch(f"row{i}", [at.tokens], row_type) for i in range(count)]
    gain = kernel.scratch("gain", [at.tokens], at.compute)

    def position(t: Expr) -> None:
        token = at.token(t)
        sequence, index = token if spec.batched else (kernel.index(0), t)
        valid = []
        if source.cu_seqlens:
            sequence = _last_start_not_after(t, starts, sequences, steps, kernel.machine.index)
            start, end = let(starts[sequence].astype("int64")), starts[sequence + 1]
            wide = t.astype("int64")
            valid += [start >= 0, start <= wide, wide < end.astype("int64")]
            index = wide - start
        if source.grid:
            pixel = index.astype("uint32")
            places = [tirx.truncdiv(pixel, width), tirx.truncmod(pixel, width)]
        elif source.ids:
            leads = [[axis] for axis in range(axis_count)] if source.axes else [[]]
            places = [ids[(*lead, *token)] for lead in leads]
        else:
            places = [index]
        shift = offset
        if source.offsets:
            shift = offsets[tuple(token) if source.ids else sequence].astype("int64")

        for i, (buffer, place) in enumerate(zip(rows, places, strict=True)):
            row, section = let(place.astype("int64") + shift), i if source.grid else 0
            limit, policy = limits[section], spec.angles[section].out_of_range
            if bounded and policy == "wrap":
                row = tirx.floormod(row, limit)
            elif bounded:
                if policy == "raise" and (not source.axes or i in source.axes):
                    valid += [row >= 0, row < limit]
                row = tirx.max(tirx.min(row, limit - 1), 0)
            store(buffer, [t], row.astype(row_type))
        one = tirx.const(1, at.compute)
        nan = tirx.const(math.nan, at.compute)
        store(gain, [t], tirx.Select(tirx.all(*valid), one, nan) if valid else one)

    kernel.stage("position", [at.tokens], position)
    return Rows(rows, gain)


def _last_start_not_after(t: Expr, starts: Buffer, count: Expr, steps: Expr, dtype: str) -> Expr:
    """A bisection whose probes stay below `count` whatever `starts` holds."""
    found = T.sblock_alloc_buffer([1], dtype, scope="local", layout=None)
    store(found, [0], tirx.const(0, dtype))
    with T.serial(steps) as step:
        probe = let(tirx.min(found[0] + (tirx.const(1, dtype) << (steps - 1 - step)), count - 1))
        reached = starts[probe].astype("int64") <= t.astype("int64")
        store(found, [0], tirx.Select(reached, probe, found[0]))
    return let(found[0])
