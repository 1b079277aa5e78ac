"""What is particular to a patched DeBERTa: remembered position projections, masks, refusals."""

import copy
from unittest import mock

import pytest
from tiny_models import assert_close, live_logits, tiny_batch, tiny_model, torch

from tvm_rope import hf

NAME = "deberta-v2"


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", ["deberta", NAME])
def test_position_projections_are_computed_once(name, mode):
    model, counts = hf.patch(tiny_model(name)), []
    functional = torch.nn.functional
    for length in (24, 24, 40):
        with mode(), mock.patch.object(functional, "linear", wraps=functional.linear) as linear:
            model(**tiny_batch(name, length=length))
        counts.append(linear.call_count)
    assert counts[0] - 2 * model.config.num_hidden_layers == counts[1] == counts[2]


def key_layer(model):
    return model.deberta.encoder.layer[0].attention.self.key_proj


def optimiser_step(model):
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    torch.optim.SGD(model.parameters(), lr=0.2, fused=True).step()


CHANGES = {
    "projection": lambda m: key_layer(m).weight.mul_(2),
    "embedding": lambda m: m.deberta.encoder.rel_embeddings.weight[:, ::2].neg_(),
    "norm": lambda m: m.deberta.encoder.LayerNorm.bias.add_(1),
    "new data": lambda m: setattr(key_layer(m).weight, "data", -key_layer(m).weight.data),
    "data, then eval": lambda m: (key_layer(m).weight.data.mul_(2), m.eval()),
    "checkpoint": lambda m: m.load_state_dict({k: 1.5 * v for k, v in m.state_dict().items()}),
    "round trip": lambda m: m.bfloat16().float(),
    "hook": lambda m: key_layer(m).register_forward_hook(lambda layer, x, y: -y),
    "optimiser": optimiser_step,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_changed_weights_are_noticed(change):
    stock, batch = tiny_model(NAME), tiny_batch(NAME)
    patched = hf.patch(copy.deepcopy(stock))
    patched(**batch)
    for model in (stock, patched):
        CHANGES[change](model)
    assert_close(live_logits(patched, batch), live_logits(stock, batch))


@torch.inference_mode()
def test_a_model_made_in_inference_mode():
    model, batch = tiny_model(NAME), tiny_batch(NAME)
    expected = live_logits(model, batch)
    assert_close(live_logits(hf.patch(model), batch), expected)


@torch.no_grad()
def test_masks_with_holes_and_long_input(torch_device):
    model, batch = tiny_model(NAME, torch_device), tiny_batch(NAME, torch_device, 150)
    batch["attention_mask"][0, 70:] = 0
    batch["attention_mask"][1, ::7] = 0
    expected = live_logits(model, batch)
    assert_close(live_logits(hf.patch(model), batch), expected)
    assert model(**batch).logits.isfinite().all()


@torch.no_grad()
def test_attention_dropout_acts_in_training_only():
    model, batch = hf.patch(tiny_model(NAME, attention_probs_dropout_prob=0.5)), tiny_batch(NAME)
    assert torch.equal(live_logits(model, batch), live_logits(model, batch))
    assert not torch.equal(live_logits(model.train(), batch), live_logits(model, batch))


def test_what_the_kernel_cannot_express_is_refused():
    encoder, hidden = hf.patch(tiny_model(NAME)).deberta.encoder, torch.ones(1, 4, 128)
    with pytest.raises(ValueError, match="must be a padding mask"):
        encoder(hidden, torch.ones(1, 4, 4))
    with pytest.raises(ValueError, match="relative_pos"):
        encoder(hidden, torch.ones(1, 4), relative_pos=torch.zeros(1, 4, 4))
    with pytest.raises(ValueError, match="relative_attention=False"):
        hf.patch(tiny_model(NAME, relative_attention=False))
    with pytest.raises(ValueError, match="talking_head"):
        hf.patch(tiny_model("deberta", talking_head=True))
