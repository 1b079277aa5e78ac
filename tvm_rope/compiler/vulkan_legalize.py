"""Rewrites any lowered kernel into the TIR that WGSL can express. It knows no operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import tirx
from tvm_ffi import StructuralKey, structural_equal, structural_map

from ..spec import ITEMSIZE
from ..spec.vulkan import Variant
from ..te.builder import Buffer, Expr
from . import vulkan_numbers as numbers
from .lowering import collect
from .vulkan_memory import Memories, Split, split_type
from .vulkan_numbers import Value
from .vulkan_words import Code, Word


class Legalizer:
    """`function` is the result. Its parameters are in the order that `Shader` describes."""

    def __init__(self, kernel: tirx.PrimFunc, alignments: Mapping[str, int], variant: Variant):
        """`alignments` holds the bytes to which each array is aligned, by name."""
        self._kernel, self._variant, self._code = kernel, variant, Code()
        pointers = {
            parameter.name.removesuffix("_ptr"): parameter
            for parameter in kernel.params
            if not isinstance(parameter.ty, tvm.ir.PrimType)
        }
        self._memories = Memories(kernel, {it: alignments[name] for name, it in pointers.items()})
        self.arrays = {name: self._memories[pointer] for name, pointer in pointers.items()}
        self.shared_bytes = 0
        self._parameters: list[tirx.Var] = []
        self._variables: dict[tirx.Var, list[Value]] = {}
        self._seen: dict[StructuralKey, list[Value]] = {}

        body = _without_unread_scratch(self._code.collect(self._write_function))
        self.function = tirx.PrimFunc(self._parameters, body, attrs=kernel.attrs)

    def _write_function(self) -> None:
        code = self._code
        for parameter in self._kernel.params:
            if isinstance(parameter.ty, tvm.ir.PrimType):
                self._variables[parameter] = [self._uniform(parameter.name, str(parameter.ty))]
        address = "uint64" if self._variant.pages else "uint32"
        for name, memory in self.arrays.items():
            memory.start = self._uniform(f"{name}_start", address)
            memory.page_bytes = self._variant.page_bytes
            for _ in range(dict(self._variant.pages).get(name, 1)):
                element = tvm.ir.PointerType(tvm.ir.PrimType(memory.dtype), "global")
                pointer = tirx.Var(code.name(name), element)
                page = tirx.decl_buffer([1], memory.dtype, code.name(name), layout=None)
                code.emit(tirx.DeclBuffer(page, data=pointer))
                self._parameters.append(pointer)
                memory.pages.append(page)
        self._write_launch()

    def _uniform(self, name: str, dtype: str) -> Value:
        parts = [tirx.Var(self._code.name(name), "uint32") for _ in range(0, ITEMSIZE[dtype], 4)]
        self._parameters += parts
        return numbers.from_pieces([Word(self._code, it, "uint32") for it in parts], 4, dtype)[0]

    def _write_launch(self) -> None:
        """Binds the threads. The grid becomes one axis, which TVM spreads over two of WGSL's."""
        launches = [
            each
            for each in collect(self._kernel.body, tirx.AttrStmt)
            if each.attr_key == "thread_extent"
        ]
        extents = {str(each.node.thread_tag): each.value for each in launches}
        sizes = {tag: int(extent) for tag, extent in extents.items() if tag.startswith("thread")}
        grid = sorted(extents.keys() - sizes.keys())
        axes = {tag: tirx.Var(self._code.name("axis"), "int32") for tag in ("blockIdx.x", *sizes)}

        def write() -> None:
            places = {tag: self._code.let(axis, "int32") for tag, axis in axes.items()}
            rest = places["blockIdx.x"]
            for tag in grid:
                places[tag] = rest
                if tag != grid[-1]:
                    extent = self._word(extents[tag])
                    places[tag] = numbers.binary(tirx.Mod, rest, extent, "uint32")
                    rest = numbers.binary(tirx.Div, rest, extent, "uint32")
            for each in launches:
                variable, place = each.node.var, places[str(each.node.thread_tag)]
                self._variables[variable] = [self._cast(place, "uint32", str(variable.ty))]
            self._write(self._kernel.body)

        body = self._code.collect(write)
        for tag, axis in axes.items():
            thread = tirx.IterVar(None, axis, tirx.IterVar.ThreadIndex, tag)
            body = tirx.AttrStmt(thread, "thread_extent", sizes.get(tag, 2**31 - 1), body)
        self._code.emit(body)

    def _write(self, statement: tirx.Stmt) -> None:
        code = self._code
        self._seen = {}  # memory may have changed
        match statement:
            case tirx.SeqStmt():
                for each in _merge_branches(statement.seq):
                    self._write(each)
            case tirx.AttrStmt():
                self._write(statement.body)
            case tirx.Bind():
                self._variables[statement.var] = self._lanes(statement.value)
            case tirx.BufferStore():
                self._store(statement.buffer, statement.indices[0], self._lanes(statement.value))
            case tirx.IfThenElse():
                (condition,) = self._lanes(statement.condition)
                then = code.collect(lambda: self._write(statement.then_case))
                other = statement.else_case
                otherwise = None if other is None else code.collect(lambda: self._write(other))
                code.emit(tirx.IfThenElse(condition.expr, then, otherwise))
            case tirx.For() if statement.step is None:
                dtype, (first,) = str(statement.loop_var.ty), self._lanes(statement.min)
                with code.loop(self._word(statement.extent)) as step:
                    self._variables[statement.loop_var] = [
                        first + self._cast(step, "uint32", dtype)
                    ]
                    self._write(statement.body)
            case tirx.AllocBuffer():
                memory = self._memories[statement.buffer]
                size = memory.allocate(code)
                self.shared_bytes += size if memory.scope == "shared" else 0
            case tirx.Evaluate() if not isinstance(statement.value, tvm.ir.Call):
                pass
            case tirx.Evaluate() if statement.value.op.name == "tirx.tvm_storage_sync":
                code.barrier()
            case tirx.DeclBuffer():
                pass
            case _:
                raise NotImplementedError(f"the vulkan target cannot run {statement}")

    def _load(self, buffer: Buffer, index: Expr) -> list[Value]:
        memory, run = self._memories[buffer], self._memories.run(buffer, index)
        parts = self._memories.split(buffer, run)
        firsts = [Split(*map(self._word, parts))] if parts else self._lanes(run.first)
        return [value for first in firsts for value in memory.load(run, first)]

    def _store(self, buffer: Buffer, index: Expr, values: list[Value]) -> None:
        memory, run = self._memories[buffer], self._memories.run(buffer, index)
        for number, first in enumerate(self._lanes(run.first)):
            memory.store(run, first, values[number * run.length : (number + 1) * run.length])

    def _word(self, expr: Expr) -> Word:
        word: Word = self._cast(self._lanes(expr)[0], str(expr.ty), "uint32")
        return word

    def _cast(self, value: Value, source: str, dtype: str) -> Value:
        return numbers.cast(value, source, dtype, packs_to_even=self._variant.arch == "nvidia")

    def _lanes(self, expr: Expr) -> list[Value]:
        """One value per lane of `expr`."""
        if isinstance(expr, tirx.Var):
            return self._variables[expr]
        if isinstance(expr, tirx.IntImm | tirx.FloatImm):
            return [numbers.literal(self._code, expr.value, str(expr.ty))]
        # TVM's simplifier pastes named values back in, which makes for very repetitive trees.
        key = StructuralKey(expr)
        if key not in self._seen:
            self._seen[key] = self._compute(expr)
        return self._seen[key]

    def _compute(self, expr: Expr) -> list[Value]:
        dtype, count = split_type(expr.ty)
        match expr:
            case _ if isinstance(expr, numbers.BINARY):
                source, operands = split_type(expr.a.ty)[0], self._zip(expr.a, expr.b)
                return [numbers.binary(type(expr), a, b, source) for a, b in operands]
            case tirx.Not() | tirx.BitwiseNot():
                return [numbers.invert(lane, dtype) for lane in self._lanes(expr.a)]
            case tirx.Cast():
                source = split_type(expr.value.ty)[0]
                return [self._cast(lane, source, dtype) for lane in self._lanes(expr.value)]
            case tirx.Select():
                operands = self._zip(expr.condition, expr.true_value, expr.false_value)
                return [numbers.select(*lane) for lane in operands]
            case tvm.ir.TensorLoad():
                return self._load(expr.source, expr.indices[0])
            case tirx.Broadcast():
                return self._lanes(expr.value) * count
            case tirx.Ramp():
                ((base, stride),) = self._zip(expr.base, expr.stride)
                return [base + stride * lane for lane in range(count)]
            case tirx.Shuffle():
                joined = [lane for vector in expr.vectors for lane in self._lanes(vector)]
                return [joined[int(index)] for index in expr.indices]
            case tirx.Let():
                self._variables[expr.var] = self._lanes(expr.value)
                return self._lanes(expr.body)
            case tvm.ir.Call():
                return self._call(expr.op.name.partition(".")[2], list(expr.args), dtype)
        raise NotImplementedError(f"the vulkan target cannot compute {expr}")

    def _call(self, name: str, arguments: list[Any], dtype: str) -> list[Value]:
        match name:
            case "reinterpret":
                source = split_type(arguments[0].ty)[0]
                size = min(ITEMSIZE[source], ITEMSIZE[dtype], 4)
                pieces = numbers.to_pieces(self._lanes(arguments[0]), source, size)
                return numbers.from_pieces(pieces, size, dtype)
            case "if_then_else":  # both sides may run, since nothing faults in WGSL
                return [numbers.select(*lane) for lane in self._zip(*arguments)]
            case "likely":
                return self._lanes(arguments[0])
            case "isnan":
                source = split_type(arguments[0].ty)[0]
                singles = [self._cast(it, source, "float32") for it in self._lanes(arguments[0])]
                return [numbers.is_nan(single) for single in singles]
            case "call_pure_extern" if dtype == "float32":
                function, operands = str(arguments[0].value), self._zip(*arguments[1:])
                return [self._code.apply(function, lane, dtype, dtype) for lane in operands]
        raise NotImplementedError(f"the vulkan target cannot call {name}{arguments}")

    def _zip(self, *operands: Expr) -> list[tuple[Value, ...]]:
        """The operands lane by lane; a scalar stands in every lane."""
        lanes = [self._lanes(operand) for operand in operands]
        count = max(map(len, lanes))
        return list(zip(*(each * (count // len(each)) for each in lanes), strict=True))


def _merge_branches(statements: Sequence[tirx.Stmt]) -> list[tirx.Stmt]:
    """Unrolling repeats a condition for each element. As one branch, their loads overlap."""
    groups: list[list[Any]] = []
    for each in statements:
        last = groups[-1][0] if groups else None
        if (
            isinstance(each, tirx.IfThenElse)
            and isinstance(last, tirx.IfThenElse)
            and structural_equal(each.condition, last.condition)
            and not collect(each.condition, tvm.ir.TensorLoad)
        ):
            groups[-1].append(each)
        else:
            groups.append([each])

    def joined(cases: list[tirx.Stmt | None]) -> tirx.Stmt | None:
        parts = [it.seq if isinstance(it, tirx.SeqStmt) else [it] for it in cases if it is not None]
        flat = [statement for part in parts for statement in part]
        return tirx.SeqStmt(flat) if len(flat) > 1 else next(iter(flat), None)

    def merged(group: list[Any]) -> tirx.Stmt:
        then, otherwise = [it.then_case for it in group], [it.else_case for it in group]
        return tirx.IfThenElse(group[0].condition, joined(then), joined(otherwise))

    return [merged(group) if len(group) > 1 else group[0] for group in groups]


def _without_unread_scratch(body: tirx.Stmt) -> tirx.Stmt:
    """Most values go straight from a store to its loads, which leaves their variables unused."""
    unread = {allocation.buffer for allocation in collect(body, tirx.AllocBuffer)}
    unread -= {load.source for load in collect(body, tvm.ir.TensorLoad)}

    def drop(statement: Any) -> tirx.Stmt:
        return tirx.Evaluate(0) if statement.buffer in unread else statement

    return structural_map(body, ((tirx.AllocBuffer, tirx.BufferStore), drop))
