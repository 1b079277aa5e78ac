"""Spec -> definition -> schedule -> code. Each target's module has `generate`."""

import os
import sys
import threading
from importlib import import_module

from ..spec import Regimes, Spec
from ..spec.entry import EntrySpec
from ..spec.kernel import Kernel, Regime

# Importing TVM installs a hook that kills the host program's child processes on any error.
_hook = sys.excepthook
from ..schedules import hardware_of, rule_for  # noqa: E402
from .entry import gpu_entry  # noqa: E402

sys.excepthook = _hook

_one_at_a_time = threading.Lock()
os.register_at_fork(
    before=_one_at_a_time.acquire,
    after_in_parent=_one_at_a_time.release,
    after_in_child=_one_at_a_time.release,
)


def compile_kernel(spec: Spec, target: str, arch: str, regimes: Regimes | None = None) -> Kernel:
    """Compiles every regime into one piece of code. `regimes` replaces the hand-chosen knobs."""
    with _one_at_a_time:
        backend = import_module(f"{__name__}.{target}")
        if isinstance(spec, EntrySpec):
            return Kernel(gpu_entry(backend.DRIVER), [])
        hardware = hardware_of(target, arch)
        rule = rule_for(spec, hardware)
        chosen = sorted((regimes or rule.defaults(spec, hardware)).items())
        functions = {
            f"{spec.operator}{number}": rule.lower(spec, hardware, knobs)
            for number, (_, knobs) in enumerate(chosen)
        }
        code, launches = backend.generate(functions, spec.aliases, arch)
        described = zip(chosen, launches, strict=True)
        return Kernel(code, [Regime(work, knobs, each) for (work, knobs), each in described])
