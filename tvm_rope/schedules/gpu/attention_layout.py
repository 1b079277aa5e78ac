"""Chooses the storage of each tile, by its name, and shares out the shared memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tvm.tirx import Buffer, Expr

from ..attention_blocks import shape_of
from .attention_storage import (
    Alternating,
    Flags,
    Fragment,
    PackedFragment,
    Padded,
    Patched,
    Ring,
    Shared,
    Swizzled,
    Threads,
    Uniform,
)

# In the order of their addresses.
SHARED: dict[str, type[Shared]] = {
    "key_band": Ring,
    "values": Swizzled,
    "keys": Swizzled,
    "query_band": Ring,
    "c2p": Patched,
    "p2c": Padded,
}
QUERIES = ("queries", "folded")


class Layout:
    """Sizes and offsets are in 16-bit numbers.

    Single warps hold the queries in registers. Warpgroups leave them in shared memory: that spares
    scarce registers, and ptxas 13.0 lets one `wgmma` of a loop overwrite the constant registers of
    another.
    """

    def __init__(self, tiles: Sequence[Buffer], far: Collection[Buffer], warpgroups: bool) -> None:
        self.tiles, self.far, self.warpgroups = tiles, far, warpgroups
        shapes = {tile.name: shape_of(tile) for tile in tiles}
        keys, queries = math.prod(shapes["keys"]), math.prod(shapes["result"])
        self.key_rows, self.stage_size = shapes["keys"][0], 2 * keys
        self.starts = {"result": 0}
        self.first_stage = end = queries if warpgroups else 0
        for name, kind in SHARED.items():
            if name in shapes:
                self.starts[name], end = end, end + kind.size(*shapes[name])
                # The rows that it gives up are read once, before the values arrive there.
                end -= keys * self.is_short(name)
        # Far tiles use the near tiles' memory for two stages, and queries that of p2c in passing.
        stages_end = self.first_stage + 2 * self.stage_size
        passing = max(self.starts.get("p2c", end), stages_end)
        self.starts["query_rows"] = 0 if warpgroups else passing
        self.size = max(end, stages_end, self.starts["query_rows"] + queries)

    def is_short(self, name: str) -> bool:
        """Warpgroups carry c2p from tile to tile, and so need one tile less of its band."""
        return self.warpgroups and name == "key_band"

    def storage(self, threads: Threads, stage: Expr) -> dict[Buffer, Any]:
        """`stage` is the register that holds the offset of the far tiles' current stage."""

        def place(tile: Buffer) -> Any:
            name, shape = tile.name, shape_of(tile)
            if SHARED.get(name) is Ring:
                period = shape[0] - self.key_rows * self.is_short(name)
                return Ring(threads, shape, self.starts[name], self.key_rows, period)
            if name in SHARED and tile in self.far:
                start = self.first_stage + (name == "values") * math.prod(shape)
                return Alternating(threads, shape, start, stage)
            if name in self.starts:
                return SHARED.get(name, Swizzled)(threads, shape, self.starts[name])
            if name in QUERIES and self.warpgroups:
                return Swizzled(threads, shape, self.starts["query_rows"])
            if name.endswith("_live"):
                return Flags(threads, shape)
            if str(tile.dtype) == "int32":
                return Uniform()
            return (PackedFragment if name in QUERIES else Fragment)(threads, shape)

        return {tile: place(tile) for tile in self.tiles}
