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
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ..runtime.cache import cached_kernel
from ..runtime.executor import Executor
from ..spec.plan import Options

_SYMBOL = "<symbol>"


def encode(
    executor: Executor, options: Options, names: Sequence[str], offset: int
) -> tuple[str, list[int]]:
    integers = [offset]
    fixed = _fix(options, integers)
    return _dump(((executor.target, executor.arch), fixed, tuple(names))), integers


def decode(signature: str, integers: Sequence[int]) -> tuple[Executor, Options, Sequence[str]]:
    """The offset is `integers[0]`."""
    executor, options, names = parts = _load(signature)
    return parts if len(integers) == 1 else (executor, _fill(options, iter(integers[1:])), names)


def _fix(value: Any, integers: list[int]) -> Any:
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
    return json.dumps(parts, separators=(",", ":"), default=_plain_number)


# This is `torch.compiler.assume_constant_result`, without the second it takes to import dynamo.
_dump._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _plain_number(value: object) -> float:
    if not isinstance(value, Real):
        raise TypeError(f"an option is {value!r}; expected a number, a string or None")
    return int(value) if isinstance(value, Integral) else float(value)


@functools.lru_cache(maxsize=4096)
def _load(signature: str) -> tuple[Executor, Options, Sequence[str]]:
    name, options, names = _fill(json.loads(signature), iter(()))
    return _named(*name), options, names


@functools.cache
def _named(target: str | None, arch: str | None) -> Executor:
    return Executor(target, cached_kernel, arch)
