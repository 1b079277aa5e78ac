"""What NVIDIA's compiler makes of RoPE's kernels. It needs no GPU."""

import re

import pytest
import torch

from tvm_rope import Frequencies
from tvm_rope.compiler import compile_kernel
from tvm_rope.ops import Ops
from tvm_rope.rehearsal import Rehearsal

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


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
def test_vectors_are_stored_whole(heads, head_dim, rotary_dim, dtype, least_bits, monkeypatch):
    rehearsal = Rehearsal("cuda")
    q, k = (torch.empty(3, count, head_dim, dtype=dtype) for count in heads)
    Ops(rehearsal).rope(q, k, Frequencies(rotary_dim), torch.arange(3))
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBINSize", nvrtc.nvrtcGetPTXSize)
    monkeypatch.setattr(nvrtc, "nvrtcGetCUBIN", nvrtc.nvrtcGetPTX)
    ptx = compile_kernel(rehearsal.plans[0].spec, "cuda", "sm_90").code.decode()
    stores = re.findall(r"st\.global(?:\.v(\d))?\.[a-z](\d+)", ptx)
    assert min(int(lanes or 1) * int(bits) for lanes, bits in stores) >= least_bits
