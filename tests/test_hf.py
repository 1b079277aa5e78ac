"""Patched transformers models against their unpatched selves."""

import copy
import io
import runpy
import sys
from pathlib import Path

import pytest
from tiny_models import (
    CONFIGS,
    DECODERS,
    DENSE,
    assert_close,
    assert_same_gradients,
    gradients,
    live_logits,
    tiny_batch,
    tiny_model,
    torch,
    transformers,
)

from tvm_rope import hf
from tvm_rope.hf.rebinding import rebind


def twins(name, device="cpu", **changes):
    stock = tiny_model(name, device, **changes)
    return stock, hf.patch(copy.deepcopy(stock))


def classes(model):
    return [type(module) for module in model.modules()]


@pytest.mark.parametrize("name", CONFIGS)
def test_logits(name, torch_device):
    stock, patched = twins(name, torch_device)
    for length in (9, 24, 9):  # within, past and again within the trained length
        batch = tiny_batch(name, torch_device, length)
        with torch.inference_mode():
            assert_close(live_logits(patched, batch), live_logits(stock, batch))


@pytest.mark.parametrize("name", CONFIGS)
def test_gradients(name, torch_device):
    stock, patched = (model.train() for model in twins(name, torch_device))
    batch = tiny_batch(name, torch_device)
    assert_same_gradients(gradients(patched, batch), gradients(stock, batch))


@pytest.mark.parametrize("name", DECODERS)
def test_generation_with_left_padding(name, torch_device):
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    batch = tiny_batch(name, torch_device)
    expected, result = (model.generate(**batch, **options) for model in twins(name, torch_device))
    assert torch.equal(result.sequences, expected.sequences)
    assert_close(torch.stack(result.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
def test_a_cache_from_the_unpatched_model_stays_valid(name):
    stock, patched = twins(name)
    ids = tiny_batch(name)["input_ids"][:1]
    with torch.no_grad():
        cache = stock(ids[:, :-1]).past_key_values
        assert_close(patched(ids[:, -1:], past_key_values=cache).logits, stock(ids).logits[:, -1:])


@pytest.mark.parametrize("name", CONFIGS)
def test_transformers_position_code_does_not_run(name):
    patched, batch = hf.patch(tiny_model(name)), tiny_batch(name)
    with torch.no_grad(), torch.profiler.profile() as profile:
        patched(**batch)
    called = {event.name for event in profile.events()}
    assert not called & {"aten::neg", "aten::sign"}
    assert "aten::gather" not in called or name == "gptj"
    assert ("aten::cos" in called) == (name == "qwen2_vl")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "deberta", "deberta-v2"])
def test_bfloat16_is_about_as_accurate_as_transformers(name, autocast, torch_device):
    models, batch = twins(name, torch_device), tiny_batch(name, torch_device, 48)
    with torch.no_grad():
        exact = live_logits(models[0], batch)
        if not autocast:
            models[1].bfloat16()
        if not autocast or name == "deberta":  # transformers' own DeBERTa raises under autocast
            models[0].bfloat16()
        with torch.autocast(torch.device(torch_device).type, torch.bfloat16, enabled=autocast):
            theirs, ours = ((live_logits(model, batch) - exact).norm() for model in models)
    assert ours < 1.25 * theirs


@pytest.mark.parametrize("name", ["qwen3", "gptj", "deberta-v2"])
def test_patching_is_per_instance_and_reversible(name):
    model, other, batch = tiny_model(name), tiny_model(name), tiny_batch(name)
    before, keys = classes(model), list(model.state_dict())
    attributes = [set(vars(module)) for module in model.modules()]
    assert hf.patch(hf.patch(model)) is model
    assert classes(model) != before == classes(other)
    assert list(model.state_dict()) == keys
    assert hf.unpatch(hf.unpatch(model)) is model
    assert classes(model) == before
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert torch.equal(live_logits(model, batch), live_logits(other, batch))


@pytest.mark.parametrize("name", ["gemma3_text", "deberta-v2"])
@torch.no_grad()
def test_copies_and_checkpoints(name, tmp_path):
    model, batch = hf.patch(tiny_model(name)), tiny_batch(name)
    expected = live_logits(model, batch)
    torch.save(model, pickled := io.BytesIO())
    pickled.seek(0)
    for twin in (copy.deepcopy(model), torch.load(pickled, weights_only=False)):
        assert classes(twin) == classes(model)
        assert torch.equal(live_logits(twin, batch), expected)
        assert classes(hf.unpatch(twin)) != classes(model)
    model.save_pretrained(tmp_path)
    assert_close(live_logits(type(model).from_pretrained(tmp_path), batch), expected)


@pytest.mark.parametrize("name", ["qwen3", "deberta-v2"])
def test_gradient_checkpointing(name):
    stock, patched = (model.train() for model in twins(name))
    patched.gradient_checkpointing_enable()
    batch = tiny_batch(name)
    assert_same_gradients(gradients(patched, batch), gradients(stock, batch))


@pytest.mark.parametrize("name", ["qwen3", "qwen2_vl", "deberta-v2"])
def test_torch_compile_without_graph_breaks(name, torch_device):
    stock, patched = twins(name, torch_device)
    if name == "qwen2_vl":
        stock, patched = stock.model.language_model, patched.model.language_model
    batch = tiny_batch("llama", torch_device)
    live = batch["attention_mask"].bool()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert_close(compiled(**batch)[0][live], stock(**batch)[0][live])


@pytest.mark.parametrize("name", ["llama", "deberta-v2"])
@torch.no_grad()
def test_output_attentions(name):
    batch = tiny_batch(name)
    models = twins(name, attn_implementation="eager")
    expected, result = (model(**batch, output_attentions=True).attentions for model in models)
    assert_close(torch.stack(result)[..., 3:, :], torch.stack(expected)[..., 3:, :])


@pytest.mark.parametrize("name", ["qwen3", "gemma3_text"])
@torch.no_grad()
def test_a_hook_on_a_fused_norm_still_runs(name):
    stock, patched = twins(name)
    for model in (stock, patched):
        model.model.layers[0].self_attn.k_norm.register_forward_hook(lambda m, x, y: y.cumsum(1))
    assert_close(live_logits(patched, tiny_batch(name)), live_logits(stock, tiny_batch(name)))


@pytest.mark.parametrize("name", ["llama", "qwen3"])
@torch.no_grad()
def test_offloaded_model(name):
    accelerate = pytest.importorskip("accelerate")
    model, batch = tiny_model(name), tiny_batch(name)
    expected = live_logits(model, batch)
    accelerate.cpu_offload(model, execution_device=torch.device("cpu"))
    assert_close(live_logits(hf.patch(model), batch), expected)
    assert torch.equal(live_logits(hf.unpatch(model), batch), expected)


def subclassed_attention(model):
    attention = model.model.layers[1].self_attn
    attention.__class__ = type("LlamaAttention", (type(attention),), {})


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (subclassed_attention, "must hold 2 of transformers' own LlamaAttention, got 1"),
        (lambda m: setattr(m.model.layers[1].self_attn, "forward", print), "another library"),
        (lambda m: setattr(m.model.rotary_emb, "attention_scaling", 2.0), "differs from what"),
        (lambda m: m.model.rotary_emb.inv_freq.mul_(0.5), "differs from what its config describes"),
    ],
)
def test_an_altered_model_is_refused_untouched(tamper, message):
    model = tiny_model("llama")
    tamper(model)
    before = classes(model)
    with pytest.raises(ValueError, match=message):
        hf.patch(model)
    assert classes(model) == before


def test_a_forward_that_rotates_in_another_way_is_refused(monkeypatch):
    model = tiny_model("llama")
    stock = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(stock, "forward", lambda self, hidden_states, **kwargs: None)
    with pytest.raises(ValueError, match=r"does not use \['apply_rotary_pos_emb'\]"):
        hf.patch(model)


def test_rebinding_reaches_through_decorators_and_leaves_the_original():
    @transformers.utils.deprecation.deprecate_kwarg("old", "99.0", new_name="number")
    def function(number, *, shift=1):
        return abs(number.real) + shift

    assert rebind(function, {"abs": lambda x: -x}, {"real": "imag"})(3 + 4j) == -3
    assert function(3 + 4j) == 4


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma3_text"])
@torch.no_grad()
def test_static_cache_and_packed_sequences(name, torch_device):
    stock, patched = twins(name, torch_device)
    batch = tiny_batch(name, torch_device)
    options = {"max_new_tokens": 3, "do_sample": False, "disable_compile": True}
    result = patched.generate(**batch, cache_implementation="static", **options)
    assert torch.equal(result, stock.generate(**batch, **options))
    packed = {"input_ids": batch["input_ids"][:1], "use_cache": False}
    packed["position_ids"] = torch.arange(9, device=torch_device)[None] % 5
    assert_close(patched(**packed).logits, stock(**packed).logits)


@pytest.mark.parametrize("model_type", ["cohere", "bert"])
def test_an_unverified_architecture_is_refused(model_type):
    config = transformers.AutoConfig.for_model(model_type, **DENSE)
    with pytest.raises(ValueError, match=r"no verified architecture.*LlamaModel"):
        hf.patch(transformers.AutoModel.from_config(config))
    with pytest.raises(TypeError, match=r"model must be a torch.nn.Module, got str"):
        hf.patch(model_type)


@pytest.fixture
def pretrained():
    name, threads = "HuggingFaceTB/SmolLM2-135M-Instruct", torch.get_num_threads()
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    torch.set_num_threads(1)  # on a busy machine, threads that spin take ten times as long
    yield tokenizer, model
    torch.set_num_threads(threads)


def test_the_example(pretrained, monkeypatch, capsys):
    script = str(Path(__file__).parents[1] / "examples" / "patched_model.py")
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(script)
    assert "Same tokens as before patching: True" in capsys.readouterr().out


def test_pretrained_model_generates_the_same_tokens(pretrained, torch_device):
    tokenizer, model = pretrained
    prompts = ["The capital of France is", "Rotary embeddings encode the position of a token by"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt").to(torch_device)
    options = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False}
    expected = model.to(torch_device).generate(**batch, **options)
    assert torch.equal(hf.patch(model).generate(**batch, **options), expected)
    assert "Paris" in tokenizer.decode(expected[0])
