"""Declares operators to PyTorch, and lets Inductor's code call their kernels directly.

There every tensor is plain memory, and the dispatcher would cost more than the launch.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

LIBRARY = torch.library.Library("tvm_rope", "FRAGMENT")
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)


def declare(name: str, schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Returns the operator `tvm_rope::<name>`, whose attribute `kernel` runs it."""
    LIBRARY.define(name + schema, tags=_TAGS)
    operator = getattr(torch.ops.tvm_rope, name).default
    operator.kernel = kernel

    def traced(*arguments: Any) -> Any:
        _tell_inductor(f"torch.ops.{operator}")
        return fake(*arguments)

    LIBRARY.impl(operator, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, traced, lib=LIBRARY)
    return operator


@functools.cache
def _tell_inductor(path: str) -> None:
    """Waits for the first trace, since these imports take seconds that eager code does not need."""
    from torch._inductor.codegen import custom_extern_kernel_codegen as hooks
    from torch._inductor.virtualized import V

    def generate(node: Any, _: Any) -> None:
        on_meta = node.inputs[0].get_device().type == "meta"
        node.set_python_kernel_name(f"{path}.{'__call__' if on_meta else 'kernel'}")
        V.graph.wrapper_code.generate_fallback_kernel(node)

    hooks.CUSTOM_EXTERN_KERNEL_CODEGEN[path] = hooks.CustomCodegen(python=generate)
