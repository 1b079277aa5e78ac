"""NVIDIA code: TVM's CUDA source, compiled to a cubin by NVRTC."""

import math
import os
import struct
from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target

from ..spec.kernel import Launch
from ..te.ptx import instruction
from .entry import Driver
from .lowering import generate_device_code, lower_for_gpu

DRIVER = Driver(2, "cuLaunchKernel", "cuCtxGetCurrent", "cuCtxSetCurrent")
_SOURCE_ONLY = "TVM_COMPILE_FORCE_FALLBACK"
_INSTALL = "compiling for cuda needs NVRTC and the CUDA headers: install tvm_rope's cuda extra"


def generate(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[bytes, list[list[Launch]]]:
    source, launches = cuda_source(functions, aliases, arch)
    return _compile(source, arch), launches


def cuda_source(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[str, list[list[Launch]]]:
    target = Target({"kind": "cuda", "arch": arch})
    module, launches = lower_for_gpu(functions, aliases, target)
    module = tvm_ffi.structural_map(module, (tirx.FloatImm, _as_bits))
    if any("merge_branches" in function.attrs for function in functions.values()):
        module = tvm_ffi.structural_map(module, (tirx.BufferStore, _in_one_instruction))
    # TVM would compile with fast-math, which flushes denormals and loosens division.
    before, os.environ[_SOURCE_ONLY] = os.environ.get(_SOURCE_ONLY, "0"), "1"
    try:
        return generate_device_code(module, target).inspect_source(), launches
    finally:
        os.environ[_SOURCE_ONLY] = before


def _as_bits(number: tirx.FloatImm) -> Any:
    """TVM prints a float64 with 15 decimal places, which turns a small one into zero."""
    if str(number.ty) != "float64" or not math.isfinite(number.value):
        return number
    (bits,) = struct.unpack("<q", struct.pack("<d", number.value))
    exact = float(f"{number.value:.15f}") == number.value
    return number if exact else tirx.reinterpret("float64", tirx.const(bits, "int64"))


def _in_one_instruction(store: tirx.BufferStore) -> tirx.Stmt:
    """NVRTC breaks up vectors that are assigned in branches, which can treble a kernel's time."""
    index, dtype = store.indices[0], tvm.DataType(str(store.value.ty))
    count = dtype.bits * dtype.lanes // 32
    dense = isinstance(index, tirx.Ramp) and getattr(index.stride, "value", None) == 1
    if store.buffer.scope() != "global" or not dense or count not in (2, 4):
        return store
    words = tirx.Var("words", f"uint32x{count}")
    write = instruction(
        f"st.global.v{count}.b32",
        tirx.address_of(store.buffer[index.base]),
        *(tirx.Shuffle([words], [it]) for it in range(count)),
    )
    value = tirx.reinterpret(words.ty, store.value)
    return tirx.SeqStmt([tirx.Bind(words, value), tirx.Evaluate(write)])


def _compile(source: str, arch: str) -> bytes:
    arch = "sm_90a" if arch == "sm_90" else arch  # Hopper's own instructions; there is no other 9.x
    try:
        from cuda import pathfinder
        from cuda.bindings import nvrtc

        pathfinder.load_nvidia_dynamic_lib("nvrtc")
    except (ImportError, RuntimeError) as error:
        raise RuntimeError(_INSTALL) from error
    headers = [pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl")]
    if None in headers:
        raise RuntimeError(_INSTALL)

    def checked(status: Any, *results: Any) -> Any:
        if status:
            raise RuntimeError(f"NVRTC failed with {status.name}")
        return results[0] if results else None

    program = checked(*nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, None, None))
    try:
        options = [f"--gpu-architecture={arch}".encode(), *(f"-I{it}".encode() for it in headers)]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(checked(*nvrtc.nvrtcGetProgramLogSize(program)))
            checked(*nvrtc.nvrtcGetProgramLog(program, log))
            raise RuntimeError(f"NVRTC could not compile for {arch}: {log[:-1].decode()}")
        cubin = bytearray(checked(*nvrtc.nvrtcGetCUBINSize(program)))
        checked(*nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
