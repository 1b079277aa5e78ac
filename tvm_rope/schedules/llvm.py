"""CPUs."""

from ..te.builder import Machine
from . import Hardware

_VECTOR_BYTES = {"x86-64-v4": 64, "x86-64-v3": 32}


def describe(arch: str) -> Hardware:
    # TVM's own bfloat16 rounding turns some NaNs into numbers, so it is held as bits.
    return Hardware("llvm", arch, "cpu", Machine(), _VECTOR_BYTES.get(arch, 16))
