"""A call's executor, options and array names as the arguments of a PyTorch operator.

They travel as one JSON string, which compilers can cache and export can save. Integers that the
compiler treats as symbols travel beside it, so that a new value does not recompile.
"""

import functools
import json
from collections.abc import Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch.autograd import forward_ad

from ..runtime.executor import Executor
from ..runtime.origins import find_executor
from ..spec.plan import Options

FORWARD_MODE = " dual"
"""Ends the signature of a call in forward mode, which a traced graph enters unseen by Python."""
_SYMBOL = "<symbol>"


def encode(
    executor: Executor, options: Options, names: Sequence[str], offset: int
) -> tuple[str, list[int]]:
    integers = [offset]
    fixed = _fix(options, integers)
    origin = (executor.target, executor.arch, executor.origin)
    return _dump((origin, fixed, tuple(names))), integers


def decode(signature: str, integers: Sequence[int]) -> tuple[Executor, Options, Sequence[str]]:
    """The offset is `integers[0]`."""
    origin, options, names = _load(signature)
    if len(integers) > 1:
        options = _fill(options, iter(integers[1:]))
    return find_executor(*origin), options, names


def _fix(value: Any, integers: list[int]) -> Any:
    # Imported late: it brings in SymPy, which eager training never needs.
    from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

    if isinstance(value, tuple):
        return tuple([_fix(item, integers) for item in value])
    if isinstance(value, (int, torch.SymInt)) and not has_static_value(value):
        integers.append(value)
        return _SYMBOL
    if isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):
        return guard_scalar(value)
    return value


def _fill(value: Any, integers: Iterator[int]) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_fill(item, integers) for item in value)
    return next(integers, value) if value == _SYMBOL else value


def _dump(parts: tuple[Any, ...]) -> str:
    text = json.dumps(parts, separators=(",", ":"), default=_plain_number)
    return text + FORWARD_MODE if forward_ad._current_level >= 0 else text


# This is `torch.compiler.assume_constant_result`, without the second it takes to import dynamo.
_dump._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _plain_number(value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"an option is {value!r}; expected a number, a string or None")
    return int(value) if isinstance(value, Integral) else float(value)


@functools.lru_cache(maxsize=4096)
def _load(signature: str) -> Any:
    return _fill(json.loads(signature.removesuffix(FORWARD_MODE)), iter(()))
