"""Fixtures that run a test on every target that works here, and skip the others."""

import os

import pytest
import torch
from backends import Backend
from hypothesis import HealthCheck, settings

from tvm_rope.runtime.launcher import TARGETS

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--targets",
        help="comma-separated targets to test; one that does not work then fails, not skips",
    )


def pytest_configure(config):
    os.environ.setdefault("TVM_ROPE_CACHE", str(config.rootpath / ".pytest_cache" / "kernels"))
    os.environ["TVM_ROPE_LOGS"] = str(config.rootpath / ".pytest_cache" / "logs")


def pytest_generate_tests(metafunc):
    chosen = metafunc.config.getoption("targets")
    targets = chosen.split(",") if chosen else TARGETS
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", targets, indirect=True, scope="session")
    if "torch_device" in metafunc.fixturenames:
        devices = {"llvm": "cpu", "cuda": "cuda", "rocm": "cuda"}
        wanted = dict.fromkeys(devices[target] for target in targets if target in devices)
        metafunc.parametrize("torch_device", wanted, indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    on_gpu = item.get_closest_marker("gpu") or parameters.get("torch_device") == "cuda"
    if torch.version.hip and on_gpu and item.path.name.startswith("test_attention"):
        pytest.skip("rocm has no fused attention")


@pytest.fixture(scope="session")
def backend(request):
    try:
        return Backend(request.param)
    except RuntimeError as error:
        if request.config.getoption("targets"):
            raise
        pytest.skip(str(error))


@pytest.fixture
def torch_device(request):
    missing = request.param == "cuda" and not torch.cuda.is_available()
    if missing and not request.config.getoption("targets"):
        pytest.skip("PyTorch sees no GPU")
    return request.param
