"""AMD GPUs, through the HIP runtime that PyTorch has loaded: only that one knows its streams."""

import ctypes
import functools
import os
from collections.abc import Mapping
from pathlib import Path

from ..spec.plan import Device
from .arrays import torch
from .gpu import Gpu

_SPELLED_DIFFERENTLY = {
    # HIP's contexts are deprecated, and popping one leaves its device current.
    "CtxGetCurrent": "GetDevice",
    "CtxSetCurrent": "SetDevice",
    "GetErrorString": "DrvGetErrorString",
    "MemAlloc_v2": "Malloc",
    "StreamCreate": "StreamCreateWithFlags",
}
_MAX_THREADS_PER_AXIS = 2**32 - 1


class Rocm(Gpu):
    def symbol(self, name: str) -> str:
        return "hip" + _SPELLED_DIFFERENTLY.get(name, name).removesuffix("_v2")

    def context(self, index: int) -> int:
        return index

    def max_blocks(self, header: Mapping[str, int]) -> dict[str, int]:
        # HIP counts a grid in threads, and does not check the count while it captures a graph.
        most = super().max_blocks(header)
        fitting = _MAX_THREADS_PER_AXIS // header["threadIdx.x"]
        return most | {"blockIdx.x": min(most["blockIdx.x"], fitting)}

    def arch(self, device: Device, wanted: str | None = None) -> str:
        # HIP has the name only in a structure whose layout changes between releases. Our code
        # runs with any setting of the features that follow it, as in "gfx942:sramecc+:xnack-".
        arch: str = torch.cuda.get_device_properties(device[1]).gcnArchName.partition(":")[0]
        if wanted is not None and wanted.partition(":")[0] != arch:
            raise ValueError(f"the target asks for {wanted}, but this GPU is {arch}")
        return arch


def _loaded_hip() -> ctypes.CDLL:
    """The process's global symbols, where the native entry will also look, with HIP among them."""
    everything = ctypes.CDLL(None)
    if not hasattr(everything, "hipInit"):
        paths = (line.split(maxsplit=5)[-1] for line in _mappings())
        path = next((it for it in paths if Path(it).name.startswith("libamdhip64")), None)
        if path is None:
            raise OSError("libamdhip64 is not loaded")
        ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_GLOBAL)
    return everything


def _mappings() -> list[str]:
    return os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()


@functools.cache
def launcher() -> Rocm:
    if not (torch and torch.version.hip):
        raise RuntimeError(
            "the rocm target needs an AMD GPU and the HIP runtime: "
            "install a ROCm build of PyTorch, which includes it"
        )
    try:
        hip = Rocm(_loaded_hip())
        hip.handle(0)  # hipInit may succeed without any device
    except (OSError, RuntimeError) as error:
        raise RuntimeError(
            "the rocm target needs an AMD GPU and its driver: "
            f"install amdgpu, and allow access to /dev/kfd and /dev/dri ({error})"
        ) from None
    return hip
