"""Autograd, torch.compile and DTensor. Imported with the first call that PyTorch has to see.

Importing it registers every `tvm_rope::` operator, as loading an exported program requires.
"""

from typing import Any

from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from . import attention, rope, scores

_CALLS = {
    "rope": rope.call,
    "rope_flat": rope.call_flat,
    "scores": scores.call,
    "attention": attention.call,
}


def call(
    executor: Executor, operator: str, options: Options, arrays: Arrays, offset: int
) -> tuple[Any, ...]:
    return _CALLS[operator](executor, options, arrays, offset)
