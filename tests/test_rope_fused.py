"""The norm before the rotation, and the cache write after it."""

import math

import numpy as np
import pytest
import torch

from tvm_rope import Frequencies, KVCache, RMSNorm
from tvm_rope.reference import assert_rounded
from tvm_rope.reference.rope import rope as exact

FLOAT8 = torch.float8_e4m3fn


def test_a_decode_step_agrees_with_pytorchs_own_norm(backend):
    q, k, v = backend.randn(5, 48, 128, dtype=torch.bfloat16).split((32, 8, 8), 1)
    weights = backend.randn(2, 128, dtype=torch.bfloat16, seed=1)
    # vLLM's layout: k and v interleave page by page.
    caches = backend.randn(3, 2, 4, 8, 128, dtype=torch.bfloat16, seed=2)
    ids, slots = backend.tensor([9, 0, 70000, 3, 4]), backend.tensor([11, -1, 0, 6, 7])
    frequencies, wanted_caches = Frequencies(128, 1e6), caches.clone()
    wanted = [
        exact(
            torch.nn.functional.rms_norm(x.double(), [128], weight.double(), 1e-6), frequencies, ids
        )
        for x, weight in zip((q, k), weights, strict=True)
    ]
    stages = {"norm": RMSNorm(*weights, 1e-6), "kv_cache": KVCache(*caches.unbind(1), v, slots)}
    backend.ops.rope(q, k, frequencies, ids, inplace=True, **stages)

    for result, expected in zip((q, k), wanted, strict=True):
        assert_rounded(result, expected, scale=4)
    used = slots >= 0
    wanted_caches[slots[used] // 4, :, slots[used] % 4] = torch.stack((k, v), 1)[used]
    assert torch.equal(caches, wanted_caches)


@pytest.mark.parametrize(
    ("width", "options"), [(64, {}), (20, {}), (64, {"style": "gptj", "nope_first": True})]
)
def test_unrotated_channels_reach_the_cache_of_an_in_place_call(backend, width, options):
    q, k, v = backend.randn(5, 8, 128, dtype=torch.float16).split((4, 2, 2), 1)
    caches, frequencies = (
        backend.randn(2, 5, 2, 128, dtype=torch.float16, seed=1),
        Frequencies(width),
    )
    wanted = [exact(x, frequencies, 3, **options) for x in (q, k)]
    cache = KVCache(*caches, v, backend.tensor(range(5)))
    backend.ops.rope(q, k, frequencies, 3, inplace=True, kv_cache=cache, **options)
    for result, expected in zip((q, k), wanted, strict=True):
        assert_rounded(result, expected)
    assert torch.equal(caches, torch.stack((k, v)))


def test_the_norm_does_not_overflow_in_float16(backend):
    q, weight = backend.tensor([[[60000.0] * 16]], torch.float16), backend.tensor([2.0] * 16)
    result = backend.ops.rope(q, None, Frequencies(16), norm=RMSNorm(weight, None, 0))[0]
    assert result.flatten().tolist() == [2.0] * 16


def test_float8_rounds_like_pytorch_and_saturates(backend):
    backend.require(FLOAT8)
    v = backend.tensor(np.arange(2**16, dtype=np.uint16).view(np.float16)).view(-1, 1, 16)
    caches = [torch.zeros(v.shape, device=backend.device).to(FLOAT8) for _ in "kv"]
    cache = KVCache(*caches, v, backend.tensor(range(len(v))), v_scale=backend.tensor(0.5))
    backend.ops.rope(torch.ones_like(v), torch.ones_like(v), Frequencies(16), kv_cache=cache)
    scaled = torch.where(v.isfinite(), (2 * v.float()).clamp(-448, 448), math.nan)
    wanted = scaled.to(FLOAT8).float()
    torch.testing.assert_close(caches[1].float(), wanted, rtol=0, atol=0, equal_nan=True)
