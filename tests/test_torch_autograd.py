"""Gradients in eager mode."""

import weakref

import numpy as np
import pytest
import torch
from torch_forms import (
    EPS,
    FREQUENCIES,
    LENGTH,
    NAMES,
    ROWS,
    WIDTH,
    assert_same,
    forms,
    gradients,
    heads,
    randn,
    rotate,
)

import tvm_rope
from tvm_rope import Angles, KVCache, RMSNorm, Table


@pytest.mark.parametrize("name", NAMES)
def test_derivatives_match_finite_differences(name, torch_device):
    form = forms(torch_device)[name]
    inputs = form.inputs(torch_device)
    form.check(form.run(*inputs), *inputs)
    assert torch.autograd.gradcheck(form.run, inputs)
    assert torch.autograd.gradgradcheck(form.run, inputs, fast_mode=True)


def test_backward_runs_on_the_target_of_the_forward_call(backend):
    q, upstream = backend.randn(5, 2, WIDTH).requires_grad_(), backend.randn(5, 2, WIDTH, seed=1)
    result, nothing = backend.ops.rope(q, None, FREQUENCIES, 3)
    result.backward(upstream)
    assert nothing is None
    assert_same(q.grad, backend.ops.rope(upstream, None, FREQUENCIES, 3, adjoint=True)[0])


def test_no_activation_is_kept_for_backward(torch_device):
    leaves, ids = heads(torch_device, grad=True), torch.arange(LENGTH, device=torch_device)
    q, k = (leaf + 1 for leaf in leaves)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: saved.append(it) or it, lambda it: it):
        results = rotate(q, k, ids)
    loss, watched = results[0].sum(), [weakref.ref(it) for it in (q, k, *results)]
    del q, k, results
    assert [it is ids for it in saved] == [True]
    assert [it() for it in watched] == [None] * 4
    loss.backward()


def test_only_one_input_or_result_takes_part(torch_device):
    q, k = heads(torch_device, grad=True)
    expected = rotate(torch.ones_like(k), None, adjoint=True)[0]
    assert_same(torch.autograd.grad(rotate(q.detach(), k)[1].sum(), k)[0], expected)
    assert not torch.autograd.grad(rotate(q, k)[1].sum(), q)[0].any()


@pytest.mark.parametrize("name", ["offset", "norm"])
def test_gradients_without_memory_of_their_own(name, torch_device):
    """`sgn` passes back a tensor of zeros that has no data, and `imag` a lazily negated view."""
    form = forms(torch_device)[name]
    inputs = form.inputs(torch_device)

    def gradient_of(loss):
        return torch.autograd.grad(loss(form.run(*inputs)[0]).sum(), inputs[0])[0]

    for _ in range(3):  # repeated calls take a shorter way
        assert not gradient_of(torch.sgn).any()
    result, upstream = form.run(*inputs)[0], torch.complex(*[inputs[0].detach()] * 2).conj().imag
    found, wanted = (
        torch.autograd.grad(result, inputs[0], it, retain_graph=True)
        for it in (upstream, -inputs[0].detach())
    )
    assert_same(found, wanted)


def test_incoming_gradients_are_not_changed(torch_device):
    inputs, upstream = heads(torch_device, grad=True), heads(torch_device)
    torch.autograd.backward(rotate(*inputs), upstream)
    assert_same(upstream, heads(torch_device))


@pytest.mark.parametrize("heads_too", [False, True])
def test_a_table_that_requires_grad_is_refused(heads_too):
    q, k = heads("cpu", grad=heads_too)
    learned = torch.nn.Parameter(randn(ROWS, WIDTH))
    for label, angles in {
        "sin": Table(learned.detach(), learned, WIDTH),
        "cos_sin": Table.packed(learned),
        "radians": Angles(learned, WIDTH),
    }.items():
        with pytest.raises(ValueError, match=f"{label} requires grad"):
            tvm_rope.rope(q, k, angles)
    with torch.no_grad():
        assert not tvm_rope.rope(q, k, Table.packed(learned))[0].requires_grad


def test_positions_changed_before_backward_are_detected(torch_device):
    ids = torch.arange(LENGTH, device=torch_device)
    result, _ = rotate(*heads(torch_device, grad=True), ids)
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_numpy_positions_changed_before_backward_do_not_matter():
    inputs, ids = heads("cpu", grad=True), np.arange(LENGTH)
    table = FREQUENCIES.table(ROWS)
    results = tvm_rope.rope(*inputs, table, ids)
    ids += 1
    assert_same(gradients(results, inputs), gradients(tvm_rope.rope(*inputs, table), inputs))


@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize("how", ["inplace", "out"])
def test_writing_into_a_fused_buffer_has_the_right_gradient(how, normed, torch_device):
    def step(leaf, *weights):
        qkv, norm = leaf * 2, RMSNorm(*weights, EPS) if weights else None
        q, k = qkv[:, :2], qkv[:, 2:3]
        sources = (q, k) if how == "inplace" else (leaf[:, 1:3], leaf[:, :1])
        results = rotate(*sources, norm=norm, **{how: True if how == "inplace" else (q, k)})
        assert results[0] is q and results[1] is k
        return qkv

    leaf = randn(3, 4, WIDTH, device=torch_device)
    weights = [randn(WIDTH, device=torch_device, seed=seed) for seed in (1, 2) if normed]
    expected = step(leaf, *weights)
    inputs = [it.requires_grad_() for it in (leaf, *weights)]
    torch.testing.assert_close(step(*inputs), expected)
    assert torch.autograd.gradcheck(step, inputs)


def test_writing_over_a_saved_tensor_is_detected(torch_device):
    q = heads(torch_device, grad=True)[0].exp()
    loss = q.sum()
    with torch.no_grad():
        rotate(q, None, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_write_that_autograd_forbids_changes_nothing():
    leaf_q, k = heads("cpu", grad=True)
    q = leaf_q + 0
    with pytest.raises(ValueError, match="k is a leaf that requires grad"):
        rotate(q, k, inplace=True)
    with pytest.raises(ValueError, match=r"out\[1\] has shape \[6, 2, 8\]; expected \[6, 1, 8\]"):
        rotate(leaf_q, k, out=(q, q.clone()))
    with pytest.raises(TypeError, match=r"out\[1\] has dtype torch.float32"):
        rotate(leaf_q, k, out=(q, k.float()))
    with pytest.raises(TypeError, match=r"out\[1\] is a ndarray"):
        rotate(leaf_q, k, out=(q, k.detach().numpy()))
    with pytest.raises(ValueError, match="q is written, but overlaps k"):
        rotate(q, q[:, 1:], inplace=True)
    with pytest.raises(ValueError, match="give only one"):
        rotate(q, k + 0, inplace=True, out=(q, k + 0))
    assert_same([q, k], heads("cpu"))


def test_a_cache_write_refuses_gradients():
    q, k = heads("cpu")
    weight, caches = torch.nn.Parameter(randn(WIDTH)), torch.zeros(2, ROWS, 1, WIDTH).double()
    stages = {
        "norm": RMSNorm(weight, weight, EPS),
        "kv_cache": KVCache(caches[0], caches[1], k + 1, torch.arange(LENGTH)),
    }
    with pytest.raises(ValueError, match=r"kv_cache= has no gradient.*torch.no_grad"):
        rotate(q, k, **stages)
    assert not caches.any()
    with torch.no_grad():
        assert_same(rotate(q, k, **stages)[1], caches[0, :LENGTH])


def test_empty_input_has_an_empty_gradient(torch_device):
    inputs = heads(torch_device, length=0, grad=True)
    assert_same(gradients(rotate(*inputs), inputs), inputs)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant, torch_device):
    form = forms(torch_device)["norm"]
    inputs = form.inputs(torch_device)
    results = torch.utils.checkpoint.checkpoint(form.run, *inputs, use_reentrant=reentrant)
    sum(it.sum() for it in results).backward()
    expected = torch.autograd.grad(sum(it.sum() for it in form.run(*inputs)), inputs)
    assert_same([it.grad for it in inputs], expected)
