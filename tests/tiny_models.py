"""A tiny random model of each verified architecture, and how to compare it with its twin."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Weights this large make attention sharp, so that a wrong angle shows in the logits.
COMMON = {"vocab_size": 64, "num_hidden_layers": 2, "initializer_range": 0.15}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
DENSE = {**COMMON, **TOKENS, **SIZES, "num_key_value_heads": 2, "head_dim": 32}
WINDOWED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 16}
LONGROPE = {"type": "longrope", "short_factor": [1.5] * 12, "long_factor": list(range(2, 14))}
DEEPSEEK = {
    **COMMON,
    **TOKENS,
    **SIZES,
    "num_key_value_heads": 4,
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "max_position_embeddings": 128,
    "rope_parameters": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7},
}
IMAGE = 63
DECODERS = {
    "llama": DENSE,
    "llama dynamic": {
        **DENSE,
        "max_position_embeddings": 10,
        "rope_parameters": {"rope_type": "dynamic", "factor": 4.0},
    },
    "mistral": {**DENSE, "sliding_window": 4},
    "qwen2": {**DENSE, "max_position_embeddings": 128, "rope_parameters": YARN},
    "qwen3": {**DENSE, **WINDOWED, "use_sliding_window": True},
    "gemma2": {**DENSE, **WINDOWED, "attn_logit_softcapping": 2.0, "attn_implementation": "eager"},
    "gemma3_text": {**DENSE, **WINDOWED, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "phi3": {
        **DENSE,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 10,
        "rope_scaling": LONGROPE,
    },
    "gpt_neox": {**COMMON, **TOKENS, **SIZES},
    "gptj": {**COMMON, **TOKENS, "n_embd": 128, "n_inner": 64, "n_head": 4, "rotary_dim": 16},
    "glm": DENSE,
    "glm4": DENSE,
    "deepseek_v3": DEEPSEEK,
    "deepseek_v3 halves": {**DEEPSEEK, "rope_interleave": False, "q_lora_rank": None},
    "qwen2_vl": {
        "text_config": {**DENSE, "rope_parameters": {"mrope_section": [4, 6, 6]}},
        "vision_config": {
            "depth": 1,
            "embed_dim": 64,
            "num_heads": 2,
            "hidden_size": 128,
            "patch_size": 2,
            "initializer_range": 0.15,
        },
        "image_token_id": IMAGE,
    },
}
DEBERTA = {
    **COMMON,
    **SIZES,
    "relative_attention": True,
    "position_biased_input": False,
    "pos_att_type": "p2c|c2p",
    "max_relative_positions": 16,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
V3 = {**DEBERTA, "position_buckets": 8, "norm_rel_ebd": "layer_norm", "share_att_key": True}
ENCODERS = {
    "deberta": DEBERTA,
    "deberta-v2": V3,
    "deberta-v2 convolution": {**V3, "share_att_key": False, "conv_kernel_size": 3},
    "deberta-v2 c2p": {**DEBERTA, "pos_att_type": "c2p"},
    "deberta-v2 narrow": {**V3, "num_attention_heads": 8},
}
CONFIGS = DECODERS | ENCODERS


def tiny_model(name, device="cpu", **changes):
    torch.manual_seed(0)
    settings = copy.deepcopy(CONFIGS[name] | changes)
    config = transformers.AutoConfig.for_model(name.split()[0], **settings)
    if name in ENCODERS:
        kind = transformers.AutoModelForTokenClassification
    elif name == "qwen2_vl":
        kind = transformers.AutoModelForImageTextToText
    else:
        kind = transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:  # norms and biases start at values that hide mistakes
                parameter += 0.2 * torch.randn_like(parameter)
    return model.to(device).eval()


def tiny_batch(name, device="cpu", length=None):
    """Two sequences, the second padded on the left; for Qwen2-VL each holds an image."""
    length = length or (24 if name in ENCODERS else 9)
    ids = torch.randint(3, 60, (2, length), generator=torch.Generator().manual_seed(1))
    ids[1, :3] = 0
    batch = {"input_ids": ids}
    if name == "qwen2_vl":
        ids[0, 1:7] = ids[1, 4:6] = IMAGE
        batch["image_grid_thw"] = torch.tensor([[1, 4, 6], [1, 4, 2]])
        batch["pixel_values"] = torch.randn(32, 24, generator=torch.Generator().manual_seed(2))
        batch["mm_token_type_ids"] = (ids == IMAGE).int()
    batch["attention_mask"] = (ids != 0).long()
    return {key: value.to(device) for key, value in batch.items()}


def live_logits(model, batch):
    return model(**batch).logits[batch["attention_mask"].bool()]


def assert_close(result, expected):
    """To within float32 rounding through two layers, relative to the largest value."""
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def gradients(model, batch):
    model.zero_grad()
    live_logits(model, batch).logsumexp(-1).sum().backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(result, expected):
    assert result.keys() == expected.keys()
    # A key bias cancels in the softmax, so its gradient is rounding noise on the others' scale.
    noise = 1e-6 * max(gradient.abs().max().item() for gradient in expected.values())
    for name, wanted in expected.items():
        assert (result[name] - wanted).abs().max() <= 2e-4 * wanted.abs().max() + noise, name
