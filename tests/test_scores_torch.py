"""The disentangled scores inside PyTorch, and against transformers' DeBERTa modules."""

import pytest
import torch
from scores_reference import SCALE, assert_gradients, assert_scores
from transformers import DebertaConfig, DebertaV2Config
from transformers.models.deberta import modeling_deberta as v1
from transformers.models.deberta_v2 import modeling_deberta_v2 as v2

import tvm_rope
from tvm_rope.torch_ops.signature import encode

HEADS, HEAD_DIM, MAX_DISTANCE = 2, 8, 20


def scores(c2c, c2p, p2c, **options):
    options = {"scale": SCALE, "max_distance": MAX_DISTANCE} | options
    return tvm_rope.disentangled_scores(c2c, c2p, p2c, **options)


def leaves(device, length=24, span=8, dtype=torch.float32, batch=2):
    generator = torch.Generator().manual_seed(length)
    return [
        torch.randn(batch, length, width, generator=generator).to(device, dtype).requires_grad_()
        for width in (length, 2 * span, 2 * span)
    ]


def check_both_ways(function, terms):
    result = function(*terms)
    assert_scores(result, terms, MAX_DISTANCE)
    grad = terms[0].detach().flip(0)
    gradients = torch.autograd.grad(result, terms, grad)
    assert_gradients(gradients, grad, terms[1].shape[-1], MAX_DISTANCE)


def test_first_and_second_derivatives_in_both_modes(torch_device):
    terms = leaves(torch_device, 9, dtype=torch.float64)
    assert torch.autograd.gradcheck(scores, terms, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(scores, terms, check_fwd_over_rev=True, fast_mode=True)


def test_second_derivative_of_one_position_term(torch_device):
    c2c, c2p, _ = leaves(torch_device, 9, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(
        lambda term: scores(c2c.detach(), term, None), [c2p], fast_mode=True
    )


def test_backward_keeps_no_tensor(torch_device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        assert scores(*leaves(torch_device)).requires_grad
    assert not saved


def test_out_with_gradients(torch_device):
    def overwriting(c2c, c2p, p2c):
        content = c2c.clone()
        assert scores(content, c2p, p2c, out=content) is content
        return content

    terms = leaves(torch_device)
    check_both_ways(overwriting, terms)
    with pytest.raises(ValueError, match="out is a leaf that requires grad"):
        scores(*terms, out=terms[0])


def test_autograd_notices_an_overwritten_input(torch_device):
    weight, c2p, p2c = leaves(torch_device)
    c2c = weight.detach().clone()
    loss = (weight * c2c).sum()
    scores(c2c, c2p.detach(), p2c.detach(), out=c2c)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_changes_nothing(torch_device, dtype):
    with torch.autocast(torch_device, torch.bfloat16):
        check_both_ways(scores, leaves(torch_device, dtype=dtype))


def test_vmap_and_func_grad(torch_device):
    terms = [term.detach() for term in leaves(torch_device)]
    assert torch.equal(torch.vmap(scores)(*terms), scores(*terms))
    loss = torch.func.grad(lambda *each: (scores(*each) * terms[0]).sum(), argnums=(0, 1, 2))
    assert_gradients(loss(*terms), terms[0], 16, MAX_DISTANCE)


def test_one_compiled_graph_serves_every_shape(torch_device):
    torch.compiler.reset()
    compiled = torch.compile(scores, fullgraph=True, dynamic=True, backend="aot_eager")
    check_both_ways(compiled, leaves(torch_device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for length, span, batch in ((33, 8, 3), (72, 12, 2)):
            check_both_ways(compiled, leaves(torch_device, length, span, batch=batch))


def test_inductor_writes_in_place(torch_device):
    terms = [term.detach() for term in leaves(torch_device)]
    out = terms[0].clone()
    torch.compile(lambda c2c: scores(c2c, *terms[1:], out=c2c), fullgraph=True)(out)
    assert_scores(out, terms, MAX_DISTANCE)


def test_opcheck(torch_device):
    from tvm_rope.ops import by_device
    from tvm_rope.torch_ops import scores as registered

    terms, names = leaves(torch_device), ["c2c", "c2p", "p2c"]
    plain, forward = [term.detach() for term in terms], (SCALE, MAX_DISTANCE, None)
    backward = (SCALE, MAX_DISTANCE, 16, (True, False, True))
    for name, options, arrays, tensors in (
        (registered.SCORES.name, forward, names, [terms]),
        ("scores_", forward, [*names, "out"], [plain, [torch.zeros_like(plain[0])]]),
        (registered.GRADIENT.name, backward, ["grad"], [terms[:1]]),
    ):
        signature = encode(by_device._executor, options, arrays, 0)
        operator = getattr(torch.ops.tvm_rope, name).default
        report = torch.library.opcheck(operator, (*signature, *tensors))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_cuda_graph_replays_with_new_data():
    terms = leaves("cuda", 72, dtype=torch.float16)

    def step():
        result = scores(*terms)
        return result, torch.autograd.grad(result, terms, terms[0])

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        result, gradients = step()
    with torch.no_grad():
        for term in terms:
            term.copy_(term.flip(1))
    graph.replay()
    assert_scores(result, terms, MAX_DISTANCE)
    assert_gradients(gradients, terms[0].detach(), 16, MAX_DISTANCE)


@pytest.mark.gpu
def test_needs_no_memory_beside_the_output():
    c2c, c2p, p2c = (term.detach() for term in leaves("cuda", 1024, batch=1))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    scores(c2c, c2p, p2c, out=c2c)
    assert torch.cuda.max_memory_allocated() - before < 1024 * 64


def _split_heads(array):
    return array.unflatten(-1, (HEADS, -1)).transpose(-2, -3)


def _project_v1(module, hidden, table):
    """Version 1 uses only as many rows of its table as the sequence is long."""
    q, k, v = _split_heads(module.in_proj(hidden)).chunk(3, -1)
    middle = len(table) // 2
    span = min(hidden.shape[1], middle)
    table = table[middle - span : middle + span]
    positions = [getattr(module, name, None) for name in ("pos_proj", "pos_q_proj")]
    return q, k, v, *(layer and _split_heads(layer(table)) for layer in positions)


def _project_v2(module, hidden, table):
    layers = module.query_proj, module.key_proj, module.value_proj
    positions = [getattr(module, name, None) for name in ("pos_key_proj", "pos_query_proj")]
    return (
        *(_split_heads(layer(hidden)) for layer in layers),
        *(layer and _split_heads(layer(table)) for layer in positions),
    )


@pytest.mark.parametrize(
    ("version", "length", "span", "max_distance", "kinds"),
    [
        (1, 40, 16, None, ["c2p", "p2c"]),
        (1, 11, 16, None, ["c2p", "p2c"]),
        (2, 40, 16, None, ["c2p", "p2c"]),
        (2, 72, 16, 50, ["c2p", "p2c"]),
        (2, 72, 16, 32, ["p2c"]),
        (2, 560, 256, 512, ["c2p", "p2c"]),
    ],
)
def test_matches_deberta(torch_device, version, length, span, max_distance, kinds):
    torch.manual_seed(0)
    settings = {"hidden_size": HEADS * HEAD_DIM, "num_attention_heads": HEADS}
    settings |= {"relative_attention": True, "pos_att_type": kinds}
    settings |= {"max_relative_positions": max_distance or span}
    if version == 1:
        module, project = v1.DisentangledSelfAttention(DebertaConfig(**settings)), _project_v1
    else:
        config = DebertaV2Config(**settings, position_buckets=span if max_distance else -1)
        module, project = v2.DisentangledSelfAttention(config), _project_v2
    module.to(torch_device).eval()
    hidden, table = (
        torch.randn(*rows, HEADS * HEAD_DIM, device=torch_device, requires_grad=True)
        for rows in ((2, length), (2 * span,))
    )
    distances = v1.build_relative_position(hidden, hidden) if version == 1 else None
    mask = torch.ones(2, 1, length, length, device=torch_device)
    expected, _ = module(hidden, mask, relative_pos=distances, rel_embeddings=table)

    q, k, v, pos_key, pos_query = project(module, hidden, table)
    c2p, p2c = (None if it is None else x @ it.mT for x, it in ((q, pos_key), (k, pos_query)))
    scale = (HEAD_DIM * (1 + len(kinds))) ** -0.5
    weights = scores(q @ k.mT, c2p, p2c, scale=scale, max_distance=max_distance).softmax(-1)
    actual = (weights @ v).transpose(1, 2).flatten(2)
    torch.testing.assert_close(actual, expected)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(result, (hidden, table), grad) for result in (actual, expected))
    )
