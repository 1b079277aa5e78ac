"""Child processes for compiling and measuring, so that a crash or a hang costs one candidate."""

import importlib
import signal
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

from tvm.support.popen_pool import PopenPoolExecutor, PopenWorker

from ..runtime.cache import cached_kernel
from ..spec.kernel import Kernel

TIMEOUT_SECONDS = 120
_DIED = f"it crashed, or took more than {TIMEOUT_SECONDS} s"


class WorkerError(RuntimeError):
    """A function failed in a child process, or took the process down."""


class Device(Protocol):
    """Where kernels are measured."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any: ...

    def close(self) -> None: ...


class LocalDevice:
    def __init__(self) -> None:
        self._worker = PopenWorker(stderr=subprocess.DEVNULL)
        self._worker.send(_load, ["bench"])
        self._is_starting = True

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            if self._is_starting:
                self._is_starting = False
                self._worker.recv()
            self._worker.send(_attempt, [function, arguments])
            return _result(self._worker.recv)
        except WorkerError:
            self.close()  # a kernel that misbehaved may have damaged the memory or the GPU context
            raise

    def close(self) -> None:
        self._worker.kill()


class Compilers:
    def __init__(self, jobs: int) -> None:
        self._pool = PopenPoolExecutor(jobs, stderr=subprocess.DEVNULL)
        self._pending: list[Future[Any]] = [
            self._pool.submit(_load, "fingerprint") for _ in range(jobs)
        ]

    def compile(
        self, requests: Sequence[tuple[Any, ...]], tick: Callable[[], object] = bool
    ) -> list[Kernel | WorkerError]:
        """Each request has the arguments of `cached_kernel`. Nothing is running on return."""
        self._pending = [self._pool.submit(_attempt, cached_kernel, each) for each in requests]
        results: list[Kernel | WorkerError] = []
        for future in self._pending:
            try:
                results.append(_result(future.result))
            except WorkerError as error:
                results.append(error)
            tick()
        return results

    def close(self) -> None:
        for future in self._pending:
            future.cancel()
        self._pool.shutdown()


def _load(module: str) -> None:
    """Imports take seconds, so all processes start on them at once."""
    importlib.import_module(f"{__package__}.{module}")


def _attempt(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, str | None]:
    signal.alarm(TIMEOUT_SECONDS)  # unlike a watching thread, this needs no interpreter lock
    try:
        return function(*arguments), None
    except Exception as error:
        return None, " ".join(str(error).split())[:500] or type(error).__name__
    finally:
        signal.alarm(0)


def _result(receive: Callable[[], tuple[Any, str | None]]) -> Any:
    try:
        value, error = receive()
    except ChildProcessError:
        raise WorkerError(_DIED) from None
    if error:
        raise WorkerError(error)
    return value
