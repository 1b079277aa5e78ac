"""Runs tests that were written for tensors on arrays that stay on the Vulkan device."""

import pytest
import torch
from backends import Backend

from tvm_rope.ops import Ops, build
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor
from tvm_rope.runtime.vulkan import launcher
from tvm_rope.runtime.vulkan_arrays import VulkanArray


@pytest.fixture(scope="session", name="ops")
def vulkan_ops(request):
    """Like the `backend` fixture, it fails rather than skips if --targets names vulkan."""
    chosen = request.config.getoption("targets")
    if chosen and "vulkan" not in chosen.split(","):
        pytest.skip("--targets leaves out vulkan")
    try:
        return build("vulkan")
    except RuntimeError as error:
        if chosen:
            raise
        pytest.skip(str(error))


class _Mirroring(Executor):
    """Mirrors each tensor's whole storage on the device, so a stray write comes back with it."""

    def call(self, operator, options, arrays, offset=0, direct=False):
        wholes, views = {}, {}
        for name, tensor in arrays.items():
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in wholes:
                whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
                wholes[storage.data_ptr()] = whole, launcher().array(whole)
            mirror = wholes[storage.data_ptr()][1]
            info = mirror.info._replace(shape=tuple(tensor.shape), strides=tensor.stride())
            start = tensor.storage_offset() * tensor.itemsize
            views[name] = VulkanArray(mirror._storage, mirror.address, start, info)
        results = super().call(operator, options, views, offset, direct)
        for whole, mirror in wholes.values():
            whole.copy_(mirror.torch())
        given = {id(view): arrays[name] for name, view in views.items()} | {id(None): None}
        return tuple(given[id(it)] if id(it) in given else it.torch() for it in results)


def fresh_backend(resident):
    """A vulkan backend that remembers no plans, and so sees limits that a test has lowered."""
    backend = Backend("vulkan")
    backend.ops = Ops((_Mirroring if resident else Executor)("vulkan", cached_kernel))
    return backend
