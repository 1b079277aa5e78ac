"""Configs in the spellings of published models, against what transformers makes of them."""

import copy
import importlib
import json

import numpy as np
import pytest

from tvm_rope.config import DisentangledShape, RopeShape, model_shapes
from tvm_rope.frequencies import Frequencies


def sized(model_type, hidden, heads, **rest):
    return {"model_type": model_type, "hidden_size": hidden, "num_attention_heads": heads, **rest}


def phi3(kind, pairs, **rest):
    factors = {"short_factor": [1.5] * pairs, "long_factor": list(range(1, pairs + 1))}
    lengths = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096}
    return sized("phi3", 3072, 32, rope_scaling={"type": kind, **factors}, **lengths, **rest)


YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
LLAMA3 = sized(
    "llama",
    4096,
    32,
    num_key_value_heads=8,
    rope_theta=500000.0,
    torch_dtype="bfloat16",
    rope_scaling={
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
)
DEEPSEEK = sized(
    "deepseek_v3",
    7168,
    128,
    qk_rope_head_dim=64,
    qk_nope_head_dim=128,
    max_position_embeddings=163840,
    rope_scaling={**YARN, "beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
)
GEMMA3 = {
    "model_type": "gemma3",
    "torch_dtype": "bfloat16",
    "text_config": {
        "model_type": "gemma3_text",
        "hidden_size": 2560,
        "rope_scaling": {"factor": 8.0, "rope_type": "linear"},
    },
}
QWEN2_VL = sized(
    "qwen2_vl", 1536, 12, rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]}
)
QWEN3_VL = {
    "model_type": "qwen3_vl",
    "text_config": sized(
        "qwen3_vl_text",
        4096,
        32,
        rope_theta=5000000,
        rope_scaling={
            "rope_type": "default",
            "mrope_interleaved": True,
            "mrope_section": [24, 20, 20],
        },
    ),
}
DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 4096}
# Each config, and the module and class that turn it into frequencies in transformers.
PUBLISHED = [
    (sized("llama", 4096, 32, rope_scaling=None), "llama.Llama"),
    (LLAMA3, "llama.Llama"),
    (sized("llama", 4096, 32, **DYNAMIC), "llama.Llama"),
    ({"model_type": "llava", "text_config": {"model_type": "llama"}}, "llama.Llama"),
    (sized("mistral", 5120, 32, head_dim=128, rope_theta=1e6), "mistral.Mistral"),
    (sized("qwen2", 3584, 28, rope_theta=1e6, rope_scaling=YARN), "qwen2.Qwen2"),
    (sized("qwen3", 1024, 16, rope_theta=1000000), "qwen3.Qwen3"),
    (sized("gemma2", 2304, 8), "gemma2.Gemma2"),
    (GEMMA3, "gemma3.Gemma3"),
    (sized("gemma3_text", 1152, 4, rope_theta=2e6, rope_local_base_freq=2e4), "gemma3.Gemma3"),
    (phi3("longrope", 48), "phi3.Phi3"),
    (phi3("yarn", 48), "phi3.Phi3"),
    (phi3("longrope", 36, partial_rotary_factor=0.75), "phi3.Phi3"),
    (sized("phi", 2560, 32, partial_rotary_factor=0.4), "phi.Phi"),
    (sized("gpt_neox", 2560, 32, rotary_pct=0.25, rotary_emb_base=20000), "gpt_neox.GPTNeoX"),
    (sized("glm4", 4096, 32), "glm4.Glm4"),
    (DEEPSEEK, "deepseek_v3.DeepseekV3"),
    (
        sized("gpt_oss", 2880, 64, head_dim=64, rope_scaling={**YARN, "truncate": False}),
        "gpt_oss.GptOss",
    ),
    (sized("olmo3", 4096, 32, rope_scaling={**YARN, "rope_type": "yarn"}), "olmo3.Olmo3"),
    (
        sized("modernbert", 768, 12, global_rope_theta=16e4, local_rope_theta=2e4),
        "modernbert.ModernBert",
    ),
    (QWEN2_VL, "qwen2_vl.Qwen2VL"),
    (QWEN3_VL, "qwen3_vl.Qwen3VLText"),
]


def transformers_config(saved):
    transformers = pytest.importorskip("transformers")
    return transformers.CONFIG_MAPPING[saved["model_type"]].from_dict(copy.deepcopy(saved))


@pytest.mark.parametrize(("saved", "owner"), PUBLISHED, ids=[owner for _, owner in PUBLISHED])
def test_published_spellings_match_transformers(saved, owner):
    config = transformers_config(saved)
    import torch

    family, prefix = owner.split(".")
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    untouched = copy.deepcopy(saved)
    for source in (saved, config, json.loads(config.to_json_string())):
        for shape in model_shapes(source):
            frequencies = Frequencies.from_config(source, shape.layer_type).at_length(9001)
            axes = frequencies.axes
            # The far position sets the length; at the near one, float32 angles are still exact.
            ids = torch.tensor([[[2, 9000]], [[5, 0]], [[11, 0]]])
            rotary = getattr(module, f"{prefix}RotaryEmbedding")(config.get_text_config())
            layer = [shape.layer_type] if shape.layer_type else []
            _, sin = rotary(torch.zeros(1), ids if axes else ids[0], *layer)
            position = ids[:, 0, 0].numpy()[list(axes)] if axes else 2
            ours = frequencies.attention_factor * np.sin(position * frequencies.inverse_frequencies)
            assert sin.shape[-1] in (shape.rotary_dim, shape.rotary_dim // 2)
            np.testing.assert_allclose(ours, sin[0, 0, : len(ours)], rtol=1e-4, atol=1e-9)
    assert saved == untouched


def test_gemma4_has_wider_global_heads():
    config = transformers_config({"model_type": "gemma4_text"})
    saved = {**json.loads(config.to_json_string()), "per_layer_config": None}
    for source in (config, saved):
        widths = {shape.layer_type: shape.rotary_dim for shape in model_shapes(source)}
        assert widths == {"sliding_attention": 256, "full_attention": 512}
        turning = Frequencies.from_config(source, "full_attention").inverse_frequencies
        assert np.count_nonzero(turning) == 64


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        ({"model_type": "gptj", "n_embd": 4096, "n_head": 16, "rotary_dim": 64}, Frequencies(64)),
        ({"model_type": "chatglm", "kv_channels": 128, "rope_ratio": 500}, Frequencies(64, 5e6)),
        ({"d_model": 6144, "n_heads": 48, "attn_config": {"rope_theta": 5}}, Frequencies(128, 5)),
        ({"llm_config": sized("qwen2", 896, 14, rope_theta=1e6)}, Frequencies(64, 1e6)),
        ({"hidden_size": 4096.0, "num_attention_heads": 32.0}, Frequencies(128)),
        (phi3("su", 48), Frequencies.from_config(phi3("longrope", 48))),
        (
            {"head_dim": 64, "rope_parameters": {"rope_theta": 1e6}, "rope_scaling": YARN},
            Frequencies(64, 1e6, YARN),
        ),
    ],
)
def test_other_spellings(saved, expected):
    assert Frequencies.from_config(saved) == expected


def test_shapes():
    assert model_shapes(LLAMA3) == [
        RopeShape(None, 32, 8, 128, 128, 128, "neox", False, False, "bfloat16")
    ]
    assert model_shapes(DEEPSEEK) == [
        RopeShape(None, 128, 1, 192, 64, 64, "gptj", True, False, None)
    ]
    assert model_shapes(GEMMA3) == [
        RopeShape(layer, 8, 4, 256, 256, 256, "neox", False, True, "bfloat16")
        for layer in ("full_attention", "sliding_attention")
    ]
    v1 = sized("deberta", 768, 12, relative_attention=True, max_relative_positions=-1)
    v3 = {**v1, "model_type": "deberta-v2", "position_buckets": 256, "pos_att_type": "p2c|c2p"}
    assert model_shapes(v3) == [DisentangledShape(12, 64, 256, 512, True, True, None)]
    assert model_shapes({**v1, "pos_att_type": ["c2p"]}) == [
        DisentangledShape(12, 64, 512, None, True, False, None)
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
def test_files_as_editors_save_them(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(LLAMA3, indent=2), encoding=encoding, newline="\r\n")
    for source in (path, str(path), tmp_path):
        assert Frequencies.from_config(source) == Frequencies.from_config(LLAMA3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read .*config.json"),
        (b'{"head_dim": 64,\n}', "not a JSON config.*line"),
        (b"\x80\x81", "not a JSON config"),
        (b"[1]", "must hold a JSON object"),
    ],
)
def test_bad_files(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        Frequencies.from_config(tmp_path)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((5,), TypeError, "config must be a config object"),
        (({},), ValueError, "config has no 'hidden_size'"),
        ((sized("bert", 768, 12),), ValueError, "no rotary embedding"),
        ((sized("falcon", 768, 12, alibi=True),), ValueError, "no rotary embedding"),
        (({"head_dim": "64"},), TypeError, "head_dim.*must be an integer"),
        (({"head_dim": 64, "rope_scaling": "yarn"},), TypeError, "rope_scaling.*must be a dict"),
        (({"head_dim": 64, "rope_scaling": {"type": "ntk"}},), ValueError, "got 'ntk'"),
        (({"model_type": "ernie4_5_vl_moe"},), ValueError, "needs a Table"),
        ((GEMMA3,), ValueError, "layer_type must be one of.*sliding_attention"),
        ((GEMMA3, "local"), ValueError, "got 'local'"),
    ],
)
def test_bad_configs(arguments, error, message):
    with pytest.raises(error, match=message):
        Frequencies.from_config(*arguments)
