"""Switches single modules to a subclass and back; classes and other instances stay as they are.

Parameters, hooks and names are untouched, so optimisers, checkpoints and adapters carry on.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar


class Patched:
    """Base of the mixins that go in front of a transformers class."""

    original: ClassVar[type]
    mixin: ClassVar[type[Patched]]
    own_attributes: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def members(cls, original: Any) -> dict[str, Any]:
        """What the subclass derives from `original`. Raises if that cannot be served."""
        return {}

    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        """The values of `own_attributes`. Raises if `module` cannot be served; changes nothing."""
        return {}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # The subclass has no importable name, so pickle and deepcopy rebuild it from its parts.
        return _blank, (self.mixin, self.original), self.__getstate__()


def _subclass(mixin: Any, original: Any) -> type:
    return _build_subclass(mixin, original, original.forward)


@functools.cache
def _build_subclass(mixin: type[Patched], original: type, forward: object) -> type:
    """`forward` is part of the key because other libraries replace it on the class."""
    # Device maps and wrapping policies find modules by class name, so the name stays.
    members = {"original": original, "mixin": mixin, **mixin.members(original)}
    return type(original.__name__, (mixin, original), members)


def _blank(mixin: type[Patched], original: type) -> Any:
    return object.__new__(_subclass(mixin, original))


def _bound_forwards(module: Any) -> list[str]:
    """Where accelerate's hooks have stored the class's `forward` on the instance."""
    return [
        name
        for name in ("forward", "_old_forward")
        if getattr(vars(module).get(name), "__func__", None) is type(module).forward
    ]


def _set_class(module: Any, target: Any) -> None:
    stored = _bound_forwards(module)
    module.__class__ = target
    vars(module).update({name: types.MethodType(target.forward, module) for name in stored})


def original_class(module: Any) -> type:
    return module.original if isinstance(module, Patched) else type(module)


def has_foreign_forward(module: Any) -> bool:
    return "forward" in vars(module) and not _bound_forwards(module)


def is_plain(module: Any, expected: Any) -> bool:
    """Whether calling `module` runs `expected.forward` alone, so that the call may be skipped."""
    return type(module) is expected and not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
    )


def planned_switch(module: Any, mixin: type[Patched]) -> Callable[[], None]:
    """Does all that may fail, and returns the step that changes `module`."""
    target, attributes = _subclass(mixin, original_class(module)), mixin.prepare(module)

    def switch() -> None:
        _set_class(module, target)
        vars(module).update(attributes)

    return switch


def restore(module: Patched) -> None:
    for name in module.own_attributes:
        del vars(module)[name]
    _set_class(module, module.original)
