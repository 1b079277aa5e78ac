"""`export`: compiles the kernels that a model or some calls need into a bundle."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from .ops import Ops, parse_target
from .plans import one_of
from .rehearsal import Rehearsal
from .runtime import bundle
from .runtime.arrays import torch
from .runtime.cache import cached_kernel
from .runtime.launcher import launcher_for
from .runtime.logs import Folder, writable_folder
from .runtime.tuned import TunedKernels
from .spec import Spec
from .spec.entry import EntrySpec

_NATIVE_GPUS = ("cuda", "rocm")
# `load` can tell whether a CPU runs these. Code for a named model would crash on the wrong one.
_CPUS = ("generic", "x86-64", "x86-64-v2", "x86-64-v3", "x86-64-v4", "x86-64-v4-bf16")


def export(
    target: str | Mapping[str, Any],
    config: Any = None,
    *,
    out: Folder,
    arch: str | None = None,
    dtype: Any = None,
    calls: Callable[[Ops], object] | None = None,
    kernels: Sequence[str] = (),
    log_dir: Folder | None = None,
    quiet: bool = False,
) -> int:
    """Writes a bundle for `load`, or adds to the one in `out`. Returns the number of kernels.

    Args:
        config: a model's config in any form that `Frequencies.from_config` takes, or a list.
        arch: the device's architecture; by default this machine's. With it no device is needed.
        dtype: the data's type, or a list of types; by default the config's, else float32.
        calls: a function that makes further calls on the operators it is given, with CPU arrays.
            They are only planned: their results hold arbitrary values.
        kernels: further kernels, as the error for a missing one spells them.
        log_dir: the tuning logs to follow, as in `build`.
    """
    kind, named = parse_target(target)
    if arch and named and arch != named:
        raise ValueError(f"arch is {arch!r}, but target names {named!r}; give only one")
    wanted = _wanted(kind, config, dtype, calls, kernels)
    arch, tuned = _checked_arch(kind, arch or named), TunedKernels(log_dir)
    folder = writable_folder("out", out)
    bundle.existing(folder, kind, arch)

    compiled = {}
    for spec, variant in tqdm(wanted, "compiling", unit="kernel", disable=quiet or None):
        exact = f"{arch}:{variant}" if variant else arch
        source, regimes = tuned.choose(spec, kind, exact)
        kernel = cached_kernel(spec, kind, exact, regimes)
        compiled[bundle.kernel_name(spec, variant)] = bundle.Stored(kernel, source)
    bundle.write(folder, kind, arch, compiled)
    return len(compiled)


def _wanted(
    target: str, config: Any, dtype: Any, calls: Any, kernels: Sequence[str]
) -> list[tuple[Spec, str]]:
    rehearsal = Rehearsal(target)
    if config is not None:
        if not torch:
            raise RuntimeError("exporting for a config needs PyTorch, whose CPU build is enough")
        from .usage import make_exported_calls

        make_exported_calls(Ops(rehearsal), config, dtype)
    if calls is not None:
        if not callable(calls):
            raise TypeError(f"calls is a {type(calls).__name__}; expected a function")
        calls(Ops(rehearsal))
    specs = [(plan.spec, "") for plan in rehearsal.plans if plan.spec]
    specs += map(bundle.parse_kernel_name, [kernels] if isinstance(kernels, str) else kernels)
    if not specs:
        raise ValueError("there is nothing to export; give a config, a kernel or calls")
    return list(dict.fromkeys([*specs, *[(EntrySpec(), "")] * (target in _NATIVE_GPUS)]))


def _checked_arch(target: str, arch: str | None) -> str:
    if arch is None:
        try:
            launcher = launcher_for(target)
            return launcher.arch((launcher.device_types[0], 0))
        except RuntimeError as error:
            raise RuntimeError(f"{error}. To export without a device, give its arch") from None
    if target == "llvm" and arch not in _CPUS:
        raise ValueError(f"arch is {arch!r}; expected {one_of(_CPUS)}")
    if target == "cuda" and not re.fullmatch(r"sm_\d{2,3}[af]?", arch):
        raise ValueError(f"arch is {arch!r}; expected a compute capability such as sm_90")
    from .compiler import hardware_of

    hardware_of(target, arch)
    return arch
