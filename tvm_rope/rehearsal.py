"""Finds the kernels that calls would need on a target, with CPU arrays and without running any."""

from importlib import import_module
from typing import Any

from .runtime.arrays import (
    MAX_ALIGNMENT,
    Tensor,
    allocator,
    borrow,
    describe,
    export_numpy,
    torch,
)
from .runtime.cache import cached_kernel
from .runtime.executor import Executor
from .spec.plan import Arrays, Options, Plan


class Rehearsal(Executor):
    """Plans each call, backward passes included. Results are allocated and left unset."""

    def __init__(self, target: str) -> None:
        super().__init__(target, cached_kernel)
        self.plans: list[Plan] = []

    def call(
        self, operator: str, options: Options, arrays: Arrays, offset: int = 0, direct: bool = False
    ) -> tuple[Any, ...]:
        arrays = {name: borrow(name, array) for name, array in arrays.items()}
        tensors = [array for array in arrays.values() if isinstance(array, Tensor)]
        if not direct and any(it.requires_grad for it in tensors) and torch.is_grad_enabled():
            return self.through_torch(operator, options, arrays, offset)
        on_cpu, infos = self.target == "llvm", {}
        for name, array in arrays.items():
            address = (array if isinstance(array, Tensor) else export_numpy(array)).data_ptr()
            infos[name] = describe(name, array, address, 1 if on_cpu else MAX_ALIGNMENT)
        plan = import_module(f"{__package__}.plans.{operator}").plan(options, infos, self.target)
        if plan.spec:
            self.plans.append(plan)
        first = next(iter(arrays.values()))
        arrays |= {name: allocator(info, first)(first) for name, info in plan.fresh.items()}
        return tuple(map(arrays.get, plan.results))
