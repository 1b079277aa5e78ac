"""Turns an LLVM module into a shared library."""

import os
import shlex
import subprocess
import tempfile
from pathlib import Path
from typing import Any


def link(module: Any) -> bytes:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        module.write_to_file(str(source))
        flags = ["-shared", "-s", "-Wl,-Bsymbolic", "-o", str(library), str(source), "-lm"]
        try:
            linked = subprocess.run(compiler + flags, capture_output=True, text=True, check=False)
        except FileNotFoundError:
            raise RuntimeError(
                f"linking a kernel needs a C compiler, and {compiler[0]!r} was not found: "
                "install gcc or clang, or name one in CC"
            ) from None
        if linked.returncode:
            raise RuntimeError(f"{compiler[0]} could not link a kernel: {linked.stderr.strip()}")
        return library.read_bytes()
