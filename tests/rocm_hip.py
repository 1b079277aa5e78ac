"""A mock of libamdhip64 with two devices, which records launches and runs nothing.

Signatures are those of hip_runtime_api.h, and the refusals those of HIP's source (ROCm/clr). Like
HIP, it finds each kernel argument's size in the code object's metadata.
"""

import ctypes
import functools
import math
import os
import struct
import subprocess
import tempfile
import traceback
from contextlib import contextmanager
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p, py_object
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import rocm_code
import torch

from tvm_rope.runtime import rocm

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONFIGURATION, INVALID_DEVICE = 1, 2, 9, 101
NO_BINARY_FOR_GPU, NOT_FOUND, LAUNCH_FAILURE, CAPTURE_UNSUPPORTED, UNKNOWN = 209, 500, 719, 900, 999
CAPTURE_GLOBAL, CAPTURE_RELAXED, NON_BLOCKING = 0, 2, 1
_MESSAGES = {
    OUT_OF_MEMORY: b"out of memory",
    INVALID_DEVICE: b"invalid device ordinal",
    LAUNCH_FAILURE: b"unspecified launch failure",
}
_HANDLE = POINTER(c_void_p)
_SIGNATURES = {}


def _exported(*parameters):
    def note(function):
        _SIGNATURES[function.__name__] = ctypes.CFUNCTYPE(c_int, *parameters)
        return function

    return note


class Launched(NamedTuple):
    function: rocm_code.Function
    device: int
    stream: int
    grid: tuple[int, ...]
    block: tuple[int, ...]
    arguments: dict[str, bytes]


class Hip:
    current = None
    """The instance that the library's functions call."""

    def __init__(self, *archs):
        self.archs, self.device = archs, 0
        self.capturing, self.capture_mode = False, CAPTURE_GLOBAL
        self.failing = {}
        """A status to return instead, by function name."""
        self.modules, self.functions, self.streams, self.memory = [None], [None], {}, {}
        self.launched = []
        self.current_streams = {}
        """PyTorch's, by device."""

    def properties(self, index):
        return SimpleNamespace(gcnArchName=f"{self.archs[index]}:sramecc+:xnack-")

    def _breaks_capture(self):
        return self.capturing and self.capture_mode != CAPTURE_RELAXED

    @_exported(c_uint)
    def hipInit(self, flags):
        return INVALID_VALUE if flags else 0

    @_exported(c_int, POINTER(c_char_p))
    def hipDrvGetErrorString(self, status, text):
        text[0] = _MESSAGES.get(status, b"unknown error")

    @_exported(POINTER(c_int), c_int)
    def hipDeviceGet(self, device, ordinal):
        device[0] = ordinal
        return 0 if 0 <= ordinal < len(self.archs) else INVALID_DEVICE

    @_exported(c_void_p, c_int, c_int)
    def hipDeviceGetName(self, name, length, device):
        text = f"Mock {self.archs[device]}\0".encode()
        ctypes.memmove(name, text, min(len(text), length))

    @_exported(POINTER(c_int))
    def hipGetDevice(self, device):
        device[0] = self.device

    @_exported(c_int)
    def hipSetDevice(self, device):
        if not 0 <= device < len(self.archs):
            return INVALID_DEVICE
        self.device = device

    @_exported(POINTER(c_int))
    def hipThreadExchangeStreamCaptureMode(self, mode):
        mode[0], self.capture_mode = self.capture_mode, mode[0]

    @_exported(_HANDLE, c_size_t)
    def hipMalloc(self, address, size):
        if self._breaks_capture():
            return CAPTURE_UNSUPPORTED
        block = ctypes.create_string_buffer(size)
        address[0] = ctypes.addressof(block)
        self.memory[address[0]] = self.device, block

    @_exported(_HANDLE, c_uint)
    def hipStreamCreateWithFlags(self, stream, flags):
        if self.capturing and flags != NON_BLOCKING:
            return CAPTURE_UNSUPPORTED
        stream[0] = max(self.streams, default=2**40) + 1
        self.streams[stream[0]] = []

    @_exported(c_void_p, c_void_p, c_size_t, c_void_p)
    def hipMemcpyHtoDAsync(self, destination, source, size, stream):
        self.streams[stream].append((destination, ctypes.string_at(source, size)))

    @_exported(c_void_p)
    def hipStreamSynchronize(self, stream):
        if self._breaks_capture():
            return CAPTURE_UNSUPPORTED
        for destination, data in self.streams[stream]:
            self.memory[destination][1].raw = data

    @_exported(c_void_p)
    def hipStreamDestroy(self, stream):
        del self.streams[stream]

    @_exported(_HANDLE, c_void_p)
    def hipModuleLoadData(self, module, image):
        # No size is passed: an ELF file ends with its section headers.
        start, size, count = struct.unpack("<40xQ10xHH", ctypes.string_at(image, 62))
        code = ctypes.string_at(image, start + size * count)
        if rocm_code.read(code).arch != self.archs[self.device]:
            return NO_BINARY_FOR_GPU
        module[0] = len(self.modules)
        self.modules.append((self.device, code))

    @_exported(_HANDLE, c_void_p, c_char_p)
    def hipModuleGetFunction(self, function, module, name):
        device, code = self.modules[module]
        if not (found := rocm_code.read(code).functions.get(name.decode())):
            return NOT_FOUND
        function[0] = len(self.functions)
        self.functions.append((device, found))

    @_exported(c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE)
    def hipModuleLaunchKernel(self, handle, *rest):
        (device, function), grid, block = self.functions[handle], rest[:3], rest[3:6]
        shared_bytes, stream, parameters, extra = rest[6:]
        shared_bytes += function.metadata[".group_segment_fixed_size"]
        if extra or 0 in grid + block or shared_bytes > 65536:
            return INVALID_VALUE
        if device != self.device:
            return INVALID_DEVICE
        if grid[0] * block[0] >= 2**32:
            return INVALID_CONFIGURATION
        if math.prod(block) > function.metadata[".max_flat_workgroup_size"]:
            return LAUNCH_FAILURE
        arguments = {
            each[".name"]: ctypes.string_at(parameters[index], each[".size"])
            for index, each in enumerate(function.metadata[".args"])
        }
        self.launched.append(Launched(function, device, stream or 0, grid, block, arguments))


def _python_api(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


_new_capsule = _python_api("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
_capsule_pointer = _python_api("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
_set_destructor = _python_api("PyCapsule_SetDestructor", c_int, py_object, c_void_p)
_TABLE_NAME = b"dlpack_exchange_api"
_DLPACK_ROCM, _DEVICE_FIELD = 10, 40  # the byte at which a versioned tensor has its device


class RocmArray:
    """Presents itself as ROCm PyTorch's tensors do: as kDLROCM, through DLPack's exchange table."""

    def __init__(self, index):
        self.values, self.index = np.zeros(8), index

    @ctypes.CFUNCTYPE(c_int, py_object, _HANDLE)
    def _export(self, managed):
        capsule = self.values.__dlpack__(max_version=(1, 0))
        managed[0] = _capsule_pointer(capsule, b"dltensor_versioned")
        _set_destructor(capsule, None)  # the consumer owns it now
        (c_int * 2).from_address(managed[0] + _DEVICE_FIELD)[:] = _DLPACK_ROCM, self.index
        return 0

    @staticmethod
    @ctypes.CFUNCTYPE(c_int, c_int, c_int, _HANDLE)
    def _current_stream(_device_type, index, stream):
        stream[0] = Hip.current.current_streams.get(index, 0)
        return 0

    _table = (c_void_p * 7)(1 | 3 << 32)  # version 1.3
    _table[3], _table[6] = (ctypes.cast(it, c_void_p) for it in (_export, _current_stream.__func__))
    __dlpack_c_exchange_api__ = _new_capsule(_table, _TABLE_NAME, None)


def _dispatch(name, *arguments):
    try:
        return Hip.current.failing.get(name) or getattr(Hip.current, name)(*arguments) or 0
    except BaseException:  # it could not pass through the caller's machine code
        traceback.print_exc()
        return UNKNOWN


@functools.cache
def _library():
    """Its symbols are the addresses of Python callbacks. It is loaded with local visibility."""
    callbacks = {name: of(functools.partial(_dispatch, name)) for name, of in _SIGNATURES.items()}
    symbols = [
        f"-Wl,--defsym={name}={ctypes.cast(callback, c_void_p).value}"
        for name, callback in callbacks.items()
    ]
    folder = tempfile.TemporaryDirectory()
    path = os.path.join(folder.name, "libamdhip64.so.7")
    empty = ["-x", "assembler", os.devnull, "-Wl,-z,noexecstack"]
    subprocess.run(["cc", "-shared", "-o", path, *empty, *symbols], check=True)
    return ctypes.CDLL(path), callbacks, folder


@contextmanager
def installed(hip):
    """Makes `hip` the HIP that PyTorch has loaded, and lets CPU tensors stand for its tensors."""
    if torch.version.hip:
        pytest.skip("the real HIP is loaded")
    rocm_code.llvm_tool("llvm-objdump")
    _library()
    rocm_torch = SimpleNamespace(
        version=SimpleNamespace(hip="7.0"),
        cuda=SimpleNamespace(get_device_properties=hip.properties),
    )
    with (
        patch.object(Hip, "current", hip),
        patch.object(rocm, "torch", rocm_torch),
        patch.object(rocm, "launcher", functools.cache(rocm.launcher.__wrapped__)),
        patch.object(rocm.Rocm, "device_types", ("cpu",)),
    ):
        yield hip
