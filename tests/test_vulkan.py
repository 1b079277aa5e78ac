"""What only the vulkan target has: resident arrays, transfers, and the adapter's limits."""

import functools
import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from rope_cases import Case
from scores_reference import SCALE, assert_gradients, assert_scores, random_terms
from vulkan_resident import fresh_backend, vulkan_ops  # noqa: F401

import tvm_rope
from tvm_rope import Frequencies, KVCache, Table
from tvm_rope.ops import Ops
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor
from tvm_rope.runtime.vulkan import launcher
from tvm_rope.runtime.vulkan_device import ADAPTER_VARIABLE, find_adapter

pytestmark = pytest.mark.usefixtures("ops")
FREQUENCIES = Frequencies(16)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.int8, np.int64, np.bool_])
@pytest.mark.parametrize("shape", [(), (0, 3), (3,), (5, 7)])
def test_an_array_comes_back_as_it_went(ops, dtype, shape):
    values = np.asarray(normal(*shape) * 50).astype(dtype)
    array = ops.array(values)
    assert (array.shape, array.dtype) == (shape, dtype)
    assert np.asarray(array).dtype == dtype
    assert np.array_equal(np.asarray(array), values)


def test_an_array_copies_a_strided_tensor(ops):
    values = torch.randn(5, 6, requires_grad=True).bfloat16().T[1::2]
    assert torch.equal(ops.array(values).torch(), values)
    assert torch.equal(ops.array(ops.array(values)).torch(), values)


def test_dlpack_gives_only_a_copy_on_the_cpu(ops):
    array = ops.array(normal(3))
    assert np.array_equal(np.from_dlpack(array, device="cpu"), normal(3))
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(array)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1],
        lambda x: x[1, 2, -1],
        lambda x: x[:, ::-2, None, 1:],
        lambda x: x[..., 5:],
        lambda x: x[1:].reshape(-1, 5).transpose(1, 0)[3],
    ],
)
def test_views_agree_with_numpy(ops, view):
    values = normal(3, 4, 5, dtype=np.float16)
    assert np.array_equal(view(ops.array(values)).numpy(), view(values))


def test_what_is_not_a_view_is_refused(ops):
    array = ops.array(normal(3, 4))
    for index in ([0, 1], np.array([0]), True):
        with pytest.raises(TypeError, match="expected integers, slices"):
            array[index]
    with pytest.raises(IndexError, match="out of bounds"):
        array[3]
    with pytest.raises(ValueError, match="copy"):
        array.transpose().reshape(-1)


def test_float64_is_refused(ops):
    with pytest.raises(TypeError, match="values has dtype float64"):
        ops.array(np.zeros(3))
    with pytest.raises(TypeError, match=r"q has dtype float64.*vulkan"):
        ops.rope(np.zeros((2, 1, 16)), None, FREQUENCIES)


def test_fused_qkv_is_rotated_in_place_and_cached(ops):
    values = normal(5, 4 * 16, dtype=np.float16)
    qkv, cache = ops.array(values), ops.array(np.zeros((2, 8, 1, 16), np.float16))
    heads, before = qkv.reshape(5, 4, 16), values.reshape(5, 4, 16)
    slots = np.array([7, 0, 3, 1, 4])
    kv_cache = KVCache(cache[0], cache[1], heads[:, 3:], slots)
    table = FREQUENCIES.table(20, like=qkv)
    tvm_rope.rope(heads[:, :2], heads[:, 2:3], table, 9, inplace=True, kv_cache=kv_cache)

    after, stored = heads.numpy(), cache.numpy()
    assert_rounded(after[:, :3], rope(before[:, :3], FREQUENCIES, 9), scale=1.5)
    assert np.array_equal(after[:, 3], before[:, 3])
    assert np.array_equal(stored[:, slots, 0], after[:, 2:].transpose(1, 0, 2))
    assert not stored[:, [2, 5, 6]].any()


def test_overlapping_views_are_refused(ops):
    heads = ops.array(normal(5, 4, 16))
    with pytest.raises(ValueError, match="overlaps"):
        ops.rope(heads[:, :3], heads[:, 2:], FREQUENCIES, inplace=True)


def test_chained_calls_each_keep_their_own_offset_and_result(ops):
    """There are more calls than one submission holds, and their buffers are recycled meanwhile."""
    values = normal(1, 2, 16)
    array, kept = ops.array(values), []
    for offset in range(150):
        there, _ = ops.rope(array, None, FREQUENCIES, offset)
        kept.append(ops.rope(there, None, FREQUENCIES, 1)[0])
        ops.array(np.zeros_like(values))
    expected = rope(values.repeat(150, 0), FREQUENCIES, 1)
    assert_rounded(np.concatenate(kept), expected, scale=8.0)


def test_arrays_in_a_reference_cycle_leave_usable_buffers(ops):
    cycle = [ops.array(normal(77))]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert np.array_equal(ops.array(normal(77)), normal(77))


def test_threads_share_the_device(ops):
    def rotate(seed):
        values = normal(3, 2, 16, seed=seed)
        given = ops.array(values) if seed % 2 else values
        result = np.asarray(ops.rope(given, None, FREQUENCIES, seed)[0])
        assert_rounded(result, rope(values, FREQUENCIES, seed), scale=1.5)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(rotate, range(64)))


def test_positions_on_the_device_are_not_narrowed(ops):
    values, table = normal(4, 2, 16), FREQUENCIES.table(4)
    positions = ops.array(np.array([1, 2**32 + 1, -1, 4]))
    result, _ = ops.rope(values, None, table, positions)
    assert_rounded(result[:1], rope(values[:1], table, 1), scale=1.5)
    assert np.isnan(result[1:]).all()
    wrapped = Table(table.cos[:3], table.sin[:3], 16, "wrap")
    expected = rope(values, table, np.array([1, 2, 2, 1]))
    assert_rounded(ops.rope(values, None, wrapped, positions)[0], expected, scale=1.5)


@pytest.mark.parametrize("seed", range(6))
def test_random_resident_calls_spare_their_neighbours(seed):
    for call in range(4):
        Case(fresh_backend(resident=True), seed, call, hostile=call % 2 == 1).check()


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_narrow_stores_spare_the_rest_of_their_word(dtype):
    backend = fresh_backend(resident=True)
    buffer = torch.full((3, 37, 41), 7, dtype=dtype)
    c2c = (backend.randn(3, 37, 37) * 20).to(dtype)
    units = (1.0, None, None, 1.0) if dtype == torch.int8 else None
    backend.ops.disentangled_scores(
        c2c, None, None, scale=1.0, max_distance=None, int8_scales=units, out=buffer[..., 1:38]
    )
    assert torch.equal(buffer, torch.nn.functional.pad(c2c, (1, 3), value=7))


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(launcher().device, "binding_bytes", 4096)
    monkeypatch.setattr(launcher().device, "max_groups", 3)


@pytest.mark.usefixtures("small_limits")
@pytest.mark.parametrize("resident", [False, True])
class TestPastTheLimits:
    def test_rope_with_a_table_and_a_cache(self, resident):
        backend = fresh_backend(resident)
        qkv = backend.randn(41, 4, 16, dtype=torch.bfloat16)
        before, cache = qkv.clone(), torch.zeros(2, 200, 1, 16, dtype=torch.bfloat16)
        table = FREQUENCIES.table(200, like=qkv)
        positions, slots = torch.arange(41) * 4, 199 - torch.arange(41) * 4
        kv_cache = KVCache(*cache, qkv[:, 3:], slots)
        backend.ops.rope(qkv[:, :2], qkv[:, 2:3], table, positions, inplace=True, kv_cache=kv_cache)
        assert_rounded(qkv[:, :3], rope(before[:, :3], table, positions), scale=1.5)
        assert torch.equal(qkv[:, 3], before[:, 3])
        assert torch.equal(cache[:, slots, 0], qkv[:, 2:].transpose(0, 1))

    def test_scores(self, resident):
        backend = fresh_backend(resident)
        terms = random_terms(backend, (5,), 21, 4, torch.float16)
        result = backend.ops.disentangled_scores(*terms, scale=SCALE, max_distance=None)
        assert_scores(result, terms, None)

    def test_running_out_of_bindings_writes_nothing(self, resident, monkeypatch):
        monkeypatch.setattr(launcher().device, "max_bindings", 4)
        values = torch.ones(200, 2, 16)
        with pytest.raises(ValueError, match="need 8 bindings of 4096 bytes"):
            fresh_backend(resident).ops.rope(values, None, FREQUENCIES, inplace=True)
        assert (values == 1).all()


def test_an_array_just_past_lavapipes_real_binding_limit(ops):
    values = np.zeros((2**27 // 4096 + 3, 1, 1024), np.float32)
    values[:, :, :16] = rotated = normal(len(values), 1, 16)
    ops.rope(values, None, FREQUENCIES, inplace=True)
    array = ops.array(values)
    assert np.array_equal(array[-5:].numpy(), values[-5:])
    ops.rope(array, None, FREQUENCIES, inplace=True, adjoint=True)
    assert_rounded(values[:, :, :16], rope(rotated, FREQUENCIES, 0), scale=1.5)
    np.testing.assert_allclose(array[:, :, :16].numpy(), rotated, atol=2e-6)


@pytest.mark.gpu
def test_an_array_of_more_than_two_billion_elements(ops):
    values = np.zeros((2**21 + 3, 1, 1024), np.float16)
    values[::65536, :, :16] = normal(33, 1, 16)
    array = ops.array(values)
    ops.rope(array, None, FREQUENCIES, inplace=True)
    for token in range(0, len(values), 2**19):
        expected = rope(values[token : token + 1], FREQUENCIES, token)
        assert_rounded(array[token : token + 1].numpy(), expected, scale=1.5)


def test_scores_through_windows_in_workgroup_memory():
    """Not the default here, but it stores whole vectors and reads single elements of them."""
    knobs = {"rows": 32, "columns": 32, "threads": 64, "resident": 64, "far_tiles": 1, "windows": 1}
    ops = Ops(Executor("vulkan", functools.partial(cached_kernel, regimes={0: knobs})))
    terms = random_terms(fresh_backend(resident=False), (2,), 136, 16, torch.float16)
    assert_scores(ops.disentangled_scores(*terms, scale=SCALE, max_distance=None), terms, None)


def test_the_gradient_of_resident_scores():
    backend = fresh_backend(resident=True)
    grad = backend.randn(2, 21, 21, dtype=torch.float16)
    options = (SCALE, None, 6, (True, True, True))
    results = backend.ops._executor.call("scores_gradient", options, {"grad": grad})
    assert_gradients(results, grad, 6, None)


def test_an_unknown_architecture_or_adapter_is_refused(monkeypatch):
    assert launcher().arch(("cpu", 0), "generic") == "generic"
    with pytest.raises(ValueError, match="asks for 'sm_90'"):
        launcher().arch(("cpu", 0), "sm_90")
    monkeypatch.setenv(ADAPTER_VARIABLE, "abacus")
    with pytest.raises(RuntimeError, match="'abacus'; expected a part of one of"):
        find_adapter()


def test_a_missing_package_or_driver_says_what_to_install(monkeypatch, tmp_path):
    absent = str(tmp_path / "absent.json")
    script = "from tvm_rope.runtime.vulkan_device import find_adapter; find_adapter()"
    environment = os.environ | {"VK_DRIVER_FILES": absent, "VK_ICD_FILENAMES": absent}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert b"RuntimeError: the vulkan target found no adapter: install" in result.stderr
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.raises(RuntimeError, match="install tvm_rope's vulkan extra"):
        find_adapter()


def test_a_forked_child_is_told_to_spawn(ops):
    values = normal(1, 2, 16)
    ops.rope(values, None, FREQUENCIES)
    if not (child := os.fork()):
        try:
            ops.rope(values, None, FREQUENCIES)
        except RuntimeError as error:
            os._exit(0 if "spawn" in str(error) else 1)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
