"""All that a kernel is specialised on. Sizes, offsets and outer strides are not here."""

from dataclasses import dataclass
from typing import ClassVar

ITEMSIZE = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "float8_e4m3fn": 1,
    "uint16": 2,
    "int16": 2,
    "float16": 2,
    "bfloat16": 2,
    "int32": 4,
    "uint32": 4,
    "float32": 4,
    "int64": 8,
    "uint64": 8,
    "float64": 8,
}
FLOATS = ("float16", "bfloat16", "float32", "float64")
INDICES = ("int32", "int64")

Knobs = dict[str, int]
Regimes = dict[int, Knobs]
"""Schedule knobs by the least work (see `Plan.work`) that they serve. One key is 0."""


@dataclass(frozen=True)
class ArraySpec:
    """An array's element type and alignment class."""

    dtype: str
    lanes: int = 1
    """The address and every outer stride are multiples of this many elements."""
    contiguous: bool = True
    """Whether the last stride is 1; otherwise it is passed at run time."""


@dataclass(frozen=True)
class Spec:
    """One kernel. Its definition and schedules are the modules named after `operator`."""

    operator: ClassVar[str]

    @property
    def aliases(self) -> dict[str, str]:
        """Outputs that are the same array as an input: output name -> input name."""
        return {}


def stride_name(array: str, axis: int) -> str:
    """The scalar parameter that holds one stride of an array, in units of its lanes."""
    return f"{array}_stride{axis}"
