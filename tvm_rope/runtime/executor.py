"""Runs calls. All that a call's signature decides is worked out once and remembered."""

import functools
from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from ..spec import Spec
from ..spec.kernel import Kernel
from ..spec.plan import Array, Arrays, Device, Options, Plan
from .arrays import (
    MAX_ALIGNMENT,
    Parameter,
    Resident,
    Tensor,
    allocator,
    borrow,
    describe,
    export_numpy,
    hand_back,
    torch,
    torch_is_watching,
)
from .launcher import Kernels, Launcher, Run, launcher_for
from .overlap import Overlaps

_MAX_PLANS = 4096
_LOW_BITS = MAX_ALIGNMENT - 1
_ndarray = np.ndarray
_increment_version = torch and torch._C._increment_version


class Bound(NamedTuple):
    """A plan, ready to run."""

    run: Run | None
    check: Callable[[Arrays, int], None] | None
    overlaps: Overlaps
    allocators: list[Callable[[Array], Array]]
    written_tensors: list[str]
    results: tuple[str | None, ...]
    fresh: list[str]
    launcher: Launcher


class Executor:
    """Runs operators on `target`, or with None on the target that suits the arrays' device."""

    origin = ""
    """Where its kernels come from; see `origins`."""

    def __init__(self, target: str | None, kernels: Kernels, arch: str | None = None) -> None:
        self.target, self.arch = target, arch
        self.kernel = functools.cache(kernels)
        self._plans: dict[tuple[Any, ...], Bound] = {}

    def call(
        self, operator: str, options: Options, arrays: Arrays, offset: int = 0, direct: bool = False
    ) -> tuple[Any, ...]:
        """The plan's results. `direct` launches even where PyTorch would have to see the call."""
        if not direct and torch_is_watching() and any(map(_is_tensor, arrays.values())):
            return self.through_torch(operator, options, arrays, offset)
        signature: list[Any] = [operator, options, *arrays]
        addresses, exported, recorded = [], [], False
        try:
            for array in arrays.values():
                kind = type(array)
                if kind is Tensor or kind is Parameter:
                    if array.requires_grad and not direct and torch.is_grad_enabled():
                        recorded = True
                        break
                    address = array.data_ptr()
                    signature += (
                        array.shape,
                        array.stride(),
                        array.dtype,
                        array.device,
                        array.is_neg(),
                        address & _LOW_BITS,
                    )
                elif kind is _ndarray:
                    signature += (array.shape, array.strides, array.dtype, array.flags.writeable)
                    array = export_numpy(array)
                    address = array.data_ptr()
                    signature.append(address & _LOW_BITS)
                elif isinstance(array, Resident):
                    signature.append(array.info)
                    address = array.address
                else:
                    break
                addresses.append(address)
                exported.append(array)
        except (BufferError, RuntimeError) as error:
            name = list(arrays)[len(addresses)]
            raise TypeError(f"{name} is not a plain strided array of numbers: {error}") from None
        if recorded:
            return self.through_torch(operator, options, arrays, offset)
        if len(addresses) < len(arrays):
            return self._indirectly(operator, options, arrays, offset, direct)

        key = tuple(signature)
        try:
            bound = self._plans[key]
        except (KeyError, TypeError):  # the planner names an option that cannot be hashed
            bound = None
        if bound is None:
            if not direct and any(_is_tensor(it) and it.is_meta for it in arrays.values()):
                return self.through_torch(operator, options, arrays, offset)
            bound = self._bind(operator, options, arrays, addresses)
            if len(self._plans) >= _MAX_PLANS:
                self._plans = dict(list(self._plans.items())[_MAX_PLANS // 2 :])
            self._plans[key] = bound

        run, check, overlaps, allocators, written_tensors, results, fresh, launcher = bound
        if check:
            check(arrays, offset)
        for i, j, low, high, cleared in overlaps.pairs:
            distance = addresses[j] - addresses[i]
            if low < distance < high and distance not in cleared:
                overlaps.examine(i, j, distance, cleared)
        if allocators:
            first, arrays = next(iter(arrays.values())), arrays.copy()
            for name, allocate in zip(fresh, allocators):  # noqa: B905 (the check is slow)
                array = arrays[name] = allocate(first)
                exported.append(export_numpy(array) if type(array) is _ndarray else array)
        if run and (status := run(offset, *exported)):
            raise launcher.error(status)
        if written_tensors:
            _increment_version([*map(arrays.get, written_tensors)])
        return (*map(arrays.get, results),)  # type: ignore[arg-type]

    def _bind(self, operator: str, options: Options, arrays: Arrays, addresses: list[int]) -> Bound:
        first_name, first = next(iter(arrays.items()))
        device = describe(first_name, first, addresses[0], 1).device
        target = self.target or _default_target(first_name, device)
        launcher = launcher_for(target)
        infos = {
            name: describe(name, array, address, launcher.alignment)
            for (name, array), address in zip(arrays.items(), addresses, strict=True)
        }
        plan: Plan = _planner(operator)(options, infos, target)
        for name, info in infos.items():
            label, place = plan.labels.get(name, name), _spell(info.device)
            if info.device[0] not in launcher.device_types:
                expected = " or ".join(launcher.device_types)
                raise ValueError(
                    f"{label} is on {place}; the {target} target needs {expected} arrays"
                )
            if info.dtype in getattr(launcher, "missing_dtypes", ()):
                raise TypeError(f"{label} has dtype {info.dtype}, which the {target} target lacks")
            if info.device != device and info.device[0] == device[0]:
                raise ValueError(f"{label} is on {place}, but {first_name} is on {_spell(device)}")
        overlaps, run = Overlaps(plan, infos), None
        if plan.spec:
            arch = launcher.arch(device, self.arch)

            def find(spec: Spec, arch: str = arch) -> Kernel:
                return self.kernel(spec, target, arch)

            run = launcher.bind(find(plan.spec), plan, [*arrays, *plan.fresh], device, find)
        allocators = [allocator(info, first) for info in plan.fresh.values()]
        written = [name for name in plan.written if _is_tensor(arrays[name])]
        return Bound(
            run, plan.check, overlaps, allocators, written, plan.results, [*plan.fresh], launcher
        )

    def _indirectly(
        self, operator: str, options: Options, arrays: Arrays, offset: int, direct: bool
    ) -> tuple[Any, ...]:
        """Runs a call with gradients, tensor subclasses or another framework's arrays."""
        if all(type(it) is _ndarray or isinstance(it, Tensor | Resident) for it in arrays.values()):
            if not direct:
                return self.through_torch(operator, options, arrays, offset)
            kinds = ", ".join(sorted({type(array).__name__ for array in arrays.values()}))
            raise TypeError(f"kernels run on plain tensors and NumPy arrays, but got {kinds}")
        borrowed = {name: borrow(name, array) for name, array in arrays.items()}
        given = {id(borrowed[name]): array for name, array in arrays.items()}
        like = next(iter(arrays.values()))
        results = self.call(operator, options, borrowed, offset, direct)
        handed = [None if it is None else hand_back(it, given.get(id(it), like)) for it in results]
        return tuple(given.get(id(it), back) for it, back in zip(results, handed, strict=True))

    def through_torch(
        self, operator: str, options: Options, arrays: Arrays, offset: int
    ) -> tuple[Any, ...]:
        from .. import torch_ops

        return torch_ops.call(self, operator, options, arrays, offset)


def _is_tensor(array: Array) -> bool:
    return isinstance(array, Tensor)


@functools.cache
def _planner(operator: str) -> Any:
    return import_module(f"tvm_rope.plans.{operator}").plan


def _default_target(name: str, device: Device) -> str:
    if device[0] == "cuda":
        return "rocm" if torch.version.hip else "cuda"
    if device[0] == "vulkan":
        return "vulkan"
    if device[0] != "cpu":
        raise ValueError(f"{name} is on {_spell(device)}; expected the CPU or a CUDA or ROCm GPU")
    return "llvm"


def _spell(device: Device) -> str:
    return "the CPU" if device[0] == "cpu" else f"{device[0]}:{device[1]}"
