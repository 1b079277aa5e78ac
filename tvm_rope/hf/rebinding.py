"""Copies a function of transformers so that a few of its names mean something else.

The rest of the function, which changes from release to release, stays transformers' own.
"""

from __future__ import annotations

from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any


def rebind(
    function: Any, functions: Mapping[str, Any], attributes: Mapping[str, str] | None = None
) -> Any:
    """`function` with `functions` among its globals, and with `attributes` read by other names."""
    code, scope, cells = function.__code__, function.__globals__, function.__closure__
    renamed = attributes or {}
    inner = getattr(function, "__wrapped__", None)
    if inner and any(cell.cell_contents is inner for cell in cells or ()):  # a decorator
        copied = CellType(rebind(inner, functions, renamed))
        cells = tuple(copied if cell.cell_contents is inner else cell for cell in cells)
    elif missing := sorted({*functions, *renamed} - {*code.co_names}):
        raise ValueError(
            f"model's {function.__qualname__} does not use {missing}; another library has "
            "replaced it, or this release of transformers is not supported"
        )
    else:
        code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
        scope = {**scope, **functions}
        del scope["__name__"]  # else torch.compile would look the globals up in that module
    copy = FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
