"""AMD code: TVM's rocm code generator, which needs nothing of ROCm but a linker."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target, codegen

from ..schedules.rocm import describe
from ..spec.kernel import Launch
from .entry import Driver
from .lowering import collect, generate_device_code, lower_for_gpu
from .rocm_linking import link

DRIVER = Driver(10, "hipModuleLaunchKernel", "hipGetDevice", "hipSetDevice")  # 10 is kDLROCM

# Linked in place of ROCm's device libraries, for two things that TIR cannot say. TVM's barrier
# has no fences, so it lets a wavefront read shared memory that another is still writing. And
# version 5 of the code object format loads on more releases of ROCm than LLVM's default does.
_BARRIER = """
define linkonce_odr void @sync_{scope}() convergent nounwind {{
  fence syncscope("{fence}") release
  call void @llvm.amdgcn.{barrier}.barrier()
  fence syncscope("{fence}") acquire
  ret void
}}
declare void @llvm.amdgcn.{barrier}.barrier()
"""
_PRELUDE = (
    _BARRIER.format(scope="shared", fence="workgroup", barrier="s")
    + _BARRIER.format(scope="warp", fence="wavefront", barrier="wave")
    + '!llvm.module.flags = !{!0}\n!0 = !{i32 1, !"amdhsa_code_object_version", i32 500}\n'
)
_SHARED_ALIGNMENT = 16
_NO_RUNTIME_WARNINGS = (b"Unable to detect ROCm version", b"threads for AMD codegen")


def generate(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[bytes, list[list[Launch]]]:
    relocatable, launches = object_file(functions, aliases, arch)
    return link(relocatable), launches


def object_file(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[bytes, list[list[Launch]]]:
    with _without_warnings():
        target = _target(arch)
    # TVM's code generator takes a second view of reused scratch for an address in global memory.
    unshared = {name: it.with_attr("separate_scratch", True) for name, it in functions.items()}
    module, launches = lower_for_gpu(unshared, aliases, target)
    for kernel in module.functions.values():
        _check_scratch(kernel, describe(arch).shared_bytes)
    module = tvm.IRModule({name: _fenced(kernel) for name, kernel in module.functions.items()})
    emitted = []

    def keep(relocatable: bytes) -> bytes:
        emitted.append(bytes(relocatable))
        return relocatable

    with (
        tempfile.NamedTemporaryFile("w", suffix=".ll") as prelude,
        _callback("tvm_callback_rocm_bitcode_path", lambda: [prelude.name]),
        _callback("tvm_callback_rocm_link", keep),
        _without_warnings(),
    ):
        print(_PRELUDE, file=prelude, flush=True)
        generate_device_code(module, target)
    return emitted[0], launches


def _target(arch: str) -> Target:
    # LLVM would carry on without a processor, and then abort the process.
    known = codegen.llvm_get_cpu_archlist(Target({"kind": "llvm", "mtriple": "amdgcn-amd-amdhsa"}))
    if arch not in known:
        raise ValueError(
            f"arch is {arch!r}; expected an AMD GPU that TVM's LLVM knows, like gfx942"
        )
    return Target({"kind": "rocm", "mcpu": arch, "thread_warp_size": describe(arch).warp_size})


def _check_scratch(kernel: tirx.PrimFunc, shared_bytes: int) -> None:
    """Refuses what would compile to wrong addresses, or make LLVM end the process."""
    if any(view.buffer.scope() != "global" for view in collect(kernel.body, tirx.DeclBuffer)):
        raise ValueError("the schedule declares a view of its scratch, which rocm cannot address")
    buffers = [allocation.buffer for allocation in collect(kernel.body, tirx.AllocBuffer)]
    sizes = [
        int(buffer.shape[0]) * tvm.DataType(str(buffer.dtype)).itemsize
        for buffer in buffers
        if buffer.scope() == "shared"
    ]
    if (needed := sum(size + -size % _SHARED_ALIGNMENT for size in sizes)) > shared_bytes:
        raise ValueError(
            f"the schedule needs {needed} bytes of shared memory; the limit is {shared_bytes}"
        )


def _fenced(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    def replace(statement: tirx.Evaluate) -> tirx.Stmt:
        call = statement.value
        if isinstance(call, tvm.ir.Call) and call.op.name == "tirx.tvm_storage_sync":
            return tirx.Evaluate(tirx.call_extern("void", f"sync_{call.args[0].value}"))
        return statement

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.Evaluate, replace)))


@contextmanager
def _callback(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """The host program may compile with TVM too, so it gets its own callback back."""
    before = tvm_ffi.get_global_func(name, allow_missing=True)
    tvm_ffi.register_global_func(name, function, override=True)
    try:
        yield
    finally:
        tvm_ffi.remove_global_func(name)
        if before is not None:
            tvm_ffi.register_global_func(name, before)


@contextmanager
def _without_warnings() -> Iterator[None]:
    """TVM's C++ reports the lack of its own ROCm runtime for each kernel. All else is passed on."""
    stderr = os.dup(2)
    read, write = os.pipe()

    def forward() -> None:
        with open(read, "rb") as lines, open(stderr, "wb", buffering=0) as real:
            for line in lines:
                if not any(warning in line for warning in _NO_RUNTIME_WARNINGS):
                    real.write(line)

    forwarder = threading.Thread(target=forward, daemon=True)
    forwarder.start()
    os.dup2(write, 2)
    os.close(write)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        forwarder.join(timeout=1)  # a process that another thread started may hold the pipe
