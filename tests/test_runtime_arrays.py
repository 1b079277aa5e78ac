"""Frameworks, overlap, and the native entry's guess at a call's plan."""

import gc
import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tvm_rope
from tvm_rope import Frequencies, Table
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact
from tvm_rope.runtime import executor
from tvm_rope.runtime.overlap import Overlaps
from tvm_rope.spec.plan import CPU, ArrayInfo, Plan

TABLE = Frequencies(16).table(32)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_read_only_and_reversed(dtype):
    q, ids = normal(5, 4, 16, dtype=dtype)[::-1, ::-1], np.arange(5)[::-1]
    q.flags.writeable = False
    for _ in range(3):
        result = tvm_rope.rope(q, None, TABLE, ids)[0]
        assert type(result) is np.ndarray and result.dtype == dtype
        assert_rounded(result, exact(q, TABLE, ids))


def test_a_memory_map_is_rotated_in_place(tmp_path):
    q = np.memmap(tmp_path / "q", np.float32, "w+", shape=(5, 4, 16))
    q[:] = normal(5, 4, 16)
    wanted = exact(q, TABLE, 2)
    assert tvm_rope.rope(q, None, TABLE, np.int64(2), inplace=True)[0] is q
    assert_rounded(q, wanted)


class Foreign:
    """An array of another framework, which speaks DLPack and the array API."""

    def __init__(self, source):
        self.held = np.from_dlpack(source)
        self.__dlpack__, self.__dlpack_device__ = self.held.__dlpack__, self.held.__dlpack_device__

    def __array_namespace__(self):
        return type("Namespace", (), {"from_dlpack": Foreign})


def test_results_come_back_in_the_inputs_framework():
    q = Foreign(normal(5, 4, 16))
    wanted = exact(q.held, TABLE)
    assert_rounded(tvm_rope.rope(q, None, TABLE)[0].held, wanted)
    assert tvm_rope.rope(q, None, TABLE, inplace=True)[0] is q
    assert_rounded(q.held, wanted)


def test_jax_itself():
    jax = pytest.importorskip("jax")
    q = jax.device_put(normal(5, 4, 16), jax.devices("cpu")[0])
    result = tvm_rope.rope(q, None, TABLE)[0]
    assert isinstance(result, jax.Array)
    assert_rounded(result, exact(q, TABLE))


def test_a_guess_is_dropped_when_anything_differs(backend):
    """These all look alike to Python, so only the native entry can tell them apart."""
    q, ids = backend.randn(5, 4, 16), backend.tensor(range(5))
    cache, flat = backend.randn(32, 16, seed=1), backend.randn(1024, seed=2)
    usual = (q, flat[:160].view(5, 2, 16), cache, ids)
    others = [
        (q.transpose(0, 1).contiguous().transpose(0, 1), *usual[1:]),
        (q, flat[1:161].view(5, 2, 16), cache, ids),
        (q, flat[:80].view(5, 1, 16), cache, ids),
        (*usual[:2], cache[:, :8], ids),
        (*usual[:2], cache.half(), ids),
        (*usual[:2], cache.view(32, 1, 1, 16), ids),
        (*usual[:3], ids.int()),
        (*usual[:3], ids[:1].expand(5)),
    ]
    for other in others:
        for *pair, table, positions in (usual, usual, usual, other):
            results = backend.ops.rope(*pair, Table.packed(table), positions)
            for x, result in zip(pair, results, strict=True):
                assert_rounded(result, exact(x, Table.packed(table), positions), scale=4)


def test_a_guess_does_not_excuse_overlap_or_a_read_only_array():
    buffer = normal(5, 8, 16)
    for _ in range(3):
        tvm_rope.rope(buffer[:, :4], buffer[:, 4:6], TABLE, inplace=True)
    with pytest.raises(ValueError, match="overlaps"):
        tvm_rope.rope(buffer[:, :4], buffer[:, 3:5], TABLE, inplace=True)
    buffer.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        tvm_rope.rope(buffer[:, :4], buffer[:, 4:6], TABLE, inplace=True)


def test_repeated_calls_skip_the_inspection_and_bump_the_version(torch_device, monkeypatch):
    q = torch.ones(5, 4, 16, device=torch_device)
    for count in range(1, 5):
        if count == 3:
            monkeypatch.setattr(executor.Executor, "_inspect", None)
        tvm_rope.rope(q, None, Frequencies(16), count, inplace=True)
        assert q._version == count


AXES = st.lists(st.tuples(st.integers(1, 4), st.integers(-9, 9)), min_size=1, max_size=3)


@given(AXES, AXES, st.integers(-30, 30))
def test_overlap_is_exact(written, read, distance):
    def elements(axes, start):
        steps = [[index * stride for index in range(size)] for size, stride in axes]
        return [start + sum(each) for each in itertools.product(*steps)]

    infos = {
        name: ArrayInfo(*zip(*axes, strict=True), "float32", CPU)
        for name, axes in (("a", written), ("b", read))
    }
    mine = elements(written, 0)
    clash = len(set(mine)) < len(mine) or not set(mine).isdisjoint(elements(read, distance))
    try:
        Overlaps(Plan(None, (), written={"a": None}), infos).check([4096, 4096 + 4 * distance])
    except ValueError:
        assert clash
    else:
        assert not clash


def test_memory_stays_flat_over_ever_new_shapes(monkeypatch):
    monkeypatch.setattr(executor, "MAX_PLANS", 16)
    ops, buffer, frequencies = tvm_rope.build("llvm"), normal(400, 4, 16), Frequencies(16)

    def traced_after(lengths):
        for length in np.repeat(lengths, 3):
            ops.rope(buffer[:length], None, frequencies, inplace=True)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    traced_after([1])
    tracemalloc.start()
    early, late = traced_after(range(2, 100)), traced_after(range(100, 400))
    tracemalloc.stop()
    assert late - early < 100_000
