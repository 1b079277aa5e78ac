"""Machine code for a tile's gathers on x86, in squares of one vector per row.

Neighbouring distances usually have the same slot or the next, so a vector of them lies within one
vector of the source row. One load and one permutation then replace a gather instruction, which is
several times slower. The transposed gather turns each square over in registers.
"""

import tvm_ffi
from tvm import s_tir, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from ...te.builder import Expr

HEIGHT = 1
PERMUTATIONS = {"x86-64-v4": "llvm.x86.avx512.permvar.si.512", "x86-64-v3": "llvm.x86.avx2.permd"}


def permuted_gather(nest: tirx.For, arch: str, lanes: int, transposed: bool) -> tirx.Stmt:
    """Rewrites `tile[row, x] = source[..., slots[step(row, x)]]`, where the step rises with x if
    the tile is `transposed`, that is, stored as [x, row], and falls with x if not.
    """
    nest = nest.body  # the loop over the tile's only patch
    block = nest.body.body.block
    assert isinstance(block, s_tir.SBlock)
    tile, load = block.body.buffer, block.body.value
    source, (*outer, slot) = load.source, load.indices
    lookup = slot.value if isinstance(slot, tirx.Cast) else slot
    index_type, element = nest.loop_var.ty.dtype, load.ty.dtype
    bits = f"uint{tvm_ffi.dtype(element).bits}x{lanes}"

    def vector(first: Expr) -> Expr:
        return tirx.Ramp(first, tirx.const(1, index_type), lanes)

    def gather(row: Expr, x: Expr) -> Expr:
        def at(expr: Expr) -> Expr:
            values = dict(zip((axis.var for axis in block.iter_vars), (zero, row, x), strict=True))
            return tvm_ffi.structural_map(expr, (tirx.Var, lambda var: values.get(var, var)))

        step = at(lookup.indices[0]) - (0 if transposed else lanes - 1)
        lowest = lookup.source[step].astype(index_type)
        first = T.bind(tirx.min(lowest, source.shape[-1] - lanes))
        order = T.bind(lookup.source[vector(step)] - tirx.Broadcast(first.astype("int32"), lanes))
        if not transposed:
            order = tirx.Shuffle([order], list(reversed(range(lanes))))
        window = tirx.reinterpret(bits, source[(*map(at, outer), vector(first))])
        words = f"int32x{lanes}"
        return T.bind(
            tirx.call_llvm_pure_intrin(words, PERMUTATIONS[arch], window.astype(words), order)
        )

    zero, height = tirx.const(0, index_type), lanes if transposed else HEIGHT
    with (
        IRBuilder() as builder,
        T.serial(zero, nest.extent // height) as down,
        T.serial(zero, nest.body.extent // lanes) as across,
    ):
        # Either way the source rows are read forward, which suits the prefetcher.
        top = down * height
        left = across * lanes if transposed else nest.body.extent - (across + 1) * lanes
        square = [gather(top + row, left) for row in range(height)]
        if transposed:
            square, top, left = _transpose(square), left, top
        for row, words in enumerate(square):
            value = tirx.reinterpret(f"{element}x{lanes}", words.astype(bits))
            T.buffer_store(tile, value, [zero, top + row, vector(left)])
    # A block keeps the tile's row padding, which is an annotation on what it writes.
    whole = [tile[tuple(slice(0, extent) for extent in tile.shape)]]
    lowered = s_tir.SBlock(
        [], [], whole, block.name_hint, builder.get(), annotations=block.annotations
    )
    return s_tir.SBlockRealize([], True, lowered)


def _transpose(rows: list[Expr]) -> list[Expr]:
    """Interleaving each row with the one half a square below, log2(n) times, transposes it."""
    lanes, half = len(rows), len(rows) // 2
    for _ in range(lanes.bit_length() - 1):
        rows = [
            T.bind(
                tirx.Shuffle([upper, lower], [start + k // 2 + k % 2 * lanes for k in range(lanes)])
            )
            for upper, lower in zip(rows[:half], rows[half:], strict=True)
            for start in (0, half)
        ]
    return rows
