"""Turns an AMD object file into a code object that HIP can load, with lld or with ROCm's comgr."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress
from ctypes import byref, c_char_p, c_size_t, c_uint64
from importlib.util import find_spec
from pathlib import Path
from typing import Any

_LLD_NAMES = (*(f"ld.lld-{version}" for version in range(30, 14, -1)), "ld.lld")
_COMGR_NAMES = ("libamd_comgr.so.3", "libamd_comgr.so.2", "libamd_comgr.so")
# From amd_comgr.h, whose actions were renumbered in version 3.
_RELOCATABLE, _EXECUTABLE = 7, 8
_LINK_ACTIONS = {2: 9, 3: 7}
# It only selects comgr's toolchain: the result is for the processor that the object file names.
_ANY_PROCESSOR = b"amdgcn-amd-amdhsa--gfx900"


def link(relocatable: bytes) -> bytes:
    if lld := find_lld():
        return link_with_lld(relocatable, lld)
    if comgr := find_comgr():
        return link_with_comgr(relocatable, comgr)
    raise RuntimeError(
        "compiling for rocm needs a linker: install lld 15 or later, "
        "or a ROCm build of PyTorch, which includes comgr"
    )


def _rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


def find_lld() -> str | None:
    candidates = (_rocm_folder() / "llvm" / "bin" / "ld.lld", *_LLD_NAMES)
    return next(filter(None, (shutil.which(str(name)) for name in candidates)), None)


def find_comgr() -> ctypes.CDLL | None:
    """A bare name comes first, since it also finds the copy that HIP has loaded."""
    torch = find_spec("torch")
    packages = [Path(torch.origin).parent] if torch and torch.origin else []
    for folder in ("", *(str(root / "lib") for root in (*packages, _rocm_folder()))):
        for name in _COMGR_NAMES:
            with suppress(OSError):
                return ctypes.CDLL(os.path.join(folder, name))
    return None


def link_with_lld(relocatable: bytes, lld: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "kernel.o"), Path(folder, "kernel.hsaco")
        source.write_bytes(relocatable)
        command = [lld, "-shared", "--no-undefined", str(source), "-o", str(result)]
        linked = subprocess.run(command, capture_output=True, text=True, check=False)
        if linked.returncode:
            raise RuntimeError(
                f"{lld} could not link a kernel; it must be version 15 or later "
                f"({linked.stderr.strip()})"
            )
        return result.read_bytes()


def link_with_comgr(relocatable: bytes, comgr: ctypes.CDLL) -> bytes:
    major, minor = c_size_t(), c_size_t()
    comgr.amd_comgr_get_version(byref(major), byref(minor))
    version = f"comgr {major.value}.{minor.value}"
    if major.value not in _LINK_ACTIONS:
        raise RuntimeError(
            f"compiling for rocm cannot link with {version}: install lld 15 or later"
        )

    def call(name: str, *arguments: Any) -> None:
        if status := comgr[f"amd_comgr_{name}"](*arguments):
            raise RuntimeError(
                f"{version} could not link a kernel ({name} returned {status}); "
                "AMD_COMGR_REDIRECT_LOGS=stderr shows why"
            )

    with ExitStack() as owned:

        def create(name: str, release: str, *arguments: Any) -> c_uint64:
            handle = c_uint64()
            call(name, *arguments, byref(handle))
            owned.callback(call, release, handle)
            return handle

        source = create("create_data", "release_data", _RELOCATABLE)
        call("set_data", source, c_size_t(len(relocatable)), relocatable)
        call("set_data_name", source, b"kernel.o")
        inputs, outputs = (create("create_data_set", "destroy_data_set") for _ in range(2))
        call("data_set_add", inputs, source)
        action = create("create_action_info", "destroy_action_info")
        call("action_info_set_isa_name", action, _ANY_PROCESSOR)
        call("action_info_set_option_list", action, byref(c_char_p(b"-Wl,-z,defs")), c_size_t(1))
        call("do_action", _LINK_ACTIONS[major.value], action, inputs, outputs)
        result = create("action_data_get_data", "release_data", outputs, _EXECUTABLE, c_size_t(0))
        size = c_size_t()
        call("get_data", result, byref(size), None)
        code = ctypes.create_string_buffer(size.value)
        call("get_data", result, byref(size), code)
        return code.raw
