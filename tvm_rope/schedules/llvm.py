"""CPUs: the x86-64 levels, and any other name that LLVM knows."""

from tvm.target import Target, codegen

from ..te.builder import Machine
from . import Hardware

_WITH_BFLOAT16 = "x86-64-v4-bf16"
# The level that rules see for a CPU with this feature, and its vector width.
_LEVELS = {"avx512bw": ("x86-64-v4", 64), "avx2": ("x86-64-v3", 32)}


def tvm_target(arch: str) -> Target:
    if arch == _WITH_BFLOAT16:
        return Target({"kind": "llvm", "mcpu": "x86-64-v4", "mattr": ["+avx512bf16"]})
    if arch != "generic" and arch not in codegen.llvm_get_cpu_archlist(Target("llvm")):
        raise ValueError(f"mcpu is {arch!r}, which LLVM does not know; try one like 'x86-64-v3'")
    return Target({"kind": "llvm", "mcpu": arch})


def has_feature(arch: str, feature: str) -> bool:
    return bool(codegen.target_has_features(feature, tvm_target(arch)))


def describe(arch: str) -> Hardware:
    levels = (level for feature, level in _LEVELS.items() if has_feature(arch, feature))
    level, vector_bytes = next(levels, (arch, 16))
    # TVM's own bfloat16 rounding turns some NaNs into numbers, so it is held as bits.
    return Hardware("llvm", level, "cpu", Machine(), vector_bytes)
