"""Any GPU with a Vulkan driver. Host arrays are copied for each call; `array` makes one stay."""

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from ..spec.kernel import POINTER, Kernel, Launch, evaluate
from ..spec.plan import Array, Plan
from ..spec.plan import Device as Place
from ..spec.vulkan import MISSING_DTYPES, Shader, Variant, shaders_from_bytes
from .arrays import MAX_ALIGNMENT
from .launcher import Run
from .vulkan_arrays import PLACE, Storage, VulkanArray
from .vulkan_device import Buffer, Device, find_adapter
from .vulkan_host import Transfer

_NVIDIA = 0x10DE
_FORMATS = {"int32": "i", "int64": "q", "uint32": "I", "uint64": "Q", "float32": "f"}
_shaders = functools.lru_cache(maxsize=256)(shaders_from_bytes)

Windows = Mapping[str, tuple[list[Buffer], int]]
"""By array: the pages that hold it, and the byte in them at which it starts."""


class Vulkan:
    alignment = MAX_ALIGNMENT
    device_types: tuple[str, ...] = ("cpu", PLACE[0])
    missing_dtypes = MISSING_DTYPES

    def __init__(self, device: Device) -> None:
        self.device = device

    def arch(self, device: Place, wanted: str | None = None) -> str:
        best = "nvidia" if self.device.info["vendor_id"] == _NVIDIA else "generic"
        if wanted not in (None, "generic", best):
            expected = " or ".join(map(repr, dict.fromkeys((best, "generic"))))
            name = self.device_name(device)
            raise ValueError(f"the target asks for {wanted!r}, but {name} runs {expected}")
        return wanted or best

    def device_name(self, device: Place) -> str:
        return str(self.device.info["device"])

    def array(self, values: Array) -> VulkanArray:
        return VulkanArray.copy_of(self.device, values)

    def wait(self) -> None:
        """Returns once every call so far has run."""
        self.device.wait()

    def bind(
        self, kernel: Kernel, plan: Plan, names: Sequence[str], device: Place, find: Any
    ) -> Run:
        return _Call(self.device, kernel, plan, names, find)

    def error(self, status: int) -> Exception:
        return RuntimeError(f"a Vulkan kernel failed with status {status}")


class _Call:
    """Runs one plan. Its arrays are each always on the host, or always on the device."""

    def __init__(
        self, device: Device, kernel: Kernel, plan: Plan, names: Sequence[str], find: Any
    ) -> None:
        self._device, self._kernel, self._plan, self._find = device, kernel, plan, find
        shaders, launches = _shaders(kernel.code), kernel.regime_for(plan.work).launches
        used = [shaders[launch.function] for launch in launches]
        self._arch = used[0].arch
        self._arrays = {name: array for shader in used for name, array in shader.arrays.items()}
        self._written = {name for it in used for name, array in it.arrays.items() if array.written}
        # A result is written whole, unless it is also read.
        results = {*plan.fresh, *(name for name, source in plan.written.items() if source)}
        read = {name for it in used for name, array in it.arrays.items() if array.read}
        self._unread = results - read
        self._indices = [(name, names.index(name)) for name in self._arrays if name in names]
        self._constants = {
            name: VulkanArray.copy_of(device, values) for name, values in plan.constants.items()
        }
        self._transfers: dict[str, Transfer] = {}
        self._steps: dict[tuple[tuple[str, int], ...], list[_Step]] = {}

    def __call__(self, offset: int, *arrays: Any) -> int:
        windows = {name: constant.window for name, constant in self._constants.items()}
        copies = {}
        for name, index in self._indices:
            array = arrays[index]
            if type(array) is VulkanArray:
                windows[name] = array.window
            else:
                storage, _ = copies[name] = self._copy(name, array.data_ptr()), array.data_ptr()
                windows[name] = storage.pages, 0
        # Powers of two, so that a growing input seldom needs another kernel.
        paging = tuple(
            (name, 1 << (len(pages) - 1).bit_length())
            for name, (pages, _) in windows.items()
            if len(pages) > 1
        )
        for step in self._steps.get(paging) or self._prepare(paging, windows):
            step.run(offset, windows)
        for name, (storage, address) in copies.items():
            if name in self._written:
                self._transfers[name].download(storage, address)
        return 0

    def _copy(self, name: str, address: int) -> Storage:
        if name not in self._transfers:
            self._transfers[name] = Transfer(name, self._arrays[name], self._plan.scalars)
        transfer = self._transfers[name]
        if name in self._unread:
            return Storage(self._device, transfer.size)
        return transfer.upload(self._device, address)

    def _prepare(self, paging: tuple[tuple[str, int], ...], windows: Windows) -> list["_Step"]:
        device, plan, kernel = self._device, self._plan, self._kernel
        pages = dict(paging)
        if sum(pages.get(name, 1) for name in self._arrays) > device.max_bindings:
            pages = {name: len(windows[name][0]) for name in pages}
        if (count := sum(pages.get(name, 1) for name in self._arrays)) > device.max_bindings:
            raise ValueError(
                f"the arrays need {count} bindings of {device.page_bytes} bytes, but "
                f"{device.info['device']} has {device.max_bindings}; split the call"
            )
        if pages:
            variant = Variant(self._arch, device.page_bytes, tuple(pages.items()))
            kernel = self._find(plan.spec, str(variant))
        scalars = dict(plan.scalars)
        for transfer in self._transfers.values():
            scalars |= transfer.scalars
        shaders = _shaders(kernel.code)
        steps = [
            _Step(device, launch, shaders[launch.function], scalars, pages, plan.work)
            for launch in kernel.regime_for(plan.work).launches
        ]
        if pages == dict(paging):
            self._steps[paging] = steps
        return steps


class _Step:
    """One dispatch, with all that is the same from call to call."""

    def __init__(
        self,
        device: Device,
        launch: Launch,
        shader: Shader,
        scalars: Mapping[str, Any],
        pages: Mapping[str, int],
        work: int,
    ) -> None:
        if shader.shared_bytes > device.shared_bytes:
            raise RuntimeError(
                f"the kernel needs {shader.shared_bytes} bytes of workgroup memory, but "
                f"{device.info['device']} has {device.shared_bytes}"
            )
        self._device, self._work = device, work
        self._function, self._source = launch.function, shader.source
        self._pages = [(name, pages.get(name, 1)) for name in shader.arrays]
        self._writable = tuple(
            shader.arrays[name].written for name, count in self._pages for _ in range(count)
        )
        grid = [extent for tag, extent in launch.extents.items() if tag.startswith("blockIdx")]
        self._groups = math.prod(evaluate(extent, scalars) for extent in grid)
        # The words before the offset and after it; the offset comes with each call.
        self._parts = [b""]
        for dtype, value in launch.arguments:
            if value == "offset":
                self._parts.append(b"")
            elif dtype != POINTER:
                self._parts[-1] += _pack(dtype, evaluate(value, scalars))
        self._starts = struct.Struct(f"<{len(self._pages)}{'q' if pages else 'I'}")

    def run(self, offset: int, windows: Windows) -> None:
        buffers, starts = [], []
        for name, count in self._pages:
            pages, start = windows[name]
            buffers += pages if count == 1 else (pages * 2)[:count]
            starts.append(start)
        source, writable = self._source, self._writable
        if len(set(buffers)) < len(buffers) and _mixes_access(buffers, writable):
            source, writable = _all_writable(source), (True,) * len(writable)
        pipeline = self._device.pipeline(source, self._function, writable)
        words = struct.pack("<q", offset).join(self._parts) + self._starts.pack(*starts)
        self._device.dispatch(pipeline, tuple(buffers), words, self._groups, self._work)


def _mixes_access(buffers: Sequence[Buffer], writable: Sequence[bool]) -> bool:
    return len(set(zip(buffers, writable, strict=True))) > len(set(buffers))


@functools.lru_cache(maxsize=256)
def _all_writable(source: str) -> str:
    """wgpu binds a buffer twice, as views of fused QKV need, only with the same access."""
    return source.replace("var<storage, read>", "var<storage, read_write>")


def _pack(dtype: str, value: Any) -> bytes:
    try:
        return struct.pack(f"<{_FORMATS[dtype]}", value)
    except (OverflowError, struct.error):
        raise ValueError(
            f"{value} is too large for {dtype}, in which the kernel computes"
        ) from None


@functools.cache
def launcher() -> Vulkan:
    return Vulkan(Device(find_adapter()))
