"""Declares a kernel's parameters, scratch buffers and stages, and assembles the function."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ..spec import ITEMSIZE, ArraySpec, stride_name

Expr = Any
Buffer = Any


@dataclass(frozen=True)
class Machine:
    """The number types that a definition may use."""

    index: str = "int64"
    native_bfloat16: bool = False

    def storage(self, dtype: str) -> str:
        """The type in which values are held: plain bits where the machine cannot convert."""
        if dtype == "bfloat16" and not self.native_bfloat16:
            return "uint16"
        return "uint8" if dtype in ("float8_e4m3fn", "bool") else dtype


class Definition:
    """One kernel under construction. Parameters are passed by name, so their order is free."""

    def __init__(self, name: str, machine: Machine) -> None:
        self.name = name
        self.machine = machine
        self._scalars: dict[str, Expr] = {}
        self._arrays: list[Buffer] = []
        self._scratch: list[Buffer] = []
        self._statements: list[Callable[[], None]] = []

    def index(self, value: Expr) -> Expr:
        """A Python integer or an expression in the machine's index type."""
        if isinstance(value, int):
            return tirx.IntImm(self.machine.index, value)
        return value.astype(self.machine.index)

    def scalar(self, name: str, dtype: str | None = None) -> Expr:
        """A run-time number; a size or stride unless `dtype` says otherwise."""
        return self._scalars.setdefault(name, tirx.Var(name, dtype or self.machine.index))

    def array(self, name: str, spec: ArraySpec, shape: Sequence[Expr]) -> Buffer:
        """An array parameter whose outer strides are run-time scalars."""
        last = len(shape) - 1
        # Stating a stride as a multiple of the lanes lets code generation prove alignment.
        strides = [self.scalar(stride_name(name, axis)) * spec.lanes for axis in range(last)]
        strides.append(self.index(1) if spec.contiguous else self.scalar(stride_name(name, last)))
        alignment = spec.lanes * ITEMSIZE[spec.dtype]
        dtype = self.machine.storage(spec.dtype)
        self._arrays.append(self._buffer(name, shape, dtype, strides, alignment))
        return self._arrays[-1]

    def scratch(self, name: str, shape: Sequence[Expr], dtype: str) -> Buffer:
        """A stage's result at its logical size; scheduling shrinks it to one tile."""
        self._scratch.append(self._buffer(name, shape, self.machine.storage(dtype), None, 64))
        return self._scratch[-1]

    def stage(
        self, name: str, extents: Sequence[Expr], body: Callable[..., None], kinds: str = ""
    ) -> None:
        """A block over `extents`. `kinds` marks each axis S(patial), the default, or R(educed)."""

        def emit() -> None:
            sizes = [self.index(extent) for extent in extents]
            with T.grid(*sizes) as loops, T.sblock(name):
                loops = [loops] if isinstance(loops, tirx.Var) else loops
                axes = [
                    (T.axis.reduce if kind == "R" else T.axis.spatial)(
                        size, loop, self.machine.index
                    )
                    for kind, size, loop in zip(kinds.ljust(len(sizes)), sizes, loops, strict=True)
                ]
                body(*axes)

        self.statement(emit)

    def statement(self, emit: Callable[[], None]) -> None:
        """Any TIR that `emit` writes with TVM's builder, for nests that `stage` cannot express."""
        self._statements.append(emit)

    def finish(self, noalias: bool = False) -> tirx.PrimFunc:
        """`noalias` promises that no array is written through one name and read through another."""
        parameters = [*self._scalars.values(), *self._arrays]
        with IRBuilder() as builder, T.prim_func(s_tir=True):
            T.func_name(self.name)
            T.func_attr({"tirx.noalias": noalias})
            # TVM infers what blocks read and write only for buffers that the builder has seen.
            for known in (*parameters, *self._scratch):
                T.arg(known.name, known)
            with T.sblock("root"):
                for emit in self._statements:
                    emit()
        draft = builder.get()
        block = draft.body.block
        allocations = [*self._scratch, *block.alloc_buffers]
        root = s_tir.SBlock([], [], [], "root", block.body, alloc_buffers=allocations)
        return tirx.PrimFunc(parameters, s_tir.SBlockRealize([], True, root), attrs=draft.attrs)

    def _buffer(
        self, name: str, shape: Sequence[Expr], dtype: str, strides: Any, alignment: int
    ) -> Buffer:
        extents = [self.index(extent) for extent in shape]
        return tirx.decl_buffer(
            extents, dtype, name, strides=strides, data_alignment=alignment, layout=None
        )


def store(buffer: Buffer, indices: Sequence[Expr], value: Expr) -> None:
    T.buffer_store(buffer, value, list(indices))


def let(value: Expr) -> Expr:
    """Names a value, so that an expression using it twice does not double in size."""
    return T.bind(value)


def substitute(node: Any, variables: Mapping[Any, Any]) -> Any:
    """A statement or expression with each of `variables` replaced by its value."""
    if not variables:
        return node
    return tvm_ffi.structural_map(node, (tirx.Var, lambda it: variables.get(it, it)))


@contextmanager
def when(condition: Expr) -> Iterator[None]:
    """Runs the enclosed statements only where `condition` holds; `True` emits no branch."""
    if condition is True:
        yield
    else:
        with T.If(condition), T.Then():
            yield
