"""One of NVIDIA's instructions, by its name."""

from contextlib import suppress

from tvm.backend.cuda.ptx.engine import _emit
from tvm.tirx.script import builder as T

from .builder import Expr


def instruction(name: str, *operands: Expr) -> Expr:
    """`T.ptx[name](*operands)`, but it drops the errors of the forms that do not fit.

    TVM leaves those in a reference cycle, whose tracebacks keep every caller's tensors alive.
    """
    for form, modifiers in T.ptx[name]._cands:
        with suppress(ValueError):
            return _emit(form, modifiers, operands)
    raise ValueError(f"no form of {name} takes {operands}")
