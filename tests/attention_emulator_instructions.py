"""The PTX instructions of the attention kernel, from the PTX manual, for a whole thread block."""

import numpy as np
from tvm import ir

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


class Instructions:
    """The half of `Emulator` that runs what `T.ptx` emits."""

    def instruction(self, node):
        name = node.op.name.split(".")[-1]
        words = {argument.value for argument in node.args if isinstance(argument, ir.StringImm)}
        operands = [argument for argument in node.args if not isinstance(argument, ir.StringImm)]
        half = "bf16" if words & {"bf16", "bf16x2"} else "f16"
        if name.startswith(("wgmma_f16", "wgmma_bf16")):
            return self.start_product(operands, node, half)
        if name in ("wgmma_fence", "bar_warp_sync"):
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
            "ld": (1, lambda address: [self.load_number(address, words)]),
            "mov": (1, lambda value: [value]),
            "mad_wide": (1, lambda a, b, c: [a.astype(np.uint64) * b + c]),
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
        may_diverge = name in ("ld_vec", "st_vec", "stmatrix") or name.startswith(
            ("cvt", "ex2", "mad")
        )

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

    def dereference(self, pointer, dtype=np.uint16):
        array = self.arrays[int(pointer[0] >> 48) - 1].view(dtype)
        return array, pointer % (1 << 48) // array.itemsize

    def load_number(self, address, words):
        if "shared" in words:
            return self.shared.read(self.each(address // 2), self.warp)
        (bits,) = (word[1:] for word in words & {"u8", "u16", "u32", "u64"})
        array, offset = self.dereference(address, f"uint{bits}")
        return array[offset]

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
        array, offset = self.dereference(np.where(self.active, pointer, pointer[self.active][0]))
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
        if "_ss" in node.op.name:
            *sums, left, right, add, _, _, _, by_rows = operands
            described, words = [left, right], []
        else:
            *sums, a0, a1, a2, a3, right, add, _, _, by_rows = operands
            described, words = [right], [a0, a1, a2, a3]
        outputs = [self.assign(each.source, each.indices) for each in sums]
        sums, described, words, (add,) = (
            list(map(self.expression, part)) for part in (sums, described, words, [add])
        )

        def read(descriptors, width, by_rows):
            at = np.stack([described_offsets(int(it), width, by_rows) for it in descriptors])
            return to_float(self.shared.read(at, np.arange(len(at))[:, None, None]), half)

        def finish(descriptors):
            self.products += 1
            if words:
                a0, a1, a2, a3 = (
                    to_float(word().view(np.uint16), half).reshape(-1, 8, 8) for word in words
                )
                a = np.block([[a0, a2], [a1, a3]])
            else:
                a = read(descriptors[0], 64, False)[::4].swapaxes(1, 2).reshape(-1, 16, 16)
            b = read(descriptors[-1], 2 * len(sums), int(by_rows))
            product = (a @ b).reshape(len(a), 2, 8, -1, 4, 2)
            for n, (output, before) in enumerate(zip(outputs, sums, strict=True)):
                output(product[:, n // 2 % 2, :, n // 4, :, n % 2].ravel() + (add() and before()))

        def start():
            descriptors = np.stack([self.each(it()).reshape(-1, 128) for it in described])
            assert self.active.all() and (descriptors == descriptors[..., :1]).all()
            self.started.append(lambda: finish(descriptors[..., :4].reshape(len(described), -1)))

        return start

    def commit(self):
        self.committed.append(self.started)
        self.started = []

    def await_products(self, leave):
        while len(self.committed) > leave:
            for finish in self.committed.pop(0):
                finish()


def described_offsets(descriptor, width, by_rows):
    """The offsets of the 16 x `width` matrix that a wgmma descriptor names."""
    start, eight_rows = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 32))
    row_bytes = {1: 128, 2: 64}[descriptor >> 62]
    depth, across = np.arange(16)[:, None], np.arange(width)
    row, column = (depth, across) if by_rows else (across, depth)
    assert 2 * column.max() < row_bytes
    address = start + row // 8 * eight_rows + row % 8 * row_bytes + 2 * column
    return (address ^ (address >> 7) % (row_bytes // 16) << 4) // 2
