"""`compat.rotary_embedding`."""

import pytest
import torch
from torch_forms import assert_same, randn

from tvm_rope import Table, compat, reference
from tvm_rope.reference.rope import rope as reference_rope

SIZE, ROWS = 16, 32


def arguments(device="cpu", tokens=(5,)):
    qkv = randn(*tokens, 5 * SIZE, device=device, dtype=torch.float32)
    ids = torch.arange(qkv[..., 0].numel(), device=device).flip(0).view(tokens)
    return qkv, ids, randn(ROWS, 8, device=device, dtype=torch.float32, seed=1)


@pytest.mark.parametrize("with_key", [False, True])
@pytest.mark.parametrize(("tokens", "is_neox"), [((5,), True), ((1,), True), ((2, 3), False)])
@pytest.mark.parametrize("flat", [False, True])
def test_slices_of_a_fused_buffer(flat, tokens, is_neox, with_key, torch_device):
    qkv, ids, cache = arguments(torch_device, tokens)
    before, count = qkv.unflatten(-1, (5, SIZE)).clone(), 3 + with_key
    q, k, _ = qkv.split((3 * SIZE, SIZE, SIZE), dim=-1)
    if not flat:
        q, k = (it.unflatten(-1, (-1, SIZE)) for it in (q, k))
    assert compat.rotary_embedding(ids, q, k if with_key else None, SIZE, cache, is_neox) is None
    options = {
        "layout": "thd" if len(tokens) == 1 else "bshd",
        "style": "neox" if is_neox else "gptj",
    }
    exact = reference_rope(before[..., :count, :], Table.packed(cache), ids, **options)
    after = qkv.unflatten(-1, (5, SIZE))
    reference.assert_rounded(after[..., :count, :], exact, scale=8)
    assert_same(after[..., count:, :], before[..., count:, :])
    assert qkv._version


def test_numpy_arrays_with_any_strides():
    qkv, ids, cache = arguments()
    query = qkv.T.contiguous().numpy().T
    compat.rotary_embedding(ids.numpy(), query, None, SIZE, cache.numpy())
    exact = reference_rope(qkv.view(5, 5, SIZE), Table.packed(cache), ids)
    reference.assert_rounded(query, exact.reshape(5, -1), scale=8)


def test_no_tokens():
    qkv, ids, cache = arguments()
    compat.rotary_embedding(ids[:0], qkv[:0], None, SIZE, cache)
    assert_same(qkv, arguments()[0])


def test_gradient():
    def step(leaf):
        qkv = leaf + 1
        compat.rotary_embedding(ids, qkv[:, :SIZE], qkv[:, SIZE : 2 * SIZE], SIZE, cache.double())
        return qkv

    qkv, ids, cache = arguments()
    assert torch.autograd.gradcheck(step, qkv.double().requires_grad_(), fast_mode=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"head_size": 7}, ValueError, r"query has shape \[5, 80\]; expected .* H \* 7"),
        ({"head_size": 0}, ValueError, "head_size is 0"),
        ({"is_neox": "yes"}, TypeError, "is_neox is 'yes'"),
        ({"key": torch.zeros(4, SIZE)}, ValueError, r"key has shape \[4, 16\]"),
        ({"positions": torch.tensor(3)}, ValueError, r"positions has shape \[\]"),
        ({"positions": [0, 1, 2, 3, 4]}, TypeError, "is a list"),
        ({"positions": torch.arange(5) + ROWS}, IndexError, "position 36 is outside"),
        ({"cos_sin_cache": torch.zeros(1, 5, 8)}, ValueError, "cos_sin_cache has shape"),
    ],
)
def test_bad_arguments_write_nothing(change, error, message):
    qkv, ids, cache = arguments()
    given = {"positions": ids, "query": qkv, "key": None, "head_size": SIZE, "cos_sin_cache": cache}
    with pytest.raises(error, match=message):
        compat.rotary_embedding(**given | change)
    assert_same(qkv, arguments()[0])


def test_overlapping_query_and_key_are_refused():
    qkv, ids, cache = arguments()
    with pytest.raises(ValueError, match="query is written, but overlaps key"):
        compat.rotary_embedding(ids, qkv, qkv[:, :SIZE], SIZE, cache)
