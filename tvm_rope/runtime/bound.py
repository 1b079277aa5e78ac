"""A plan joined to its kernel and its device, ready to run."""

import functools
from collections.abc import Callable, Sequence
from importlib import import_module
from operator import itemgetter
from typing import Any

from ..spec import Spec
from ..spec.entry import MISMATCH
from ..spec.kernel import Kernel
from ..spec.plan import ArrayInfo, Arrays, Device, Options, Plan
from .arrays import Tensor, allocator, describe, torch
from .guard import Guard, can_guard
from .launcher import Kernels, Launcher, Run, launcher_for
from .native import NativeRun
from .overlap import Overlaps

Values = tuple[Any, ...]
_increment_version = torch and torch._C._increment_version


class Bound:
    """A call's values are the given arrays, then the fresh ones."""

    guarded: Run
    """Like `run`, but returns `MISMATCH` unless the arrays fit the plan. Set by `arm`."""

    def __init__(
        self,
        operator: str,
        options: Options,
        arrays: Arrays,
        addresses: Sequence[int],
        target: str | None,
        arch: str | None,
        kernels: Kernels,
    ) -> None:
        first_name, first = next(iter(arrays.items()))
        device = describe(first_name, first, addresses[0], 1).device
        chosen = target or _default_target(first_name, device)
        self.launcher = launcher_for(chosen)
        self._infos = {
            name: describe(name, array, address, self.launcher.alignment)
            for (name, array), address in zip(arrays.items(), addresses, strict=True)
        }
        plan: Plan = _planner(operator)(options, self._infos, chosen)
        for name, info in self._infos.items():
            _check_place(
                plan.labels.get(name, name), info, first_name, device, chosen, self.launcher
            )
        self.check, self.overlaps = plan.check, Overlaps(plan, self._infos)
        self.allocators = [allocator(info, first) for info in plan.fresh.values()]
        names = [*arrays, *plan.fresh]
        written = [it for it in plan.written if isinstance(arrays[it], Tensor)]
        self.written_tensors = _picker(names, written) if written else None
        self.results = _picker(names, plan.results)
        self._guard: Guard | None = None
        self.run: Run | None = None
        if plan.spec:
            wanted = self.launcher.arch(device, arch)

            def find(spec: Spec, arch: str = wanted) -> Kernel:
                return kernels(spec, chosen, arch)

            self.run = self.launcher.bind(find(plan.spec), plan, names, device, find)

    def arm(self, values: Sequence[Any], addresses: Sequence[int]) -> bool:
        """Makes `guarded` accept calls like this one, which has been checked, if it can."""
        if self._guard is None:
            if not isinstance(self.run, NativeRun):
                return False
            if not all(map(can_guard, values, self._infos.values())):
                return False
            guard = Guard(self._infos, addresses, self.overlaps)
            self.guarded, self._guard = self.run.behind(guard.words), guard
        self._guard.allow(addresses)
        return True

    def attempt(self, values: Values, offset: int) -> tuple[int, Values]:
        """Runs an armed plan if the arrays fit it. Returns the status and all values."""
        try:
            if self.check:
                self.check(dict(zip(self._infos, values)), offset)  # noqa: B905 (slow)
            for allocate in self.allocators:
                values += (allocate(values[0]),)
            return self.guarded(offset, *values), values
        except Exception:  # nothing has run, and the long way names any real fault
            return MISMATCH, values

    def finish(self, status: int, values: Values) -> Values:
        """The results of a launch."""
        if status:
            raise self.launcher.error(status)
        if self.written_tensors:
            _increment_version(self.written_tensors(values))
        return self.results(values)


def _picker(names: list[str], wanted: Sequence[str | None]) -> Callable[[Values], Values]:
    places = [None if name is None else names.index(name) for name in wanted]
    if None in places or len(places) < 2:
        return lambda values: tuple([None if at is None else values[at] for at in places])
    return itemgetter(*places)


@functools.cache
def _planner(operator: str) -> Callable[..., Plan]:
    planner: Callable[..., Plan] = import_module(f"tvm_rope.plans.{operator}").plan
    return planner


def _default_target(name: str, device: Device) -> str:
    if device[0] == "cuda":
        return "rocm" if torch.version.hip else "cuda"
    if device[0] not in ("cpu", "vulkan"):
        raise ValueError(f"{name} is on {_spell(device)}; expected the CPU or a CUDA or ROCm GPU")
    return "llvm" if device[0] == "cpu" else "vulkan"


def _check_place(
    label: str, info: ArrayInfo, first: str, device: Device, target: str, launcher: Launcher
) -> None:
    if info.device[0] not in launcher.device_types:
        expected = " or ".join(launcher.device_types)
        raise ValueError(
            f"{label} is on {_spell(info.device)}; the {target} target needs {expected} arrays"
        )
    if info.device != device and info.device[0] == device[0]:
        raise ValueError(f"{label} is on {_spell(info.device)}, but {first} is on {_spell(device)}")
    if info.dtype in getattr(launcher, "missing_dtypes", ()):
        raise TypeError(f"{label} has dtype {info.dtype}, which the {target} target lacks")


def _spell(device: Device) -> str:
    return "the CPU" if device[0] == "cpu" else f"{device[0]}:{device[1]}"
