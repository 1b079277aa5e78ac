"""In-place RoPE with a packed float32 table, beside the memory limit and the fastest peers."""

import argparse
from collections.abc import Callable
from functools import cache, partial

import torch

import tvm_rope
from tvm_rope import Frequencies, Table
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact_rope

from . import report, rope_peers, timing
from .rope_peers import Batch

SHAPES = {"32+8 x 128": (32, 8, 128), "32+32 x 96": (32, 32, 96), "9+3 x 64": (9, 3, 64)}
TOKENS = {"cuda": (1, 32, 256, 2048, 16384), "cpu": (1, 32, 512, 16384)}
DTYPES = {"cuda": ("bfloat16",), "cpu": ("float32", "bfloat16", "float16")}
CHECKED_TOKENS = 16
Rival = Callable[[Batch], timing.Call]
built = cache(tvm_rope.build)


def ours(batch: Batch) -> timing.Call:
    q, k, cos_sin, positions = batch
    ops = built("cuda" if q.is_cuda else "llvm")
    return lambda: ops.rope(q, k, Table.packed(cos_sin), positions, inplace=True)


def new_batch(
    shape: str, tokens: int, dtype: str, cos_sin: torch.Tensor, fused: bool = False
) -> Batch:
    q_heads, k_heads, size = SHAPES[shape]
    heads = (q_heads, k_heads, k_heads) if fused else (q_heads, k_heads)
    like = {"dtype": getattr(torch, dtype), "device": cos_sin.device}
    q, k, *_ = torch.empty(tokens, sum(heads), size, **like).uniform_(-2, 2).split(heads, 1)
    q, k = (q, k) if fused else (q.contiguous(), k.contiguous())
    return Batch(q, k, cos_sin, torch.arange(tokens, device=cos_sin.device))


def checked(name: str, rival: Rival, batches: list[Batch]) -> list[timing.Call]:
    *pair, cos_sin, positions = batches[0]
    last = slice(-CHECKED_TOKENS, None)
    exact = [exact_rope(x[last], Table.packed(cos_sin), positions[last]) for x in pair]
    calls = [rival(batch) for batch in batches]
    for result, x, wanted in zip(calls[0](), pair, exact, strict=True):
        compare = assert_rounded if rival is ours else partial(rope_peers.assert_near, name)
        compare(result.reshape(x.shape)[last], wanted)
    return calls


def packed_table(shape: str, rows: int, device: str) -> torch.Tensor:
    table = Frequencies(SHAPES[shape][2], 500000.0).table(rows, like=torch.empty(0, device=device))
    return torch.cat((table.cos, table.sin), 1)


def peers_on(device: str) -> dict[str, Rival]:
    compiled = rope_peers.specialised(rope_peers.formula)
    peers: dict[str, Rival] = {"torch.compile": lambda batch: partial(compiled, *batch)}
    if device == "cuda":
        return {"FlashInfer": rope_peers.flashinfer, "Liger": rope_peers.liger, **peers}
    return peers


def row(shape: str, tokens: int, dtype: str, device: str) -> report.Row:
    cos_sin = packed_table(shape, tokens, device)
    first = new_batch(shape, tokens, dtype, cos_sin)
    moved = 2 * (first.q.nbytes + first.k.nbytes) + cos_sin.nbytes
    copies = range(timing.copies_to_evict(moved // 2, device))
    dense, fused = (
        [new_batch(shape, tokens, dtype, cos_sin.clone(), view) for _ in copies]
        for view in (False, True)
    )
    calls = {"tvm_rope": checked("", ours, dense), "QKV views": checked("", ours, fused)}
    calls["Limit"] = [rope_peers.memory_limit(moved, device) for _ in copies]
    calls |= {name: checked(name, peer, dense) for name, peer in peers_on(device).items()}
    times: report.Row = timing.device_times(calls, device)
    if device == "cpu":
        times["ONNX Runtime"] = None
        if dtype != "bfloat16":  # alone, because its idle threads spin
            call = checked("ONNX Runtime", rope_peers.onnx_runtime, dense)
            times |= timing.device_times({"ONNX Runtime": call}, device)
    best = min(time for time in list(times.values())[3:] if time)
    labels = {"Heads": shape, **({"Type": dtype} if device == "cpu" else {}), "Tokens": tokens}
    ratios = {
        "Over limit": times["tvm_rope"] / times["Limit"],
        "Speed-up": best / times["tvm_rope"],
    }
    return labels | times | ratios


def call_cost(mode: str, device: str) -> report.Row:
    """Wall time of eager calls on 32 tokens, which on a GPU is all spent by the host."""
    shape = next(iter(SHAPES))
    with torch.inference_mode(mode == "inference"):
        batch = new_batch(shape, 32, "bfloat16", packed_table(shape, 32, device))
        rivals = {"tvm_rope": ours, **peers_on(device)}
        calls = {name: checked(name, rival, [batch])[0] for name, rival in rivals.items()}
        times = timing.wall_times(calls | {"`neg_`": batch.q.neg_}, device)
    return {"Mode": mode, **times, "Over FlashInfer": times["tvm_rope"] / times["FlashInfer"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--heads", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=int)
    parser.add_argument("--dtypes", nargs="+")
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda":
        costs = (call_cost(mode, device) for mode in ("inference", "default"))
        report.publish("rope_call_cuda", costs, device)
    rows = (
        row(shape, tokens, dtype, device)
        for shape in arguments.heads
        for dtype in arguments.dtypes or DTYPES[device]
        for tokens in arguments.tokens or TOKENS[device]
    )
    report.publish(f"rope_{device}", rows, device)


if __name__ == "__main__":
    main()
