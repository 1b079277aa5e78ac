"""The arrays that kernels run on, PyTorch's and NumPy's, and how others are borrowed."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import tvm_ffi

from ..spec.plan import CPU, Array, ArrayInfo

torch: Any = import_module("torch") if find_spec("torch") else None
Tensor: Any = torch.Tensor if torch else type("NoTensor", (), {})
Parameter: Any = torch.nn.Parameter if torch else Tensor
MAX_ALIGNMENT = 16
_DLPACK_CPU = 1
_DLPACK_GPU = 10 if torch and torch.version.hip else 2


class Resident(ABC):
    """An array in memory that only its launcher can reach."""

    info: ArrayInfo
    address: int
    """Stands for an address: arrays that share memory are as far apart here as they are there."""

    @abstractmethod
    def new_empty(self, info: ArrayInfo) -> "Resident": ...

    @abstractmethod
    def new_copy(self, values: np.ndarray) -> "Resident": ...


def export_numpy(array: np.ndarray) -> tvm_ffi.Tensor:
    if array.dtype.kind == "V":  # DLPack does not know the types of ml_dtypes, but only bits pass
        array = array.view(f"u{array.itemsize}")
    # Only versioned DLPack can describe a read-only array.
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


def dlpack_words(info: ArrayInfo) -> tuple[int, int]:
    """A DLTensor's second and third eight bytes: its device, then its rank and dtype."""
    device_type = _DLPACK_CPU if info.device == CPU else _DLPACK_GPU
    dtype = tvm_ffi.dtype(info.dtype)
    element = dtype.type_code | dtype.bits << 8 | dtype.lanes << 16
    return device_type | info.device[1] << 32, len(info.shape) | element << 32


def describe(label: str, array: Array, address: int, alignment: int) -> ArrayInfo:
    """`alignment` is the most that the target can make use of."""
    if isinstance(array, Resident):
        return array.info
    if isinstance(array, Tensor):
        device = array.device
        shape, strides, dtype = (
            tuple(array.shape),
            array.stride(),
            str(array.dtype)[len("torch.") :],
        )
        place, writable = (device.type, device.index or 0), True
        if array.is_neg():
            raise ValueError(f"{label} is a lazily negated view; call resolve_neg() on it")
    else:
        shape, dtype, place = array.shape, _dtype_name(array.dtype), CPU
        strides = tuple(stride // array.itemsize for stride in array.strides)
        writable = array.flags.writeable
    if address % array.itemsize:
        raise ValueError(f"{label} starts at an address that is not a multiple of its element size")
    address |= alignment
    return ArrayInfo(shape, strides, dtype, place, address & -address, writable)


@functools.lru_cache(maxsize=64)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return str(dtype)


def allocator(info: ArrayInfo, like: Array) -> Callable[[Array], Array]:
    """A function that allocates `info` in the framework, and on the device, of its argument."""
    shape, strides = info.shape, info.strides
    if isinstance(like, Resident):
        return lambda beside: beside.new_empty(info)
    if isinstance(like, Tensor):
        # Inductor's allocators take a third of the time, but know only the current device.
        dtype, quick = getattr(torch, info.dtype), torch._C._dynamo.guards
        on_cpu, on_gpu = quick._empty_strided_cpu, quick._empty_strided_cuda
        if info.device == CPU:
            return lambda _: on_cpu(shape, strides, dtype)
        kind, index = info.device
        current = torch._C._cuda_getDevice if kind == "cuda" else lambda: None
        return lambda beside: (
            on_gpu(shape, strides, dtype)
            if current() == index
            else beside.new_empty_strided(shape, strides, dtype=dtype)
        )
    dtype, byte_strides = np.dtype(info.dtype), [stride * info.itemsize for stride in strides]
    return lambda _: np.ndarray(shape, dtype, strides=byte_strides if info.size else None)


def borrow(label: str, array: Array) -> Array:
    """The same memory as a plain tensor or NumPy array."""
    if isinstance(array, Tensor | Resident):
        return array
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if not hasattr(array, "__dlpack__"):
        raise TypeError(
            f"{label} is a {type(array).__name__}; expected a PyTorch tensor, a NumPy array "
            "or another array with __dlpack__"
        )
    if array.__dlpack_device__()[0] != _DLPACK_CPU:
        if not torch:
            raise TypeError(f"{label} is on a GPU; install PyTorch, which manages its memory here")
        return torch.from_dlpack(array)
    # NumPy keeps an array read-only, but takes no bfloat16.
    is_bfloat16 = "bfloat16" in str(getattr(array, "dtype", ""))
    return (torch if is_bfloat16 and torch else np).from_dlpack(array)


def hand_back(array: Array, like: Array) -> Array:
    """`array` in the framework of `like`, whose stream then waits for it."""
    if isinstance(like, Tensor | np.ndarray | Resident):
        return array
    if hasattr(like, "__array_namespace__"):
        return like.__array_namespace__().from_dlpack(array)
    package = sys.modules[type(like).__module__.partition(".")[0]]
    return package.from_dlpack(array) if hasattr(package, "from_dlpack") else array


def place_beside(array: np.ndarray, like: Array | None) -> Array:
    """A copy or view of `array` in the framework, and on the device, of `like`."""
    if like is None:
        return array
    beside = borrow("like", like)
    if isinstance(beside, Resident):
        return beside.new_copy(array)
    placed = torch.from_numpy(array).to(beside.device) if isinstance(beside, Tensor) else array
    return hand_back(placed, like)


if torch:
    _is_compiling = torch.compiler.is_dynamo_compiling
    _dispatch_modes = torch._C._len_torch_dispatch_stack
    _is_transforming = torch._C._are_functorch_transforms_active
    _is_tracing = torch._C._is_tracing
    _forward_ad = torch.autograd.forward_ad

    _any_requires_grad = torch._C._any_requires_grad
    _is_grad_enabled = torch.is_grad_enabled

    def torch_is_watching() -> Any:
        """Whether a compiler, a transform or a mode has to see each operator that runs."""
        return (
            _is_compiling()
            or _dispatch_modes()
            or _is_transforming()
            or _is_tracing()
            or _forward_ad._current_level >= 0
        )

    def torch_must_see(arrays: tuple[Array, ...]) -> Any:
        if torch_is_watching():
            return any(isinstance(array, Tensor) for array in arrays)
        return _is_grad_enabled() and _any_requires_grad(*arrays)

else:

    def torch_must_see(arrays: tuple[Array, ...]) -> Any:
        return False
