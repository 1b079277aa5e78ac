"""RoPE's forward plus backward pass in eager mode, and the cost of one call on the host."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

import tvm_rope
from tvm_rope import Frequencies, RMSNorm, Table, compat

from . import report, timing

Q_HEADS, K_HEADS, HEAD_DIM, EPS = 32, 8, 128, 1e-6
STEPS, LAYERS = 16, 16
FREQUENCIES = Frequencies(HEAD_DIM, base=1e6)
Rotation = Callable[..., Any]


def plain_rope(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin


def rotations(tokens: int, device: str, normed: bool) -> dict[str, Rotation]:
    """Each takes q and k as transformers has them: `[B, H, S, D]` views of `[B, S, H, D]`."""
    table = FREQUENCIES.table(tokens, like=torch.empty(0, device=device))
    cos, sin = (part.repeat(1, 2)[None].bfloat16() for part in (table.cos, table.sin))

    def ours(q: Any, k: Any, *weights: Any) -> Any:
        norm = RMSNorm(*weights, EPS) if weights else None
        return tvm_rope.rope(q, k, FREQUENCIES, layout="bhsd", norm=norm)

    def with_norm(rotate: Rotation, norm: Callable[..., Any]) -> Rotation:
        def both(q: Any, k: Any, *weights: Any) -> Any:
            pairs = zip((q, k), weights, strict=True)
            return rotate(*(norm(x.transpose(1, 2), w).transpose(1, 2) for x, w in pairs))

        return both if normed else rotate

    rivals = {"tvm_rope": ours}
    if device == "cuda":
        from liger_kernel.ops.rms_norm import LigerRMSNormFunction
        from liger_kernel.ops.rope import LigerRopeFunction

        rivals["Liger"] = with_norm(
            lambda q, k: LigerRopeFunction.apply(q, k, cos, sin),
            lambda x, weight: LigerRMSNormFunction.apply(x, weight, EPS),
        )
    rivals["PyTorch"] = with_norm(
        lambda q, k: (plain_rope(q, cos, sin), plain_rope(k, cos, sin)),
        lambda x, weight: torch.rms_norm(x, (HEAD_DIM,), weight, EPS),
    )
    return rivals


def repeat(call: timing.Call, count: int) -> None:
    for _ in range(count):
        call()


def training_row(tokens: int, device: str, normed: bool, layers: int) -> report.Row:
    """Microseconds per layer. A model starts autograd's engine once for all of its layers."""

    def step_of(rotate: Rotation) -> timing.Call:
        """Each rival has tensors of its own, since Liger overwrites its inputs and gradients."""
        torch.manual_seed(0)
        q, k, *upstream = (
            torch.randn(1, tokens, heads, HEAD_DIM, device=device).bfloat16().transpose(1, 2)
            for heads in (Q_HEADS, K_HEADS) * 2
        )
        weights = [
            1 + torch.randn(HEAD_DIM, device=device).bfloat16() / 8 for _ in range(2 * normed)
        ]
        inputs = [each.requires_grad_() for each in (q, k, *weights)]

        def step() -> Any:
            heads = q, k
            for _ in range(layers):
                heads = rotate(*heads, *weights)
            return torch.autograd.grad(heads, inputs, upstream)

        return step

    steps = {name: step_of(rotate) for name, rotate in rotations(tokens, device, normed).items()}
    expected = steps["PyTorch"]()
    for name, step in steps.items():
        for got, wanted in zip(step(), expected, strict=True):
            error = (got.float() - wanted.float()).norm() / wanted.float().norm()
            assert error < layers * 2**-6, f"{name} is off by {error:.1e}"
    if not normed:
        steps["Two negations"] = step_of(lambda q, k: (-q, -k))
    # Waking autograd's GPU thread takes a varying time, so each round needs many steps.
    count = STEPS // layers if device == "cuda" else 1
    loops = {name: partial(repeat, step, count) for name, step in steps.items()}
    times = {name: time / count / layers for name, time in timing.wall_times(loops, device).items()}
    peer = times.get("Liger", times["PyTorch"])
    return {"Tokens": tokens, "Layers": layers, **times, "Speed-up": peer / times["tvm_rope"]}


def call_rows(device: str) -> Iterator[report.Row]:
    """In-place calls on 32 tokens of a fused QKV buffer."""
    tokens = 32
    qkv = torch.randn(tokens, Q_HEADS + 2 * K_HEADS, HEAD_DIM, device=device).bfloat16()
    q, k, _ = qkv.split((Q_HEADS, K_HEADS, K_HEADS), dim=1)
    flat_q, flat_k, ids = q.flatten(1), k.flatten(1), torch.arange(tokens, device=device)
    table = FREQUENCIES.table(tokens, like=qkv)
    cache = torch.cat((table.cos, table.sin), dim=1)
    packed = Table.packed(cache)

    @torch.compile(fullgraph=True)
    def compiled(qkv: torch.Tensor, count: int) -> None:
        q, k, _ = qkv.split((Q_HEADS, K_HEADS, K_HEADS), dim=1)
        for _ in range(count):
            tvm_rope.rope(q, k, packed, ids, inplace=True)

    calls = {
        "`rope`": lambda: tvm_rope.rope(q, k, packed, ids, inplace=True),
        "`compat.rotary_embedding`": lambda: compat.rotary_embedding(
            ids, flat_q, flat_k, HEAD_DIM, cache
        ),
        "one": lambda: compiled(qkv, 1),
        "many": lambda: compiled(qkv, 1 + LAYERS),
    }
    if device == "cuda":
        from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace as flashinfer

        calls["FlashInfer"] = lambda: flashinfer(ids, flat_q, flat_k, HEAD_DIM, cache)
    times = timing.wall_times(calls, device)
    times["`rope` inside a compiled graph"] = (times.pop("many") - times.pop("one")) / LAYERS
    return ({"Call": name, "Microseconds": time} for name, time in times.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", help="of rope, norm and calls (default: all)")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    device, tables = arguments.device, arguments.tables or ("rope", "norm", "calls")
    largest = 16384 if device == "cuda" else 2048
    cases = {
        "rope": [(1, 1), (32, 1), (256, 1), (largest, 1), (256, LAYERS)],
        "norm": [(256, 1), (largest, 1)],
    }
    for table in tables:
        if table == "calls":
            rows = call_rows(device)
        else:
            rows = (training_row(size, device, table == "norm", n) for size, n in cases[table])
        report.publish(f"training_{table}_{device}", rows, device)


if __name__ == "__main__":
    main()
