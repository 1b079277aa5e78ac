"""Maps definitions onto hardware. A schedule knows blocks by name and restates no formula.

Each target's module describes its `Hardware`. Each operator has one rule per hardware family,
`gpu/<operator>.py` and `cpu/<operator>.py`, with three functions:

- `defaults(spec, hardware)`: the hand-chosen knobs, per regime of input size;
- `choices(spec, hardware)`: the values that the tuner may try for each knob;
- `lower(spec, hardware, knobs)`: the operator's definition, scheduled.
"""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

from ..spec import Spec
from ..te.builder import Machine


@dataclass(frozen=True)
class Hardware:
    target: str
    arch: str
    family: str
    machine: Machine
    vector_bytes: int
    max_lanes: int = 64
    warp_size: int = 1
    max_threads: int = 1
    shared_bytes: int = 0


def hardware_of(target: str, arch: str) -> Hardware:
    hardware: Hardware = import_module(f"{__name__}.{target}").describe(arch)
    return hardware


def rule_for(spec: Spec, hardware: Hardware) -> ModuleType:
    return import_module(f"{__name__}.{hardware.family}.{spec.operator}")


def largest_divisor(number: int, limit: int) -> int:
    return max(factor for factor in range(1, max(limit, 1) + 1) if number % factor == 0)
