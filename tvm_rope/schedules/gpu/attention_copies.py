"""Moves tiles between arrays and shared memory, each thread taking 16-byte pieces."""

from __future__ import annotations

from collections.abc import Callable

import tvm
from tvm import ir, tirx
from tvm.tirx import Buffer, Expr, Var
from tvm.tirx.script import builder as T

from ..attention_blocks import Block, find, keep, map_loads, registers, substitute
from .attention_instructions import Instructions
from .attention_storage import PATCH, list_of, ptx

Start = Callable[[Expr], None]


class Copies:
    """`aligned` names the blocks whose source may be read a whole piece at a time."""

    def __init__(self, instructions: Instructions, aligned: set[str]) -> None:
        self.instructions, self.aligned = instructions, aligned
        self.threads, self.storage = instructions.threads, instructions.storage

    def pieces(self, block: Block, rows: int) -> list[dict[Var, Expr]]:
        """This thread's share of the first `rows` rows, as the starts of pieces."""
        across, thread = block.shape[1] // PATCH, self.threads.thread
        return [
            dict(zip(block.axes, (first + thread // across, thread % across * PATCH), strict=True))
            for first in range(0, rows, self.threads.count // across)
        ]

    def prepare(self, block: Block, rows: int | None = None) -> Start:
        """Looks up the rows of a copy. The function returned starts it, if told `wanted`."""
        target, load = self.storage[block.target], find(block.value, ir.TensorLoad)[-1]
        pieces = self.pieces(block, rows or block.shape[0])
        source_rows = [
            keep(map_loads(substitute(load.indices[-2], piece), self.read_now).astype("uint32"))
            for piece in pieces
        ]

        def start(wanted: Expr) -> None:
            *outer, _, column = (substitute(index, pieces[0]) for index in load.indices)
            pointer = self.row_pointers(load.source, outer, column)
            for piece, row in zip(pieces, source_rows, strict=True):
                offset = target.offset(*piece.values())
                if block.name in self.aligned:
                    size = tirx.Select(wanted, 16, 0).astype("uint32")
                    address = self.threads.address(offset)
                    ptx("cp.async.cg.shared.global", address, pointer(row), 16, size)
                    continue
                with T.serial(0, PATCH) as n:
                    number = load.source[(*outer, row.astype("int64"), column + n)]
                    bits = tirx.reinterpret("uint16", number)
                    T.buffer_store(self.threads.shared, bits, [offset + n])

        return start

    def clear(self, block: Block) -> None:
        """Zeroes the rows of a shared tile that the block does not keep."""
        target, zero = self.storage[block.target], tirx.const(0, "uint32")
        for piece in self.pieces(block, block.shape[0]):
            address = keep(self.threads.address(target.offset(*piece.values())))
            with T.If(tirx.Not(self.instructions.evaluate(block.value.condition, piece))), T.Then():
                ptx("st.shared.v4.b32", address, *[zero] * 4)

    def write_back(self, block: Block) -> None:
        """Copies a shared tile, which is already rounded, to an aligned output."""
        source = self.storage[find(block.value, ir.TensorLoad)[0].source]
        for piece in self.pieces(block, block.shape[0]):
            words = list_of(registers(4, "uint32"))
            ptx("ld.shared.v4.b32", *words, self.threads.address(source.offset(*piece.values())))
            first = block.target[tuple(substitute(index, piece) for index in block.indices)]
            with T.If(substitute(block.guard, piece)), T.Then():
                ptx("st.global.v4.b32", _address_of(first), *words)

    def row_pointers(
        self, array: Buffer, outer: list[Expr], column: Expr
    ) -> Callable[[Expr], Expr]:
        """Addresses down one column of a 16-bit array, at one multiplication each."""
        first = self.threads.address.invariant(_address_of(array[(*outer, 0, column)]))
        stride = keep((array.strides[-2] * 2).astype("uint32"))

        def pointer(row: Expr) -> Expr:
            address = registers(1, "uint64")[0]
            ptx("mad.wide.u32", address, row, stride, first)
            return address

        return pointer

    def read_now(self, load: ir.TensorLoad) -> Expr:
        """The compiler would put off a plain load until just before its value is used."""
        array, (*outer, last) = load.source, load.indices
        bits, first = tvm.DataType(load.ty.dtype).bits, _address_of(array[(*outer, 0)])
        first = self.threads.address.invariant(first) if outer else first
        step = (array.strides[-1] * (bits // 8)).astype("uint64")
        address = first + keep(last.astype("uint32")).astype("uint64") * step
        value = registers(1, f"uint{max(bits, 16)}")[0]
        ptx(f"ld.global.nc.u{bits}", value, address)
        return tirx.reinterpret(load.ty.dtype, value.astype(f"uint{bits}"))


def _address_of(element: ir.TensorLoad) -> Expr:
    return tirx.reinterpret("uint64", tirx.address_of(element))
