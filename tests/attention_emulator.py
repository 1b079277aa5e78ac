"""Runs the tensor-core kernel without a GPU: its lowered TIR, all threads of a block at once.

It is stricter than hardware: an address
outside an array raises, as does shared memory that is read before its copy was waited for, or that
passes from one warp to another without a barrier.
"""

import operator

import numpy as np
from attention_emulator_instructions import Instructions, SharedMemory
from tvm import ir, tirx

BINARY = {
    tirx.Add: operator.add,
    tirx.Sub: operator.sub,
    tirx.Mul: operator.mul,
    tirx.Div: operator.truediv,
    tirx.FloorDiv: operator.floordiv,
    tirx.FloorMod: operator.mod,
    tirx.Min: np.fmin,
    tirx.Max: np.fmax,
    tirx.LT: operator.lt,
    tirx.LE: operator.le,
    tirx.GT: operator.gt,
    tirx.GE: operator.ge,
    tirx.EQ: operator.eq,
    tirx.NE: operator.ne,
    tirx.And: operator.and_,
    tirx.BitwiseAnd: operator.and_,
    tirx.BitwiseOr: operator.or_,
    tirx.BitwiseXor: operator.xor,
    tirx.LShift: operator.lshift,
    tirx.RShift: operator.rshift,
}
LANES = np.arange(32)


class Emulator(Instructions):
    """`arguments` maps parameter names to numbers, and to flat NumPy arrays for the buffers."""

    def __init__(self, function, arguments):
        self.values = {parameter: arguments[parameter.name] for parameter in function.params}
        self.arrays = []  # a pointer is a place in this list and a 48-bit byte offset
        self.started, self.committed = [], []  # products that run in the background
        self.run = self.statement(function.body)
        self.products = 0

    def __call__(self):
        with np.errstate(all="ignore"):
            self.run()

    def each(self, value):
        return np.broadcast_to(value, self.thread.shape)

    def expression(self, node):
        """A function that evaluates `node` for every thread."""
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            constant = np.array(node.value, node.ty.dtype)
            return lambda: constant
        if isinstance(node, tirx.Var):
            dtype = node.ty.dtype
            return lambda: np.asarray(self.values[node], dtype)
        if type(node) in BINARY:
            apply, a, b = BINARY[type(node)], self.expression(node.a), self.expression(node.b)
            return lambda: apply(a(), b())
        if isinstance(node, tirx.Not):
            value = self.expression(node.a)
            return lambda: ~value()
        if isinstance(node, tirx.Cast):
            value, dtype = self.expression(node.value), node.ty.dtype
            return lambda: value().astype(dtype)
        if isinstance(node, tirx.Select):
            parts = list(map(self.expression, (node.condition, node.true_value, node.false_value)))
            return lambda: np.where(*(part() for part in parts))
        if isinstance(node, ir.TensorLoad):
            return self.load(node)
        return self.call(node)

    def load(self, node):
        buffer, scope = node.source, node.source.scope()
        if scope == "local":
            index = int(node.indices[0])
            return lambda: self.values[buffer][index].copy()
        offset = self.offset(buffer, node.indices)
        if scope == "global":
            return lambda: self.values[buffer][offset()]
        return lambda: self.shared.read(offset(), self.warp)

    def offset(self, buffer, indices):
        strides = list(buffer.strides) or [tirx.const(1)]
        axes = [
            list(map(self.expression, axis))
            for axis in zip(indices, buffer.shape, strides, strict=True)
        ]

        def offset():
            total = 0
            for index, extent, stride in ([part() for part in axis] for axis in axes):
                assert (((index >= 0) & (index < extent)) | ~self.active).all(), buffer.name
                total = total + index.astype(np.int64) * stride
            return self.each(total)

        return offset

    def call(self, node):
        name, dtype = node.op.name.split(".")[-1], getattr(node.ty, "dtype", None)
        if name == "cvta_generic_to_shared":
            return lambda: np.uint32(0)
        if name == "address_of":
            buffer = node.args[0].source
            offset = self.offset(buffer, node.args[0].indices)
            self.arrays.append(self.values[buffer].view(np.uint8))
            base, size = len(self.arrays) << 48, self.values[buffer].itemsize
            return lambda: (base + size * offset()).astype(np.uint64)
        function = {
            "reinterpret": lambda value: value.view(dtype or np.uint64),
            "popcount": lambda value: np.bitwise_count(value).astype(dtype),
            "tvm_warp_shuffle_xor": lambda _, value, lanes, *widths: value[self.thread ^ lanes],
            "tvm_warp_shuffle": lambda _, value, lane, *widths: value[self.warp * 32 + lane],
            "ballot_sync": lambda _, flags: np.repeat(
                ((flags != 0).reshape(-1, 32) << LANES).sum(1).astype(np.uint32), 32
            ),
        }[name]
        arguments = [self.expression(argument) for argument in node.args]
        return lambda: function(*(argument() for argument in arguments))

    def statement(self, node):
        if isinstance(node, tirx.SeqStmt):
            parts = [self.statement(part) for part in node.seq]
            return lambda: [part() for part in parts]
        if isinstance(node, tirx.AllocBuffer):
            return self.allocate(node.buffer)
        if isinstance(node, tirx.BufferStore):
            value = self.expression(node.value)
            if node.buffer.scope() == "local":
                assign = self.assign(node.buffer, node.indices)
                return lambda: assign(value())
            offset = self.offset(node.buffer, node.indices)
            return lambda: self.shared.write(offset(), self.warp, value())
        if isinstance(node, tirx.IfThenElse):
            return self.branch(self.expression(node.condition), self.statement(node.then_case))
        if isinstance(node, tirx.For):
            return self.loop(node.loop_var, node.extent, node.body)
        if isinstance(node, tirx.AttrStmt):
            return self.attribute(node)
        if isinstance(node.value, ir.Call):
            return self.instruction(node.value)
        return lambda: None

    def allocate(self, buffer):
        size, dtype, is_local = int(buffer.shape[0]), str(buffer.dtype), buffer.scope() == "local"

        def allocate():
            if is_local:
                self.values[buffer] = np.full((size, len(self.thread)), 123, dtype)
            else:
                self.shared = SharedMemory(size)

        return allocate

    def assign(self, buffer, indices):
        index = int(indices[0])
        return lambda value: np.copyto(self.values[buffer][index], value, where=self.active)

    def branch(self, condition, body):
        def branch():
            outer = self.active
            self.active = outer & condition()
            if self.active.any():
                body()
            self.active = outer

        return branch

    def loop(self, var, extent, body):
        extent, body = self.expression(extent), self.statement(body)

        def loop():
            (count,) = np.unique(extent())
            for self.values[var] in range(count):
                body()

        return loop

    def attribute(self, node):
        if node.attr_key != "thread_extent":
            return self.statement(node.body)
        if node.node.thread_tag == "blockIdx.x":
            return self.loop(node.node.var, node.value, node.body)
        self.thread = self.values[node.node.var] = np.arange(int(node.value), dtype=np.int32)
        self.warp, self.active = self.thread // 32, np.ones(len(self.thread), bool)
        return self.statement(node.body)
