"""An engine's step between its QKV matmul and attention, in the shape of Qwen3-8B.

Each rival normalises and rotates q and k, which are views of one QKV buffer, and stores k and v
at scattered slots of a paged cache.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tvm_rope
from tvm_rope import Frequencies, KVCache, RMSNorm, Table

from . import report, timing

HEADS, HEAD_DIM, EPS, PAGE_SIZE, ROWS = (32, 8, 8), 128, 1e-6, 16, 16384
FREQUENCIES = Frequencies(HEAD_DIM, base=1e6)


class Step(NamedTuple):
    qkv: Tensor
    k_cache: Tensor
    v_cache: Tensor
    positions: Tensor
    slots: Tensor
    q_weight: Tensor
    k_weight: Tensor
    cos_sin: Tensor


def new_step(tokens: int, cos_sin: Tensor) -> Step:
    torch.manual_seed(0)
    device, pages = cos_sin.device, 2 * -(-tokens // PAGE_SIZE)
    like: Any = {"device": device, "dtype": torch.bfloat16}
    return Step(
        torch.randn(tokens, sum(HEADS), HEAD_DIM, **like),
        *(torch.zeros(pages, PAGE_SIZE, HEADS[1], HEAD_DIM, **like) for _ in "kv"),
        torch.arange(tokens, device=device),
        torch.randperm(pages * PAGE_SIZE, device=device)[:tokens],
        *(1 + torch.randn(HEAD_DIM, **like) / 8 for _ in "qk"),
        cos_sin,
    )


def fused(step: Step, angles: Any) -> Any:
    q, k, v = step.qkv.split(HEADS, dim=1)
    norm = RMSNorm(step.q_weight, step.k_weight, EPS)
    cache = KVCache(step.k_cache, step.v_cache, v, step.slots)
    return tvm_rope.rope(q, k, angles, step.positions, inplace=True, norm=norm, kv_cache=cache)


def normalise(qkv: Tensor, q_weight: Tensor, k_weight: Tensor) -> list[Tensor]:
    pairs = zip(qkv.split(HEADS, dim=1), (q_weight, k_weight), strict=False)
    return [torch.nn.functional.rms_norm(x, (HEAD_DIM,), weight, EPS) for x, weight in pairs]


def rotate(x: Tensor, positions: Tensor, cos_sin: Tensor) -> Tensor:
    (first, second), (cos, sin) = x.float().chunk(2, -1), cos_sin[positions, None].chunk(2, -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1).to(x.dtype)


def write_cache(k: Tensor, qkv: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor) -> None:
    k_cache.flatten(0, 1)[slots] = k
    v_cache.flatten(0, 1)[slots] = qkv[:, -HEADS[2] :]


def whole(step: Step) -> Any:
    normed = normalise(step.qkv, step.q_weight, step.k_weight)
    q, k = (rotate(x, step.positions, step.cos_sin) for x in normed)
    write_cache(k, step.qkv, step.k_cache, step.v_cache, step.slots)
    return q, k


def chain(step: Step, norm: Callable[..., Any], write: Callable[..., None]) -> Any:
    q, k = norm(step.qkv, step.q_weight, step.k_weight)
    if q.is_cuda:
        from flashinfer.rope import apply_rope_with_cos_sin_cache_inplace as flashinfer

        flashinfer(step.positions, q.flatten(1), k.flatten(1), HEAD_DIM, step.cos_sin)
    else:
        q, k = (rotate(x, step.positions, step.cos_sin) for x in (q, k))
    write(k, step.qkv, step.k_cache, step.v_cache, step.slots)
    return q, k


def check(name: str, rival: Callable[[Step], Any], tokens: int, cos_sin: Tensor) -> None:
    step, reference = new_step(tokens, cos_sin), new_step(tokens, cos_sin)
    pairs = zip((*rival(step), *step[1:3]), (*whole(reference), *reference[1:3]), strict=True)
    for got, wanted in pairs:
        error = (got.float() - wanted.float()).norm() / wanted.float().norm()
        assert error < 2**-7, f"{name} is off by {error:.1e}"


def row(tokens: int, cos_sin: Tensor) -> report.Row:
    device = cos_sin.device.type
    torch.compiler.reset()
    specialise = partial(torch.compile, fullgraph=True, dynamic=False)
    norms, writes = ((stage, specialise(stage)) for stage in (normalise, write_cache))
    rivals: dict[str, Callable[[Step], Any]] = {
        "tvm_rope": partial(fused, angles=Table.packed(cos_sin)),
        "tvm_rope, no table": partial(fused, angles=FREQUENCIES),
        "torch.compile": specialise(whole),
    }
    chains = [partial(chain, norm=norm, write=write) for norm in norms for write in writes]
    rivals |= {f"chain {number}": each for number, each in enumerate(chains)}
    for name, rival in rivals.items():
        check(name, rival, tokens, cos_sin)

    # The step reads q, k and v, and writes q, k and two cache entries: `neg_` moves as many bytes.
    moved = tokens * (sum(HEADS) * 2 + HEADS[1]) * HEAD_DIM
    steps = [new_step(tokens, cos_sin) for _ in range(timing.copies_to_evict(moved, device))]
    calls = {name: [partial(rival, step) for step in steps] for name, rival in rivals.items()}
    calls["Memory limit"] = [steps[0].qkv.new_ones(moved // 2).neg_ for _ in steps]
    times = timing.device_times(calls, device)
    best_chain = min(times.pop(f"chain {number}") for number in range(len(chains)))
    return {
        "Tokens": tokens,
        **times,
        "Best chain": best_chain,
        "Speed-up over the chain": best_chain / times["tvm_rope"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=(1, 32, 256, 2048, 16384))
    arguments = parser.parse_args()
    device, sizes = arguments.device, arguments.tokens
    table = FREQUENCIES.table(max(ROWS, *sizes), like=torch.empty(0, device=device))
    cos_sin = torch.cat((table.cos, table.sin), dim=1)
    report.publish(f"fused_step_{device}", (row(tokens, cos_sin) for tokens in sizes), device)


if __name__ == "__main__":
    main()
