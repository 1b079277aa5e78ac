"""Forward mode, torch.func, modes, subclasses, meta tensors and the tracers."""

import subprocess
import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch_forms import (
    FREQUENCIES,
    LENGTH,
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
from tvm_rope import KVCache, Table

needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="PyTorch removed it")


def cubed(q):
    return rotate(q, None)[0].pow(3).sum()


@pytest.mark.parametrize("name", ["offset", "per_channel", "norm"])
def test_forward_mode_matches_finite_differences(name, torch_device):
    form = forms(torch_device)[name]
    assert torch.autograd.gradcheck(
        form.run, form.inputs(torch_device), check_forward_ad=True, fast_mode=True
    )


def test_forward_mode_in_place():
    q, tangent = randn(2, 3, 2, WIDTH)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q.clone(), tangent.clone())
        rotate(dual, None, inplace=True)
        assert_same([*forward_ad.unpack_dual(dual)], [rotate(it, None)[0] for it in (q, tangent)])


def test_a_table_with_a_tangent_is_refused():
    q, cache = heads("cpu")[0], randn(ROWS, WIDTH)
    with pytest.raises(ValueError, match="cos_sin requires grad"):
        torch.func.jvp(lambda it: tvm_rope.rope(q, None, Table.packed(it))[0], (cache,), (cache,))


@pytest.mark.parametrize("outer", [torch.func.jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [torch.func.jacrev, torch.func.jacfwd])
def test_nested_transforms_give_the_hessian(outer, inner):
    q = randn(1, 2, WIDTH)
    torch.testing.assert_close(outer(inner(cubed))(q), torch.autograd.functional.hessian(cubed, q))


def test_vjp_outlives_its_transform():
    form = forms("cpu")["per_channel"]
    inputs = form.inputs("cpu")
    results, pull_back = torch.func.vjp(form.run, *inputs)
    upstream = tuple(randn(*it.shape, seed=7) for it in results)
    assert_same(pull_back(upstream), gradients(form.run(*inputs), inputs))


def test_per_sample_gradients_of_the_norm():
    form = forms("cpu")["norm"]
    q, k, *weights = form.inputs("cpu")

    def loss(weight, q):
        return form.run(q, k, weight, weights[1])[0].pow(3).sum()

    samples = randn(3, *q.shape)
    expected = [torch.autograd.grad(loss(weights[0], it), weights[0])[0] for it in samples]
    found = torch.vmap(torch.func.grad(loss), (None, 0))(weights[0], samples)
    torch.testing.assert_close(found, torch.stack(expected))


def test_vmap_over_heads_and_positions():
    q, ids = randn(LENGTH, 3, 2, WIDTH), torch.arange(3 * LENGTH).view(3, LENGTH)
    expected = torch.stack([rotate(q[:, i], None, ids[i])[0] for i in range(3)])
    assert_same(torch.vmap(lambda q, ids: rotate(q, None, ids)[0], (1, 0))(q, ids), expected)
    with pytest.raises(ValueError, match="must be batched"):
        torch.vmap(lambda ids: rotate(q[:, 0], None, ids, inplace=True)[0])(ids)
    torch.vmap(lambda q, ids: rotate(q, None, ids, inplace=True)[0], (1, 0))(q, ids)
    assert_same(q.transpose(0, 1), expected)


def test_a_dispatch_mode_sees_both_passes_and_writes():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.name())
            return operator(*args, **kwargs or {})

    seen, inputs, written = [], heads("cpu", grad=True), heads("cpu")
    with Log():
        found = gradients(rotate(*inputs), inputs)
        rotate(*written, inplace=True)
    ours = [name.removeprefix("tvm_rope::") for name in seen if name.startswith("tvm_rope")]
    assert ours == ["rope", "rope", "rope_"]
    assert_same(found, gradients(rotate(*inputs), inputs))
    assert_same(written, rotate(*inputs))
    assert all(it._version for it in written)


def test_subclasses_keep_their_type():
    class Tagged(torch.Tensor):
        pass

    q, _ = heads("cpu")
    tagged, paired = rotate(q.as_subclass(Tagged), None)[0], rotate(TwoTensor(q, 2 * q), None)[0]
    expected = rotate(q, None)[0]
    assert type(tagged) is Tagged
    assert_same([tagged.as_subclass(torch.Tensor), paired.a, paired.b / 2], [expected] * 3)


@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_tensors_without_data_get_the_real_strides_and_errors(kind):
    def run():
        q = torch.zeros(2, LENGTH, 4, WIDTH).double()[:, :, :2].transpose(1, 2)
        with pytest.raises(ValueError, match="name its layout"):
            rotate(q, None)
        plain, _ = rotate(q, None, layout="bhsd")
        recorded, _ = rotate(q.requires_grad_(), None, layout="bhsd")
        results = (plain, recorded, *torch.autograd.grad(recorded, q, plain))
        return [(it.shape, it.stride(), it.dtype) for it in results]

    expected = run()
    with torch.device("meta") if kind == "meta" else FakeTensorMode():
        assert run() == expected


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=needs_jit_trace), "fx"])
def test_a_trace_runs_on_new_data(tracer, inplace):
    def step(q, ids):
        q = q * 2
        result, _ = rotate(q, None, ids, inplace=inplace)
        return q + result

    example = (randn(LENGTH, 2, WIDTH), torch.arange(LENGTH))
    traced = torch.jit.trace(step, example) if tracer == "jit" else make_fx(step)(*example)
    fresh = (example[0] + 1, example[1] + 5)
    assert_same(traced(*fresh), step(*fresh))


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
@pytest.mark.parametrize("tracer", [pytest.param("jit", marks=needs_jit_trace), "functionalize"])
def test_tracers_that_would_lose_a_write_refuse_it(tracer):
    def step(q, k, cache):
        return rotate(q, k, kv_cache=KVCache(cache[0], cache[1], k, slots))

    slots, example = torch.arange(LENGTH), (*heads("cpu"), randn(2, ROWS, 1, WIDTH))
    if tracer == "jit":
        with pytest.raises(ValueError, match="would lose this call's writes"):
            torch.jit.trace(step, example)
    else:
        with pytest.raises(RuntimeError, match="functionaliz"):
            torch.func.functionalize(step)(*example)


class Layer(torch.nn.Module):
    def forward(self, q, k, ids):
        q, _ = tvm_rope.rope(q, None, FREQUENCIES, k.shape[0])
        return rotate(q, k + 1, ids, inplace=True)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_length_dynamic(strict):
    length = {0: torch.export.Dim("length")}
    example = (*heads("cpu"), torch.arange(LENGTH))
    program = torch.export.export(Layer(), example, dynamic_shapes=[length] * 3, strict=strict)
    longer = (*heads("cpu", length=9), torch.arange(9))
    assert_same(program.module()(*longer), Layer()(*longer))
    assert_same(program.run_decompositions({}).module()(*longer), Layer()(*longer))


def test_an_exported_program_runs_in_another_process(tmp_path):
    example = (*heads("cpu"), torch.arange(LENGTH))
    torch.export.save(torch.export.export(Layer(), example), tmp_path / "layer.pt2")
    torch.save((example, Layer()(*example)), tmp_path / "data.pt")
    script = (
        "import sys, torch, tvm_rope.torch_ops\n"
        "inputs, expected = torch.load(sys.argv[1] + '/data.pt')\n"
        "found = torch.export.load(sys.argv[1] + '/layer.pt2').module()(*inputs)\n"
        "torch.testing.assert_close(found, expected, rtol=0, atol=0)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
