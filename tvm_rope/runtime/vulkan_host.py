"""Carries a host array to the device and back, without the gaps between its elements."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..spec import stride_name
from ..spec.kernel import evaluate
from ..spec.vulkan import ShaderArray
from .vulkan_arrays import Storage, view_at
from .vulkan_device import Device


class Transfer:
    """How one of a plan's arrays travels. `scalars` holds the strides of its copy."""

    def __init__(self, name: str, array: ShaderArray, scalars: Mapping[str, Any]) -> None:
        *outer, last = names = [stride_name(name, axis) for axis in range(len(array.shape))]
        units = [*[array.lanes] * len(outer), 1]
        self._itemsize = array.itemsize
        self._strides = [scalars[it] * array.lanes for it in outer]
        self._strides.append(1 if array.contiguous else scalars[last])
        # One element stands for all those along a broadcast axis.
        self._shape = [
            min(size, 1) if stride == 0 else size
            for size, stride in zip(
                [evaluate(it, scalars) for it in array.shape], self._strides, strict=True
            )
        ]
        moving = [axis for axis, stride in enumerate(self._strides) if stride]
        innermost = len(outer) if array.contiguous else None
        moving.sort(key=lambda axis: (axis != innermost, abs(self._strides[axis])))
        self._packed, step = [0] * len(names), 1
        for axis in moving:
            self._packed[axis] = step = -(-step // units[axis]) * units[axis]
            step *= self._shape[axis]
        self.size = step * array.itemsize if all(self._shape) else 0
        self.scalars = {
            it: stride // unit for it, stride, unit in zip(names, self._packed, units, strict=True)
        }
        self._in_place = all(
            size == 1 or given == packed
            for size, given, packed in zip(self._shape, self._strides, self._packed, strict=True)
        ) and self.size == array.itemsize * np.prod(self._shape)

    def upload(self, device: Device, address: int) -> Storage:
        storage = Storage(device, self.size)
        if self.size:
            data = self._bytes(address)
            if not self._in_place:
                np.copyto(*self._views(data, address))
            storage.write(data)
        return storage

    def download(self, storage: Storage, address: int) -> None:
        if self.size:
            data = self._bytes(address)
            storage.read(0, data)
            if not self._in_place:
                np.copyto(*reversed(self._views(data, address)))

    def _bytes(self, address: int) -> np.ndarray:
        if self._in_place:
            data: np.ndarray = view_at(address, [self.size], [1], 1)
            return data
        return np.empty(self.size, "u1")

    def _views(self, data: np.ndarray, address: int) -> tuple[np.ndarray, np.ndarray]:
        """The elements in `data`, and in the caller's array."""
        return (
            view_at(data.ctypes.data, self._shape, self._packed, self._itemsize),
            view_at(address, self._shape, self._strides, self._itemsize),
        )
