"""The real launcher and native entry against a mock HIP, and what a machine without it is told."""

import json
import os
from dataclasses import replace

import pytest
import rocm_code
import rocm_hip
import torch
import tvm_ffi
from rocm_calls import heads
from rocm_hip import Hip, RocmArray, installed

import tvm_rope
from tvm_rope import Frequencies, cli, compiler
from tvm_rope.compiler import compile_kernel, rocm_linking
from tvm_rope.compiler import rocm as rocm_compiler
from tvm_rope.runtime import rocm
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.rocm import Rocm


@pytest.fixture
def hip():
    with installed(Hip("gfx942", "gfx1100")) as mock:
        yield mock


def rotate(ops, offset=0):
    return ops.rope(*heads(), Frequencies(128), offset, inplace=True)


@pytest.fixture(scope="module")
def plan():
    """The plan of `rotate`."""
    with installed(Hip("gfx942")), pytest.MonkeyPatch.context() as patched:
        plans = []
        patched.setattr(Rocm, "bind", lambda self, kernel, plan, *rest: plans.append(plan))
        rotate(tvm_rope.build("rocm"))
    return plans[0]


def bind(plan, index):
    launcher, device = rocm.launcher(), ("cuda", index)

    def find(spec):
        return cached_kernel(spec, "rocm", launcher.arch(device))

    return launcher.bind(find(plan.spec), plan, ["q", "k"], device, find)


@pytest.mark.parametrize("current", [0, 1])
@pytest.mark.parametrize("index", [0, 1])
def test_launches_on_the_arrays_device_and_stream(hip, plan, index, current):
    hip.device = current
    run = bind(plan, index)
    assert hip.device == current
    for stream in (0, 0x7F12_3456_7800):
        hip.current_streams = {index: stream, 1 - index: 0xBAD}
        q, k = RocmArray(index), RocmArray(index)
        assert run(0, q, k) == 0
        launched = hip.launched.pop()
        assert (launched.device, launched.stream, hip.device) == (index, stream, current)
        assert int.from_bytes(launched.arguments["k"], "little") == k.values.ctypes.data
        assert launched.function.metadata[".wavefront_size"] == (64, 32)[index]
    assert [device for device, _ in hip.memory.values()] == [index]


def test_first_call_during_graph_capture(hip):
    hip.capturing = True
    rotate(tvm_rope.build("rocm"))
    assert len(hip.launched) == 1
    assert (hip.capture_mode, hip.streams) == (rocm_hip.CAPTURE_GLOBAL, {})


def test_code_and_constants_are_loaded_once(hip):
    for offset in (3, -5):
        rotate(tvm_rope.build("rocm"), offset)
    offsets = [int.from_bytes(it.arguments["offset"], "little", signed=True) for it in hip.launched]
    assert offsets == [3, -5]
    assert len(hip.modules[1:]) == len(hip.functions[1:]) == len(hip.memory) == 1


@pytest.mark.parametrize(
    ("function", "status", "message"),
    [
        ("hipModuleLaunchKernel", rocm_hip.LAUNCH_FAILURE, r"unspecified launch failure \(719\)"),
        ("hipMalloc", rocm_hip.OUT_OF_MEMORY, r"hipMalloc: .* out of memory \(2\)"),
        ("hipModuleLoadData", 12345, r"hipModuleLoadData: .* unknown error \(12345\)"),
    ],
)
def test_a_failure_is_reported_and_leaves_no_trace(hip, function, status, message):
    ops = tvm_rope.build("rocm")
    hip.device, hip.failing = 1, {function: status}
    with pytest.raises(RuntimeError, match=message):
        rotate(ops)
    assert (hip.device, hip.capture_mode, hip.launched) == (1, rocm_hip.CAPTURE_GLOBAL, [])
    hip.failing = {}
    rotate(ops)
    assert len(hip.launched) == 1


@pytest.mark.parametrize("function", ["hipGetDevice", "hipSetDevice"])
def test_nothing_is_launched_on_the_wrong_device(hip, plan, function):
    run = bind(plan, 1)
    hip.failing = {function: rocm_hip.INVALID_DEVICE}
    assert run(0, RocmArray(1), RocmArray(1)) == rocm_hip.INVALID_DEVICE
    assert not hip.launched


def test_a_grid_beyond_32_bits_of_threads_is_refused(hip, plan):
    with pytest.raises(ValueError, match=r"thread blocks; the limit is 536870911$"):
        bind(replace(plan, scalars={**plan.scalars, "tokens": 2**29}), 0)


def test_device_description(hip):
    launcher = rocm.launcher()
    assert launcher.device_name(("cuda", 1)) == "Mock gfx1100"
    assert launcher.arch(("cuda", 0)) == launcher.arch(("cuda", 0), "gfx942:xnack-") == "gfx942"
    with pytest.raises(ValueError, match="asks for gfx90a, but this GPU is gfx942"):
        rotate(tvm_rope.build({"kind": "rocm", "mcpu": "gfx90a"}))


def test_attention_is_refused(hip):
    q, table = torch.zeros(1, 2, 16, 64).half(), torch.zeros(2, 32, 64).half()
    ops = tvm_rope.build("rocm")
    with pytest.raises(ValueError, match=r"no kernel for the rocm target.*disentangled_scores"):
        ops.disentangled_attention(q, q, q, table, table, scale=0.1, max_distance=None)
    assert not hip.launched


@pytest.mark.skipif(bool(torch.version.hip), reason="this is a ROCm build of PyTorch")
def test_without_rocm_pytorch():
    with pytest.raises(RuntimeError, match="install a ROCm build of PyTorch"):
        tvm_rope.build("rocm")


@pytest.mark.parametrize("failing", [{}, {"hipInit": rocm_hip.INVALID_DEVICE}])
def test_without_a_gpu(hip, failing):
    hip.archs, hip.failing = (), failing
    with pytest.raises(RuntimeError, match=r"install amdgpu.*invalid device ordinal"):
        tvm_rope.build("rocm")


def test_without_a_linker(plan, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("ROCM_PATH", os.devnull)
    monkeypatch.setattr(rocm_linking, "_COMGR_NAMES", ("libamd_comgr.so.0",))
    with pytest.raises(RuntimeError, match=r"^compiling for rocm needs a linker: install lld"):
        compile_kernel(plan.spec, "rocm", "gfx942")


@pytest.mark.parametrize("arch", ["gfx942", "gfx1100"])
def test_comgr_links_like_lld(plan, arch, monkeypatch):
    rocm_code.require(rocm_linking.find_lld(), "lld")
    rocm_code.require(rocm_linking.find_comgr(), "comgr")
    by_lld = compile_kernel(plan.spec, "rocm", arch)
    monkeypatch.setattr(rocm_linking, "find_lld", lambda: None)
    by_comgr = compile_kernel(plan.spec, "rocm", arch)
    assert rocm_code.read(by_comgr.code) == rocm_code.read(by_lld.code)


@pytest.mark.parametrize("linker", ["lld", "comgr"])
def test_a_failed_link_is_reported(linker):
    found = rocm_code.require(getattr(rocm_linking, f"find_{linker}")(), linker)
    with pytest.raises(RuntimeError, match=f"{linker}.* could not link a kernel"):
        getattr(rocm_linking, f"link_with_{linker}")(b"no object file", found)


@pytest.mark.parametrize("arch", ["sm_90", "gfx803", "gfx999", "MI300X"])
def test_unknown_architecture(plan, arch):
    with pytest.raises(ValueError, match=f"arch is '{arch}'; expected .*gfx942"):
        compile_kernel(plan.spec, "rocm", arch)


def test_compiling_leaves_the_host_program_alone(plan, capfd, monkeypatch):
    generate, name = rocm_compiler.generate_device_code, "tvm_callback_rocm_link"

    def generate_beside_others(*arguments):
        os.write(2, b"from another thread\n")
        return generate(*arguments)

    monkeypatch.setattr(rocm_compiler, "generate_device_code", generate_beside_others)
    with rocm_compiler._callback(name, lambda _: "the host's"):
        compile_kernel(plan.spec, "rocm", "gfx90a")
        assert tvm_ffi.get_global_func(name)(b"") == "the host's"
    assert capfd.readouterr().err == "from another thread\n"


def test_export_without_a_gpu_then_load(tmp_path, monkeypatch):
    config = {"model_type": "llama", "hidden_size": 4096, "dtype": "bfloat16"}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8, "rope_theta": 10000.0}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)
    command = "export --target rocm --arch gfx942 --config config.json --out bundle --quiet"
    assert cli.main(command.split()) == 0

    monkeypatch.setenv("TVM_ROPE_CACHE", str(tmp_path / "empty"))
    monkeypatch.delattr(compiler, "compile_kernel")
    with installed(Hip("gfx942")) as hip:
        rotate(tvm_rope.load("bundle"))
        assert len(hip.launched) == 1
    with installed(Hip("gfx90a")), pytest.raises(RuntimeError, match="--arch gfx90a"):
        tvm_rope.load("bundle")


def test_too_much_shared_memory_is_refused(plan, monkeypatch):
    small = replace(rocm_compiler.describe("gfx942"), shared_bytes=256)
    monkeypatch.setattr(rocm_compiler, "describe", lambda arch: small)
    knobs = {"vector_bytes": 16, "heads_per_thread": 1, "threads": 128, "share_angles": 1}
    knobs["position_first"] = 1
    with pytest.raises(ValueError, match=r"needs \d+ bytes of shared memory; the limit is 256"):
        compile_kernel(plan.spec, "rocm", "gfx942", {0: knobs})
