"""Reads AMD code objects with LLVM's own tools, which know nothing of how they were made."""

import functools
import os
import re
import shutil
import subprocess
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import pytest
import yaml

_ACCESS = re.compile(r"(?:global|flat|buffer|scratch)_(load|store)_(\w+)")
_BITS = {"byte": 8, "short": 16, "dwordx2": 64, "dwordx3": 96, "dwordx4": 128, "dword": 32}


def require(found, what):
    """Skips for want of a tool, except in CI, which installs them all."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


def llvm_tool(name):
    names = [f"/opt/rocm/llvm/bin/{name}", *(f"{name}-{version}" for version in range(30, 17, -1))]
    return require(next(filter(None, map(shutil.which, names)), None), f"{name} 18 or later")


class Function(NamedTuple):
    metadata: dict
    instructions: list[str]

    def widths(self, direction):
        """The size in bits of each instruction that loads from, or stores to, global memory."""
        accesses = filter(None, map(_ACCESS.match, self.instructions))
        return [_bits(access[2]) for access in accesses if access[1] == direction]


class CodeObject(NamedTuple):
    arch: str
    version: int
    functions: dict[str, Function]


def _bits(suffix):
    for word, bits in _BITS.items():  # as gfx9 spells them
        if word in suffix:
            return bits
    return int(re.findall(r"\d+", suffix)[-1])


@functools.cache
def read(code):
    with NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        notes, listing = (
            subprocess.check_output([llvm_tool(tool), *options, file.name], text=True)
            for tool, *options in (("llvm-readelf", "-h", "--notes"), ("llvm-objdump", "-d"))
        )
    assert re.search(r"Type: +DYN", notes), "HIP loads only linked code"
    metadata = yaml.load(re.search(r"---.*\n\.\.\.", notes, re.DOTALL)[0], yaml.CSafeLoader)
    bodies = dict(re.findall(r"<(\w+)>:\n((?:\t.*\n)+)", listing))
    functions = {
        each[".name"]: Function(each, re.findall(r"\t(.*?) *//", bodies[each[".name"]]))
        for each in metadata["amdhsa.kernels"]
    }
    version = int(re.search(r"ABI Version: +(\d+)", notes)[1]) + 2
    return CodeObject(re.search(r"Flags:.*(gfx\w+)", notes)[1], version, functions)
