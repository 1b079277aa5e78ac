"""Lays a function's buffers out as arrays of words, or of vectors of words.

WGSL gives an array one element type and has no 8- or 16-bit ones. So each buffer gets the widest
element that all of its stores allow. Stores of less than a word must spare the rest of the word,
which another thread may own: scratch gives each such piece a word of its own, and arrays, whose
layout is the caller's, are changed atomically.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tvm
from tvm import tirx

from ..spec import ITEMSIZE
from ..te.builder import Buffer, Expr
from .lowering import collect
from .vulkan_numbers import Value, extract, from_pieces, mask, to_pieces
from .vulkan_pairs import Pair
from .vulkan_words import Code, Word

_WORD_BYTES, _VECTOR_BYTES = 4, 16
LANE = "lane_of"
"""Stands for picking a vector's lane at run time, which TIR has no node for."""


def split_type(typed: Any) -> tuple[str, int]:
    """The element type and the lanes of a vector or scalar type."""
    dtype, _, lanes = str(typed).partition("x")
    return dtype, int(lanes or 1)


class Run(NamedTuple):
    """The neighbouring elements that an access reaches from each lane of `first`."""

    first: Expr
    dtype: str
    stride: int
    """Bytes per unit of the index."""
    length: int
    span: int
    """The largest power of two that divides both its address and its size, in bytes."""


@dataclass(frozen=True)
class Split:
    """A position as a multiple of the element size, plus the rest.

    In a gather, rows share their rests and columns their multiples. Taking the element and the
    place within it from the two parts leaves little to compute for each single access.
    """

    multiple: Word
    low: Word

    @property
    def code(self) -> Code:
        return self.low.code

    def __add__(self, other: Word | int) -> "Split":
        """A word has to be a multiple of the element size."""
        if isinstance(other, int):
            return Split(self.multiple, self.low + other)
        return Split(self.multiple + other, self.low)

    def __mul__(self, factor: int) -> "Split":
        return Split(self.multiple * factor, self.low * factor)

    def __rshift__(self, count: int) -> Word:
        return self.multiple.shift_signed(count) + self.low.shift_signed(count)


@dataclass
class Memory:
    """One array or scratch allocation, with all the buffers that are views of it."""

    scope: str
    alignment: int = _VECTOR_BYTES
    size: int = 0
    loads: list[Run] = field(default_factory=list)
    stores: list[Run] = field(default_factory=list)
    pages: list[Buffer] = field(default_factory=list)
    page_bytes: int = 0
    start: Value = None
    """The byte of the pages at which an array begins."""
    _writes: int = 0

    def settle(self) -> None:
        """Chooses the layout, once all accesses are known."""
        runs = [*self.loads, *self.stores]
        narrowest_store = min([_WORD_BYTES, *(run.span for run in self.stores)])
        self.atomic = self.scope == "global" and narrowest_store < _WORD_BYTES
        # Bytes per word, words per element, and the bytes in which positions are counted.
        self.held = _WORD_BYTES if self.scope == "global" else narrowest_store
        widest = min([max([0, *(run.span for run in runs)]), *(run.span for run in self.stores)])
        self.lanes = 1 if self.scope == "local" else max(widest // _WORD_BYTES, 1)
        self.grain = min([_WORD_BYTES, *(ITEMSIZE[run.dtype] for run in runs)])
        # With constant indices, each stored word can go straight to its loads.
        self.in_registers = self.scope == "local" and not any(
            collect(run.first, tirx.Var) for run in runs
        )
        self.dtype = "uint32" if self.lanes == 1 else f"uint32x{self.lanes}"

    def allocate(self, code: Code) -> int:
        """Declares scratch, and returns the bytes that it takes."""
        count = -(-self.size // (self.held * self.lanes))
        if self.in_registers:
            self._variables = [code.allocate(1) for _ in range(count)]
        else:
            self.pages = [code.allocate(count, self.dtype, self.scope)]
        return count * self.lanes * _WORD_BYTES

    def load(self, run: Run, first: Value) -> list[Value]:
        size, pieces = min(run.span, self.held), []
        lanes = self.lanes if run.span >= self.held * self.lanes else 1
        for position in self._positions(run, first, size * lanes):
            words = self._read(position, lanes)
            if size < self.held:
                bit = self._bit(position)
                word, shift = (words[0] >> bit, 0) if bit.known is None else (words[0], bit.known)
                words = [extract(word, shift, size)]
            pieces += words
        return from_pieces(pieces, size, run.dtype)

    def store(self, run: Run, first: Value, values: Sequence[Value]) -> None:
        self._writes += 1
        size = min(run.span, self.held)
        pieces = to_pieces(values, run.dtype, size)
        for number, position in enumerate(self._positions(run, first, size * self.lanes)):
            self._write(position, pieces[number * self.lanes : (number + 1) * self.lanes], size)

    def _positions(self, run: Run, first: Value, size: int) -> list[Value]:
        """Where each of a run's reads or writes of `size` bytes begins, in grains."""
        if len(self.pages) <= 1 and isinstance(first, Pair):
            first = first.low
        elif len(self.pages) > 1 and isinstance(first, Word):
            first = Pair(first, first.shift_signed(31))
        first = first * (run.stride // self.grain)
        if self.start:
            start = self.start >> _log2(self.grain)
            first += start if isinstance(first, Pair) else _low(start)
        offsets = range(0, run.length * ITEMSIZE[run.dtype], size)
        return [first + offset // self.grain for offset in offsets]

    def _bit(self, position: Value) -> Word:
        return _low(position) * (8 * self.grain) & 8 * self.held - 1

    def _read(self, position: Value, lanes: int) -> list[Word]:
        """One word, or all those of an element."""
        code, dtype = position.code, self.dtype if lanes > 1 else "uint32"
        if self.in_registers:
            return [code.value_of(self._variable(position))]

        lane = None
        if lanes < self.lanes:
            lane = _low(position) >> _log2(self.held // self.grain) & self.lanes - 1

        def element(page: Buffer, index: Word) -> Expr:
            if lane:
                return tirx.call_extern(dtype, LANE, page[index.expr], lane.expr)
            return _atomic("Load", page, index) if self.atomic else page[index.expr]

        if len(self.pages) == 1:
            page, index = self.pages[0], self._index(position)
            moment = (code.epoch, self._writes) if self.stores else None
            key = (id(self), moment, index, lane)
            loaded = code.named(key, lambda: element(page, index), dtype)
        else:
            held = code.allocate(1, dtype)
            self._visit(position, lambda *at: code.emit(tirx.BufferStore(held, element(*at), [0])))
            loaded = code.let(held[0], dtype)
        if lanes == 1:
            return [loaded]
        return [code.let(tirx.Shuffle([loaded.expr], [lane])) for lane in range(lanes)]

    def _write(self, position: Value, words: Sequence[Word], size: int) -> None:
        code = position.code
        if self.in_registers:
            code.assign(self._variable(position), words[0])
            return

        def write(page: Buffer, index: Word) -> None:
            if size < self.held:
                bit = self._bit(position)
                others, own = ~(code.constant(mask(size)) << bit), words[0] << bit
                code.emit(tirx.Evaluate(_atomic("And", page, index, others)))
                code.emit(tirx.Evaluate(_atomic("Or", page, index, own)))
            elif self.atomic:
                code.emit(tirx.Evaluate(_atomic("Store", page, index, words[0])))
            else:
                lanes = [word.expr for word in words]
                value = tirx.Shuffle(lanes, [*range(self.lanes)]) if self.lanes > 1 else lanes[0]
                code.emit(tirx.BufferStore(page, value, [index.expr]))

        self._visit(position, write)

    def _index(self, position: Word) -> Word:
        return position >> _log2(self.held * self.lanes // self.grain)

    def _variable(self, position: Word) -> Buffer:
        index = self._index(position).known
        assert index is not None
        return self._variables[index]

    def _visit(self, position: Value, access: Callable[[Buffer, Word], None]) -> None:
        """Calls `access` with the page that holds `position`, and the element's index there."""
        if len(self.pages) == 1:
            access(self.pages[0], self._index(position))
            return
        grains = self.page_bytes // self.grain
        number, index = (position >> _log2(grains)).low, self._index(position.low & grains - 1)
        for candidate, page in enumerate(self.pages):
            with position.code.when(number.equals(candidate)):
                access(page, index)


class Memories:
    """Finds the memory behind each buffer of a lowered function, and how it is accessed."""

    def __init__(self, function: tirx.PrimFunc, alignments: dict[Any, int]) -> None:
        """`alignments` holds the bytes to which each pointer parameter is aligned."""
        self._analyzer = tvm.sym.Analyzer()
        for bind in collect(function.body, tirx.Bind):
            if str(bind.var.ty) in ("int32", "int64"):
                self._analyzer.bind(bind.var, bind.value, allow_override=True)
        self._owners = {var: Memory("global", alignment) for var, alignment in alignments.items()}
        for allocation in collect(function.body, tirx.AllocBuffer):
            buffer = allocation.buffer
            dtype, lanes = split_type(buffer.dtype)
            count = self._analyzer.const_int_bound(*buffer.shape).max_value
            size = count * lanes * ITEMSIZE[dtype]
            self._owners[buffer] = Memory(buffer.scope().removesuffix(".dyn"), size=size)
        memories = list(self._owners.values())
        for view in collect(function.body, tirx.DeclBuffer):
            data = view.data.args[0] if isinstance(view.data, tvm.ir.Call) else view.data
            self._owners[view.buffer] = self._owners[data]
        for load in collect(function.body, tvm.ir.TensorLoad):
            self[load.source].loads.append(self.run(load.source, *load.indices))
        for store in collect(function.body, tirx.BufferStore):
            self[store.buffer].stores.append(self.run(store.buffer, *store.indices))
        for memory in memories:
            memory.settle()

    def __getitem__(self, buffer: Buffer) -> Memory:
        return self._owners[buffer]

    def split(self, buffer: Buffer, run: Run) -> tuple[Expr, Expr] | None:
        """The two parts of a `Split` for a load of less than an element, if it has them."""
        memory = self[buffer]
        element = memory.held * memory.lanes
        # In bytes, a part of a position near the end of a binding could overflow.
        is_safe = memory.scope == "shared" or (len(memory.pages) == 1 and memory.grain > 1)
        if not (
            is_safe and str(run.first.ty) == "int32" and run.span < element <= memory.alignment
        ):
            return None
        multiple = rest = tirx.IntImm("int32", 0)
        for term in _terms(run.first):
            if self._divisor(term) * run.stride % element:
                rest += term
            else:
                multiple += term
        return None if isinstance(multiple, tirx.IntImm) else (multiple, rest)

    def _divisor(self, index: Expr) -> int:
        residues = self._analyzer.modular_set(index)
        return math.gcd(residues.coeff, residues.base)

    def run(self, buffer: Buffer, index: Expr) -> Run:
        dtype, count = split_type(buffer.dtype)
        stride = alignment = count * ITEMSIZE[dtype]
        if isinstance(index, tirx.Ramp) and self._analyzer.can_prove_equal(index.stride, 1):
            index, count = index.base, count * int(index.lanes)
            alignment *= self._divisor(index)
        span = math.gcd(alignment, count * ITEMSIZE[dtype], self[buffer].alignment, _VECTOR_BYTES)
        return Run(index, dtype, stride, count, span)


def _terms(index: Expr) -> list[Expr]:
    if isinstance(index, tirx.Add):
        return [*_terms(index.a), *_terms(index.b)]
    if isinstance(index, tirx.Sub):
        return [*_terms(index.a), *(-term for term in _terms(index.b))]
    return [index]


def _atomic(operation: str, page: Buffer, index: Word, *operands: Word) -> Expr:
    pointer = tirx.call_extern("uint32", "&", page[index.expr])
    return tirx.call_extern("uint32", f"atomic{operation}", pointer, *(it.expr for it in operands))


def _low(value: Value) -> Word:
    return value.low if isinstance(value, Pair | Split) else value


def _log2(power: int) -> int:
    return power.bit_length() - 1
