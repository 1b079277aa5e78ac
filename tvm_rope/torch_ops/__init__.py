"""Autograd, torch.compile and DTensor. Imported with the first call that PyTorch has to see."""

from typing import Any

from ..spec.plan import Arrays, Options


def call(executor: Any, operator: str, options: Options, arrays: Arrays, offset: int) -> Any:
    raise ValueError(f"{operator} cannot be differentiated or traced")
