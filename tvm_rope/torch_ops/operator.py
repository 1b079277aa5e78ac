"""`Operator`: makes a planner's kernel a PyTorch operator, with its derivatives.

Eager calls on plain tensors skip the dispatcher. All others go through `tvm_rope::<name>`, which
returns new tensors, or `tvm_rope::<name>_`, which writes into given ones.
"""

from collections.abc import Callable, Collection, Sequence
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from ..runtime.arrays import MAX_ALIGNMENT, Parameter, describe, torch_is_watching
from ..runtime.executor import MAX_PLANS, Executor
from ..runtime.origins import shortcuts
from ..spec.entry import MISMATCH
from ..spec.plan import Arrays, Options
from .registry import LIBRARY, declare
from .signature import FORWARD_MODE, decode, encode
from .tensors import as_tensors, has_tangent, in_memory, is_recorded, without_subclasses
from .views import protect_views

Tensors = Sequence[Tensor]

_BELOW_AUTOGRAD = torch._C._after_autograd_keyset
# The key sets of calls that nothing but the kernel itself has yet to see.
_ONLY_BACKEND = {
    (DispatchKeySet(backend) | DispatchKeySet(autograd) | views).raw_repr()
    for backend, autograd in (
        (DispatchKey.CPU, DispatchKey.AutogradCPU),
        (DispatchKey.CUDA, DispatchKey.AutogradCUDA),
    )
    for views in (DispatchKeySet(backend), DispatchKeySet(DispatchKey.ADInplaceOrView))
}


class Call(NamedTuple):
    """What a derivative knows of the forward call. `arrays` holds only those that were saved."""

    executor: Executor
    options: Options
    arrays: Arrays
    offset: int


class Operator:
    """Subclass it, and create one instance. `name` is that of a module in `plans`."""

    name: ClassVar[str]
    constants: ClassVar[Collection[str]] = ()
    """Arrays that have no derivative: one that asks for it is refused."""

    def empty_results(self, options: Options, arrays: Arrays) -> Tensors:
        """Tensors with the shapes and strides of the plan's results. Sizes may be symbols."""
        raise NotImplementedError

    def saved(self, options: Options, arrays: Arrays) -> Arrays:
        """The arrays that the derivatives read."""
        return {}

    def remembered(self, options: Options, arrays: Arrays) -> Options:
        """The options that the derivatives get, which may add the sizes of unsaved arrays."""
        return options

    def backward(self, call: Call, gradients: Tensors, needed: Sequence[str]) -> Arrays:
        """The gradients of the arrays named in `needed`, from one gradient per result."""
        raise NotImplementedError(f"tvm_rope::{self.name} has no derivative")

    def tangents(self, call: Call, tangents: Arrays) -> Tensors:
        """Forward mode: the tangent of each result, from those of the floating-point arrays."""
        raise NotImplementedError(f"tvm_rope::{self.name} has no forward-mode derivative")

    def __init__(self) -> None:
        arguments = "str signature, SymInt[] integers, Tensor[] read"
        self._functional = self._define(self.name, f"({arguments}) -> Tensor[]")
        self._writing = self._define(f"{self.name}_", f"({arguments}, Tensor(a!)[] written) -> ()")
        protect_views(self._writing)

    def __call__(
        self, executor: Executor, options: Options, arrays: Arrays, offset: int = 0
    ) -> tuple[Tensor, ...]:
        """The plan's results that are not None, for a call that writes to none of `arrays`."""
        if not torch_is_watching():
            for array in arrays.values():
                if (type(array) is not Tensor and type(array) is not Parameter) or array.is_meta:
                    break
            else:
                if torch.is_grad_enabled():
                    call = (self, executor, options, arrays, offset, None)
                    return _record(call, *arrays.values())
                return _present(executor.call(self.name, options, arrays, offset, True))
        arrays = as_tensors(arrays)
        signature, integers = encode(executor, options, list(arrays), offset)
        return tuple(self._functional(signature, integers, list(arrays.values())))

    def write(
        self,
        executor: Executor,
        options: Options,
        arrays: Arrays,
        written: Sequence[str],
        offset: int = 0,
    ) -> None:
        """Runs a call whose results are all among the arrays `written`. Autograd is left out."""
        if torch.jit.is_tracing():
            raise ValueError(f"torch.jit.trace would lose this call's writes to {written[-1]}")
        arrays = as_tensors(arrays, written)
        read = [name for name in arrays if name not in written]
        signature, integers = encode(executor, options, [*read, *written], offset)
        self._writing(
            signature, integers, [arrays[name] for name in read], [arrays[name] for name in written]
        )

    def _define(self, name: str, schema: str) -> Any:
        operator = declare(name, schema, self._kernel, self._fake)
        LIBRARY.impl(operator, self._autograd, "Autograd", with_keyset=True)
        torch.library.register_vmap(operator, self._vmap, lib=LIBRARY)
        return operator

    def _kernel(
        self, signature: str, integers: list[int], read: Tensors, written: Tensors = ()
    ) -> list[Tensor] | None:
        values = (*read, *written)
        # Amid a compiled graph's code the CPU's caches are cold, and decoding costs 10 us.
        key, status = (self.name, signature, values[0].shape), MISMATCH
        if bound := shortcuts.get(key):
            status, values = bound.attempt(values, integers[0])
        if bound and status != MISMATCH:
            results = bound.finish(status, values)
        else:
            executor, options, names = decode(signature, integers)
            arrays = dict(zip(names, without_subclasses([*read, *written]), strict=True))
            results = executor.call(self.name, options, arrays, integers[0], True)
            if len(shortcuts) >= MAX_PLANS:
                shortcuts.clear()
            if len(integers) == 1:  # others are options, which the guard does not see
                shortcuts[key] = executor.guess(self.name, options, arrays)
        return None if written else [it for it in results if it is not None]

    def _fake(
        self, signature: str, integers: list[int], read: Tensors, written: Tensors = ()
    ) -> list[Tensor] | None:
        executor, options, names = decode(signature, integers)
        arrays = dict(zip(names, [*read, *written], strict=True))
        sizes = [size for it in arrays.values() for size in (*it.shape, *it.stride())]
        # With symbols, the planner's checks have to wait for the run.
        if len(integers) == 1 and all(type(size) is int for size in sizes):
            infos = {name: describe(name, it, 0, MAX_ALIGNMENT) for name, it in arrays.items()}
            planner = import_module(f"tvm_rope.plans.{self.name}")
            planner.plan(options, infos, executor.target or "llvm")
        return None if written else list(self.empty_results(options, arrays))

    def _autograd(
        self, keys: DispatchKeySet, signature: str, integers: list[int], *lists: Tensors
    ) -> list[Tensor] | None:
        read, *written = lists
        recorded = is_recorded(*lists)
        dual = signature.endswith(FORWARD_MODE) or forward_ad._current_level >= 0
        recorded = recorded or (dual and any(has_tangent(it) for each in lists for it in each))
        if not recorded and keys.raw_repr() in _ONLY_BACKEND and not torch_is_watching():
            return self._kernel(signature, integers, *lists)
        modes = torch.is_grad_enabled(), forward_ad._is_fwd_grad_enabled()
        operator = self._writing if written else self._functional

        def below() -> Any:
            # A Function's forward turns both modes off, but outer torch.func levels need them.
            with (
                torch.set_grad_enabled(modes[0]),
                forward_ad._set_fwd_grad_enabled(modes[1]),
                torch._C._AutoDispatchBelowAutograd(),
            ):
                return operator.redispatch(keys & _BELOW_AUTOGRAD, signature, integers, *lists)

        if written and recorded:
            raise ValueError(f"autograd cannot record this call of {self.name}, which writes")
        if written:
            torch.autograd.graph.increment_version(*written)
        if not recorded:
            return below()  # type: ignore[no-any-return]
        executor, options, names = decode(signature, integers)
        arrays = dict(zip(names, read, strict=True))
        for name, array in arrays.items():
            if name in self.constants and dual and has_tangent(array):
                raise self.refusal(name)
        with enable_single_level_autograd_function():
            return list(_record((self, executor, options, arrays, integers[0], below), *read))

    def _vmap(
        self, info: Any, axes: Sequence[Any], signature: str, integers: list[int], *lists: Tensors
    ) -> tuple[Any, Any]:
        """One call per entry of the batch."""
        writes = len(lists) > 1
        if writes and None in axes[-1]:
            raise ValueError(f"under vmap, every array that {self.name} writes must be batched")
        if not info.batch_size:
            raise ValueError(f"vmap of {self.name} needs a batch with at least one entry")

        def entry(index: int) -> Any:
            picked = [
                [it if axis is None else it.select(axis, index) for it, axis in zip(*pair)]  # noqa: B905
                for pair in zip(lists, axes[2:], strict=True)
            ]
            return (self._writing if writes else self._functional)(signature, integers, *picked)

        entries = [entry(index) for index in range(info.batch_size)]
        if writes:
            return None, None
        return [torch.stack(parts) for parts in zip(*entries, strict=True)], 0

    def refusal(self, name: str) -> ValueError:
        return ValueError(
            f"{name} requires grad, but {self.name} treats it as a constant; detach() it"
        )


class BareFunction(torch.autograd.function._SingleLevelFunction):
    """An `autograd.Function` without the detour for torch.func, which costs more than a launch."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


class _Node(BareFunction):
    """Like a built-in operator's node, it serves one level of torch.func at a time."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> tuple[Tensor, ...]:
        operator, executor, options, arrays, offset, below = call
        needed = [name for name, needs in zip(arrays, ctx.needs_input_grad[1:]) if needs]  # noqa: B905
        for name in needed:
            if name in operator.constants:
                raise operator.refusal(name)
        results = below() if below else executor.call(operator.name, options, arrays, offset, True)
        saved = operator.saved(options, arrays)
        if saved:
            ctx.save_for_backward(*saved.values())
            if below:
                ctx.save_for_forward(*saved.values())
        options = operator.remembered(options, arrays)
        ctx.call = operator, executor, options, offset, [*arrays], [*saved], needed, bool(below)
        return _present(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        operator, executor, options, offset, names, kept, needed, dispatched = ctx.call
        # The function that torch.func.vjp returns runs after its level has ended.
        saved = map(_unwrap_if_dead, ctx.saved_tensors) if dispatched else ctx.saved_tensors
        call = Call(executor, options, dict(zip(kept, saved)), offset)  # noqa: B905
        return None, *map(operator.backward(call, [*map(in_memory, gradients)], needed).get, names)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        operator, executor, options, offset, names, kept, *_rest = ctx.call
        given = {name: it for name, it in zip(names, tangents, strict=True) if it is not None}
        with forward_ad._set_fwd_grad_enabled(True):  # for outer levels of torch.func.jvp
            primals = [forward_ad.unpack_dual(it, level=0).primal for it in ctx.saved_tensors]
            call = Call(executor, options, dict(zip(kept, primals, strict=True)), offset)
            return tuple(operator.tangents(call, given))


def _present(results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    return tuple([result for result in results if result is not None])


_record: Callable[..., tuple[Tensor, ...]] = _Node.apply
_unwrap_if_dead = torch._C._functorch.unwrap_if_dead
