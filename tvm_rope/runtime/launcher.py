"""What the executor needs of a target, and of a source of kernels."""

import ctypes
import os
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol

from ..spec import Spec
from ..spec.kernel import Kernel
from ..spec.plan import Device, Plan

TARGETS = ("cuda", "rocm", "vulkan", "llvm")

Run = Callable[..., int]
"""Takes a call's offset, then its arrays in DLPack form. Returns 0, or a status for `error`."""
Kernels = Callable[[Spec, str, str], Kernel]
"""Finds the kernel for a spec, a target and an architecture."""

thread_limit = ctypes.c_int64(1 << 16)
"""Read by every CPU kernel. After `fork` OpenMP's threads are gone, and waiting for them hangs."""
os.register_at_fork(after_in_child=lambda: setattr(thread_limit, "value", 1))


class Launcher(Protocol):
    """Creating one raises RuntimeError, saying what to install, if its target cannot work here."""

    alignment: int
    """The widest alignment, in bytes, that makes a difference to the target's kernels."""
    device_types: tuple[str, ...]
    """Where arrays must live. The first is the default."""

    def arch(self, device: Device, wanted: str | None = None) -> str:
        """The device's architecture, or `wanted` if the device can run that."""

    def device_name(self, device: Device) -> str: ...

    def bind(
        self, kernel: Kernel, plan: Plan, names: Sequence[str], device: Device, find: Any
    ) -> Run:
        """`names` are those of the arrays that `Run` gets; `find(spec)` gives further kernels."""

    def error(self, status: int) -> Exception: ...


def launcher_for(target: str) -> Launcher:
    launcher: Launcher = import_module(f"{__package__}.{target}").launcher()
    return launcher
