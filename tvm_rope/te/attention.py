"""The parameters of disentangled attention. `attention_tiles` holds what is done with them."""

from tvm import tirx

from ..spec import ArraySpec
from ..spec.attention import AttentionSpec
from .attention_tiles import Formula, Operands, Tiling, attend
from .builder import Definition, Expr, Machine, store
from .numbers import narrow, widen
from .slots import slot_of


def define(spec: AttentionSpec, machine: Machine, tiling: Tiling) -> tirx.PrimFunc:
    kernel = Definition("attention", machine)
    batch, heads, length, span, reach = (
        kernel.scalar(name) for name in ("batch", "heads", "length", "span", "reach")
    )
    tokens, positions = (batch, heads, length, spec.head_dim), (heads, 2 * span, spec.head_dim)
    slots = kernel.array("slots", ArraySpec("int32"), (2 * reach + 1,))
    out = kernel.array("out", spec.out, tokens)

    def reader(name: str, array: ArraySpec, shape: tuple[Expr, ...]) -> Formula:
        buffer = kernel.array(name, array, shape)
        return lambda *at: widen(buffer[tuple(map(kernel.index, at))], array.dtype, machine)

    def write(value: Expr, *at: Expr) -> None:
        store(out, [kernel.index(index) for index in at], narrow(value, spec.out.dtype, machine))

    mask = reader("mask", spec.mask, (batch, length)) if spec.mask else None
    operands = Operands(
        batch=batch.astype("int32"),
        heads=heads.astype("int32"),
        length=length.astype("int32"),
        head_dim=spec.head_dim,
        scale=kernel.scalar("scale", "float32"),
        reach=reach.astype("int32"),
        slot=lambda distance: slot_of(slots, reach.astype("int32"), distance),
        q=reader("q", spec.q, tokens),
        k=reader("k", spec.k, tokens),
        v=reader("v", spec.v, tokens),
        pos_key=reader("pos_key", spec.pos_key, positions) if spec.pos_key else None,
        pos_query=reader("pos_query", spec.pos_query, positions) if spec.pos_query else None,
        keeps=(lambda sample, token: mask(sample, token) != 0.0) if mask else None,
        write=write,
    )
    kernel.statement(lambda: attend(operands, tiling))
    return kernel.finish(noalias=True)
