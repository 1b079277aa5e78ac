"""Checks and times kernels, called as users call them. It runs in a process that may crash."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .. import timers
from ..ops import Ops
from ..reference import assert_rounded
from ..runtime.cache import cached_kernel
from ..runtime.executor import Executor
from ..runtime.launcher import launcher_for
from ..spec import Spec
from ..spec.kernel import Kernel
from ..workloads import Inputs, Prepared, Size, Workload

_GPUS = ("cuda", "rocm")
_ROUND_SECONDS = 5e-4
_LARGEST_TERM = 8.0
_PATTERN = 65521


class Subject(NamedTuple):
    call: Workload
    spec: Spec
    target: str
    arch: str


class Heat(NamedTuple):
    """Kernels to time against each other at one size."""

    size: Size
    work: int
    kernels: list[Kernel]


def describe(target: str, wanted: str | None) -> tuple[str, str]:
    """The device's architecture and name."""
    launcher = launcher_for(target)
    if target in _GPUS and not torch.cuda.is_available():
        raise RuntimeError(f"tuning for {target} needs a build of PyTorch that sees the GPU")
    device = (launcher.device_types[0], 0)
    return launcher.arch(device, wanted), launcher.device_name(device)


def check(subject: Subject, kernel: Kernel) -> None:
    """Each regime must match the reference, also over its own inputs, and write nowhere else."""
    for regime in kernel.regimes:
        ops = _ops(subject, Kernel(kernel.code, [replace(regime, least_work=0)]))
        for prepared, expected, buffers, saved in _checks(subject):
            for buffer, original in zip(buffers, saved, strict=True):
                buffer.copy_(original)
            before = [output.clone() for output in prepared.outputs]
            prepared.run(ops)
            for output, exact, original in zip(prepared.outputs, expected, before, strict=True):
                try:
                    assert_rounded(output, exact, _LARGEST_TERM)
                except AssertionError:
                    raise RuntimeError("its result differs from the reference") from None
                output.copy_(original)
            if not all(map(torch.equal, buffers, saved)):
                raise RuntimeError("it writes outside its results")


def time(subject: Subject, heats: Sequence[Heat], rounds: int) -> list[list[float]]:
    """Microseconds per call of each heat's kernels."""
    return _sample([[_timer(subject, heat, it) for it in heat.kernels] for heat in heats], rounds)


def _sample(heats: Sequence[Sequence[timers.Timer]], rounds: int) -> list[list[float]]:
    """One size at a time: a kernel that followed another size would alone find the caches cold."""
    return [list(timers.sample(dict(enumerate(heat)), rounds).values()) for heat in heats]


def _ops(subject: Subject, kernel: Kernel) -> Ops:
    def find(spec: Spec, target: str, arch: str) -> Kernel:
        if spec.operator != subject.spec.operator:
            return _helper(spec, target, arch)
        if spec != subject.spec:
            raise RuntimeError(f"{subject.call} needs different kernels at different sizes")
        return kernel

    return Ops(Executor(subject.target, find, subject.arch))


_helper = functools.cache(cached_kernel)


def _device(subject: Subject) -> str:
    return "cuda" if subject.target in _GPUS else "cpu"


@functools.lru_cache(maxsize=32)
def _checks(subject: Subject) -> list[tuple[Prepared, Any, Any, Any]]:
    checks = []
    torch.manual_seed(0)
    for size in subject.call.CHECKED:
        for out in ("inputs",) if subject.spec.aliases else ("apart", "inputs"):
            inputs = Inputs(_device(subject))
            prepared = subject.call.prepare(size, inputs, out)
            saved = [buffer.clone() for buffer in inputs.buffers]
            checks.append((prepared, prepared.expected(), inputs.buffers, saved))
    return checks


class _QuickInputs(Inputs):
    def fill(self, buffer: torch.Tensor) -> torch.Tensor:
        """On a CPU, drawing every number would take longer than the timings."""
        if buffer.is_cuda or len(buffer) < _PATTERN:
            return buffer.normal_()
        whole = len(buffer) // _PATTERN * _PATTERN
        buffer[:whole].view(-1, _PATTERN).copy_(torch.randn(_PATTERN, dtype=buffer.dtype))
        buffer[whole:].normal_()
        return buffer


@functools.lru_cache(maxsize=1)
def _timed_inputs(subject: Subject) -> dict[Size, list[Prepared]]:
    """Only the current subject's arrays stay allocated."""
    return {}


def _timer(subject: Subject, heat: Heat, kernel: Kernel) -> timers.Timer:
    ops, device, made = _ops(subject, kernel), _device(subject), _timed_inputs(subject)
    on_vulkan = subject.target == "vulkan"
    if heat.size not in made:
        inputs = _QuickInputs(device, ops.array) if on_vulkan else _QuickInputs(device)
        copies = range(timers.copies_to_evict(heat.work, device))
        made[heat.size] = [subject.call.prepare(heat.size, inputs, "apart") for _ in copies]
    calls = [functools.partial(prepared.run, ops) for prepared in made[heat.size]]
    if device == "cuda":
        return timers.graph_timer(calls, _ROUND_SECONDS)
    launcher: Any = launcher_for(subject.target)
    return timers.loop_timer(calls[0], launcher.wait if on_vulkan else bool, _ROUND_SECONDS)
