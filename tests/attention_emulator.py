"""Runs the tensor-core kernel without a GPU: its lowered TIR, all threads of a block at once.

The warp instructions follow the PTX manual. The emulator is stricter than hardware: an address
outside an array raises, as does shared memory that is read before its copy was waited for, or that
passes from one warp to another without a barrier.
"""

import operator

import numpy as np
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
NOBODY, SEVERAL = -1, -2


def to_float(bits, half):
    if half == "f16":
        return bits.view(np.float16).astype(np.float32)
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_bits(values, half):
    if half == "f16":
        return values.astype(np.float16).view(np.uint16)
    bits = values.view(np.uint32)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FFF, rounded).astype(np.uint16)


class SharedMemory:
    def __init__(self, size):
        self.bits = np.full(size, 0x7FFF, np.uint16)  # NaN in both formats
        self.writer, self.reader = np.full(size, NOBODY), np.full(size, NOBODY)
        self.in_flight = np.zeros(size, bool)

    def read(self, at, warps):
        warps = np.broadcast_to(warps, at.shape)
        assert at.min() >= 0 and not self.in_flight[at].any(), "read before the copy landed"
        assert ((self.writer[at] == NOBODY) | (self.writer[at] == warps)).all(), "read races"
        for warp in np.unique(warps):
            own = at[warps == warp]
            self.reader[own] = np.where(np.isin(self.reader[own], (NOBODY, warp)), warp, SEVERAL)
        return self.bits[at]

    def write(self, at, warps, bits, asynchronous=False):
        assert at.min() >= 0 and not self.in_flight[at].any(), "written while a copy is under way"
        for users in (self.reader[at], self.writer[at]):
            assert ((users == NOBODY) | (users == warps)).all(), "write races"
        self.bits[at], self.writer[at], self.in_flight[at] = bits, warps, asynchronous

    def barrier(self):
        self.writer[:] = self.reader[:] = NOBODY


class Emulator:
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
            self.arrays.append(self.values[buffer].view(np.uint16))
            return lambda base=len(self.arrays) << 48: (base + 2 * offset()).astype(np.uint64)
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

    def instruction(self, node):
        name = node.op.name.split(".")[-1]
        words = {argument.value for argument in node.args if isinstance(argument, ir.StringImm)}
        operands = [argument for argument in node.args if not isinstance(argument, ir.StringImm)]
        half = "bf16" if words & {"bf16", "bf16x2"} else "f16"
        if name.startswith(("wgmma_f16", "wgmma_bf16")):
            return self.start_product(operands, node, half)
        if name in ("wgmma_noop_barrier", "wgmma_fence", "bar_warp_sync"):
            return lambda: None
        results, function = {
            "fence_proxy": (0, lambda: None),
            "wgmma_commit_group": (0, self.commit),
            "wgmma_wait_group": (0, self.await_products),
            "stmatrix": (0, self.store_matrices),
            "tvm_storage_sync": (0, lambda *_: self.shared.barrier()),
            "cp_async_wait_all": (0, lambda: self.shared.in_flight.fill(False)),
            "cp_async_cg_src_size": (0, self.copy),
            "st": (0, self.store_shared),
            "st_vec": (0, self.store_pieces if "shared" in words else self.store_global),
            "ld": (1, lambda address: [self.shared.read(self.each(address // 2), self.warp)]),
            "ld_vec": (4, lambda address: self.pieces(address).view(np.uint32).T),
            "ldmatrix": (4, lambda address: self.load_matrices(address, "trans" in words)),
            "mma": (4, lambda *registers: self.multiply(registers, half)),
            "ex2": (1, lambda value: [np.exp2(value)]),
            "cvt": (1, lambda bits: [to_float(bits, half)]),
            f"cvt_{half}x2_f32": (
                1,
                lambda a, b: [to_bits(a, half).astype(np.uint32) << 16 | to_bits(b, half)],
            ),
        }[name]
        outputs = [self.assign(result.source, result.indices) for result in operands[:results]]
        inputs = [self.expression(operand) for operand in operands[results:]]
        may_diverge = name in ("ld_vec", "st_vec", "stmatrix") or name.startswith(("cvt", "ex2"))

        def execute():
            assert may_diverge or self.active.all(), f"{name} in a divergent branch"
            values = function(*(value() for value in inputs))
            for index, output in enumerate(outputs):
                output(values[index])

        return execute

    def span(self, offset, count):
        assert (offset % count == 0).all(), "misaligned"
        return self.each(offset).astype(np.int64)[:, None] + np.arange(count)

    def pieces(self, address):
        return self.shared.read(self.span(address // 2, 8), self.warp[:, None])

    def dereference(self, pointer):
        return self.arrays[int(pointer[0] >> 48) - 1], pointer % (1 << 48) // 2

    def copy(self, address, pointer, size, source_size):
        array, offset = self.dereference(pointer)
        bits = np.where(self.each(source_size)[:, None], array[self.span(offset, 8)], 0)
        self.shared.write(self.span(address // 2, 8), self.warp[:, None], bits, asynchronous=True)

    def store_shared(self, address, word):
        bits = word.view(np.uint16).reshape(-1, 2)
        self.shared.write(self.span(address // 2, 2), self.warp[:, None], bits)

    def store_pieces(self, address, *words):
        self.write_pieces(address, np.stack([self.each(word) for word in words], 1))

    def store_matrices(self, address, *words):
        assert len(np.unique(self.warp[self.active])) * 32 == self.active.sum()
        self.write_pieces(address, np.stack(words).reshape(4, -1, 8, 4).swapaxes(0, 1))

    def write_pieces(self, address, words):
        at, bits = self.span(address // 2, 8), words.reshape(-1, 4).view(np.uint16)
        self.shared.write(at[self.active], self.warp[self.active, None], bits[self.active])

    def store_global(self, pointer, *words):
        array, offset = self.dereference(pointer)
        bits = np.stack(words, 1).view(np.uint16)
        array[self.span(offset, 8)[self.active]] = bits[self.active]

    def load_matrices(self, address, transposed):
        matrices = self.pieces(address).reshape(-1, 4, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3)
        return np.ascontiguousarray(matrices.swapaxes(0, 1)).view(np.uint32).reshape(4, -1)

    def multiply(self, registers, half):
        self.products += 1
        # Lane 4g + t holds columns 2t and 2t + 1 of row g of an 8 x 8 patch; B is held transposed.
        a0, a1, a2, a3, b0, b1 = (
            to_float(word.view(np.uint16), half).reshape(-1, 8, 8) for word in registers[:6]
        )
        a, b = np.block([[a0, a2], [a1, a3]]), np.block([b0, b1]).swapaxes(1, 2)
        product = (a @ b).reshape(-1, 2, 32, 2)
        return [registers[6 + n] + product[:, n // 2, :, n % 2].ravel() for n in range(4)]

    def start_product(self, operands, node, half):
        """wgmma. It takes effect at the latest moment allowed, when it is waited for."""
        *sums, a0, a1, a2, a3, descriptor, add, _, _, by_rows = operands
        outputs = [self.assign(each.source, each.indices) for each in sums]
        sums, left = (list(map(self.expression, part)) for part in (sums, (a0, a1, a2, a3)))
        descriptor, add = self.expression(descriptor), self.expression(add)

        def finish(descriptors):
            self.products += 1
            a0, a1, a2, a3 = (
                to_float(word().view(np.uint16), half).reshape(-1, 8, 8) for word in left
            )
            at = np.stack([described(int(it), 2 * len(sums), int(by_rows)) for it in descriptors])
            b = to_float(self.shared.read(at, np.arange(len(at))[:, None, None]), half)
            product = (np.block([[a0, a2], [a1, a3]]) @ b).reshape(len(at), 2, 8, -1, 4, 2)
            for n, (output, before) in enumerate(zip(outputs, sums, strict=True)):
                output(product[:, n // 2 % 2, :, n // 4, :, n % 2].ravel() + (add() and before()))

        def start():
            descriptors = self.each(descriptor()).reshape(-1, 128)
            assert self.active.all() and (descriptors == descriptors[:, :1]).all()
            self.started.append(lambda: finish(descriptors[:, :4].ravel()))

        return start

    def commit(self):
        self.committed.append(self.started)
        self.started = []

    def await_products(self, leave):
        while len(self.committed) > leave:
            for finish in self.committed.pop(0):
                finish()


def described(descriptor, width, by_rows):
    """The offsets of the 16 x `width` matrix that a wgmma descriptor names."""
    start, eight_rows = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 32))
    row_bytes = {1: 128, 2: 64}[descriptor >> 62]
    depth, across = np.arange(16)[:, None], np.arange(width)
    row, column = (depth, across) if by_rows else (across, depth)
    assert 2 * column.max() < row_bytes
    address = start + row // 8 * eight_rows + row % 8 * row_bytes + 2 * column
    return (address ^ (address >> 7) % (row_bytes // 16) << 4) // 2
