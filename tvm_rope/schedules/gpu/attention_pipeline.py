"""One thread block per task: the storage of each tile, and the copies and barriers between blocks.

A tile of keys takes two barriers. After the first, its values are copied in while the tensor cores
compute scores. After the second, the next keys and the new rows of the bands are copied in while
the softmax and the product with the values run.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tvm import tirx
from tvm.tirx import Buffer, Expr
from tvm.tirx.script import builder as T

from ..attention_blocks import Block, Lowering, blocks_in, registers, shape_of
from .attention_instructions import Instructions
from .attention_storage import (
    WARP,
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

ALWAYS = tirx.const(True)
BANDS = ("key_band", "query_band")
SHARED: dict[str, type[Shared]] = {
    "keys": Swizzled,
    "values": Swizzled,
    "key_band": Ring,
    "query_band": Ring,
    "c2p": Patched,
    "p2c": Padded,
}
# These pass through shared memory only before and after the keys, in the space of c2p and p2c.
STAGED = ("query_rows", "result")
PACKED = ("queries", "folded")


def shared_layout(shapes: Mapping[str, tuple[int, ...]]) -> tuple[dict[str, int], int]:
    """Where each shared tile starts, and the 16-bit numbers that they take together."""
    starts, end, staging = {}, 0, 0
    for name, kind in SHARED.items():
        if name in shapes:
            starts[name], end = end, end + kind.size(*shapes[name])
            staging = staging if name in ("c2p", "p2c") else end
    starts |= dict.fromkeys(STAGED, staging)
    return starts, max(end, staging + Swizzled.size(*shapes["result"]))


class Pipeline(Lowering):
    """`aligned` names the blocks whose source may be copied 16 bytes at a time."""

    def __init__(
        self, definition: tirx.PrimFunc, half: str, aligned: set[str], knobs: Mapping[str, int]
    ) -> None:
        super().__init__(definition)
        self.half, self.aligned, self.knobs = half, aligned, knobs
        self.shapes = {tile.name: shape_of(tile) for tile in self.tiles}
        self.starts, self.shared_elements = shared_layout(self.shapes)

    def emit_tasks(self) -> None:
        warps = self.knobs["warps"]
        with (
            T.launch_thread("blockIdx.x", self.task_loop.extent) as task,
            T.launch_thread("threadIdx.x", warps * WARP) as thread,
            T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", self.knobs["resident"]),
        ):
            self.bind(self.task_loop.loop_var, task)
            self.threads = Threads(thread, warps, self.half, self.shared_elements)
            self.origin, self.fetched_tile = registers(1, "int32"), registers(1, "int32")
            storage = {tile: self.place(tile) for tile in self.tiles}
            self.instructions = Instructions(
                self.threads, storage, self.shapes["result"][0] // warps, self.knobs["batch"]
            )
            self.emit(self.task.body)

    def place(self, tile: Buffer) -> Any:
        name, shape = tile.name, shape_of(tile)
        if name in BANDS:
            return Ring(self.threads, shape, self.starts[name], self.origin)
        if name in self.starts:
            return SHARED.get(name, Swizzled)(self.threads, shape, self.starts[name])
        if name.endswith("_live"):
            return Flags(self.threads, shape)
        if name.endswith("_count"):
            return Uniform()
        return (PackedFragment if name in PACKED else Fragment)(self.threads, shape)

    def scalar(self, expr: Expr) -> Expr:
        return self.instructions.evaluate(expr, {})

    def emit_loop(self, loop: tirx.For) -> None:
        if "keys" in loop.annotations:
            blocks = blocks_in(loop)
            self.loop, self.prefetched = (
                loop,
                [blocks[name] for name in ("keys", *BANDS) if name in blocks],
            )
            T.buffer_store(self.fetched_tile, -1, [0])
        super().emit_loop(loop)

    def emit_block(self, block: Block) -> None:
        if block.name == "query_rows":
            self.fetch(block)
            self.threads.barrier()
        elif block.name == "keys":
            self.await_keys()
        elif block.name == "values":
            self.fetch(block)
        elif block.name == "scores":
            self.overlap_next_keys(block)
        elif block.name == "result":
            self.threads.barrier()
            self.instructions.emit(block)
            self.threads.barrier()
        elif block.name == "store":
            self.instructions.write_back(block)
        elif block.name not in BANDS:
            self.instructions.emit(block)

    def fetch(self, block: Block) -> None:
        self.instructions.prepare_fetch(block, block.shape[0], block.name in self.aligned)(ALWAYS)

    def await_keys(self) -> None:
        """Nothing useful is on its way for the first tile, or for one that follows padding."""
        with T.If(self.fetched_tile[0] != self.loop.loop_var), T.Then():
            self.threads.barrier()
            T.buffer_store(self.origin, 0, [0])
            starts = [
                self.instructions.prepare_fetch(block, block.shape[0], block.name in self.aligned)
                for block in self.prefetched
            ]
            for start in starts:
                start(ALWAYS)
        self.threads.barrier()

    def overlap_next_keys(self, scores: Block) -> None:
        """The next tile's bands are this tile's, moved down by one tile of keys."""
        tile, keys = self.loop.loop_var, scores.shape[1]
        starts = [
            self.instructions.prepare_fetch(
                block.at({tile: tile + 1}), keys, block.name in self.aligned
            )
            for block in self.prefetched
        ]
        self.instructions.emit(scores)
        self.threads.barrier()
        origin = self.origin[0]
        T.buffer_store(self.origin, tirx.Select(origin == 0, scores.shape[0], origin - keys), [0])
        T.buffer_store(self.fetched_tile, tile + 1, [0])
        # After the last tile this copies zeros: a branch would keep the softmax from mixing in.
        for start in starts:
            start(tile + 1 < self.loop.min + self.loop.extent)
