"""The vulkan target beside our native kernels: cuda on a GPU, else llvm.

"resident" is the wall time per call in a Python loop over arrays from `ops.array`, with one wait at
its end. "with transfers" passes CPU tensors, which each call copies to the device and back.
"""

import argparse
import functools
from collections.abc import Callable, Iterator
from timeit import timeit
from typing import Any

import torch

import tvm_rope
from tvm_rope.runtime.launcher import launcher_for
from tvm_rope.timers import copies_to_evict, graph_timer, loop_timer

from . import report, timing

Case = tuple[str, list[torch.Tensor], Callable[..., Any]]
"""A label, the arrays, and a function of the operators and those arrays that returns one result."""
_ROUND_SECONDS = 0.06  # long enough to hide the wait, which takes most of a millisecond
_ROWS = 16384


def rope_case(tokens: int, tabled: bool) -> Case:
    frequencies = tvm_rope.Frequencies(128, base=500000.0)
    arrays = [torch.randn(tokens, heads, 128).bfloat16() for heads in (32, 8)]
    arrays.append(torch.arange(tokens))
    if tabled:
        table = frequencies.table(_ROWS, like=arrays[0])
        arrays.append(torch.cat([table.cos, table.sin], -1))

    def call(ops: Any, q: Any, k: Any, positions: Any, *cache: Any) -> Any:
        angles = tvm_rope.Table.packed(*cache) if cache else frequencies
        return ops.rope(q, k, angles, positions, inplace=True)[0]

    return f"RoPE, {'table' if tabled else 'no table'}, {tokens:,} tokens", arrays, call


def scores_case(matrices: int, length: int) -> Case:
    arrays = [torch.randn(matrices, length, last).half() for last in (length, 512, 512, length)]

    def call(ops: Any, c2c: Any, c2p: Any, p2c: Any, out: Any) -> Any:
        return ops.disentangled_scores(c2c, c2p, p2c, scale=192**-0.5, max_distance=512, out=out)

    return f"scores, {matrices} x {length:,}", arrays, call


def measure(case: Case, device: str) -> report.Row:
    label, arrays, call = case
    native = tvm_rope.build("cuda" if device == "cuda" else "llvm")
    vulkan, wait = tvm_rope.build("vulkan"), launcher_for("vulkan").wait
    copies = range(copies_to_evict(sum(array.nbytes for array in arrays[:3]), device))

    def calls(ops: Any, place: Callable[[torch.Tensor], Any]) -> list[Callable[[], Any]]:
        return [functools.partial(call, ops, *map(place, arrays)) for _ in copies]

    natives = calls(native, lambda array: array.to(device, copy=True))
    residents = calls(vulkan, vulkan.array)
    hosted = functools.partial(call, vulkan, *arrays)
    expected = natives[0]().cpu()
    torch.testing.assert_close(residents[0]().torch(), expected)
    torch.testing.assert_close(hosted(), expected)

    times = timing.sample(
        {
            "native": graph_timer(natives) if device == "cuda" else loop_timer(natives[0], wait),
            "resident": loop_timer(lambda: [each() for each in residents], wait, _ROUND_SECONDS),
        }
    )
    resident = times["resident"] / len(residents)
    return {
        "Call": label,
        f"{native.target} kernel, us": times["native"],
        "vulkan resident, us": resident,
        "Ratio": resident / times["native"],
        "vulkan with transfers, us": timing.sample({"": lambda: timeit(hosted, number=1)})[""],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="*", default=[16384, 2048, 32])
    parser.add_argument("--matrices", type=int, nargs="*", default=[192, 12])
    arguments = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    print("Vulkan adapter:", launcher_for("vulkan").device_name(("vulkan", 0)))

    def cases() -> Iterator[Case]:
        yield from (rope_case(n, tabled) for tabled in (True, False) for n in arguments.tokens)
        yield from (scores_case(matrices, 512) for matrices in arguments.matrices)

    report.publish("vulkan", (measure(case, device) for case in cases()), device)


if __name__ == "__main__":
    main()
