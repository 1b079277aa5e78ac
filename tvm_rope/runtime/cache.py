"""Compiled kernels on disk, one file each, named by all that can change its contents."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from importlib import metadata
from pathlib import Path
from tempfile import NamedTemporaryFile

from filelock import FileLock
from platformdirs import user_cache_path

from ..spec import Regimes, Spec
from ..spec.kernel import Kernel
from .launcher import TARGETS

_PACKAGE = Path(__file__).parent.parent
_OPERATORS = {"rope", "scores", "attention"}
_TOOLS = {"cuda": ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")}


def cache_folder() -> Path:
    chosen = os.environ.get("TVM_ROPE_CACHE")
    return Path(chosen).expanduser() if chosen else user_cache_path("tvm_rope")


def cached_kernel(spec: Spec, target: str, arch: str, regimes: Regimes | None = None) -> Kernel:
    """Reads the kernel, or compiles and stores it. Only a miss imports TVM."""

    def compile_it() -> Kernel:
        from ..compiler import compile_kernel

        return compile_kernel(spec, target, arch, regimes)

    identity = (
        spec,
        target,
        arch,
        regimes,
        source_digest(spec.operator, target),
        _tool_versions(target),
    )
    name = hashlib.sha256(repr(identity).encode()).hexdigest()[:40]
    path = cache_folder() / f"{spec.operator}-{name}.kernel"
    return _read(path) or _fill(path, compile_it)


def _read(path: Path) -> Kernel | None:
    with suppress(OSError, ValueError):
        return Kernel.from_bytes(path.read_bytes())
    return None


def _fill(path: Path, compile_it: Callable[[], Kernel]) -> Kernel:
    with ExitStack() as held:
        # The lock only saves work, and `_write` reports a folder that cannot be written.
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            held.enter_context(FileLock(path.with_suffix(".lock"), mode=0o600))
        kernel = _read(path)
        if kernel is None:
            kernel = compile_it()
            _write(path, kernel)
        return kernel


def _write(path: Path, kernel: Kernel) -> None:
    try:
        with NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as file:
            try:
                file.write(kernel.to_bytes())
                file.close()
                os.replace(file.name, path)
            finally:
                Path(file.name).unlink(missing_ok=True)
    except OSError as error:
        warnings.warn(
            f"kernels cannot be stored in {path.parent} ({error.strerror}), so each process "
            "compiles its own; set TVM_ROPE_CACHE to a folder that can be written",
            RuntimeWarning,
            stacklevel=1,
        )


@functools.cache
def source_digest(operator: str, target: str) -> str:
    """A digest of the code that compiles them: all but the files named after others."""
    others = tuple({*_OPERATORS, *TARGETS} - {operator.partition("_")[0], target})
    folders = ("spec", "te", "schedules", "compiler")
    paths = [path for folder in folders for path in (_PACKAGE / folder).rglob("*.py")]
    digest = hashlib.sha256()
    for path in sorted([*paths, _PACKAGE / "turns.py"]):
        if not path.name.startswith(others):
            digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _tool_versions(target: str) -> list[str]:
    names = ("apache-tvm", "apache-tvm-ffi", *_TOOLS.get(target, ()))
    found = (each for name in names for each in metadata.distributions(name=name))
    return [each.version for each in found]
