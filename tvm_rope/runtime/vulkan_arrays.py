"""Arrays that stay on a Vulkan device."""

import itertools
import math
import numbers
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and float8)
import numpy as np
from numpy.lib.array_utils import byte_bounds

from ..spec import ITEMSIZE
from ..spec.plan import Array, ArrayInfo
from ..spec.vulkan import MISSING_DTYPES
from .arrays import MAX_ALIGNMENT, Resident, Tensor, borrow, torch
from .vulkan_device import Buffer, Device

PLACE = ("vulkan", 0)
_DLPACK_CPU, _DLPACK_VULKAN = (1, 0), (7, 0)
# Made-up addresses, above any real one. They are never read.
_ADDRESS_BITS, _FIRST_ADDRESS = 40, 1 << 62
_numbers = itertools.count()


def view_at(address: int, shape: Sequence[int], strides: Sequence[int], itemsize: int) -> Any:
    """The memory at `address` as unsigned integers; `strides` are in elements."""
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"<u{itemsize}",
        "shape": tuple(shape),
        "strides": tuple(stride * itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


class Storage:
    """Bytes on the device: one buffer if a kernel can bind it whole, else pages."""

    def __init__(self, device: Device, size: int) -> None:
        self.device = device
        self.pages: list[Buffer] = []
        # Not `__del__`: in a reference cycle, the buffers would be finalised along with this.
        weakref.finalize(self, device.release, self.pages).atexit = False
        self.page_bytes = device.page_bytes if size > device.binding_bytes else 1 << _ADDRESS_BITS
        for start in range(0, max(size, 1), self.page_bytes):
            self.pages.append(device.allocate(min(size - start, self.page_bytes)))

    def write(self, data: np.ndarray) -> "Storage":
        """Copies in bytes, from the start."""
        for number, page in enumerate(self.pages):
            self.device.write(page, data[number * self.page_bytes :][: self.page_bytes])
        return self

    def read(self, first: int, into: np.ndarray) -> None:
        while len(into):
            number, start = divmod(first, self.page_bytes)
            part = into[: self.page_bytes - start]
            self.device.read(self.pages[number], start, part)
            first, into = first + len(part), into[len(part) :]

    def window(self, start: int, low: int, high: int) -> tuple[list[Buffer], int]:
        """The pages that hold bytes `low` to `high`, and where byte `start` lies in them."""
        first, last = low // self.page_bytes, max(high - 1, low) // self.page_bytes
        return self.pages[first : last + 1] or self.pages[:1], start - first * self.page_bytes


class VulkanArray(Resident):
    """An array on the device. Indexing, `reshape` and `transpose` give views, as in NumPy."""

    def __init__(self, storage: Storage, base: int, start: int, info: ArrayInfo) -> None:
        """`base` stands for the storage's address, and the array begins `start` bytes later."""
        self._storage, self._base, self.address = storage, base, base + start
        aligned = start | MAX_ALIGNMENT
        self.info = ArrayInfo(*info[:3], PLACE, aligned & -aligned)
        if len(storage.pages) == 1:
            self.window = storage.pages, start
        else:
            self.window = storage.window(start, *self._bounds())

    @classmethod
    def empty(cls, device: Device, info: ArrayInfo) -> "VulkanArray":
        """`info` has no gaps."""
        base = _FIRST_ADDRESS + (next(_numbers) << _ADDRESS_BITS) % _FIRST_ADDRESS
        return cls(Storage(device, info.size * info.itemsize), base, 0, info)

    @classmethod
    def copy_of(cls, device: Device, values: Array) -> "VulkanArray":
        values = borrow("values", values)
        if isinstance(values, VulkanArray):
            values = values.numpy()
        dtype = str(values.dtype).removeprefix("torch.")
        if dtype not in ITEMSIZE or dtype in MISSING_DTYPES:
            expected = ", ".join(name for name in ITEMSIZE if name not in MISSING_DTYPES)
            raise TypeError(f"values has dtype {dtype}; the vulkan target has {expected}")
        shape = tuple(values.shape)
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if isinstance(values, Tensor):
            bits = getattr(torch, f"int{8 * ITEMSIZE[dtype]}")
            values = values.detach().cpu().resolve_neg().view(bits).numpy()
        array = cls.empty(device, ArrayInfo(shape, strides, dtype, PLACE))
        array._storage.write(np.ascontiguousarray(values).reshape(-1).view("u1"))
        return array

    def new_empty(self, info: ArrayInfo) -> "VulkanArray":
        return self.empty(self._storage.device, info)

    def new_copy(self, values: np.ndarray) -> "VulkanArray":
        return self.copy_of(self._storage.device, values)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self.info.dtype)

    def numpy(self) -> np.ndarray:
        """A copy on the host, once the calls so far have run."""
        if not self.info.size:
            return np.empty(self.shape, self.dtype)
        low, high = self._bounds()
        low -= low % MAX_ALIGNMENT
        data = np.empty(high - low, "u1")
        self._storage.read(low, data)
        strides = [stride * self.info.itemsize for stride in self.info.strides]
        view = np.ndarray(self.shape, self.dtype, data, self.address - self._base - low, strides)
        return np.asarray(view, order="C")

    def torch(self) -> Any:
        """The same as a CPU tensor."""
        bits = torch.from_numpy(self.numpy().view(f"i{self.info.itemsize}"))
        return bits.view(getattr(torch, self.info.dtype))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("an array on a Vulkan device reaches NumPy only as a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_VULKAN

    def __dlpack__(self, *, dl_device: Any = None, copy: bool | None = None, **options: Any) -> Any:
        if dl_device != _DLPACK_CPU or copy is False:
            raise BufferError("an array on a Vulkan device is exported only as a copy on the CPU")
        return self.numpy().__dlpack__(**options)

    def __getitem__(self, index: Any) -> "VulkanArray":
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            is_integer = isinstance(part, numbers.Integral) and not isinstance(part, bool)
            if not (is_integer or isinstance(part, slice) or part is None or part is ...):
                raise TypeError(
                    f"the index is a {type(part).__name__}; expected integers, slices, None or ..."
                )
        # With an ellipsis, even a single element comes back as a view.
        return self._view(lambda view: view[parts if ... in parts else (*parts, ...)])

    def reshape(self, *shape: Any) -> "VulkanArray":
        """Raises ValueError where NumPy would copy."""
        return self._view(lambda view: view.reshape(*shape, copy=False))

    def transpose(self, *axes: Any) -> "VulkanArray":
        return self._view(lambda view: view.transpose(*axes))

    def __len__(self) -> int:
        return len(self._phantom())

    def __repr__(self) -> str:
        return f"VulkanArray(shape={self.shape}, dtype={self.info.dtype})"

    def __reduce__(self) -> Any:
        raise TypeError("an array on a Vulkan device cannot be pickled or copied; use .numpy()")

    def _phantom(self) -> Any:
        return view_at(self.address, self.shape, self.info.strides, self.info.itemsize)

    def _bounds(self) -> tuple[int, int]:
        low, high = byte_bounds(self._phantom())
        return low - self._base, high - self._base

    def _view(self, change: Callable[[np.ndarray], np.ndarray]) -> "VulkanArray":
        """NumPy works out the strides, on memory that does not exist."""
        try:
            view = change(self._phantom())
        except (IndexError, TypeError, ValueError) as error:
            # A debugger that printed the frames' variables would read the phantom, and crash.
            raise error.with_traceback(None) from None
        strides = tuple(stride // view.itemsize for stride in view.strides)
        info = self.info._replace(shape=view.shape, strides=strides)
        start = view.__array_interface__["data"][0] - self._base
        return VulkanArray(self._storage, self._base, start, info)
