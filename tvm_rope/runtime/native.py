"""Loads compiled libraries, and prepares the blocks that their entry reads (see `spec.entry`)."""

import ctypes
import functools
import os
import struct
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import tvm_ffi

from ..spec.entry import FIRST_ARRAY, HEADER, OFFSET
from ..spec.kernel import POINTER, Launch, evaluate
from ..spec.plan import Plan
from .launcher import Run

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_FLOAT_FORMATS = {"float32": "<f4x", "float64": "<d"}


@functools.cache
def library(code: bytes) -> ctypes.CDLL:
    """Loads from memory, so that what runs is what was verified, and no folder has to allow it."""
    # Portable builds of Python, such as uv's and conda's, lack os.memfd_create.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(b"tvm_rope", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), "memfd_create")
    with open(descriptor, "wb", closefd=False) as file:  # backtraces reopen a library by its path
        file.write(code)
    return ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def symbol_address(code: bytes, name: str) -> int:
    return ctypes.c_void_p.from_buffer(library(code)[name]).value or 0


@functools.cache
def entry_point(code: bytes, name: str) -> Any:
    return tvm_ffi.Function.__from_extern_c__(symbol_address(code, name))


class NativeRun(functools.partial[int]):
    """An entry with its block, and whatever else the block points to."""

    block: "array[int]"
    keeps_alive: Any

    @classmethod
    def of(cls, entry: Any, block: "array[int]", keeps_alive: Any) -> "NativeRun":
        run = cls(entry, block.buffer_info()[0])
        run.block, run.keeps_alive = block, keeps_alive
        return run

    def behind(self, guard: "array[int]") -> "NativeRun":
        block = self.block[:]
        block[HEADER.index("guard")] = guard.buffer_info()[0]
        return self.of(self.func, block, (self.keeps_alive, guard))


def bind_launch(
    entry: Any,
    launch: Launch,
    header: Mapping[str, int],
    plan: Plan,
    names: Sequence[str],
    constants: Mapping[str, int],
) -> Run:
    """`constants` are the addresses of the plan's constants on the device."""
    block = array("q", [len(launch.arguments), *(header.get(field, 0) for field in HEADER[1:])])
    for kind, value in launch.arguments:
        if kind == POINTER and value in constants:
            block.extend((constants[value], 0))
        elif kind == POINTER:
            block.extend((0, FIRST_ARRAY + names.index(value)))
        elif value == "offset":
            block.extend((0, OFFSET))
        else:
            block.extend((_word(kind, evaluate(value, plan.scalars)), 0))
    return NativeRun.of(entry, block, plan.constants)


def in_sequence(runs: Sequence[Run]) -> Run:
    def run_all(*arguments: Any) -> int:
        for run in runs:
            if status := run(*arguments):
                return status
        return 0

    return runs[0] if len(runs) == 1 else run_all


def _word(dtype: str, value: Any) -> int:
    if dtype not in _FLOAT_FORMATS:
        return int(value)
    try:
        return int.from_bytes(struct.pack(_FLOAT_FORMATS[dtype], value), "little", signed=True)
    except OverflowError:
        raise ValueError(
            f"{value} is too large for {dtype}, in which the kernel computes"
        ) from None
