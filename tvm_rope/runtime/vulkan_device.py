"""One Vulkan adapter through wgpu: its buffers, its pipelines and its queue."""

import functools
import os
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

Buffer = Any
ADAPTER_VARIABLE = "TVM_ROPE_VULKAN_ADAPTER"
_PREFERRED = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_STORAGE, _READBACK = "STORAGE|COPY_SRC|COPY_DST", "MAP_READ|COPY_DST"
_IDLE_BYTES = 1 << 30
_TRANSFER_BYTES = 32 << 20
_MAX_BIND_GROUPS = 1024
# A submission costs as much as many dispatches, so they go in batches.
_BATCH_DISPATCHES, _BATCH_WORK = 64, 8 << 30
_UNIFORM_BYTES = 1024


class Pipeline(NamedTuple):
    compiled: Any
    layout: Any


def find_adapter() -> Any:
    """The most capable Vulkan adapter, or the one that the environment names."""
    try:
        import wgpu
    except ImportError:
        raise RuntimeError(
            "the vulkan target needs wgpu: install tvm_rope's vulkan extra"
        ) from None
    adapters = [
        adapter
        for adapter in wgpu.gpu.enumerate_adapters_sync()
        if adapter.info["backend_type"] == "Vulkan"
    ]
    if not adapters:
        raise RuntimeError(
            "the vulkan target found no adapter: install the Vulkan loader and your GPU's driver "
            "(Debian: libvulkan1, and mesa-vulkan-drivers for AMD, Intel or the CPU)"
        )
    wanted = os.environ.get(ADAPTER_VARIABLE, "")
    named = [adapter for adapter in adapters if wanted.lower() in adapter.info["device"].lower()]
    if not named:
        names = [adapter.info["device"] for adapter in adapters]
        raise RuntimeError(f"{ADAPTER_VARIABLE} is {wanted!r}; expected a part of one of {names}")
    return min(named, key=lambda adapter: _PREFERRED.index(adapter.info["adapter_type"]))


class Device:
    """Work runs in the order in which it is given, and `read` and `wait` see all of it."""

    def __init__(self, adapter: Any) -> None:
        self.info, limits = adapter.info, adapter.limits
        largest = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"])
        # Kernels address the bytes of a binding with int32.
        self.binding_bytes = min(largest, 2**31 - 1) // 16 * 16
        self.max_bindings = limits["max-storage-buffers-per-shader-stage"]
        self.max_groups = limits["max-compute-workgroups-per-dimension"]
        self.shared_bytes = limits["max-compute-workgroup-storage-size"]

        self._process, self._device = os.getpid(), adapter.request_device_sync()
        self._queue_lock, self._pool_lock = threading.RLock(), threading.Lock()
        self._released: deque[Buffer] = deque()
        self._idle: list[Buffer] = []
        self._groups: dict[tuple[Any, ...], Any] = {}
        self._encoder = self._pass = None
        self._words, self._work = bytearray(), 0
        self._uniforms = self._create(_BATCH_DISPATCHES * _UNIFORM_BYTES, "UNIFORM|COPY_DST")
        self.pipeline = functools.cache(self._pipeline)

    @property
    def page_bytes(self) -> int:
        """The size of the buffers that hold what does not fit in one binding."""
        return 1 << self.binding_bytes.bit_length() - 1

    def allocate(self, size: int) -> Buffer:
        """A buffer for up to `binding_bytes`. wgpu clears a new one, so used ones are preferred."""
        step = 1 << max(size.bit_length() - 4, 8)
        size = min(-(-max(size, 1) // step) * step, self.binding_bytes)
        with self._pool_lock:
            self._trim()
            for index in reversed(range(len(self._idle))):
                if self._idle[index].size == size:
                    return self._idle.pop(index)
        return self._create(size, _STORAGE)

    def release(self, buffers: Sequence[Buffer]) -> None:
        """Safe in a finaliser, which may interrupt `allocate`."""
        self._released.extend(buffers)
        if self._process == os.getpid() and self._pool_lock.acquire(blocking=False):
            try:
                self._trim()
            finally:
                self._pool_lock.release()

    def write(self, buffer: Buffer, data: np.ndarray) -> None:
        """Copies bytes to the start of `buffer`."""
        whole = len(data) // 4 * 4
        with self._queue_lock:
            self._submit()  # a write would overtake the open batch
            for start in range(0, whole, _TRANSFER_BYTES):
                part = data[start : min(start + _TRANSFER_BYTES, whole)]
                self._device.queue.write_buffer(buffer, start, part)
                if whole > _TRANSFER_BYTES:
                    self._device.queue.submit([])
            if whole < len(data):
                self._device.queue.write_buffer(buffer, whole, bytes(data[whole:]).ljust(4))

    def read(self, buffer: Buffer, first: int, into: np.ndarray) -> None:
        """Fills `into` with the bytes from `first`, which is a multiple of 4."""
        with self._queue_lock:
            for start in range(0, len(into), _TRANSFER_BYTES):
                part = into[start : start + _TRANSFER_BYTES]
                size = -(-len(part) // 4) * 4
                self._commands().copy_buffer_to_buffer(
                    buffer, first + start, self._readback, 0, size
                )
                self._submit()
                self._readback.map_sync("READ", 0, size)
                try:
                    part[:] = np.frombuffer(self._readback.read_mapped(copy=False), "u1", len(part))
                finally:
                    self._readback.unmap()

    def wait(self) -> None:
        self.read(self._marker, 0, np.empty(4, "u1"))

    def dispatch(
        self, pipeline: Pipeline, buffers: tuple[Buffer, ...], words: bytes, groups: int, work: int
    ) -> None:
        """Runs `groups` workgroups; `words` are the uniforms before the last group's number."""
        layers = -(-groups // self.max_groups)
        words += (groups - 1).to_bytes(4, "little")
        with self._queue_lock:
            self._check_process()
            group = self._groups.get((pipeline.layout, *buffers)) or self._group(pipeline, buffers)
            compute = self._pass = self._pass or self._commands().begin_compute_pass()
            compute.set_pipeline(pipeline.compiled)
            compute.set_bind_group(0, group, [len(self._words)])
            compute.dispatch_workgroups(-(-groups // layers), 1, layers)
            self._words += words.ljust(_UNIFORM_BYTES, b"\0")
            self._work += work
            if len(self._words) >= _BATCH_DISPATCHES * _UNIFORM_BYTES or self._work >= _BATCH_WORK:
                self._submit()

    def _pipeline(self, source: str, function: str, writable: tuple[bool, ...]) -> Pipeline:
        """`writable` has an entry per storage binding."""
        self._check_process()
        kinds = [{"type": "storage" if it else "read-only-storage"} for it in writable]
        entries = [
            {"binding": number, "visibility": "COMPUTE", "buffer": kind}
            for number, kind in enumerate([*kinds, {"type": "uniform", "has_dynamic_offset": True}])
        ]
        layout = self._device.create_bind_group_layout(entries=entries)
        module = self._device.create_shader_module(code=source)
        compiled = self._device.create_compute_pipeline(
            layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
            compute={"module": module, "entry_point": function},
        )
        return Pipeline(compiled, layout)

    @functools.cached_property
    def _readback(self) -> Buffer:
        return self._create(_TRANSFER_BYTES, _READBACK)

    @functools.cached_property
    def _marker(self) -> Buffer:
        return self._create(4, _STORAGE)

    def _create(self, size: int, usage: str) -> Buffer:
        import wgpu

        self._check_process()
        try:
            return self._device.create_buffer(size=size, usage=usage)
        except wgpu.GPUOutOfMemoryError:
            raise MemoryError(f"{self.info['device']} has no room for {size} more bytes") from None

    def _trim(self) -> None:
        while self._released:
            self._idle.append(self._released.popleft())
        total = sum(buffer.size for buffer in self._idle)
        while total > _IDLE_BYTES or len(self._idle) > _BATCH_DISPATCHES:
            total -= self._idle.pop(0).size
            self._groups = {}  # they would keep the buffer alive

    def _group(self, pipeline: Pipeline, buffers: tuple[Buffer, ...]) -> Any:
        resources = [*buffers, {"buffer": self._uniforms, "size": _UNIFORM_BYTES}]
        entries = [{"binding": number, "resource": it} for number, it in enumerate(resources)]
        if len(self._groups) >= _MAX_BIND_GROUPS:
            self._groups = {}
        group = self._device.create_bind_group(layout=pipeline.layout, entries=entries)
        self._groups[(pipeline.layout, *buffers)] = group
        return group

    def _commands(self) -> Any:
        """The open batch, outside any compute pass."""
        self._check_process()
        if self._pass:
            self._pass.end()
        self._pass, self._encoder = None, self._encoder or self._device.create_command_encoder()
        return self._encoder

    def _submit(self) -> None:
        self._check_process()
        if self._encoder:
            commands, words = self._commands(), self._words
            self._encoder, self._words, self._work = None, bytearray(), 0
            if words:
                self._device.queue.write_buffer(self._uniforms, 0, words)
            self._device.queue.submit([commands.finish()])

    def _check_process(self) -> None:
        if self._process != os.getpid():
            raise RuntimeError(
                "a Vulkan device does not survive fork; start workers with the 'spawn' method"
            )
