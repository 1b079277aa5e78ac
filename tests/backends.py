"""One target as the shared operator tests see it: its operators, and tensors on its device."""

import pytest
import torch

import tvm_rope

_DEVICES = {"cuda": "cuda", "rocm": "cuda", "vulkan": "cpu", "llvm": "cpu"}
_MISSING_DTYPES = {"vulkan": {torch.float64}}


class Backend:
    def __init__(self, target):
        self.target = target
        self.ops = tvm_rope.build(target)
        self.device = _DEVICES[target]
        if self.device == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("PyTorch sees no GPU")

    def supports(self, *dtypes):
        return not _MISSING_DTYPES.get(self.target, set()).intersection(dtypes)

    def require(self, *dtypes):
        if not self.supports(*dtypes):
            pytest.skip(f"{self.target} lacks one of {dtypes}")

    def randn(self, *shape, dtype=torch.float32, seed=0):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(shape, generator=generator, dtype=torch.float64).to(self.device, dtype)

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)
