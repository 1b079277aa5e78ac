"""Streams, graphs, threads and devices on a real GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tvm_rope
from tvm_rope import Frequencies, Positions
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact

pytestmark = pytest.mark.gpu
FREQUENCIES = Frequencies(16)


def heads(device="cuda"):
    return torch.randn(5, 4, 16, device=device)


def test_a_side_stream_is_followed():
    q, source, stream = heads(), heads(), torch.cuda.Stream()
    for _ in range(3):
        q.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            result = tvm_rope.rope(q.copy_(source), None, FREQUENCIES, 3)[0]
        stream.synchronize()
        assert_rounded(result, exact(source, FREQUENCIES, 3))


def test_a_first_call_can_be_captured_and_replayed_with_new_data():
    q, ids = torch.randn(5, 3, 18, device="cuda"), torch.arange(5, device="cuda")
    graph, unseen = torch.cuda.CUDAGraph(), Frequencies(18, 777.0)
    with torch.cuda.graph(graph):
        result = tvm_rope.rope(q, None, unseen, ids)[0]
    for _ in range(2):
        q.normal_(), ids.add_(100)
        graph.replay()
        assert_rounded(result, exact(q, unseen, ids))


def test_a_thread_without_a_context():
    q, out = heads(), heads()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(tvm_rope.rope, q, None, FREQUENCIES, out=(out, None)).result()
    assert_rounded(out, exact(q, FREQUENCIES))


def test_a_device_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q = heads("cuda:1")
    assert_rounded(tvm_rope.rope(q, None, FREQUENCIES)[0], exact(q, FREQUENCIES))
    assert torch.cuda.current_device() == 0


def test_bad_positions_give_nan_without_a_synchronisation():
    q, table = heads(), Frequencies(8).table(9, like=heads())
    ids = torch.tensor([8, -1, 9, 2**32 + 1, 0], device="cuda")
    starts = torch.tensor([0, 9, -5, 2**31 - 1], device="cuda", dtype=torch.int32)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = tvm_rope.rope(q, None, table, ids)[0]
        malformed = tvm_rope.rope(q, None, table, Positions(cu_seqlens=starts))[0]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert result[1:4, :, :8].isnan().all()
    assert_rounded(result, exact(q, table, ids))
    assert torch.equal(malformed[..., 8:], q[..., 8:])


def test_no_temporary_memory():
    q = torch.randn(4096, 4, 16, device="cuda")
    gc.collect()  # earlier tests' tensors must not be freed during the call
    torch.cuda.reset_peak_memory_stats()
    tvm_rope.rope(q, None, FREQUENCIES, inplace=True)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_arrays_on_the_wrong_device_are_named():
    with pytest.raises(ValueError, match="positions is on the CPU"):
        tvm_rope.rope(heads(), None, FREQUENCIES, torch.arange(5))
    with pytest.raises(ValueError, match="q is on cuda:0; the llvm target needs cpu"):
        tvm_rope.build("llvm").rope(heads(), None, FREQUENCIES)


def test_cupy_itself():
    cupy = pytest.importorskip("cupy")
    q = heads()
    result = tvm_rope.rope(cupy.from_dlpack(q), None, FREQUENCIES, 3)[0]
    assert isinstance(result, cupy.ndarray)
    assert_rounded(result.get(), exact(q, FREQUENCIES, 3))
