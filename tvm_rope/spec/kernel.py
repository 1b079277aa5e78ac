"""A compiled kernel as plain data: what the compiler hands to the runtime, and what is stored."""

import hashlib
import json
import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from . import Knobs

Formula = Any
"""A number, the name of a scalar, or `[operation, left, right]`."""

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    # Sizes are never negative, so truncating and flooring agree.
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": min,
    "Max": max,
}
POINTER = "pointer"
_DIGEST_BYTES = 32


def evaluate(formula: Formula, scalars: Mapping[str, Any]) -> Any:
    if isinstance(formula, list):
        name, left, right = formula
        return OPERATIONS[name](evaluate(left, scalars), evaluate(right, scalars))
    return scalars[formula] if isinstance(formula, str) else formula


@dataclass(frozen=True)
class Launch:
    """One function of the code. On a CPU it has no grid."""

    function: str
    arguments: list[tuple[str, Formula]]
    """In order: a scalar's type and value, or `POINTER` and an array's name."""
    extents: dict[str, Formula]
    """By TVM's tags, such as "blockIdx.x" and "tirx.use_dyn_shared_memory"."""


@dataclass(frozen=True)
class Regime:
    least_work: int
    knobs: Knobs
    launches: list[Launch]


@dataclass(frozen=True)
class Kernel:
    code: bytes
    regimes: list[Regime]
    """In order of `least_work`, from 0."""

    def regime_for(self, work: int) -> Regime:
        return next(regime for regime in reversed(self.regimes) if regime.least_work <= work)

    def to_bytes(self) -> bytes:
        """A SHA-256 digest of the rest, one line of JSON, then the code."""
        body = json.dumps([asdict(regime) for regime in self.regimes]).encode() + b"\n" + self.code
        return hashlib.sha256(body).digest() + body

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Kernel":
        digest, body = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if hashlib.sha256(body).digest() != digest:
            raise ValueError("the kernel's checksum does not match its contents")
        description, _, code = body.partition(b"\n")
        regimes = [
            Regime(each["least_work"], each["knobs"], [Launch(**it) for it in each["launches"]])
            for each in json.loads(description)
        ]
        return cls(code, regimes)
