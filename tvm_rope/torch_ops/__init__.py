"""Autograd, torch.compile and DTensor. Imported with the first call that PyTorch has to see."""

from typing import Any

from ..runtime.executor import Executor
from ..spec.plan import Arrays, Options
from . import rope


def call(
    executor: Executor, operator: str, options: Options, arrays: Arrays, offset: int
) -> tuple[Any, ...]:
    # Dynamo follows an import statement, but not `import_module`.
    if operator == "rope":
        return rope.call(executor, options, arrays, offset)
    if operator == "rope_flat":
        return rope.call_flat(executor, options, arrays, offset)
    if operator == "attention":
        from . import attention

        return attention.call(executor, options, arrays, offset)
    from . import scores

    return scores.call(executor, options, arrays, offset)
