"""NVIDIA GPUs, through the driver alone: no CUDA runtime library has to match PyTorch's."""

import ctypes
import functools
import re
from ctypes import c_int, c_void_p

from ..spec.plan import Device
from .gpu import Gpu

_CAPABILITY_ATTRIBUTES = (75, 76)
_MAX_DYNAMIC_SHARED_ATTRIBUTE = 8
_DEFAULT_SHARED_BYTES = 48 << 10


class Cuda(Gpu):
    def arch(self, device: Device, wanted: str | None = None) -> str:
        major, minor = self._capability(device[1])
        if wanted is None:
            return f"sm_{major}{minor}"
        # A cubin runs on later minor versions of its own major version only.
        named = re.fullmatch(r"sm_(\d+)(\d)[af]?", wanted)
        if not named or int(named[1]) != major or int(named[2]) > minor:
            raise ValueError(f"the target asks for {wanted}, but this GPU is sm_{major}{minor}")
        return wanted

    @functools.cache  # noqa: B019 (there is one instance, and it lives as long as the process)
    def _capability(self, index: int) -> list[int]:
        return [
            self.result("DeviceGetAttribute", c_int, attribute, self.handle(index)).value
            for attribute in _CAPABILITY_ATTRIBUTES
        ]

    def allow_shared_bytes(self, function: c_void_p, size: int) -> None:
        if size > _DEFAULT_SHARED_BYTES:
            self.call("FuncSetAttribute", function, _MAX_DYNAMIC_SHARED_ATTRIBUTE, size)


@functools.cache
def launcher() -> Cuda:
    try:
        return Cuda(ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL))
    except (OSError, RuntimeError) as error:
        raise RuntimeError(
            f"the cuda target needs an NVIDIA GPU and its driver: install the driver ({error})"
        ) from None
