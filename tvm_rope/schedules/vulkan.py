"""GPUs through Vulkan, within the limits that desktop and recent mobile adapters share."""

from ..spec.vulkan import Variant
from ..te.builder import Machine
from . import Hardware


def describe(arch: str) -> Hardware:
    variant = Variant.parse(arch)
    return Hardware(
        "vulkan",
        variant.arch,
        family="gpu",
        # 64-bit integers are emulated, and nothing inside one binding needs them as an index.
        machine=Machine(index="int64" if variant.pages else "int32"),
        vector_bytes=16,
        max_lanes=16,
        warp_size=32,
        max_threads=256,
        shared_bytes=(48 if variant.arch == "nvidia" else 32) * 1024,
    )
