"""`tvm-rope info`: which targets work here, and what the others lack."""

from importlib import metadata

from . import __version__
from .runtime import logs
from .runtime.arrays import torch
from .runtime.cache import cache_folder
from .runtime.launcher import TARGETS, launcher_for
from .spec import ArraySpec
from .spec.rope import AngleSpec, HeadsSpec, PositionSpec, RopeSpec

_FLOATS = ArraySpec("float32")
_SMALL_KERNEL = RopeSpec(
    (HeadsSpec("q", 1, _FLOATS, _FLOATS),), 2, 2, PositionSpec(), (AngleSpec("packed", (_FLOATS,)),)
)


def report() -> str:
    versions = [f"{name} {metadata.version(name)}" for name in ("apache-tvm", "numpy")]
    versions.append(f"torch {torch.__version__}" if torch else "no torch")
    lines = [f"tvm_rope {__version__} ({', '.join(versions)})", ""]
    lines += [f"{target:8}{_status(target)}" for target in TARGETS]
    return "\n".join([*lines, "", f"kernels {cache_folder()}", f"logs    {logs.user_folder()}"])


def _status(target: str) -> str:
    """Finds the device and compiles for it, since either can be what is missing."""
    from .compiler import compile_kernel

    try:
        launcher = launcher_for(target)
        device = (launcher.device_types[0], 0)
        arch = launcher.arch(device)
        compile_kernel(_SMALL_KERNEL, target, arch)
    except RuntimeError as error:
        return f"missing: {error}"
    if device[0] == "cuda" and not (torch and torch.cuda.is_available()):
        return "missing: GPU arrays need a build of PyTorch that sees the GPU: install one"
    return f"works: {launcher.device_name(device)} ({arch})"
