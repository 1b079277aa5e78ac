"""The kernel cache, and life among other processes and threads."""

import errno
import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_rope
import tvm_rope.compiler
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact
from tvm_rope.runtime import cache
from tvm_rope.spec.kernel import Kernel

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None"
ROTATE = """
import sys, numpy as np, tvm_rope
def rotate(tokens=1):
    x = np.tile(np.float32([1, 0]), (tokens, 1, 1))
    y = tvm_rope.rope(x, None, tvm_rope.Frequencies(2), 1)[0]
    assert abs(y[-1, 0, 0] - np.cos(tokens)) < 1e-6
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TVM_ROPE_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def start(script, prelude=WITHOUT_TORCH):
    command = [sys.executable, "-c", "\n".join([prelude, ROTATE, textwrap.dedent(script)])]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def output(process):
    text = process.communicate(timeout=200)[0]
    assert process.returncode == 0
    return text.strip()


def rotate(_=None):
    x, frequencies = np.ones((3, 1, 2), np.float32), tvm_rope.Frequencies(2)
    assert_rounded(tvm_rope.build("llvm").rope(x, None, frequencies)[0], exact(x, frequencies))


@pytest.fixture
def compiles(monkeypatch):
    specs, real = [], tvm_rope.compiler.compile_kernel
    monkeypatch.setattr(
        tvm_rope.compiler, "compile_kernel", lambda *it: specs.append(it[0]) or real(*it)
    )
    return specs


def test_eight_cold_processes_without_torch_compile_once_and_keep_their_hook(folder):
    script = "rotate(); print('tvm' in sys.modules, sys.excepthook is sys.__excepthook__)"
    answers = sorted(map(output, [start(script) for _ in range(8)]))
    assert answers == ["False True"] * 7 + ["True True"]
    (entry,) = folder.glob("*.kernel")
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)


def test_eight_cold_threads_compile_once(folder, compiles):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(rotate, range(8)))
    assert len(compiles) == 1


def test_a_compile_that_is_killed_leaves_no_trap(folder):
    script = """
        import os, signal
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        rotate()
    """
    assert start(script).wait() == -signal.SIGKILL
    assert not list(folder.glob("*.kernel"))
    rotate()


@pytest.mark.parametrize("damage", ["empty", "truncated", "flipped"])
def test_a_damaged_entry_is_a_miss(folder, compiles, damage):
    rotate()
    (entry,) = folder.glob("*.kernel")
    stored = entry.read_bytes()
    flipped = stored[:-99] + bytes([stored[-99] ^ 1]) + stored[-98:]
    entry.write_bytes({"empty": b"", "truncated": stored[:-100], "flipped": flipped}[damage])
    rotate()
    rotate()
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_made_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TVM_ROPE_CACHE", str(tmp_path / "file" / "kernels"))
    with pytest.warns(RuntimeWarning, match="TVM_ROPE_CACHE"):
        rotate()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_folder_costs_only_time(folder, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Kernel, "to_bytes", fail)
    with pytest.warns(RuntimeWarning, match=os.strerror(code)):
        rotate()
    assert not [path for path in folder.iterdir() if path.suffix != ".lock"]


def test_the_key_covers_the_cpu_the_sources_and_the_tools(folder, compiles, monkeypatch):
    rotate()
    for name in ("source_digest", "_tool_versions"):
        monkeypatch.setattr(cache, name, lambda *_: "another")
        rotate()
    cache.cached_kernel(compiles[0], "llvm", "generic")
    assert len(compiles) == len(list(folder.glob("*.kernel"))) == 4


def test_a_missing_c_compiler_is_named(folder, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(RuntimeError, match="install gcc or clang"):
        rotate()


def test_threads_follow_pytorch_and_a_forked_child_does_not_hang():
    script = """
        import os, signal
        def threads():
            return len(os.listdir("/proc/self/task"))
        torch.set_num_threads(1)
        rotate()
        before = threads()
        rotate(10**6)
        assert threads() == before
        torch.set_num_threads(3)
        torch.ones(10**7).neg_()
        before = threads()
        rotate(10**6)
        assert threads() == before
        if os.fork() == 0:
            signal.alarm(60)
            rotate(10**6)
            os._exit(0)
        print(os.wait()[1])
    """
    assert output(start(script, prelude="import torch")) == "0"


def test_the_command_line_without_torch():
    script = "from tvm_rope import demo, info; demo.run(); print(info.report())"
    text = output(start(script))
    assert "agrees with float64" in text and "memory limit" in text
    assert "llvm    works" in text and "cuda    missing: " in text
