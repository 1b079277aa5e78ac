"""`tvm-rope demo`: rotates a Llama-3-sized batch, checks it, and times it beside the limit."""

import time
from functools import partial
from typing import Any

import numpy as np

from .frequencies import Frequencies
from .ops import build
from .reference import assert_rounded
from .reference.rope import rope as exact_rope
from .runtime.arrays import torch
from .runtime.launcher import launcher_for
from .timers import graph_timer, loop_timer, sample

_HEADS, _HEAD_DIM, _BASE = (32, 8), 128, 500000.0
_CHECKED = slice(None, None, 61)


def run() -> int:
    on_gpu = bool(torch) and torch.cuda.is_available()
    target = ("rocm" if torch.version.hip else "cuda") if on_gpu else "llvm"
    tokens, dtype = (16384, "bfloat16") if on_gpu else (2048, "float32")
    ops, launcher = build(target), launcher_for(target)

    def place(array: np.ndarray, dtype: str) -> Any:
        if not torch:
            return array.astype(dtype)
        return torch.from_numpy(array).to("cuda" if on_gpu else "cpu", getattr(torch, dtype))

    random = np.random.default_rng(0)
    q, k = (place(random.random((tokens, n, _HEAD_DIM), np.float32), dtype) for n in _HEADS)
    positions = place(np.arange(tokens), "int64")
    table = Frequencies(_HEAD_DIM, _BASE).table(tokens, like=q)
    print(f"{target} on {launcher.device_name((launcher.device_types[0], 0))}")
    print(f"{tokens:,} tokens, {_HEADS[0]} + {_HEADS[1]} heads of {_HEAD_DIM}, {dtype}, in place")

    exact = [exact_rope(x[_CHECKED], table, positions[_CHECKED]) for x in (q, k)]
    rotate = partial(ops.rope, q, k, table, positions, inplace=True)
    start = time.perf_counter()
    for result, wanted in zip(rotate(), exact, strict=True):
        assert_rounded(result[_CHECKED], wanted)
    print(f"first call    {time.perf_counter() - start:8.2f} s, and it agrees with float64")

    moved = 2 * (q.nbytes + k.nbytes) + tokens * _HEAD_DIM * 4
    same = place(np.ones(moved // 8, np.float32), "float32")
    calls = {
        "rope": rotate,
        "memory limit": same.neg_ if torch else partial(np.negative, same, same),
    }
    timer = (lambda call: graph_timer([call])) if on_gpu else partial(loop_timer, wait=int)
    for name, micros in sample({name: timer(call) for name, call in calls.items()}).items():
        print(f"{name:14}{micros:8.1f} us, {moved / micros / 1e3:,.0f} GB/s")
    print(f"The limit negates as many bytes in place{'' if torch else ', on one thread'}.")
    return 0
