"""One thread block per task: the storage of each tile, and the copies and barriers between blocks.

A near tile of keys takes two barriers. After the first, its values are copied in while the tensor
cores compute scores. After the second, the next keys and the new rows of the bands are copied in
while the softmax and the product with the values run. A far tile takes one: the bands' memory is
free to receive the next keys and values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr
from tvm.tirx.script import builder as T

from ...spec import Knobs
from ..attention_blocks import (
    Block,
    Lowering,
    blocks_in,
    find,
    registers,
    shape_of,
    substitute,
)
from .attention_copies import Copies
from .attention_instructions import Instructions
from .attention_storage import (
    WARP,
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
    assign,
    list_of,
)
from .attention_warpgroups import WarpgroupProducts
from .attention_warps import WarpProducts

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
# These pass through shared memory only before and after the keys.
STAGED = ("query_rows", "result")
PACKED = ("queries", "folded")
# The lanes of a row keep these reductions apart, until one of the other blocks needs the whole.
PER_LANE, JOINING = ("peak", "add_total"), ("raised", "inverse")
# These are emitted together with the block before them, or with the scores.
FOLDED_IN = ("values", *BANDS, "p2c", "c2p", "skew")


def shared_layout(shapes: Mapping[str, tuple[int, ...]]) -> tuple[dict[str, int], int]:
    """Where each shared tile starts, and the 16-bit numbers that they take together."""
    starts, end = {}, 0
    for name, kind in SHARED.items():
        if name in shapes:
            starts[name], end = end, end + kind.size(*shapes[name])
    starts |= dict.fromkeys(STAGED, 0)
    return starts, max(end, 4 * math.prod(shapes["keys"]), math.prod(shapes["result"]))


class Pipeline(Lowering):
    """`aligned` names the blocks whose source may be copied 16 bytes at a time."""

    def __init__(
        self, definition: tirx.PrimFunc, half: str, aligned: set[str], knobs: Knobs
    ) -> None:
        super().__init__(definition)
        self.half, self.aligned, self.knobs = half, aligned, knobs
        self.shapes = {tile.name: shape_of(tile) for tile in self.tiles}
        self.starts, self.shared_elements = shared_layout(self.shapes)
        self.partial: dict[Buffer, Callable[[Expr, Expr], Expr]] = {}
        self.far_tiles = {
            block.target
            for loop in find(self.task.body, tirx.For)
            if loop.annotations.get("keys") == "far"
            for block in blocks_in(loop).values()
        }

    def emit_tasks(self) -> None:
        warps, warpgroups = self.knobs["warps"], bool(self.knobs["warpgroups"])
        with (
            T.launch_thread("blockIdx.x", self.task_loop.extent) as task,
            T.launch_thread("threadIdx.x", warps * WARP) as thread,
            T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", self.knobs["resident"]),
        ):
            self.bind(self.task_loop.loop_var, task)
            self.threads = Threads(thread, warps, self.half, self.shared_elements, warpgroups)
            self.origin, self.stage, self.fetched_tile = (registers(1, "int32") for _ in range(3))
            self.storage = {tile: self.place(tile) for tile in self.tiles}
            self.instructions = Instructions(self.threads, self.storage, self.knobs["warp_rows"])
            self.copies = Copies(self.instructions, self.aligned)
            products = WarpgroupProducts if warpgroups else WarpProducts
            self.products = products(self.instructions, self.knobs["batch"])
            self.emit(self.task.body)

    def place(self, tile: Buffer) -> Any:
        name, shape = tile.name, shape_of(tile)
        if name in BANDS:
            return Ring(self.threads, shape, self.starts[name], self.origin, self.knobs["keys"])
        if name in self.starts and tile in self.far_tiles:
            return Alternating(self.threads, shape, self.starts[name], self.stage)
        if name in self.starts:
            return SHARED.get(name, Swizzled)(self.threads, shape, self.starts[name])
        if name.endswith("_live"):
            return Flags(self.threads, shape)
        if name.endswith("_count") or name == "overdue":
            return Uniform()
        return (PackedFragment if name in PACKED else Fragment)(self.threads, shape)

    def scalar(self, expr: Expr) -> Expr:
        return self.instructions.evaluate(expr, {})

    def emit_loop(self, loop: tirx.For) -> None:
        if "keys" not in loop.annotations:
            super().emit_loop(loop)
            return
        with self.threads.address.hoisted():
            self.loop, self.blocks = loop, blocks_in(loop)
            self.is_far = loop.annotations["keys"] == "far"
            early = ("keys", "values") if self.is_far else ("keys", *BANDS)
            self.prefetched = [self.blocks[name] for name in early if name in self.blocks]
            assign(self.fetched_tile[0], tirx.const(-1))
            assign(self.stage[0], tirx.const(0))
            live = self.blocks["key_live"]
            self.mask_ahead = [
                (load, list_of(registers(live.shape[0] // WARP, load.ty.dtype)))
                for load in find(live.value, ir.TensorLoad)
            ]
            super().emit_loop(loop)

    def emit_block(self, block: Block) -> None:
        target = self.storage.get(block.target)
        if block.name == "query_rows":
            self.copies.prepare(block)(ALWAYS)
            self.threads.barrier()
        elif block.name == "key_live":
            self.vote_on_keys(block, target)
        elif block.name == "keys":
            self.await_keys()
        elif block.name == "scores":
            (self.far_scores if self.is_far else self.near_scores)(block, target)
        elif block.name == "clear":
            self.copies.clear(block)
            self.threads.barrier(await_copies=False)
        elif block.name in PER_LANE:
            self.instructions.reduce_lanes(block, target)
            self.partial[block.target] = block.combine
        elif block.name == "add_context":
            self.products.accumulate(block, target, lambda: None)
            if self.is_far:
                self.switch_stage()
        elif block.name in JOINING:
            for tile in self.partial.keys() & {
                it.source for it in find(block.value, ir.TensorLoad)
            }:
                self.instructions.join_lanes(self.partial[tile], self.storage[tile])
            self.instructions.emit(block)
        elif block.name == "result":
            self.threads.barrier()
            self.instructions.emit(block)
            self.threads.barrier()
        elif block.name == "store":
            self.copies.write_back(block)
        elif block.name not in FOLDED_IN:
            self.instructions.emit(block)

    def read_mask(self, tile: Expr) -> None:
        key = self.blocks["key_live"].axes[0]
        for load, ahead in self.mask_ahead:
            for word, register in enumerate(ahead):
                at = {self.loop.loop_var: tile, key: word * WARP + self.threads.lane}
                assign(register, substitute(load, at))

    def vote_on_keys(self, block: Block, target: Flags) -> None:
        """The mask is read a tile ahead, so that no one waits for it."""
        with T.If(self.fetched_tile[0] != self.loop.loop_var), T.Then():
            self.read_mask(self.loop.loop_var)
        self.instructions.vote(block, target, {it.source: ahead for it, ahead in self.mask_ahead})

    def await_keys(self) -> None:
        """Nothing useful is on its way for the first tile, or for one that follows padding."""
        with T.If(self.fetched_tile[0] != self.loop.loop_var), T.Then():
            assign(self.origin[0], tirx.const(0))
            starts = [self.copies.prepare(block) for block in self.prefetched]
            self.threads.barrier()
            for start in starts:
                start(ALWAYS)
            if "c2p" in self.blocks and self.threads.warpgroups:
                self.threads.barrier()
                self.products.begin_c2p(self.blocks["c2p"])
        self.threads.barrier()

    def prepare_next(self) -> Callable[[], None]:
        """The next tile's bands are this tile's, moved down by one tile of keys."""
        tile, keys = self.loop.loop_var, self.shapes["keys"][0]
        starts = [self.copies.prepare(it.at({tile: tile + 1}), keys) for it in self.prefetched]

        def start_all() -> None:
            assign(self.fetched_tile[0], tile + 1)
            self.read_mask(tile + 1)
            # After the last tile this copies zeros: a branch would keep other work from mixing in.
            for start in starts:
                start(tile + 1 < self.loop.min + self.loop.extent)

        return start_all

    def near_scores(self, block: Block, target: Fragment) -> None:
        values = self.copies.prepare(self.blocks["values"])
        fetch_next = self.prepare_next()
        self.products.positions(self.blocks, lambda: values(ALWAYS))
        self.products.accumulate(block, target, lambda: None)
        self.threads.barrier()
        origin, (rows, keys) = self.origin[0], block.shape
        assign(origin, tirx.Select(origin == 0, rows, origin - keys))
        fetch_next()

    def far_scores(self, block: Block, target: Fragment) -> None:
        def fetch_next() -> None:
            self.switch_stage()
            self.prepare_next()()
            self.switch_stage()

        self.products.accumulate(block, target, fetch_next)

    def switch_stage(self) -> None:
        assign(self.stage[0], self.stage[0] ^ 2 * math.prod(self.shapes["keys"]))
