"""Where a tile lives on an NVIDIA GPU: spread over the registers of a block, or in shared memory.

Registers follow the accumulator of ``mma.m16n8k16``. A warp holds consecutive rows; of each 8 x 8
patch, lane ``4 * g + t`` holds row g, columns 2t and 2t + 1. Shared memory holds 16-bit numbers.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product

from tvm import ir, sym, tirx
from tvm.tirx import Buffer, Expr, Var
from tvm.tirx.script import builder as T

from ...te.ptx import instruction
from ..attention_blocks import assign, keep, registers
from .attention_addresses import ALL_LANES, WARP, WINDOW_ALIGNMENT, Addresses

PATCH = 8  # also the 16-bit numbers in one 16-byte access
SQUARE = 16  # the rows and the depth of one warp's product


def list_of(array: Buffer) -> list[Expr]:
    return [array[n] for n in range(int(array.shape[0]))]


def ptx(name: str, *operands: Expr | int) -> None:
    T.evaluate(instruction(name, *operands))


class Threads:
    """The threads of a block, its shared memory, and the 16-bit format that they compute in."""

    def __init__(
        self, thread: Var, warps: int, half: str, shared_elements: int, warpgroups: bool
    ) -> None:
        self.warpgroups = warpgroups
        self.thread, self.warps, self.count, self.half = thread, warps, warps * WARP, half
        self.warp, self.lane = thread // WARP, thread % WARP
        self.analyzer = sym.Analyzer()
        self.analyzer.bind(thread, ir.Range(0, self.count))
        self.shared = T.alloc_buffer(
            (shared_elements,), "uint16", scope="shared.dyn", align=WINDOW_ALIGNMENT, layout=None
        )
        size = tirx.const(2 * shared_elements, "int64")
        T.add_to_parent(tirx.AttrStmt(0, "tirx.dyn_smem_bytes", size, tirx.Evaluate(0)))
        # TVM trims a buffer to the elements that it sees named, so both ends are.
        window, _ = (
            keep(T.cuda.cvta_generic_to_shared(tirx.address_of(self.shared[end])))
            for end in (0, shared_elements - 1)
        )
        self.address = Addresses(thread, self.count, window)

    def simplify(self, expr: Expr | int) -> Expr:
        return tirx.const(expr) if isinstance(expr, int) else self.analyzer.simplify(expr)

    def pack(self, low: Expr, high: Expr, into: Expr | None = None) -> Expr:
        word = registers(1, "uint32")[0] if into is None else into
        ptx(f"cvt.rn.{self.half}x2.f32", word, high, low)
        return word

    def widen(self, bits: Expr) -> Expr:
        if self.half == "bf16":
            return tirx.reinterpret("float32", bits.astype("uint32") << 16)
        value = registers(1, "float32")[0]
        ptx("cvt.f32.f16", value, bits)
        return value

    def load_patches(self, offset: Expr, transposed: bool = False) -> list[Expr]:
        """Four 8 x 8 patches; lane ``8 * p + r`` gives the offset of row r of patch p."""
        order = ".trans" if transposed else ""
        patches = list_of(registers(4, "uint32"))
        ptx(f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16", *patches, self.address(offset))
        return patches

    def warp_barrier(self) -> None:
        ptx("bar.warp.sync", ALL_LANES)

    def barrier(self, await_copies: bool = True) -> None:
        """Waits for this thread's copies to land, then for every other thread."""
        if await_copies:
            ptx("cp.async.wait_all")
        if self.warpgroups:  # their products read shared memory by another route
            ptx("fence.proxy.async.shared::cta")
        T.evaluate(T.tvm_storage_sync("shared"))


@dataclass(frozen=True)
class Place:
    """The `row`-th row and `column`-th column among those that a thread holds."""

    row: int
    column: int = 0


class Fragment:
    """float32 in registers. A vector has one value per row, the same in the four lanes of a row."""

    def __init__(self, threads: Threads, shape: Sequence[int]) -> None:
        self.rows = shape[0] // threads.warps // PATCH
        self.columns = shape[1] // 4 if len(shape) > 1 else 1
        self.threads, self.values = threads, self.allocate()

    def allocate(self) -> Buffer:
        return registers(self.rows * self.columns, "float32")

    def index(self, place: Place) -> int:
        return place.row * self.columns + (place.column if self.columns > 1 else 0)

    def read(self, place: Place, indices: Sequence[Expr] = ()) -> Expr:
        return self.values[self.index(place)]

    def write(self, place: Place, value: Expr) -> None:
        T.buffer_store(self.values, value, [self.index(place)])

    def word(self, row: int, patch: int) -> Expr:
        """This thread's two numbers of a patch, as a tensor core takes them."""
        return self.threads.pack(*(self.read(Place(row, 2 * patch + n)) for n in range(2)))

    def square(self, down: int, across: int) -> list[Expr]:
        """One of this warp's 16 x 16 squares, as the left operand of a product."""
        return [self.word(2 * down + n % 2, 2 * across + n // 2) for n in range(4)]

    def patch_pair(self, down: int, patch: int) -> list[Expr]:
        """Sixteen rows by eight columns, as the sums of a product."""
        return [self.read(Place(2 * down + n // 2, 2 * patch + n % 2)) for n in range(4)]


class PackedFragment(Fragment):
    """The same arrangement in 16 bits, two columns to a register."""

    def allocate(self) -> Buffer:
        return registers(self.rows * self.columns // 2, "uint32")

    def read(self, place: Place, indices: Sequence[Expr] = ()) -> Expr:
        word = self.word(place.row, place.column // 2)
        return self.threads.widen((word >> 16 if place.column % 2 else word).astype("uint16"))

    def word(self, row: int, patch: int) -> Expr:
        return self.values[row * self.columns // 2 + patch]

    def load(self, source: Swizzled, first_row: Expr) -> None:
        for row, patch in product(range(0, self.rows, 2), range(0, source.columns // PATCH, 2)):
            for n, word in enumerate(source.load_square(first_row + row * PATCH, patch * PATCH)):
                assign(self.word(row + n % 2, patch + n // 2), word)


class Flags:
    """A vector of zeros and ones, which every thread holds whole as bits."""

    def __init__(self, threads: Threads, shape: Sequence[int]) -> None:
        self.threads, self.count = threads, shape[0] // WARP
        self.words = registers(self.count, "uint32")

    def read(self, place: Place, indices: Sequence[Expr]) -> Expr:
        which = self.threads.simplify(indices[0] // WARP)
        word = self.words[0]
        for n in range(1, self.count):
            word = tirx.Select(which == n, self.words[n], word)
        bit = self.threads.simplify(indices[0] % WARP).astype("uint32")
        return ((self.threads.simplify(word) >> bit) & 1).astype("int32")


class Uniform:
    """One integer, the same in every thread."""

    def __init__(self) -> None:
        self.value = registers(1, "int32")

    def read(self, place: Place, indices: Sequence[Expr]) -> Expr:
        return self.value[0]


class Shared:
    """A matrix in shared memory. Subclasses arrange it to avoid bank conflicts."""

    def __init__(self, threads: Threads, shape: Sequence[int], start: int) -> None:
        self.threads, self.start = threads, start
        self.rows, self.columns = shape

    @classmethod
    def size(cls, rows: int, columns: int) -> int:
        return rows * columns

    def offset(self, row: Expr, column: Expr) -> Expr:
        raise NotImplementedError

    def read(self, place: Place, indices: Sequence[Expr]) -> Expr:
        bits = registers(1, "uint16")[0]
        ptx("ld.shared.b16", bits, self.threads.address(self.offset(*indices)))
        return self.threads.widen(bits)

    def write_word(self, row: Expr, column: Expr, word: Expr) -> None:
        ptx("st.shared.b32", self.threads.address(self.offset(row, column)), word)


class Swizzled(Shared):
    """Eight rows at a time, in panels of at most 64 columns, as ``wgmma`` reads them.

    The 16-byte pieces of a row are permuted, so that a column of eight pieces covers all banks.
    """

    @property
    def panel(self) -> int:
        return min(self.columns, PATCH * PATCH)

    def offset(self, row: Expr, column: Expr) -> Expr:
        simplify, pieces = self.threads.simplify, self.panel // PATCH
        twist = simplify(row % PATCH // (PATCH // pieces))
        piece = simplify(column // PATCH % pieces) ^ twist
        rest = (column // self.panel * PATCH + row % PATCH) * self.panel + column % PATCH
        return self.rows_start(simplify(row // PATCH * PATCH)) + piece * PATCH + simplify(rest)

    def rows_start(self, row: Expr) -> Expr:
        """The offset of the eight rows from `row`, a multiple of eight."""
        return self.start + row * self.columns

    def load_square(self, row: Expr | int, column: int, transposed: bool = False) -> list[Expr]:
        """The four patches of a 16 x 16 square, down first and then across."""
        lane = self.threads.lane
        offset = self.offset(row + lane % 16, column + lane // 16 * PATCH)
        return self.threads.load_patches(offset, transposed)

    def load_strip(self, row: Expr | int, column: int) -> list[Expr]:
        """Four patches side by side."""
        lane = self.threads.lane
        offset = self.offset(row + lane % PATCH, column + lane // PATCH * PATCH)
        return self.threads.load_patches(offset)


class Alternating(Swizzled):
    """One of two copies, so that the other can be filled. `stage` holds the distance to it."""

    def __init__(self, threads: Threads, shape: Sequence[int], start: int, stage: Expr) -> None:
        super().__init__(threads, shape, start)
        self.stage = stage

    def rows_start(self, row: Expr) -> Expr:
        return self.stage + super().rows_start(row)


class Ring(Swizzled):
    """A band that slides by `step` rows, which wrap around after `period`.

    Rows past the period can be read only while the band is `rewound`.
    """

    def __init__(
        self, threads: Threads, shape: Sequence[int], start: int, step: int, period: int
    ) -> None:
        super().__init__(threads, shape, start)
        self.origin, self.step, self.period = registers(1, "int32")[0], step, period
        self.is_rewound = False

    @contextmanager
    def rewound(self) -> Iterator[None]:
        assign(self.origin, tirx.const(0))
        self.is_rewound = True
        yield
        self.is_rewound = False

    def slide(self) -> None:
        assign(self.origin, tirx.Select(self.origin == 0, self.period, self.origin) - self.step)

    def rows_start(self, row: Expr) -> Expr:
        if self.is_rewound:
            return super().rows_start(row)
        moved = keep(self.origin + self.threads.simplify(row // self.step * self.step))
        wrapped = keep(tirx.Select(moved < self.period, moved, moved - self.period))
        return wrapped * self.columns + super().rows_start(row % self.step)


class Patched(Shared):
    """8 x 8 patches. A row keeps to four banks, so each row may be read at a shift of its own."""

    def offset(self, row: Expr, column: Expr) -> Expr:
        patch = row // PATCH * (self.columns // PATCH) + column // PATCH
        return self.start + (patch * PATCH + row % PATCH) * PATCH + column % PATCH


class Padded(Shared):
    """Rows an odd number of pieces apart, which suits both writing rows and reading diagonals."""

    @classmethod
    def size(cls, rows: int, columns: int) -> int:
        return rows * (columns + PATCH)

    def offset(self, row: Expr, column: Expr) -> Expr:
        return self.start + row * (self.columns + PATCH) + column
