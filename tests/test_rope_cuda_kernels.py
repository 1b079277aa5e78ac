"""What NVIDIA's compiler makes of RoPE's kernels. It needs no GPU."""

import gc
import re
import weakref

import pytest
import torch

from tvm_rope import Frequencies, KVCache, RMSNorm
from tvm_rope.compiler import compile_kernel
from tvm_rope.ops import Ops
from tvm_rope.rehearsal import Rehearsal

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


@pytest.fixture
def ptx_of(monkeypatch):
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)

    def ptx_of(q, k, rotary_dim, **options):
        rehearsal = Rehearsal("cuda")
        Ops(rehearsal).rope(q, k, Frequencies(rotary_dim), torch.arange(3), **options)
        return compile_kernel(rehearsal.plans[0].spec, "cuda", "sm_90").code.decode()

    return ptx_of


@pytest.mark.parametrize(
    ("heads", "head_dim", "rotary_dim", "dtype", "least_bits"),
    [
        ((15, 5), 64, 64, torch.bfloat16, 128),
        ((24, 8), 128, 96, torch.bfloat16, 128),
        ((64, 64), 96, 24, torch.float16, 64),
        ((32, 32), 80, 20, torch.float32, 64),
    ],
    ids=["SmolLM2", "Phi-4-mini", "GPT-NeoX", "StableLM"],
)
def test_vectors_are_stored_whole(heads, head_dim, rotary_dim, dtype, least_bits, ptx_of):
    q, k = (torch.empty(3, count, head_dim, dtype=dtype) for count in heads)
    stores = re.findall(r"st\.global(?:\.v(\d))?\.[a-z](\d+)", ptx_of(q, k, rotary_dim))
    assert min(int(lanes or 1) * int(bits) for lanes, bits in stores) >= least_bits


@pytest.mark.parametrize(
    ("heads", "head_dim", "extra"),
    [((75, 25), 128, None), ((15, 15), 72, "norm"), ((10, 5), 128, "kv_cache")],
)
def test_a_thread_with_heads_of_two_arrays_stays_in_registers(heads, head_dim, extra, ptx_of):
    q, k = (torch.empty(3, count, head_dim, dtype=torch.bfloat16) for count in heads)
    extras = {
        "norm": RMSNorm(q[0, 0].clone(), k[0, 0].clone(), 1e-6),
        "kv_cache": KVCache(k.clone(), k.clone(), k.clone(), torch.arange(3)),
    }
    assert ".local" not in ptx_of(q, k, head_dim, **({extra: extras[extra]} if extra else {}))


def test_compiling_keeps_no_tensor_of_the_caller(ptx_of):
    q = torch.empty(3, 2, 64)
    watched = weakref.ref(q)
    gc.disable()
    try:
        ptx_of(q, None, 64)
        del q
        assert watched() is None
    finally:
        gc.enable()
