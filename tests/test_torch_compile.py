"""torch.compile, autocast, inference mode, CUDA graphs and `opcheck`."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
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
from tvm_rope import Angles, Frequencies, Grid, KVCache, Positions, RMSNorm, Table, compat


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # PyTorch's caches would keep a traced backward pass after its code here has changed.
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield


def traced(function, **options):
    return torch.compile(function, fullgraph=True, **{"backend": "aot_eager"} | options)


def assert_no_copy(code):
    assert re.search(r"^ +torch.ops.tvm_rope.\w+_.default.kernel\(", code, re.MULTILINE)
    assert not re.search(r"cpp_fused|triton_poi|^[^#]*\.copy_\(", code, re.MULTILINE)


def engine_step(qkv, ids, weight, k_cache, v_cache, inplace=True):
    q, k, v = qkv.split((2, 1, 1), dim=1)
    stages = {"norm": RMSNorm(weight, weight, EPS), "kv_cache": KVCache(k_cache, v_cache, v, ids)}
    return rotate(q, k, ids, inplace=inplace, **stages)


def engine_inputs(device, length=LENGTH):
    caches = [torch.zeros(ROWS, 1, WIDTH, dtype=torch.float64, device=device) for _ in "kv"]
    qkv, weight = randn(length, 4, WIDTH, device=device), randn(WIDTH, device=device)
    return qkv, torch.arange(length, device=device) + 2, weight, *caches


@pytest.mark.parametrize("name", NAMES)
def test_every_form_compiles_with_its_gradient(name, torch_device):
    form = forms(torch_device)[name]
    inputs = form.inputs(torch_device)
    found, expected = traced(form.run, dynamic=True)(*inputs), form.run(*inputs)
    assert_same(found, expected)
    assert_same(gradients(found, inputs), gradients(expected, inputs))


def test_arguments_can_be_built_inside_the_graph():
    def step(q, cache, ids):
        q, _ = tvm_rope.rope(q, None, Table.packed(cache), Positions(ids, q.shape[0]))
        q, _ = tvm_rope.rope(q, None, Table(cache, cache, q.shape[-1], "wrap"), ids)
        q, _ = tvm_rope.rope(q, None, Angles(cache, WIDTH), Positions(offsets=ids[:1]))
        return tvm_rope.rope(q, None, host_table, out=(torch.empty_like(q), None))[0]

    host_table = FREQUENCIES.table(ROWS)
    inputs = (heads("cpu")[0], randn(ROWS, WIDTH), torch.arange(LENGTH))
    assert_same(traced(step, dynamic=True)(*inputs), step(*inputs))


def test_new_lengths_and_offsets_do_not_recompile(torch_device):
    counter = CompileCounterWithBackend("inductor")
    compiled = traced(rotate, backend=counter, dynamic=True)
    for length, offset in ((5, 7), (9, 2**40), (3, 11)):
        inputs = heads(torch_device, length=length, grad=True)
        found, expected = compiled(*inputs, offset), rotate(*inputs, offset)
        assert_same(found, expected)
        assert_same(gradients(found, inputs), gradients(expected, inputs))
    assert counter.frame_count == 1


def test_new_image_sizes_do_not_recompile():
    def step(image):
        _, height, width = image.shape[:3]
        return tvm_rope.rope(image.flatten(1, 2), None, angles, Grid(height, width), layout="bshd")

    angles, counter = (Frequencies(4), Frequencies(4)), CompileCounterWithBackend("aot_eager")
    compiled = traced(step, backend=counter, dynamic=True)
    for size in (*[(3, 5)] * 4, (5, 3), (7, 4)):
        image = randn(2, *size, 2, WIDTH)
        assert_same(compiled(image), step(image))
    assert counter.frame_count == 1


def test_a_length_that_depends_on_data():
    def step(q, keep):
        return rotate(q[keep], None)[0]

    q, keep = heads("cpu")[0], torch.arange(LENGTH) % 2 == 0
    assert_same(traced(step)(q, keep), step(q, keep))


def test_other_options_are_noticed():
    def step(q, angles, eps):
        return tvm_rope.rope(q, None, angles, 3, norm=RMSNorm(weight, None, eps))[0]

    q, weight, compiled = heads("cpu")[0], randn(WIDTH), traced(step)
    for options in ((FREQUENCIES, 0.1), (Frequencies(WIDTH), 0.1), (FREQUENCIES, 0.5)):
        assert_same(compiled(q, *options), step(q, *options))


def test_a_graph_uses_the_operators_that_it_was_given(tmp_path):
    ops, q = tvm_rope.build("llvm", log_dir=tmp_path), heads("cpu")[0]
    found = traced(lambda q: ops.rope(q, None, FREQUENCIES, 3)[0])(q)
    assert len(ops.schedules()) == 1
    assert_same(found, rotate(q, None)[0])


def test_a_warm_graph_moves_to_operators_that_are_built_again(tmp_path):
    ops, q = tvm_rope.build("llvm", log_dir=tmp_path), heads("cpu")[0]
    compiled = traced(lambda q: ops.rope(q, None, FREQUENCIES, 3)[0])
    for _ in range(4):
        compiled(q)
    ops = tvm_rope.build("llvm", log_dir=tmp_path)
    compiled(q)
    assert len(ops.schedules()) == 1


def test_a_warm_graph_skips_decoding(torch_device, monkeypatch):
    pair, compiled = heads(device=torch_device), traced(rotate, dynamic=True)
    for offset in range(2, 8):
        if offset == 5:
            monkeypatch.setattr("tvm_rope.torch_ops.operator.decode", None)
        assert_same(compiled(*pair, offset), rotate(*pair, offset))


def test_warm_graphs_tell_calls_with_the_same_q_apart(torch_device):
    q, k = heads(device=torch_device)
    others = k, torch.cat((k, k), 1), torch.cat((k, k), 2)[..., :WIDTH]
    compiled = traced(rotate, dynamic=False)
    for other in [it for it in others for _ in range(4)]:
        assert_same(compiled(q, other, 3), rotate(q, other, 3))


def test_a_warm_graph_still_checks_positions():
    q, ids = heads("cpu")[0].detach(), torch.arange(LENGTH)
    table = FREQUENCIES.table(LENGTH, like=q)
    compiled = traced(lambda ids: tvm_rope.rope(q, None, table, ids, inplace=True))
    for _ in range(4):
        compiled(ids)
    before = q.clone()
    with pytest.raises(IndexError, match="outside the table"):
        compiled(ids + 1)
    assert torch.equal(q, before)


def test_generated_code_calls_the_kernel_without_the_dispatcher(torch_device):
    q, k = heads(device=torch_device)
    results, (code,) = run_and_get_code(torch.compile(rotate, fullgraph=True), q, k, 3)
    assert "torch.ops.tvm_rope.rope.default.kernel(" in code
    assert_same(results, rotate(q, k, 3))


def test_meta_tensors_compile():
    q, k = heads(device="meta")
    results = torch.compile(rotate, fullgraph=True)(q, k, 3)
    assert [(it.shape, it.is_meta) for it in results] == [(q.shape, True), (k.shape, True)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("step", ["rope", "compat", "engine"])
def test_rotating_views_of_a_fused_buffer_adds_no_copy(step, dynamic, torch_device):
    def layer(hidden, projection, ids, *others):
        qkv = hidden @ projection
        q, k, v = qkv.split((2 * WIDTH, WIDTH, WIDTH), dim=1)
        if step == "rope":
            rotate(*(it.unflatten(1, (-1, WIDTH)) for it in (q, k)), ids, inplace=True)
        elif step == "compat":
            compat.rotary_embedding(ids, q, k, WIDTH, cache)
        else:
            engine_step(qkv.unflatten(1, (4, WIDTH)), ids, *others)
        return q[:, :WIDTH] @ k.T @ v

    cache = randn(ROWS, WIDTH, device=torch_device)
    data = randn(LENGTH, 5, device=torch_device), randn(5, 4 * WIDTH, device=torch_device)
    ours, theirs = (engine_inputs(torch_device)[1:] for _ in range(2))
    compiled = traced(layer, backend="inductor", dynamic=dynamic)
    found, (code,) = run_and_get_code(compiled, *data, *ours)
    torch.testing.assert_close((found, ours), (layer(*data, *theirs), theirs))
    assert_no_copy(code)


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_with_offsets_are_written_where_they_are(dynamic, torch_device):
    """The input starts inside its buffer, and the caches' offsets depend on their sizes."""

    def step(qkv, ids, weight, layers):
        engine_step(qkv, ids, weight, layers[1, 0], layers[1, 1])

    def run(function, length):
        buffer, ids, weight = engine_inputs(torch_device, length + 1)[:3]
        layers = buffer.new_zeros(3, 2, ROWS + length, 1, WIDTH)
        function(buffer[1:], ids[1:], weight, layers)
        return buffer, layers

    compiled = traced(step, backend="inductor", dynamic=dynamic)
    found, (code,) = run_and_get_code(run, compiled, LENGTH)
    assert_same(found, run(step, LENGTH))
    assert_no_copy(code)
    if dynamic:
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_same(run(compiled, 9), run(step, 9))


def test_a_float8_cache_with_scales_of_both_kinds(torch_device):
    def step(qkv, ids, cache, number, array):
        q, k, v = qkv.split((2, 1, 1), dim=1)
        return rotate(q, k, ids, kv_cache=KVCache(*cache.unbind(), v, ids, number, array))

    def run(function, number):
        qkv, ids = engine_inputs(torch_device)[:2]
        cache = torch.zeros(2, ROWS, 1, WIDTH, device=torch_device).to(torch.float8_e4m3fn)
        array = torch.tensor([2.0], device=torch_device)
        return function(qkv.float(), ids, cache, number, array), cache.float()

    compiled = traced(step, dynamic=True)
    for number in (0.5, 0.25):
        assert_same(run(compiled, number), run(step, number))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_compiled_step_writes_its_arguments(inplace, torch_device):
    compiled = traced(engine_step, backend="inductor", dynamic=True)
    for length in (LENGTH, 3):
        ours, theirs = (engine_inputs(torch_device, length) for _ in range(2))
        assert_same((compiled(*ours, inplace), ours), (engine_step(*theirs, inplace), theirs))


def test_in_place_with_gradients_compiles():
    def step(leaf):
        qkv = leaf * 2
        rotate(qkv[:, :2], qkv[:, 2:3], inplace=True)
        return [qkv]

    leaf = randn(3, 4, WIDTH).requires_grad_()
    found, expected = traced(step)(leaf), step(leaf)
    assert_same((found, gradients(found, leaf)), (expected, gradients(expected, leaf)))


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
def test_forward_mode_inside_a_graph(compiler):
    def step(q):
        _, tangent = torch.func.jvp(lambda q: rotate(q, None)[0], (q,), (q + 1,))
        with forward_ad.dual_level():
            dual, _ = rotate(forward_ad.make_dual(q, tangent), None)
            return forward_ad.unpack_dual(dual).tangent

    q = heads("cpu")[0]
    assert_same(traced(step, backend=compiler)(q), step(q))


@pytest.mark.parametrize("name", ["sequence_offsets", "norm"])
def test_compiled_autograd_takes_an_eager_forward_pass(name):
    form = forms("cpu")[name]
    inputs = form.inputs("cpu")
    expected, results = gradients(form.run(*inputs), inputs), form.run(*inputs)
    with compiled_autograd._enable(traced):
        assert_same(gradients(results, inputs), expected)


def test_errors_reach_the_caller_of_a_graph():
    table, q = FREQUENCIES.table(LENGTH, like=torch.empty(0)), heads("cpu")[0]
    with pytest.raises(IndexError, match="position 6 is outside"):
        traced(lambda q: tvm_rope.rope(q, None, table, 1))(q)
    with pytest.raises(Exception, match="cos_sin requires grad"):
        traced(lambda it: tvm_rope.rope(q, None, Table.packed(it)))(q[:, 0].requires_grad_())


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_does_not_round_positions(compiled, torch_device):
    def step(q):
        with torch.autocast(torch_device, torch.bfloat16):
            return tvm_rope.rope(q, None, frequencies, 256)[0]

    frequencies = Frequencies(2)
    q = torch.tensor([[[1.0, 0.0]]] * 2, device=torch_device, requires_grad=True)
    result = (traced(step) if compiled else step)(q)
    expected = torch.tensor([[[-0.0398, -0.9992]], [[0.8193, -0.5734]]], device=torch_device)
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(torch.autograd.grad(result, q, result)[0], q)


@pytest.mark.parametrize("compiled", [False, True])
def test_inference_mode(compiled, torch_device):
    theirs = engine_inputs(torch_device)
    expected = engine_step(*theirs)
    with torch.inference_mode():
        ours = engine_inputs(torch_device)
        found = (traced(engine_step) if compiled else engine_step)(*ours)
    assert_same((found, ours), (expected, theirs))


def test_every_operator_passes_opcheck(torch_device):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "tvm_rope":
                calls.setdefault(operator, args)
            return operator(*args, **kwargs or {})

    calls, form = {}, forms(torch_device)["norm"]
    with Record():
        inputs = form.inputs(torch_device)
        gradients(form.run(*inputs), inputs)
        engine_step(*engine_inputs(torch_device))
    assert len(calls) == 3
    for operator, (signature, integers, *lists) in calls.items():
        fresh = [
            [it.detach().clone().requires_grad_(len(lists) == 1) for it in each] for each in lists
        ]
        torch.library.opcheck(operator, (signature, integers, *fresh))


@pytest.mark.gpu
def test_a_captured_training_step_replays_on_new_data():
    form = forms("cuda")["norm"]
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        inputs = form.inputs("cuda")

        def step():
            results = form.run(*inputs)
            return torch.autograd.grad(results, inputs, [it.detach() for it in results])

        step()
        with torch.cuda.graph(graph, stream=stream):
            found = step()
        inputs[0].detach().add_(1)
        graph.replay()
        assert_same(found, step())


@pytest.mark.gpu
def test_reduce_overhead_mode_replays_new_offsets():
    compiled = traced(
        lambda q, k, at: rotate(q + 1, k, at), backend="inductor", mode="reduce-overhead"
    )
    for step, offset in enumerate((3, 3, 3, 4, 5, 5, 5, 4)):
        q, k = (it + step for it in heads("cuda"))
        assert_same(compiled(q, k, offset), rotate(q + 1, k, offset))


@pytest.mark.gpu
def test_the_decode_example_agrees_with_eager_steps(capsys):
    runpy.run_path(Path(__file__).parent.parent / "examples/decode_step.py", run_name="__main__")
    assert "equal to the eager steps: True" in capsys.readouterr().out
