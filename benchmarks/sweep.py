"""Random calls in the shapes of real models, through every interface, ranked worst first.

All times are wall times, so they include the host. `benchmarks.models` times patched models.
"""

import argparse
import ctypes
import itertools
import math
import random
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tvm_rope
from tvm_rope import Frequencies, KVCache, RMSNorm, Table, compat
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact_rope

from . import report, scores, timing
from .rope_peers import assert_near, memory_limit, specialised, turn


class Family(NamedTuple):
    q_heads: int
    k_heads: int
    head_dim: int
    rotary_dim: int
    style: str = "neox"
    nope_first: bool = False

    @property
    def rotated(self) -> range:
        start = self.head_dim - self.rotary_dim if self.nope_first else 0
        return range(start, start + self.rotary_dim)


FAMILIES = {
    "DeepSeek-V3": Family(128, 1, 192, 64, "gptj", nope_first=True),
    "Falcon-7B": Family(71, 1, 64, 64),
    "Gemma-2-9B": Family(16, 8, 256, 256),
    "Gemma-3-1B": Family(4, 1, 256, 256),
    "GLM-4-9B": Family(32, 2, 128, 64, "gptj"),
    "GPT-J": Family(16, 16, 256, 64, "gptj"),
    "GPT-NeoX-20B": Family(64, 64, 96, 24),
    "Llama-3-70B": Family(64, 8, 128, 128),
    "OpenLLaMA-3B": Family(32, 32, 100, 100),
    "Phi-2": Family(32, 32, 80, 32),
    "Phi-4-mini": Family(24, 8, 128, 96),
    "Qwen2-0.5B": Family(14, 2, 64, 64),
    "Qwen2-7B": Family(28, 4, 128, 128),
    "SmolLM2-360M": Family(15, 5, 64, 64),
    "StableLM-3B": Family(32, 32, 80, 20),
}
INTERFACES = ("in place", "eager", "autograd", "compiled", "compat", "bundle", "fused", "NumPy")
MEMORY = ("thd", "QKV views", "bshd", "bhsd", "bhsd views")
MAX_TOKENS, MAX_BYTES = 131072, {"cuda": 1 << 30, "cpu": 1 << 27}
LARGE_BYTES = {"cuda": 1 << 28, "cpu": 1 << 23}
EPS = 1e-6
_KEEP_FREED_MEMORY = {-1: 2**31 - 1, -4: 0}  # M_TRIM_THRESHOLD and M_MMAP_MAX


def new_heads(family: Family, memory: str, tokens: int, like: dict[str, Any]) -> list[Tensor]:
    def new(*shape: int) -> Tensor:
        return torch.empty(*shape, family.head_dim, **like).uniform_(-2, 2)

    if memory == "QKV views":
        counts = (family.q_heads, family.k_heads, family.k_heads)
        return list(new(tokens, sum(counts)).split(counts, 1)[:2])
    shapes = {
        "thd": lambda heads: new(tokens, heads),
        "bshd": lambda heads: new(1, tokens, heads),
        "bhsd": lambda heads: new(1, heads, tokens),
        "bhsd views": lambda heads: new(1, tokens, heads).transpose(1, 2),
    }
    return [shapes[memory](heads) for heads in family[:2]]


def line_bytes(channels: range, head_dim: int, itemsize: int) -> int:
    """Per head, on average, the whole 64-byte lines in which memory moves these channels."""
    return len({(head * head_dim + it) * itemsize // 64 for head in range(64) for it in channels})


def with_gradient(rotate: Callable[..., Any], pair: list[Tensor]) -> timing.Call:
    leaves = [x.detach().requires_grad_() for x in pair]
    return lambda: torch.autograd.grad(rotate(*leaves), leaves, pair)


def rope_row(
    name: str, interface: str, memory: str, tokens: int, like: dict[str, Any]
) -> report.Row:
    family, device = FAMILIES[name], like["device"]
    pair, ids = new_heads(family, memory, tokens, like), torch.arange(tokens, device=device)
    frequencies = Frequencies(family.rotary_dim)
    table = frequencies.table(tokens, like=ids)
    cos_sin = torch.cat((table.cos, table.sin), 1)
    layout = "thd" if pair[0].ndim == 3 else memory[:4]
    options = {"layout": layout, "style": family.style, "nope_first": family.nope_first}
    angles = (
        frequencies if interface in ("eager", "autograd", "compiled") else Table.packed(cos_sin)
    )

    def formula(*heads: Tensor) -> list[Tensor]:
        cos, sin = cos_sin[ids].unsqueeze(0 if layout == "bhsd" else 1).chunk(2, -1)
        return [turn(x, cos, sin, family.style, family.rotated.start) for x in heads]

    def rotate(q: Any, k: Any, ops: Any = tvm_rope, inplace: bool = False) -> Any:
        return ops.rope(q, k, angles, ids, inplace=inplace, **options)

    def last_token(x: Any) -> Any:
        return x[:, :, -1:] if layout == "bhsd" else x[..., -1:, :, :]

    adjoint, peer = interface == "autograd", specialised(formula)
    exact = exact_rope(last_token(pair[1]), angles, ids[-1:], adjoint=adjoint, **options)
    calls = {"tvm_rope": partial(rotate, *pair), "torch.compile": partial(peer, *pair)}
    if interface == "autograd":
        calls = {
            key: with_gradient(it, pair) for key, it in zip(calls, (rotate, peer), strict=True)
        }
    elif interface == "compiled":
        calls["tvm_rope"] = partial(torch.compile(rotate, fullgraph=True, dynamic=False), *pair)
    elif interface == "compat":
        arguments = (ids, *(x.flatten(1) for x in pair), family.head_dim, cos_sin)
        is_neox = family.style == "neox"
        calls["tvm_rope"] = lambda: compat.rotary_embedding(*arguments, is_neox) or pair
    elif interface == "NumPy":
        calls["tvm_rope"] = partial(rotate, *(x.numpy() for x in pair), inplace=True)
    elif interface != "eager":
        ops = bundled(family, memory, like, options) if interface == "bundle" else tvm_rope
        calls["tvm_rope"] = partial(rotate, *pair, ops, inplace=True)
    assert_near("torch.compile", last_token(calls["torch.compile"]()[1]), exact)
    assert_rounded(last_token(calls["tvm_rope"]()[1]), exact)

    fresh = angles is frequencies
    channels = range(family.head_dim) if fresh else family.rotated
    moved = 2 * tokens * sum(family[:2]) * line_bytes(channels, family.head_dim, pair[0].itemsize)
    if fresh:
        negate = lambda *heads: [-x for x in heads]  # noqa: E731
        calls["Limit"] = with_gradient(negate, pair) if adjoint else partial(negate, *pair)
    else:
        calls["Limit"] = memory_limit(moved + cos_sin.nbytes, device)
    label = f"{name}, {memory}, {tokens:,} tokens, {str(like['dtype'])[6:]}"
    return ranked(label, interface, timing.wall_times(calls, device), moved, device)


def bundled(family: Family, memory: str, like: dict[str, Any], options: dict[str, Any]) -> Any:
    def calls(ops: Any) -> None:
        pair = new_heads(family, memory, 2, like | {"device": "cpu"})
        table = Table.packed(torch.ones(2, family.rotary_dim))
        ops.rope(*pair, table, torch.arange(2), inplace=True, **options)

    with tempfile.TemporaryDirectory() as folder:
        tvm_rope.export("cuda" if like["device"] == "cuda" else "llvm", out=folder, calls=calls)
        return tvm_rope.load(folder)


def fused_row(name: str, normed: bool, tokens: int, like: dict[str, Any]) -> report.Row:
    """In place on QKV views, with k and v stored at scattered slots of a paged cache."""
    family, device = FAMILIES[name], like["device"]
    counts, size = (family.q_heads, family.k_heads, family.k_heads), family.head_dim
    q, k, v = torch.empty(tokens, sum(counts), size, **like).uniform_(-2, 2).split(counts, 1)
    caches = [torch.zeros(tokens // 16 + 1, 16, *k.shape[1:], **like) for _ in "kv"]
    ids, slots = torch.arange(tokens, device=device), torch.randperm(tokens, device=device)
    table = Frequencies(family.rotary_dim).table(tokens, like=ids)
    cos_sin, weight = torch.cat((table.cos, table.sin), 1), torch.ones(size, **like)
    angles, options = (
        Table.packed(cos_sin),
        {"style": family.style, "nope_first": family.nope_first},
    )
    extras = {
        "norm": RMSNorm(weight, weight, EPS) if normed else None,
        "kv_cache": KVCache(*caches, v, slots),
    }

    def formula(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> Any:
        if normed:
            q, k = (torch.nn.functional.rms_norm(x, (size,), weight, EPS) for x in (q, k))
        cos, sin = cos_sin[ids, None].chunk(2, -1)
        q, k = (turn(x, cos, sin, family.style, family.rotated.start) for x in (q, k))
        k_cache.flatten(0, 1)[slots], v_cache.flatten(0, 1)[slots] = k, v
        return q, k

    exact = exact_rope(
        k[-1:], angles, ids[-1:], weight=weight if normed else None, eps=EPS, **options
    )
    calls = {
        "tvm_rope": partial(tvm_rope.rope, q, k, angles, ids, inplace=True, **extras, **options),
        "torch.compile": partial(specialised(formula), q, k, v, *caches),
    }
    assert_near("torch.compile", calls["torch.compile"]()[1][-1:], exact)
    caches[0].zero_()
    calls["tvm_rope"]()
    assert_rounded(caches[0].flatten(0, 1)[slots[-1:]], exact)

    # q and k change; k and v are read whole, and written whole to the cache.
    changed = line_bytes(range(size) if normed else family.rotated, size, q.itemsize)
    moved = tokens * (changed * (2 * counts[0] + counts[1]) + 4 * counts[1] * size * q.itemsize)
    calls["Limit"] = memory_limit(moved + cos_sin.nbytes, device)
    label = f"{name}, QKV views, {tokens:,} tokens, {str(like['dtype'])[6:]}"
    interface = "norm and cache" if normed else "cache"
    return ranked(label, interface, timing.wall_times(calls, device), moved, device)


def scores_row(draw: random.Random, dtype: str, device: str) -> report.Row:
    shape = f"{draw.choice([6, 12, 16, 24]) * draw.choice([1, 2, 3])}x{draw.randint(8, 1100)}"
    case = scores.Case(shape, dtype, device)
    case.check(scores.forward_pass)
    rivals = case.rivals()
    calls = {name: case.calls(rivals[name]) for name in ("tvm_rope", "torch.compile")}
    calls["Limit"] = case.stream(case.touched)
    times = timing.wall_times({name: each[0] for name, each in calls.items()}, device)
    return ranked(f"Scores, {shape}, {dtype}", "eager", times, 0, device)


def partial_rows(device: str) -> Iterator[report.Row]:
    """The hardest calls, which a draw may miss: large, and in place on part of each head."""
    like = {"dtype": torch.bfloat16, "device": device}
    for name, family in FAMILIES.items():
        if family.rotary_dim < family.head_dim:
            token_bytes = 2 * sum(family[:2]) * line_bytes(family.rotated, family.head_dim, 2)
            tokens = LARGE_BYTES[device] // token_bytes + 1
            for memory in ("thd", "bhsd"):
                row = rope_row(name, "in place", memory, tokens, like)
                yield row | {"Interface": f"in place, {family.rotary_dim} of {family.head_dim}"}


def ranked(
    label: str, interface: str, times: dict[str, float], moved: int, device: str
) -> report.Row:
    """Small calls cost what the host takes, so only large ones are held against the limit."""
    ours, large = times["tvm_rope"], moved >= LARGE_BYTES[device]
    ratios = {
        "Over torch.compile": ours / times["torch.compile"],
        "Over limit": ours / times["Limit"] if large else None,
    }
    return {"Case": label, "Interface": interface, **times, **ratios}


def random_rows(count: int, seed: int, device: str) -> Iterator[report.Row]:
    draw = random.Random(seed)
    interfaces = itertools.cycle([*INTERFACES[: -1 if device == "cuda" else None], "scores"])
    for interface in itertools.islice(interfaces, count):
        dtypes = ["bfloat16", "float16", "float32"][interface == "NumPy" :]
        dtype = draw.choice(dtypes)
        if interface == "scores":
            yield scores_row(draw, dtype, device)
            continue
        flat = interface == "compat"
        name = draw.choice([key for key, it in FAMILIES.items() if not (flat and it.nope_first)])
        family, like = FAMILIES[name], {"dtype": getattr(torch, dtype), "device": device}
        token_bytes = sum(family[:2]) * family.head_dim * like["dtype"].itemsize
        most = min(MAX_TOKENS, MAX_BYTES[device] // token_bytes)
        tokens = (
            round(most ** draw.random()) if draw.random() < 0.5 else draw.randint(most // 4, most)
        )
        if interface == "fused":
            yield fused_row(name, draw.random() < 0.5, tokens, like)
        else:
            memory = draw.choice(MEMORY[: 2 if flat else None])
            yield rope_row(name, interface, memory, tokens, like)


def growth_rows(device: str) -> Iterator[report.Row]:
    """Each operator at a usual size and at ten times the work."""
    like: Any = {"device": device, "dtype": torch.float16 if device == "cuda" else torch.float32}
    size, options = (16 if device == "cuda" else 1), {"scale": 0.1, "max_distance": 512}

    def rope(factor: float) -> timing.Call:
        pair = new_heads(FAMILIES["Qwen2-7B"], "thd", int(4096 * size * factor), like)
        return partial(tvm_rope.rope, *pair, Frequencies(128), inplace=True)

    def disentangled_scores(factor: float) -> timing.Call:
        length = int(1024 * math.sqrt(factor))
        c2c, *terms = (torch.ones(12 * size, length, n, **like) for n in (length, 512, 512))
        return partial(tvm_rope.disentangled_scores, c2c, *terms, out=c2c, **options)

    def disentangled_attention(factor: float) -> timing.Call:
        q = torch.ones(size, 12, int(1024 * math.sqrt(factor)), 64, **like)
        return partial(tvm_rope.disentangled_attention, q, q, q, *[q[0, :, :512]] * 2, **options)

    for operator in (rope, disentangled_scores, disentangled_attention):
        calls = {"Usual": operator(1), "10x the work": operator(10)}
        times = timing.wall_times(calls, device)
        row = {
            "Operator": operator.__name__,
            **times,
            "Growth": times["10x the work"] / times["Usual"],
        }
        if device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            result = calls["10x the work"]()
            row["Temporary bytes"] = (
                torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
            )
            del result
        yield row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--cases", type=int, default=48)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--growth", action="store_true", help="time ten times the work instead")
    parser.add_argument("--partial", action="store_true", help="time partial rotary instead")
    arguments = parser.parse_args()
    device = arguments.device
    # Whether malloc returns memory to the system is a matter of luck that outweighs any kernel.
    for option, value in _KEEP_FREED_MEMORY.items():
        ctypes.CDLL(None).mallopt(option, value)
    if arguments.growth:
        report.publish(f"growth_{device}", growth_rows(device), device)
        return
    if arguments.partial:
        report.publish(f"sweep_partial_{device}", partial_rows(device), device)
        return
    rows = random_rows(arguments.cases, arguments.seed, device)
    rows = report.publish(f"sweep_all_{device}", rows, device)
    by_ratio = (
        sorted(rows, key=lambda row, key=key: -(row[key] or 0))[:4]
        for key in ("Over torch.compile", "Over limit")
    )
    worst = {row["Case"]: row for row in itertools.chain(*by_ratio)}
    report.publish(f"sweep_{device}", worst.values(), device)


if __name__ == "__main__":
    main()
