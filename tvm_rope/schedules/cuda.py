"""NVIDIA GPUs."""

from ..te.builder import Machine
from . import Hardware


def describe(arch: str) -> Hardware:
    capability = int(arch.removeprefix("sm_").rstrip("af"))
    return Hardware(
        "cuda",
        arch,
        family="gpu",
        machine=Machine(native_bfloat16=capability >= 80),
        vector_bytes=16,
        max_lanes=16,
        warp_size=32,
        max_threads=1024,
        shared_bytes=48 * 1024,
    )
