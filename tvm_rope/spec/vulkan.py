"""What the vulkan compiler and launcher agree on: variants of a kernel, and its shaders."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import NamedTuple

from .kernel import Formula

ARCHS = ("generic", "nvidia")
"""Any adapter runs "generic"; "nvidia" also relies on hardware that rounds float16 to even."""
MISSING_DTYPES = ("float64",)


class Variant(NamedTuple):
    """An architecture, and how arrays that exceed one binding are spread over several."""

    arch: str
    page_bytes: int = 0
    pages: tuple[tuple[str, int], ...] = ()
    """The arrays with more than one page, and the bindings that each has."""

    def __str__(self) -> str:
        counts = (f"{name}={count}" for name, count in self.pages)
        return ":".join([self.arch, str(self.page_bytes), *counts]) if self.pages else self.arch

    @classmethod
    def parse(cls, text: str) -> "Variant":
        arch, *paging = text.split(":")
        if arch not in ARCHS:
            raise ValueError(f"the vulkan architecture is {arch!r}; expected one of {ARCHS}")
        pages = [entry.split("=") for entry in paging[1:]]
        return cls(arch, int(paging[0]) if paging else 0, tuple((a, int(n)) for a, n in pages))


@dataclass(frozen=True)
class ShaderArray:
    """An array as the kernel indexes it, which is how a host array has to be laid out for it."""

    shape: list[Formula]
    itemsize: int
    lanes: int
    contiguous: bool
    read: bool
    written: bool


@dataclass(frozen=True)
class Shader:
    """One WGSL entry point.

    It binds each page of each of `arrays`, then uniform words: the launch's scalars, the byte at
    which each array starts (64 bits wide in a variant with pages), and the last workgroup's number.
    """

    source: str
    arch: str
    arrays: dict[str, ShaderArray]
    shared_bytes: int


def shaders_to_bytes(shaders: Mapping[str, Shader]) -> bytes:
    return json.dumps({name: asdict(shader) for name, shader in shaders.items()}).encode()


def shaders_from_bytes(code: bytes) -> dict[str, Shader]:
    shaders = {}
    for function, fields in json.loads(code).items():
        arrays = {name: ShaderArray(**array) for name, array in fields["arrays"].items()}
        shaders[function] = Shader(**fields | {"arrays": arrays})
    return shaders
