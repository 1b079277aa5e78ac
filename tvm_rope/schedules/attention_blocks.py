"""Walks a tile program, and lets a subclass choose the machine code for each named block."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer, Expr, Stmt, Var
from tvm.tirx.script import builder as T


@dataclass(frozen=True)
class Block:
    """``target[indices] = value`` over `axes`, where `guard` holds.

    A reduction has a `step` axis of `depth`; its `value` is ``combine(target[indices], term)``, and
    the target begins at `start` if there is one.
    """

    name: str
    axes: tuple[Var, ...]
    shape: tuple[int, ...]
    target: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    guard: Expr | None = None
    step: Var | None = None
    depth: int = 1
    start: Expr | None = None

    @property
    def term(self) -> Expr:
        return self.value.b

    def combine(self, a: Expr, b: Expr) -> Expr:
        return type(self.value)(a, b)

    def at(self, values: Mapping[Var, Expr]) -> Block:
        """The same block in another iteration of the loops around it."""
        return replace(self, value=substitute(self.value, values))


def as_block(stmt: Stmt) -> Block | None:
    """The block that a nest of loops consists of, or None if it is anything else."""
    while isinstance(stmt, tirx.For):
        stmt = stmt.body
    if not isinstance(stmt, s_tir.SBlockRealize) or not stmt.block.iter_vars:
        return None
    block, guard = stmt.block, None
    store = block.body
    if isinstance(store, tirx.IfThenElse):
        guard, store = store.condition, store.then_case
    spatial = [axis for axis in block.iter_vars if axis.iter_type == tirx.IterVar.DataPar]
    step = block.iter_vars[-1] if len(spatial) < len(block.iter_vars) else None
    return Block(
        name=block.name_hint,
        axes=tuple(axis.var for axis in spatial),
        shape=tuple(int(axis.dom.extent) for axis in spatial),
        target=store.buffer,
        indices=tuple(store.indices),
        value=store.value,
        guard=guard,
        step=None if step is None else step.var,
        depth=1 if step is None else int(step.dom.extent),
        start=None if block.init is None else block.init.value,
    )


def find(root: Any, kind: type) -> list[Any]:
    """Every node of one kind, inner ones first."""
    found: list[Any] = []
    tvm_ffi.structural_walk(root, (kind, found.append))
    return found


def blocks_in(stmt: Stmt) -> dict[str, Block]:
    blocks = (as_block(realize) for realize in find(stmt, s_tir.SBlockRealize))
    return {block.name: block for block in blocks if block is not None}


def substitute(expr: Expr, values: Mapping[Var, Expr | int]) -> Expr:
    def swap(var: Var) -> Expr:
        value = values.get(var, var)
        return tirx.const(value, var.ty.dtype) if isinstance(value, int) else value

    return tvm_ffi.structural_map(expr, (Var, swap))


def map_loads(expr: Expr, read: Callable[[ir.TensorLoad], Expr]) -> Expr:
    return tvm_ffi.structural_map(expr, (ir.TensorLoad, read))


def is_call(expr: Expr, name: str) -> bool:
    return isinstance(expr, ir.Call) and expr.op.name == name


def shape_of(tile: Buffer) -> tuple[int, ...]:
    return tuple(int(extent) for extent in tile.shape)


def registers(count: int, dtype: str) -> Buffer:
    return T.alloc_buffer((count,), dtype, scope="local", layout=None)


def assign(element: ir.TensorLoad, value: Expr) -> None:
    T.buffer_store(element.source, value, list(element.indices))


def keep(value: Expr) -> Expr:
    """Computes a value here, once. TVM would copy a `Bind` of an integer into each of its uses."""
    register = registers(1, value.ty.dtype)
    T.buffer_store(register, value, [0])
    return register[0]


class Lowering:
    """Copies the control flow of a definition; a subclass supplies tasks, storage and blocks."""

    def __init__(self, definition: tirx.PrimFunc) -> None:
        self.definition = definition
        self.task_loop = next(
            loop
            for loop in find(definition.body, tirx.For)
            if isinstance(loop.body, s_tir.SBlockRealize) and loop.body.block.name_hint == "task"
        )
        self.task = self.task_loop.body.block
        self.bound: dict[Var, Expr] = {}
        self.tiles = list(self.task.alloc_buffers)

    def lower(self) -> tirx.PrimFunc:
        with IRBuilder() as builder, T.prim_func():
            self.emit_tasks()
        return self.definition.with_body(substitute(builder.get().body, self.bound))

    def bind(self, var: Var, value: Expr) -> None:
        self.bound[var] = keep(value)

    def emit_tasks(self) -> None:
        raise NotImplementedError

    def emit_block(self, block: Block) -> None:
        raise NotImplementedError

    def scalar(self, expr: Expr) -> Expr:
        """An expression outside any block, with its reads of tiles redirected to their storage."""
        raise NotImplementedError

    def emit(self, stmt: Stmt) -> None:
        block = as_block(stmt)
        if block is not None:
            self.emit_block(block)
        elif isinstance(stmt, tirx.SeqStmt):
            for part in stmt.seq:
                self.emit(part)
        elif isinstance(stmt, tirx.Bind):
            self.bind(stmt.var, self.scalar(stmt.value))
        elif isinstance(stmt, tirx.IfThenElse):
            with T.If(self.scalar(stmt.condition)), T.Then():
                self.emit(stmt.then_case)
        elif isinstance(stmt, tirx.For):
            self.emit_loop(stmt)
        else:
            raise NotImplementedError(f"a tile program cannot hold {type(stmt).__name__}")

    def emit_loop(self, loop: tirx.For) -> None:
        with T.serial(0, loop.extent) as count:
            self.bind(loop.loop_var, loop.min + count)
            self.emit(loop.body)
