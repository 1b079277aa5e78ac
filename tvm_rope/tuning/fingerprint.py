"""Identifies what was measured by its scheduled TIR, so only changes of substance count."""

import hashlib

import tvm_ffi

from ..schedules import hardware_of, rule_for
from ..spec import Regimes, Spec


def fingerprint(spec: Spec, target: str, arch: str, regimes: Regimes) -> str:
    hardware = hardware_of(target, arch)
    rule = rule_for(spec, hardware)
    functions = (rule.lower(spec, hardware, knobs) for _, knobs in sorted(regimes.items()))
    hashes = [tvm_ffi.structural_hash(function) for function in functions]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:16]


def matches(recorded: str, spec: Spec, target: str, arch: str, regimes: Regimes) -> bool:
    try:
        return fingerprint(spec, target, arch, regimes) == recorded
    except Exception:  # a rule may fail in any way on the knobs of another release
        return False
