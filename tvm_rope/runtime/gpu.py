"""Launches through a driver of CUDA's shape, on the stream that the arrays' framework is using."""

import ctypes
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from ..spec.entry import ENTRY, HEADER, EntrySpec
from ..spec.kernel import Kernel, evaluate
from ..spec.plan import Device, Plan
from .arrays import MAX_ALIGNMENT
from .launcher import Run
from .native import bind_launch, entry_point, in_sequence

_SHARED_BYTES = "tirx.use_dyn_shared_memory"
_NO_EXTENT = {field: 1 for field in HEADER if "Idx" in field} | {_SHARED_BYTES: 0}
_CAPTURE_RELAXED, _STREAM_NON_BLOCKING = 2, 1


class Gpu:
    """A subclass loads the driver, spells its functions in `symbol` and describes its devices."""

    alignment = MAX_ALIGNMENT
    device_types: tuple[str, ...] = ("cuda",)

    def __init__(self, driver: ctypes.CDLL) -> None:
        self._driver = driver
        self._lock = threading.Lock()
        self._contexts: dict[int, int] = {}
        self._modules: dict[tuple[int, bytes], c_void_p] = {}
        self._functions: dict[tuple[int, bytes, str, int], int] = {}
        # Never freed: a captured graph may refer to them for as long as it likes.
        self._constants: dict[tuple[int, bytes], int] = {}
        self.call("Init", 0)

    def symbol(self, name: str) -> str:
        """The driver's C function for CUDA's `cu<name>`."""
        return f"cu{name}"

    def call(self, name: str, *arguments: Any) -> None:
        if status := self._driver[self.symbol(name)](*arguments):
            raise RuntimeError(f"{self.symbol(name)}: {self.error(status)}")

    def result(self, name: str, kind: Any, *arguments: Any) -> Any:
        """Calls a function that returns a `kind` through its first parameter."""
        value = kind()
        self.call(name, byref(value), *arguments)
        return value

    def error(self, status: int) -> Exception:
        text = c_char_p()
        self._driver[self.symbol("GetErrorString")](status, byref(text))
        reason = (text.value or b"unknown error").decode()
        return RuntimeError(f"the GPU driver reports: {reason} ({status})")

    def device_name(self, device: Device) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("DeviceGetName", name, len(name), self.handle(device[1]))
        return name.value.decode()

    def handle(self, index: int) -> Any:
        return self.result("DeviceGet", c_int, index)

    def context(self, index: int) -> int:
        """What makes a device current in a thread."""
        if index not in self._contexts:
            retained = self.result("DevicePrimaryCtxRetain", c_void_p, self.handle(index))
            self._contexts[index] = retained.value
        return self._contexts[index]

    def max_blocks(self, header: Mapping[str, int]) -> dict[str, int]:
        """The largest grid, for the block size in `header`."""
        return {"blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}

    def allow_shared_bytes(self, function: c_void_p, size: int) -> None:
        """Some drivers want to be told of a large allocation of shared memory."""

    def bind(
        self, kernel: Kernel, plan: Plan, names: Sequence[str], device: Device, find: Any
    ) -> Run:
        entry, index = entry_point(find(EntrySpec()).code, ENTRY), device[1]
        runs = []
        with self._lock:
            constants = {name: self._constant(index, it) for name, it in plan.constants.items()}
            for launch in kernel.regime_for(plan.work).launches:
                extents = {tag: evaluate(it, plan.scalars) for tag, it in launch.extents.items()}
                header = _NO_EXTENT | extents
                for axis, most in self.max_blocks(header).items():
                    if header[axis] > most:
                        raise ValueError(
                            f"the input needs {header[axis]} thread blocks; the limit is {most}"
                        )
                function = self._function(
                    index, kernel.code, launch.function, header[_SHARED_BYTES]
                )
                header |= {"function": function, "context": self.context(index), "device": index}
                runs.append(bind_launch(entry, launch, header, plan, names, constants))
        return in_sequence(runs)

    @contextmanager
    def _setting_up(self, index: int) -> Iterator[None]:
        """Makes a device current, and allows allocation while this thread captures a graph."""
        mode = c_int(_CAPTURE_RELAXED)
        with ExitStack() as undo:
            previous = self.result("CtxGetCurrent", c_void_p)
            self.call("CtxSetCurrent", c_void_p(self.context(index)))
            undo.callback(self.call, "CtxSetCurrent", previous)
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))
            undo.callback(self.call, "ThreadExchangeStreamCaptureMode", byref(mode))
            yield

    def _function(self, index: int, code: bytes, name: str, shared_bytes: int) -> int:
        key = (index, code, name, shared_bytes)
        if key not in self._functions:
            with self._setting_up(index):
                if (index, code) not in self._modules:
                    self._modules[index, code] = self.result("ModuleLoadData", c_void_p, code)
                module = self._modules[index, code]
                function = self.result("ModuleGetFunction", c_void_p, module, name.encode())
                self.allow_shared_bytes(function, shared_bytes)
            self._functions[key] = function.value
        return self._functions[key]

    def _constant(self, index: int, values: np.ndarray) -> int:
        data = values.tobytes()
        if (index, data) not in self._constants:
            with self._setting_up(index):
                size = c_size_t(len(data))
                address = self.result("MemAlloc_v2", c_void_p, size)
                # A stream of its own neither waits for the caller's work nor joins its capture.
                stream = self.result("StreamCreate", c_void_p, _STREAM_NON_BLOCKING)
                self.call("MemcpyHtoDAsync_v2", address, data, size, stream)
                self.call("StreamSynchronize", stream)
                self.call("StreamDestroy_v2", stream)
            self._constants[index, data] = address.value
        return self._constants[index, data]
