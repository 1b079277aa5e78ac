"""Runs calls. All that a call's signature decides is worked out once and remembered.

A call first tries the plan that last served one like it; the native entry confirms the guess.
Otherwise Python takes the full signature, and finds or makes the plan.
"""

import functools
from typing import Any

import numpy as np

from ..spec.entry import MISMATCH
from ..spec.plan import Array, Arrays, Options
from .arrays import (
    MAX_ALIGNMENT,
    Parameter,
    Resident,
    Tensor,
    borrow,
    export_numpy,
    hand_back,
    torch_must_see,
)
from .bound import Bound
from .launcher import Kernels

MAX_PLANS = 4096
Key = tuple[Any, ...]


class Executor:
    """Runs operators on `target`, or with None on the target that suits the arrays' device."""

    origin = ""
    """Where its kernels come from; see `origins`."""

    def __init__(self, target: str | None, kernels: Kernels, arch: str | None = None) -> None:
        self.target, self.arch = target, arch
        self.kernel = functools.cache(kernels)
        self._plans: dict[Key, Bound] = {}
        self._guesses: dict[Key, Bound] = {}
        self._last: tuple[Key, Any] = (), None

    def call(
        self, operator: str, options: Options, arrays: Arrays, offset: int = 0, direct: bool = False
    ) -> tuple[Any, ...]:
        """The plan's results. `direct` launches even where PyTorch would have to see the call."""
        values = (*arrays.values(),)
        if not direct and torch_must_see(values):
            return self.through_torch(operator, options, arrays, offset)
        kind, hint = (operator, options, *arrays, *map(type, values)), None
        last_kind, bound = self._last
        try:
            # A model repeats a call in every layer, and comparing costs less than hashing.
            status = bound.guarded(offset, *values) if kind == last_kind else MISMATCH
            if status == MISMATCH:
                first = values[0]
                bound = self._guesses[hint := (kind, first.shape, first.device)]
                if not (bound.check or bound.allocators):
                    self._last = kind, bound
                status, values = bound.attempt(values, offset)
        except Exception:  # nothing has run, and the long way names any real fault
            status = MISMATCH
        if status == MISMATCH:
            if not all(map(_is_plain, arrays.values())):
                return self._indirectly(operator, options, arrays, offset, direct)
            bound, values, status = self._inspect(operator, options, arrays, offset, hint)
        return bound.finish(status, values)

    def guess(self, operator: str, options: Options, arrays: Arrays) -> Bound | None:
        """The armed plan that last served a call like this one."""
        kind = (operator, options, *arrays, *map(type, arrays.values()))
        first = next(iter(arrays.values()))
        return self._guesses.get((kind, first.shape, first.device))

    def through_torch(
        self, operator: str, options: Options, arrays: Arrays, offset: int
    ) -> tuple[Any, ...]:
        import tvm_rope.torch_ops as torch_ops  # a relative import takes a microsecond longer

        return torch_ops.call(self, operator, options, arrays, offset)

    def _inspect(
        self, operator: str, options: Options, arrays: Arrays, offset: int, hint: Key | None
    ) -> tuple[Bound, tuple[Any, ...], int]:
        """Runs a call the long way. Returns its plan, its values and the launch's status."""
        values = (*arrays.values(),)
        signatures, addresses, passed = zip(*map(_inspect_array, arrays, values), strict=True)
        key = (operator, options, *arrays, *signatures)
        try:
            known = self._plans.get(key)
        except TypeError:  # the planner names an option that cannot be hashed
            known = None
        bound = known or Bound(
            operator, options, arrays, addresses, self.target, self.arch, self.kernel
        )
        if not known:
            if len(self._plans) >= MAX_PLANS:
                self._plans, self._guesses = dict([*self._plans.items()][MAX_PLANS // 2 :]), {}
            self._plans[key] = bound

        if bound.check:
            bound.check(arrays, offset)
        bound.overlaps.check(addresses)
        # Arming waits for a second call, so that a shape which comes only once costs less.
        if known and hint and bound.arm(values, addresses):
            self._guesses[hint] = bound
        fresh = [allocate(values[0]) for allocate in bound.allocators]
        exported = [export_numpy(it) if type(it) is np.ndarray else it for it in fresh]
        return bound, (*values, *fresh), bound.run(offset, *passed, *exported) if bound.run else 0

    def _indirectly(
        self, operator: str, options: Options, arrays: Arrays, offset: int, direct: bool
    ) -> tuple[Any, ...]:
        """Runs a call with meta tensors, tensor subclasses or another framework's arrays."""
        if all(_is_plain(array) or isinstance(array, Tensor) for array in arrays.values()):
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


def _is_plain(array: Array) -> bool:
    kind = type(array)
    if kind is Tensor or kind is Parameter:
        return not array.is_meta
    return kind is np.ndarray or isinstance(array, Resident)


def _inspect_array(name: str, array: Array) -> tuple[Key, int, Any]:
    """All that a plan may depend on, the address, and what the launcher gets."""
    try:
        if type(array) is np.ndarray:
            passed = export_numpy(array)
            address = passed.data_ptr()
            signature: Key = (array.shape, array.strides, array.dtype, array.flags.writeable)
        elif isinstance(array, Tensor):
            passed, address = array, array.data_ptr()
            signature = (array.shape, array.stride(), array.dtype, array.device, array.is_neg())
        else:
            return array.info, array.address, array
    except (BufferError, RuntimeError) as error:
        raise TypeError(f"{name} is not a plain strided array of numbers: {error}") from None
    return (*signature, address % MAX_ALIGNMENT), address, passed
