"""One thread block per task: the copies and barriers between the blocks of the tile program.

A near tile of keys takes two barriers. After the first, its values are copied in while the tensor
cores compute scores. After the second, the next keys and the new rows of the bands are copied in
while the softmax and the product with the values run. A far tile takes one: the bands' memory is
free to receive the next keys and values.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack

from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var
from tvm.tirx.script import builder as T

from ...spec import Knobs
from ...te.builder import when
from ..attention_blocks import Block, Lowering, assign, blocks_in, find, registers, substitute
from .attention_addresses import WARP
from .attention_copies import Copies
from .attention_instructions import Instructions
from .attention_layout import Layout
from .attention_storage import Ring, Threads, list_of, ptx
from .attention_warpgroups import WarpgroupProducts
from .attention_warps import WarpProducts

ALWAYS = tirx.const(True)
BANDS = ("key_band", "query_band")
# The lanes of a row keep these reductions apart, until one of the other blocks needs the whole.
PER_LANE, JOINING = ("peak", "add_total"), ("raised", "inverse")
FOLD = ("bias", "folded")
# These are emitted out of turn, with the keys or with the scores.
MOVED = ("key_count", "query_rows", "queries", *FOLD, "values", *BANDS, "p2c", "c2p", "skew")


class Pipeline(Lowering):
    """`aligned` names the blocks whose source may be copied 16 bytes at a time."""

    def __init__(
        self, definition: tirx.PrimFunc, half: str, aligned: set[str], knobs: Knobs
    ) -> None:
        super().__init__(definition)
        self.half, self.aligned, self.knobs = half, aligned, knobs
        self.partial: dict[Buffer, Callable[[Expr, Expr], Expr]] = {}
        self.task_blocks = blocks_in(self.task.body)
        far = {
            block.target
            for loop in find(self.task.body, tirx.For)
            if loop.annotations.get("keys") == "far"
            for block in blocks_in(loop).values()
        }
        self.layout = Layout(self.tiles, far, bool(knobs["warpgroups"]))

    def bind(self, var: Var, value: Expr) -> None:
        """Through an instruction, or the compiler would work the value out again in every loop."""
        self.bound[var] = registers(1, "int32")[0]
        ptx("mov.s32", self.bound[var], value.astype("int32"))

    def emit_tasks(self) -> None:
        warps, warpgroups = self.knobs["warps"], bool(self.knobs["warpgroups"])
        with (
            T.launch_thread("blockIdx.x", self.task_loop.extent) as task,
            T.launch_thread("threadIdx.x", warps * WARP) as thread,
            T.attr(0, "tirx.launch_bounds_min_blocks_per_sm", self.knobs["resident"]),
        ):
            self.bind(self.task_loop.loop_var, task)
            self.threads = Threads(thread, warps, self.half, self.layout.size, warpgroups)
            self.stage, self.fetched_tile = (registers(1, "int32")[0] for _ in range(2))
            self.storage = self.layout.storage(self.threads, self.stage)
            self.rings = [tile for tile in self.storage.values() if isinstance(tile, Ring)]
            self.instructions = Instructions(self.threads, self.storage, self.knobs["warp_rows"])
            self.copies = Copies(self.instructions, self.aligned)
            products = WarpgroupProducts if warpgroups else WarpProducts
            self.products = products(self.instructions, self.knobs)
            self.emit(self.task.body)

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
            assign(self.fetched_tile, tirx.const(-1))
            assign(self.stage, tirx.const(0))
            live = self.blocks["key_live"]
            self.mask_ahead = [
                (load, list_of(registers(live.shape[0] // WARP, load.ty.dtype)))
                for load in find(live.value, ir.TensorLoad)
            ]
            super().emit_loop(loop)

    def emit_block(self, block: Block) -> None:
        if block.name == "key_live":
            with self.unless_prefetched():
                self.read_mask(self.loop.loop_var)
                self.count_keys(self.loop.loop_var)
        elif block.name == "keys":
            with self.unless_prefetched():
                self.start_afresh()
            self.threads.barrier()
        elif block.name == "scores":
            (self.far_scores if self.is_far else self.near_scores)(block)
        elif block.name == "clear":
            self.copies.clear(block)
            self.threads.barrier(await_copies=False)
        elif block.name in PER_LANE:
            self.instructions.reduce_lanes(block, self.storage[block.target])
            self.partial[block.target] = block.combine
        elif block.name == "add_context":
            self.products.accumulate(block, lambda: self.count_keys(self.loop.loop_var + 1))
            if self.is_far:
                self.switch_stage()
        elif block.name in JOINING:
            read = {load.source for load in find(block.value, ir.TensorLoad)}
            for tile in read & self.partial.keys():
                self.instructions.join_lanes(self.partial[tile], self.storage[tile])
            self.instructions.emit(block)
        elif block.name == "result":
            self.threads.barrier()
            self.instructions.emit(block)
            self.threads.barrier()
        elif block.name == "store":
            self.copies.write_back(block)
        elif block.name not in MOVED:
            self.instructions.emit(block)

    def read_mask(self, tile: Expr) -> None:
        key = self.blocks["key_live"].axes[0]
        for load, ahead in self.mask_ahead:
            for word, register in enumerate(ahead):
                at = {self.loop.loop_var: tile, key: word * WARP + self.threads.lane}
                assign(register, self.copies.read_now(substitute(load, at)))

    def count_keys(self, tile: Expr) -> None:
        """Which keys of a tile are live, from the mask as `read_mask` left it."""
        live = self.blocks["key_live"].at({self.loop.loop_var: tile})
        ready = {load.source: ahead for load, ahead in self.mask_ahead}
        self.instructions.vote(live, self.storage[live.target], ready)
        self.instructions.emit(self.blocks["key_count"])

    def unless_prefetched(self) -> AbstractContextManager[None]:
        """Nothing useful is on its way for the first tile, or for one that follows padding."""
        return when(self.fetched_tile != self.loop.loop_var)

    def start_afresh(self) -> None:
        """Fetches all that a tile needs. The queries come too, which saves one wait for memory."""
        self.threads.barrier()
        with ExitStack() as rewound:
            for ring in self.rings:
                rewound.enter_context(ring.rewound())
            blocks = [self.task_blocks["query_rows"], *self.prefetched]
            for start in [self.copies.prepare(block) for block in blocks]:
                start(ALWAYS)
            self.threads.barrier()
            if not self.threads.warpgroups:
                self.instructions.emit(self.task_blocks["queries"])
            for name in FOLD:
                if self.is_far and name in self.task_blocks:
                    self.instructions.emit(self.task_blocks[name])
            if "c2p" in self.blocks:
                self.products.begin_c2p(self.blocks["c2p"])

    def prepare_next(self) -> Callable[[], None]:
        """The next tile's bands are this tile's, moved down by one tile of keys."""
        tile, keys = self.loop.loop_var, self.layout.key_rows
        starts = [self.copies.prepare(it.at({tile: tile + 1}), keys) for it in self.prefetched]

        def start_all() -> None:
            assign(self.fetched_tile, tile + 1)
            self.read_mask(tile + 1)
            # After the last tile this copies zeros: a branch would keep other work from mixing in.
            for start in starts:
                start(tile + 1 < self.loop.min + self.loop.extent)

        return start_all

    def near_scores(self, block: Block) -> None:
        fetch_next = self.prepare_next()
        fetch_values = self.copies.prepare(self.blocks["values"])
        self.products.positions(self.blocks, lambda: fetch_values(ALWAYS))
        self.products.accumulate(block, lambda: None)
        self.threads.barrier()
        for ring in self.rings:
            ring.slide()
        fetch_next()

    def far_scores(self, block: Block) -> None:
        def fetch_next() -> None:
            self.switch_stage()
            self.prepare_next()()
            self.switch_stage()

        self.products.accumulate(block, fetch_next)

    def switch_stage(self) -> None:
        assign(self.stage, self.stage ^ self.layout.stage_size)
