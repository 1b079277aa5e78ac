"""Each form of RoPE beside the plain table kernel, and beside torch.compile of its own formula.

All rotate 128 channels of 32 + 8 heads in place, so all move nearly the same bytes.
"""

import argparse
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tvm_rope
from tvm_rope import Angles, Frequencies, Grid, Positions, Table
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact_rope

from . import report, timing
from .rope_peers import assert_near, specialised, turn

HEADS, WIDTH, BASE, SECTIONS = (32, 8), 128, 500000.0, (16, 24, 24)
SEQUENCE = 32
CHECKED_UP_TO = 2048  # tokens; the reference is slow, and the kernel is the same beyond


@dataclass
class Variant:
    angles: Any
    positions: Any
    formula: Callable[[Tensor], Tensor]
    options: dict[str, Any] = field(default_factory=dict)
    head_dim: int = WIDTH
    peer: Callable[[Tensor, Tensor], Any] | None = None


def variants(tokens: int, device: str) -> dict[str, Variant]:
    ids = torch.arange(tokens, device=device)
    frequencies = Frequencies(WIDTH, BASE)
    table = frequencies.table(2 * tokens, like=ids)
    cos, sin = table.cos, table.sin
    speeds = torch.from_numpy(frequencies.inverse_frequencies).to(device, torch.float32)
    radians = ids[:, None] * speeds
    length = min(tokens, SEQUENCE)
    starts = torch.arange(0, tokens + 1, length, device=device, dtype=torch.int32)
    offsets, shifts = starts[:-1].clone(), ids.flip(0)
    axes = [axis for axis, count in enumerate(SECTIONS) for _ in range(count)]
    places, axis_of = torch.stack((ids, shifts, ids // 2)), torch.tensor(axes, device=device)
    columns = 2 ** (int(math.log2(tokens)) // 2)
    half = Frequencies(WIDTH // 2, BASE).table(tokens, like=ids)
    both = [torch.cat((part, part.flip(0)), 1) for part in (cos, sin)]

    def at(x: Tensor, rows: Tensor, **options: Any) -> Tensor:
        return turn(x, cos[rows].unsqueeze(-2), sin[rows].unsqueeze(-2), **options)

    def by_radians(x: Tensor, radians: Tensor) -> Tensor:
        return turn(x, radians.cos()[:, None], radians.sin()[:, None])

    def packed_rows() -> Tensor:
        sequence = torch.searchsorted(starts, ids, right=True) - 1
        return ids - starts[sequence] + offsets[sequence]

    def by_axes(x: Tensor) -> Tensor:
        rows = places[axis_of].T
        return turn(x, cos.gather(0, rows)[:, None], sin.gather(0, rows)[:, None])

    def by_grid(x: Tensor) -> Tensor:
        parts = zip(x.chunk(2, -1), (ids // columns, ids % columns), strict=True)
        return torch.cat([turn(it, half.cos[at, None], half.sin[at, None]) for it, at in parts], -1)

    def by_channel(x: Tensor) -> Tensor:
        a, b = x.float().chunk(2, -1)
        return (x * both[0][ids, None] + torch.cat((-b, a), -1) * both[1][ids, None]).to(x.dtype)

    def flashinfer(name: str, *arguments: Tensor) -> Callable[[Tensor, Tensor], Any]:
        def call(q: Tensor, k: Tensor) -> Any:
            from flashinfer import rope

            return getattr(rope, name)(q, k, *arguments, rope_theta=BASE) or (q, k)

        return call

    rows_by_axis = [
        torch.cat((it[places], it[places]), -1)[:, None].bfloat16() for it in (cos, sin)
    ]

    def liger(q: Tensor, k: Tensor) -> Any:
        from liger_kernel.ops.qwen2vl_mrope import qwen2vl_mrope_forward

        heads_first = (x[None].transpose(1, 2) for x in (q, k))
        return qwen2vl_mrope_forward(*heads_first, *rows_by_axis, SECTIONS) and (q, k)

    in_sequence = torch.arange(length, device=device)
    plain = partial(at, rows=ids)
    return {
        "Plain table": Variant(table, ids, plain),
        "gptj": Variant(table, ids, partial(plain, style="gptj"), {"style": "gptj"}),
        "`nope_first`": Variant(table, ids, partial(plain, start=64), {"nope_first": True}, 192),
        "`adjoint`": Variant(
            table, ids, lambda x: turn(x, cos[ids, None], -sin[ids, None]), {"adjoint": True}
        ),
        "Offsets per token": Variant(table, Positions(ids, shifts), lambda x: at(x, ids + shifts)),
        "Offsets per sequence": Variant(
            table,
            Positions(offsets=offsets),
            lambda x: at(x, offsets[:, None] + in_sequence),
            {"layout": "bshd"},
        ),
        "`cu_seqlens`": Variant(
            table, Positions(offsets=offsets, cu_seqlens=starts), lambda x: at(x, packed_rows())
        ),
        "`cu_seqlens`, no table": Variant(
            frequencies,
            Positions(offsets=offsets, cu_seqlens=starts),
            lambda x: by_radians(x, packed_rows()[:, None] * speeds),
            peer=flashinfer("apply_rope_inplace", starts, offsets),
        ),
        "No table": Variant(
            frequencies,
            ids,
            lambda x: by_radians(x, ids[:, None] * speeds),
            peer=flashinfer("apply_rope_pos_ids_inplace", ids),
        ),
        "`Grid`": Variant((half, half), Grid(tokens // columns, columns), by_grid),
        "M-RoPE": Variant(table, Positions(places, axes=axes), by_axes, peer=liger),
        "Table per channel": Variant(Table(*both, WIDTH), ids, by_channel),
        "Table per token": Variant(Table(cos[None, :tokens], sin[None, :tokens], WIDTH), 0, plain),
        "`Angles`": Variant(Angles(radians, WIDTH), ids, lambda x: by_radians(x, radians[ids])),
        '`"wrap"`': Variant(Table(cos, sin, WIDTH, "wrap"), ids, lambda x: at(x, ids % len(cos))),
    }


def calls_of(variant: Variant, tokens: int, device: str, with_peers: bool) -> dict[str, Any]:
    batched = variant.options.get("layout") == "bshd"
    lead = (-(-tokens // SEQUENCE), min(tokens, SEQUENCE)) if batched else (tokens,)
    like: Any = {"device": device, "dtype": torch.bfloat16 if device == "cuda" else torch.float32}
    copies = timing.copies_to_evict(2 * tokens * sum(HEADS) * WIDTH, device)
    pairs = [
        [torch.empty(*lead, count, variant.head_dim, **like).uniform_(-2, 2) for count in HEADS]
        for _ in range(copies)
    ]
    arguments = {"angles": variant.angles, "positions": variant.positions, **variant.options}
    rivals = {"tvm_rope": partial(tvm_rope.rope, **arguments, inplace=True)}
    if with_peers:
        rivals["torch.compile"] = specialised(lambda q, k: (variant.formula(q), variant.formula(k)))
    if with_peers and variant.peer and device == "cuda":
        rivals["Peer"] = variant.peer
    for name, rival in rivals.items() if with_peers and tokens <= CHECKED_UP_TO else ():
        exact = exact_rope(pairs[0][1], **arguments)
        compare = assert_rounded if name == "tvm_rope" else partial(assert_near, name)
        compare(rival(*pairs[0])[1], exact)
    return {name: [partial(rival, *pair) for pair in pairs] for name, rival in rivals.items()}


def row(name: str, tokens: int, device: str) -> report.Row:
    known = variants(tokens, device)
    calls = calls_of(known[name], tokens, device, with_peers=True)
    plain = calls_of(known["Plain table"], tokens, device, with_peers=False)["tvm_rope"]
    # Ours take turns among themselves: a peer's allocations would slow whichever follows it.
    times = timing.device_times({"tvm_rope": calls.pop("tvm_rope"), "plain": plain}, device)
    times |= timing.device_times(calls, device)
    over_plain = times["tvm_rope"] / times.pop("plain")
    blank = dict.fromkeys(["tvm_rope", "torch.compile", *["Peer"] * (device == "cuda")])
    return {"Variant": name, "Tokens": tokens, **blank, **times, "Over plain": over_plain}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, nargs="+", help="powers of two")
    parser.add_argument("--variants", nargs="+", default=list(variants(1, "cpu"))[1:])
    arguments = parser.parse_args()
    device = arguments.device
    sizes = arguments.tokens or ((32, 2048, 16384) if device == "cuda" else (32, 512))
    rows = (row(name, tokens, device) for name in arguments.variants for tokens in sizes)
    report.publish(f"rope_variants_{device}", rows, device)


if __name__ == "__main__":
    main()
