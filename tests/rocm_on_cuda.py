"""A pytest plugin that gives cuda kernels the schedules of an AMD GPU, so that those run for real.

python -m pytest -p tests.rocm_on_cuda --schedules gfx942 --targets cuda
"""

from dataclasses import replace
from unittest.mock import patch

import pytest

from tvm_rope import compiler
from tvm_rope.runtime import cache
from tvm_rope.schedules import hardware_of

_borrowed = []


def pytest_addoption(parser):
    parser.addoption("--schedules", default="gfx942", help="the AMD GPU whose schedules cuda uses")


@pytest.fixture(scope="session", autouse=True)
def _amd_schedules(request, tmp_path_factory):
    amd = hardware_of("rocm", request.config.getoption("schedules"))
    folder = tmp_path_factory.mktemp("amd_schedules")  # these must never pass for cuda's kernels
    compile_kernel = compiler.compile_kernel

    def compile_like_amd(spec, target, arch, regimes=None):
        if target != "cuda" or spec.operator in ("attention", "entry"):
            return compile_kernel(spec, target, arch, regimes)
        _borrowed.append(spec)
        # Which number types exist is a matter of the code generator, not of the schedule.
        hardware = replace(amd, machine=hardware_of(target, arch).machine)
        with patch.object(compiler, "hardware_of", return_value=hardware):
            return compile_kernel(spec, target, arch)  # any `regimes` were tuned for NVIDIA

    with (
        patch.object(compiler, "compile_kernel", compile_like_amd),
        patch.object(cache, "cache_folder", return_value=folder),
    ):
        yield


def pytest_terminal_summary(terminalreporter, config):
    schedules = config.getoption("schedules")
    terminalreporter.write_line(f"{len(_borrowed)} cuda kernels had the schedules of {schedules}")
