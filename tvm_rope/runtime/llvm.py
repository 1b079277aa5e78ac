"""The CPU. Kernels run on OpenMP's threads, which are PyTorch's too if it is loaded."""

import ctypes
import functools
import platform
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..spec.entry import ENTRY
from ..spec.kernel import Kernel
from ..spec.plan import Device, Plan
from .launcher import Run, thread_limit
from .native import bind_launch, entry_point, in_sequence, symbol_address

# The x86-64 levels and the flags that each adds, as Linux spells them.
_LEVELS = {
    "x86-64": "sse2",
    "x86-64-v2": "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "x86-64-v3": "abm avx avx2 bmi1 bmi2 f16c fma movbe xsave",
    "x86-64-v4": "avx512bw avx512cd avx512dq avx512f avx512vl",
    "x86-64-v4-bf16": "avx512_bf16",
}
_THREAD_BYTES = 128 << 10


class Cpu:
    alignment = 1
    device_types: tuple[str, ...] = ("cpu",)

    def __init__(self) -> None:
        try:
            ctypes.CDLL("libgomp.so.1", ctypes.RTLD_GLOBAL)
        except OSError:
            raise RuntimeError(
                "the llvm target needs GNU OpenMP: install libgomp (Debian: libgomp1)"
            ) from None
        self._facts: dict[str, str] = {}
        with Path("/proc/cpuinfo").open() as lines:
            while fact := re.match(r"(.*?)\s*: ?(.*)", next(lines, "")):
                self._facts[fact[1]] = fact[2]
        flags, self._levels = set(self._facts.get("flags", "").split()), []
        for level, needed in _LEVELS.items():
            if not flags.issuperset(needed.split()):
                break
            self._levels.append(level)

    def arch(self, device: Device, wanted: str | None = None) -> str:
        best = self._levels[-1] if self._levels else "generic"
        if wanted in _LEVELS and wanted not in self._levels:
            raise ValueError(f"the target asks for {wanted}, but this CPU is {best}")
        return wanted or best

    def device_name(self, device: Device) -> str:
        return self._facts.get("model name", platform.machine())

    def bind(
        self, kernel: Kernel, plan: Plan, names: Sequence[str], device: Device, find: Any
    ) -> Run:
        regime = kernel.regime_for(plan.work)
        threads = max(plan.work // regime.knobs.get("thread_bytes", _THREAD_BYTES), 1)
        limits = {"threads": threads, "context": ctypes.addressof(thread_limit)}
        constants = {name: values.ctypes.data for name, values in plan.constants.items()}
        runs = []
        for launch in regime.launches:
            entry = entry_point(kernel.code, f"{launch.function}_{ENTRY}")
            header = limits | {"function": symbol_address(kernel.code, launch.function)}
            runs.append(bind_launch(entry, launch, header, plan, names, constants))
        return in_sequence(runs)

    def error(self, status: int) -> Exception:
        return RuntimeError(f"a CPU kernel failed with status {status}")


@functools.cache
def launcher() -> Cpu:
    return Cpu()
