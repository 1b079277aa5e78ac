"""Writes TIR in which every value is a 32-bit word or a truth value, computed once and named."""

import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import tirx

from ..te.builder import Buffer, Expr

ONES = 0xFFFFFFFF
_FOLDS: dict[Any, Callable[[int, int], int]] = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
    tirx.LT: operator.lt,
    tirx.EQ: operator.eq,
}
_COMMUTING = (tirx.Add, tirx.Mul, tirx.BitwiseAnd, tirx.BitwiseOr, tirx.BitwiseXor)


def _binary(node: Any) -> Callable[["Word", "Word | int"], "Word"]:
    return lambda a, b: a.combine(node, b)


class Word:
    """A uint32 or a bool. Each operator appends its instruction, unless the result is known."""

    # Drivers do not see through unpacking and repacking, so these two let it be skipped.
    field: "tuple[Word, int, int] | None" = None
    """A word, a shift and a size in bytes, if this word's low bytes were taken from there."""
    rounded: "Word | None" = None
    """A float32, if this word is the adapter's own float16 for it."""

    def __init__(self, code: "Code", expr: Expr, dtype: str, known: int | None = None) -> None:
        self.code, self.expr, self.dtype, self.known = code, expr, dtype, known

    __add__, __sub__, __mul__ = _binary(tirx.Add), _binary(tirx.Sub), _binary(tirx.Mul)
    __and__, __or__ = _binary(tirx.BitwiseAnd), _binary(tirx.BitwiseOr)
    __xor__ = _binary(tirx.BitwiseXor)
    __lshift__, __rshift__ = _binary(tirx.LShift), _binary(tirx.RShift)
    equals = _binary(tirx.EQ)

    def __invert__(self) -> "Word":
        if self.dtype != "bool":
            return self ^ ONES
        if self.known is not None:
            return self.code.constant(not self.known, "bool")
        return self.code.apply(tirx.Not, [self], "bool", "bool")

    def combine(self, node: Any, other: "Word | int") -> "Word":
        a, b = self, self.code.word(other)
        dtype = "bool" if node in (tirx.LT, tirx.EQ) else a.dtype
        if a.known is not None and b.known is not None:
            return self.code.constant(_FOLDS[node](a.known, b.known), dtype)
        if a.known is not None and node in _COMMUTING:
            a, b = b, a
        if b.known is not None and node not in (tirx.LT, tirx.EQ):
            neutral = {tirx.Mul: 1, tirx.BitwiseAnd: 1 if dtype == "bool" else ONES}.get(node, 0)
            if b.known == neutral:
                return a
            if b.known == 0:
                return b
            if dtype == "bool":
                return b if node is tirx.BitwiseOr else ~a
        return self.code.apply(node, [a, b], a.dtype, dtype)

    def less(self, other: "Word | int", signed: bool = False) -> "Word":
        other = self.code.word(other)
        if not signed:
            return self.combine(tirx.LT, other)
        if self.known is not None and other.known is not None:
            return (self ^ 1 << 31).less(other ^ 1 << 31)
        return self.code.apply(tirx.LT, [self, other], "int32", "bool")

    def shift_signed(self, count: "Word | int") -> "Word":
        return self.code.apply(tirx.RShift, [self, self.code.word(count)], "int32", "int32")

    def select(self, then: "Word | int", otherwise: "Word | int") -> "Word":
        then, otherwise = self.code.word(then), self.code.word(otherwise)
        if self.known is not None or then is otherwise:
            return then if self.known else otherwise
        return self.code.named(
            (tirx.Select, self, then, otherwise),
            lambda: tirx.Select(self.expr, then.expr, otherwise.expr),
            then.dtype,
        )

    def read_as(self, dtype: str) -> Expr:
        """The same bits as an expression of another 32-bit type."""
        if dtype == self.dtype:
            return self.expr
        # WGSL rejects a constant expression that overflows or is not finite, but not a name.
        word = self if self.known is None else self.code.named(self, lambda: self.expr)
        return tirx.reinterpret(dtype, word.expr)


class Code:
    """The statements of a function under construction."""

    def __init__(self) -> None:
        self._statements: list[tirx.Stmt] = []
        self._named: ChainMap[Hashable, Word] = ChainMap()
        self._constants: dict[tuple[int, str], Word] = {}
        self._assigned: dict[Buffer, Word] = {}
        self._count = 0
        self.epoch = 0
        """Changes wherever memory may have been written by code that does not come just before."""

    def constant(self, value: int, dtype: str = "uint32") -> Word:
        key = int(value) & ONES, dtype
        if key not in self._constants:
            self._constants[key] = Word(self, tirx.IntImm(dtype, key[0]), dtype, key[0])
        return self._constants[key]

    def word(self, value: Word | int) -> Word:
        return value if isinstance(value, Word) else self.constant(value)

    def name(self, hint: str = "v") -> str:
        self._count += 1
        return f"{hint}_{self._count}"

    def let(self, value: Expr, dtype: str = "uint32") -> Word:
        """Evaluates `value`, of type `dtype`, here. A signed or floating one becomes its bits."""
        if dtype in ("int32", "float32"):
            value, dtype = tirx.reinterpret("uint32", value), "uint32"
        if dtype == "uint32":
            # TVM analyses each pure integer with all names pasted in, which takes exponential time.
            value = tirx.call_extern(dtype, "u32", value)
        variable = tirx.Var(self.name(), dtype)
        self.emit(tirx.Bind(variable, value))
        return Word(self, variable, dtype)

    def named(self, key: Hashable, value: Callable[[], Expr], dtype: str = "uint32") -> Word:
        """`let`, unless an enclosing block has already computed `key`."""
        word = self._named.get(key)
        if word is None:
            word = self._named[key] = self.let(value(), dtype)
        return word

    def apply(self, operation: Any, words: Sequence[Word], takes: str, gives: str) -> Word:
        """A TIR node, or a WGSL function by name, on `words` read as type `takes`."""

        def value() -> Expr:
            operands = [word.read_as(takes) for word in words]
            if isinstance(operation, str):
                return tirx.call_pure_extern(gives, operation, *operands)
            return tirx.Cast(gives, *operands) if operation is tirx.Cast else operation(*operands)

        return self.named((operation, takes, gives, *words), value, gives)

    def emit(self, statement: tirx.Stmt) -> None:
        self._statements.append(statement)

    def allocate(self, count: int, dtype: str = "uint32", scope: str = "local") -> Buffer:
        buffer = tirx.decl_buffer([count], dtype, self.name(scope), scope=scope, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def barrier(self) -> None:
        self.emit(tirx.Evaluate(tirx.op.tvm_storage_sync("shared")))
        self.epoch += 1

    def assign(self, variable: Buffer, word: Word) -> None:
        """Sets a buffer of one word."""
        self.emit(tirx.BufferStore(variable, word.expr, [0]))
        self._assigned[variable] = word

    def value_of(self, variable: Buffer) -> Word:
        """Reads the buffer only if a branch or a loop may have set it."""
        if variable not in self._assigned:
            self._assigned[variable] = self.let(variable[0])
        return self._assigned[variable]

    def collect(self, write: Callable[[], None]) -> tirx.Stmt:
        """What `write` emits, as one statement."""
        bodies: list[tirx.Stmt] = []
        with self._block(bodies.append):
            write()
        return bodies[0]

    @contextmanager
    def when(self, condition: Word) -> Iterator[None]:
        with self._block(lambda body: self.emit(tirx.IfThenElse(condition.expr, body, None))):
            yield

    @contextmanager
    def loop(self, count: Word) -> Iterator[Word]:
        """Yields 0, 1, ... while that is below `count`, which is signed."""
        step = tirx.Var(self.name("step"), "int32")
        # A literal bound lets the driver unroll.
        end = count.read_as("int32") if count.known is None else tirx.IntImm("int32", count.known)
        self._assigned, self.epoch = {}, self.epoch + 1
        with self._block(lambda body: self.emit(tirx.For(step, 0, end, tirx.ForKind.SERIAL, body))):
            yield self.let(step, "int32")

    @contextmanager
    def _block(self, finish: Callable[[tirx.Stmt], None]) -> Iterator[None]:
        outer, before = (self._statements, self._named), dict(self._assigned)
        self._statements, self._named = [], self._named.new_child()
        yield
        inner = self._statements or [tirx.Evaluate(0)]
        self._statements, self._named = outer
        self._assigned = {key: it for key, it in before.items() if self._assigned.get(key) is it}
        finish(tirx.SeqStmt(inner) if len(inner) > 1 else inner[0])
