"""Disentangled attention under autograd, dropout, the compiler, autocast and CUDA graphs."""

import pytest
import torch
from attention_reference import padding_masks, random_inputs, reference

from tvm_rope import disentangled_attention
from tvm_rope.ops import by_device
from tvm_rope.torch_ops.attention import ATTENTION
from tvm_rope.torch_ops.signature import encode

NAMES = ("q", "k", "v", "pos_key", "pos_query")
OPTIONS = {"scale": 0.1, "max_distance": 24}


def case(device, dtype=None, length=40, head_dim=64):
    dtype = dtype or (torch.float32 if device == "cpu" else torch.float16)
    arrays = random_inputs(7, 2, length, head_dim, 8, dtype, device)
    return arrays, OPTIONS | {"mask": padding_masks(length, device)}


def assert_near(actual, expected):
    tolerance = {torch.float32: 2e-5, torch.float16: 2e-2}[actual.dtype]
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def gradients(attend, arrays, options):
    leaves = [None if x is None else x.detach().requires_grad_() for x in arrays]
    context = attend(*leaves, **options)
    pull = torch.randn(context.shape, generator=torch.Generator().manual_seed(1)).half()
    present = [x for x in leaves if x is not None]
    return context, *torch.autograd.grad(context, present, pull.to(context))


@pytest.mark.parametrize("absent", [(), (3,), (4,), (3, 4)])
def test_gradients_ignore_what_the_padding_holds(torch_device, absent):
    arrays, options = case(torch_device)
    for x in arrays[:3]:
        x.masked_fill_(~options["mask"][:, None, :, None], torch.nan)
    arrays = [None if n in absent else x for n, x in enumerate(arrays)]
    expected = gradients(reference, arrays, options)
    for pair in zip(gradients(disentangled_attention, arrays, options), expected, strict=True):
        assert_near(*pair)


def test_training_takes_any_head_size(torch_device):
    arrays, options = case(torch_device, torch.float32, head_dim=24)
    expected = gradients(reference, arrays, options)
    for pair in zip(gradients(disentangled_attention, arrays, options), expected, strict=True):
        assert_near(*pair)


def test_dropout_drops_weights_and_rescales_the_rest(torch_device):
    (q, k, _, *tables), _ = case(torch_device, torch.float32, length=64)
    v = torch.eye(64, device=torch_device).expand_as(q)
    torch.manual_seed(0)
    dropped = disentangled_attention(q, k, v, *tables, **OPTIONS, dropout=0.25)
    kept = dropped != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.01)
    assert_near(dropped, reference(q, k, v, *tables, **OPTIONS) * kept / 0.75)


def test_training_checks_its_arguments():
    (q, k, v, pos_key, pos_query), options = case("cpu")
    with pytest.raises(ValueError, match=r"dropout is 1\.5"):
        disentangled_attention(q, k, v, pos_key, pos_query, **options, dropout=1.5)
    with pytest.raises(TypeError, match="q is a ndarray"):
        disentangled_attention(q.numpy(), k, v, pos_key, pos_query, **options, dropout=0.5)
    with pytest.raises(ValueError, match="pos_key has shape"):
        disentangled_attention(q.requires_grad_(), k, v, pos_key[:1], pos_query, **options)


def test_compiles_to_one_graph_for_every_length(torch_device):
    graphs = []
    compiled = torch.compile(
        disentangled_attention,
        backend=lambda graph, _: graphs.append(graph) or graph,
        fullgraph=True,
        dynamic=True,
    )
    for length in (40, 70):
        arrays, options = case(torch_device, length=length)
        assert torch.equal(compiled(*arrays, **options), disentangled_attention(*arrays, **options))
    assert len(graphs) == 1
    assert "tvm_rope.attention" in graphs[0].code


def test_compiled_training(torch_device):
    arrays, options = case(torch_device)
    compiled = torch.compile(disentangled_attention, backend="aot_eager", fullgraph=True)
    expected = gradients(reference, arrays, options)
    for pair in zip(gradients(compiled, arrays, options), expected, strict=True):
        assert_near(*pair)


def test_opcheck(torch_device):
    arrays, options = case(torch_device)
    signature = encode(by_device._executor, (0.1, 24, 0.0), [*NAMES, "mask"], 0)
    leaves = [x.requires_grad_() for x in arrays]
    torch.library.opcheck(torch.ops.tvm_rope.attention, (*signature, [*leaves, options["mask"]]))


def test_the_fused_operator_has_gradients(torch_device):
    def fused(*arrays, scale, max_distance, mask):
        named = dict(zip(NAMES, arrays, strict=True), mask=mask)
        return ATTENTION(by_device._executor, (scale, max_distance, 0.0), named)[0]

    arrays, options = case(torch_device)
    expected = gradients(reference, arrays, options)
    for pair in zip(gradients(fused, arrays, options), expected, strict=True):
        assert_near(*pair)


@pytest.mark.parametrize("training", [False, True])
def test_autocast_changes_nothing(torch_device, training):
    arrays, options = case(torch_device)
    arrays[0].requires_grad_(training)
    with torch.autocast(torch_device, torch.bfloat16):
        context = disentangled_attention(*arrays, **options)
    assert torch.equal(context, disentangled_attention(*arrays, **options))


@pytest.mark.gpu
def test_graph_replay_reads_new_data_and_a_new_mask():
    arrays, options = case("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        context = disentangled_attention(*arrays, **options)
    for x in (*arrays, options["mask"]):
        x.copy_(x.flip(0))
    graph.replay()
    assert_near(context, reference(*arrays, **options))
