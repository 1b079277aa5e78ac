"""The disentangled scores and their gradient, beside torch.compile of transformers' gathers."""

import argparse
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import tvm_rope
from tvm_rope.slots import slots_for

from . import report, timing

SPAN, MAX_DISTANCE, SCALE = 256, 512, 192**-0.5
SHAPES = {"cuda": ["1x64", "12x128", "12x512", "192x512", "24x2048"], "cpu": ["12x64", "12x512"]}
DTYPES = {"cuda": ["float16"], "cpu": ["float32", "bfloat16"]}
ours = partial(tvm_rope.disentangled_scores, scale=SCALE, max_distance=MAX_DISTANCE)


def gathers(c2c: Tensor, c2p: Tensor, p2c: Tensor, by_query: Tensor, by_key: Tensor) -> Tensor:
    c2p, p2c = c2p.gather(-1, by_query.expand_as(c2c)), p2c.gather(-1, by_key.expand_as(c2c))
    return (c2c + c2p + p2c.mT) * SCALE


def slot_indices(length: int, device: str) -> dict[str, Tensor]:
    """Made before the timing, as a model makes them once for all its layers."""
    slots, tokens = slots_for(SPAN, MAX_DISTANCE), torch.arange(length, device=device)
    distances = (tokens[:, None] - tokens).clamp(-slots.reach, slots.reach)
    by_query = torch.tensor(slots.table, device=device).long()[distances + slots.reach]
    return {"by_query": by_query, "by_key": by_query.mT.contiguous()}


class Case:
    """Enough sets of inputs that none stays in a GPU's cache."""

    def __init__(self, shape: str, dtype: str, device: str) -> None:
        self.matrices, self.length = matrices, length = tuple(map(int, shape.split("x")))
        self.label = {"Matrices x length": f"{matrices:,} x {length:,}", "Type": dtype}
        self.device, self.indices = device, slot_indices(length, device)
        new = partial(torch.randn, matrices, length, dtype=getattr(torch, dtype), device=device)
        by_query = self.indices["by_query"]
        used_slots = int((by_query[:, 0] - by_query[:, -1] + 1).sum())
        self.touched = 2 * matrices * (length**2 + used_slots)
        copies = timing.copies_to_evict(self.touched * getattr(torch, dtype).itemsize, device)
        self.sets = [[new(length), new(2 * SPAN), new(2 * SPAN)] for _ in range(copies)]

    def rivals(self) -> dict[str, Callable[..., Tensor]]:
        torch.compiler.reset()
        peers = {"torch.compile": torch.compile(gathers, dynamic=False), "PyTorch eager": gathers}
        return {"tvm_rope": ours} | {
            name: partial(it, **self.indices) for name, it in peers.items()
        }

    def calls(self, function: Callable[..., object]) -> list[timing.Call]:
        return [partial(function, *terms) for terms in self.sets]

    def stream(self, elements: int) -> list[timing.Call]:
        """The memory limit: one pass that reads and writes this many elements in all."""
        buffers = [self.sets[0][0].new_ones(2, elements // 16 * 8) for _ in self.sets]
        return [partial(torch.neg, source, out=target) for source, target in buffers]

    def check(self, function: Callable[..., object]) -> None:
        """Compares `function` of our operator with the same of the gathers in float64."""
        terms = self.sets[0]
        last = [term[-1:].detach().double().requires_grad_(term.requires_grad) for term in terms]
        expected = function(partial(gathers, **self.indices), *last)
        for result, exact in zip(function(ours, *terms), expected, strict=True):
            torch.testing.assert_close(result[-1:], exact.to(result.dtype))


def forward_pass(scores: Callable[..., Tensor], *terms: Tensor) -> tuple[Tensor, ...]:
    return (scores(*terms),)


def both_passes(scores: Callable[..., Tensor], *terms: Tensor) -> tuple[Tensor, ...]:
    return torch.autograd.grad(scores(*terms), terms, terms[0].detach())


def speed_up(times: dict[str, float]) -> float:
    return min(times["torch.compile"], times["PyTorch eager"]) / times["tvm_rope"]


def forward(case: Case) -> report.Row:
    case.check(forward_pass)
    rivals = case.rivals()
    calls = {name: case.calls(rival) for name, rival in rivals.items()}
    times = timing.device_times(calls | {"Memory limit": case.stream(case.touched)}, case.device)
    row = case.label | times | {"Speed-up": speed_up(times)}
    if case.device == "cuda":
        walls = timing.wall_times(
            {name: calls[name][0] for name in ("tvm_rope", "torch.compile")}, case.device
        )
        row |= {f"{name}, with host": time for name, time in walls.items()}
    return row


def backward(case: Case) -> report.Row:
    """A CUDA graph cannot hold a backward pass alone, so the forward pass is subtracted."""
    for terms in case.sets:
        for term in terms:
            term.requires_grad_()
    case.check(both_passes)
    rivals = case.rivals()
    calls = {name: case.calls(partial(both_passes, rival)) for name, rival in rivals.items()}
    calls |= {f"{name} forward": case.calls(rival) for name, rival in rivals.items()}
    calls["limit"] = case.stream(2 * case.matrices * case.length * (case.length + 2 * SPAN))
    times = timing.device_times(calls, case.device)
    row = {name: times[name] - times[f"{name} forward"] for name in rivals}
    return case.label | row | {"Memory limit": times["limit"], "Speed-up": speed_up(row)}


def lengths(dtype: str, device: str) -> Iterator[report.Row]:
    """Awkward lengths beside the nearest multiple of 64, with about as many scores in all."""
    scores = 50_000_000 if device == "cuda" else 3_000_000
    for pair in ((77, 64), (383, 384), (1000, 1024)):
        cases = [Case(f"{scores // length**2}x{length}", dtype, device) for length in pair]
        cases[0].check(forward_pass)
        times = timing.device_times({str(case.length): case.calls(ours) for case in cases}, device)
        awkward, even = (1e6 * times[str(it.length)] / it.matrices / it.length**2 for it in cases)
        yield cases[0].label | {
            "ps per score": awkward,
            "Round length": pair[1],
            "Its ps per score": even,
            "Ratio": awkward / even,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["forward", "backward", "lengths"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shapes", nargs="+", help="matrices x length, such as 12x512")
    parser.add_argument("--dtypes", nargs="+")
    arguments = parser.parse_args()
    part, device = arguments.part, arguments.device
    dtypes, shapes = arguments.dtypes or DTYPES[device], arguments.shapes or SHAPES[device]
    if part == "lengths":
        rows = (row for dtype in dtypes for row in lengths(dtype, device))
    else:
        measure = forward if part == "forward" else backward
        rows = (measure(Case(shape, dtype, device)) for dtype in dtypes for shape in shapes)
    report.publish(f"scores_{part}_{device}", rows, device)


if __name__ == "__main__":
    main()
