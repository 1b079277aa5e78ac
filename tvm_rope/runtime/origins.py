"""Executors by the origin of their kernels: a string, so that a traced PyTorch graph can hold it.

An origin is "logs:" and any folder, "bundle:" and a folder, or "" for what the environment says.
"""

import functools
import os

from ..spec import Spec
from ..spec.kernel import Kernel
from .bound import Bound
from .bundle import Bundle
from .executor import Executor, Key
from .tuned import TunedKernels

_latest: dict[tuple[str | None, str | None, str], Executor] = {}
shortcuts: dict[Key, Bound | None] = {}
"""Plans by a traced call's signature and first shape. They end when a new executor comes."""


def new_executor(
    target: str | None, arch: str | None, kernels: Bundle | TunedKernels | None = None
) -> Executor:
    executor = Executor(target, kernels or _from_environment, arch)
    executor.origin = kernels.origin if kernels else ""
    _latest[target, arch, executor.origin] = executor
    shortcuts.clear()
    return executor


def find_executor(target: str | None, arch: str | None, origin: str) -> Executor:
    """The latest of that description, or a new one if the graph comes from another process."""
    if executor := _latest.get((target, arch, origin)):
        return executor
    kind, _, folder = origin.partition(":")
    if kind == "bundle":
        return new_executor(target, arch, Bundle(folder).runnable())
    return new_executor(target, arch, TunedKernels(folder or None) if kind else None)


def _from_environment(spec: Spec, target: str, arch: str) -> Kernel:
    return _environment_kernels()(spec, target, arch)


@functools.cache
def _environment_kernels() -> Bundle | TunedKernels:
    path = os.environ.get("TVM_ROPE_BUNDLE")
    return Bundle(path).runnable() if path else TunedKernels()
