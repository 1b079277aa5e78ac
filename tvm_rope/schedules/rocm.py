"""AMD GPUs: Instinct (gfx9) with 64-wide wavefronts, Radeon (gfx10 and later) with 32-wide."""

import re

from ..te.builder import Machine
from . import Hardware


def describe(arch: str) -> Hardware:
    named = re.fullmatch(r"gfx(9|1\d)\d[\da-f]", arch)
    if not named:
        raise ValueError(f"arch is {arch!r}; expected gfx900 or later, such as gfx942 or gfx1100")
    return Hardware(
        "rocm",
        arch,
        family="gpu",
        machine=Machine(native_bfloat16=False),  # TVM's LLVM code generator has no such type
        vector_bytes=16,
        max_lanes=16,
        warp_size=64 if named[1] == "9" else 32,
        max_threads=256,  # TVM writes this bound into every kernel, and HIP enforces it
        shared_bytes=64 * 1024,
    )
