"""Reads a model's config: how it rotates, and the shapes that tuning and export need."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .families import FAMILIES, UNDESCRIBED
from .scaling import positive_number, scaling_type, whole_number

Settings = dict[str, Any]

_MAX_FILE_BYTES = 64 << 20  # anything larger is weights, named by mistake
_LANGUAGE_MODEL_KEYS = ("thinker_config", "text_config", "llm_config", "language_config")
_SPELLINGS = {
    "hidden_size": ("n_embd", "d_model"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "kv_n_heads", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "attention_head_size", "kv_channels"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length"),
    "rope_theta": ("rotary_emb_base", "rope_embedding_base", "global_rope_theta"),
    "rope_local_base_freq": ("local_rope_theta",),
    "partial_rotary_factor": ("rotary_pct", "rope_pct", "rotary_emb_fraction"),
    "rope_interleave": ("rotary_emb_interleaved",),
    "qk_norm": ("use_qk_norm",),
    "dtype": ("torch_dtype",),
}


@dataclasses.dataclass(frozen=True)
class RopeShape:
    """What one type of layer passes to `rope`.

    With latent attention (MLA) the query heads are `head_dim` wide and `nope_first` is set,
    while the key is one shared head of `key_head_dim = rotary_dim` channels.
    """

    layer_type: str | None
    heads: int
    kv_heads: int
    head_dim: int
    key_head_dim: int
    rotary_dim: int
    style: str
    nope_first: bool
    qk_norm: bool
    dtype: str | None


@dataclasses.dataclass(frozen=True)
class DisentangledShape:
    """What a DeBERTa layer passes to the disentangled operators."""

    heads: int
    head_dim: int
    span: int
    max_distance: int | None
    c2p: bool
    p2c: bool
    dtype: str | None


def model_shapes(config: Any) -> list[RopeShape] | list[DisentangledShape]:
    """One shape per type of layer; `Frequencies.from_config(config, shape.layer_type)` fits it."""
    settings = _read(config)
    if settings["model_type"] in ("deberta", "deberta-v2"):
        return [_disentangled_shape(settings)]
    return [_rope_shape(settings, layer_type) for layer_type in _parameters_by_layer(settings)]


def rope_parameters(config: Any, layer_type: str | None = None) -> tuple[int, Settings]:
    """The rotary width, and a `rope_parameters` dict that needs nothing else from the config."""
    settings = _read(config)
    parameters = _layer_parameters(settings, layer_type)
    return _rotary_dim(_layer_settings(settings, layer_type), parameters), parameters


def _load(config: Any) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    if not isinstance(config, str | os.PathLike):
        if hasattr(config, "to_dict"):
            return dict(config.to_dict())
        if hasattr(config, "model_type") or hasattr(config, "num_attention_heads"):
            return dict(vars(config))
        raise TypeError(
            "config must be a config object, a dict or the path of a config.json, "
            f"got {type(config).__name__}"
        )
    path = Path(config).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        loaded = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(
            f"config must be a config.json or its folder; cannot read {path}: {error.strerror}"
        ) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"config {path} is not a JSON config: {error}") from None
    if not isinstance(loaded, dict):
        raise ValueError(f"config {path} must hold a JSON object, got {type(loaded).__name__}")
    return loaded


def _one_spelling(raw: Mapping[str, Any]) -> Settings:
    settings = {name: value for name, value in raw.items() if value is not None}
    if isinstance(attention := settings.get("attn_config"), Mapping):  # DBRX
        settings = {**attention, **settings}
    for name, others in _SPELLINGS.items():
        for other in others:
            if other in settings:
                settings.setdefault(name, settings[other])
    return settings


def _read(config: Any) -> Settings:
    """The language model's settings under one spelling each, its family's defaults filled in."""
    settings = _one_spelling(_load(config))
    for key in _LANGUAGE_MODEL_KEYS:
        if key in settings:
            inherited: Settings = {n: settings[n] for n in ("model_type", "dtype") if n in settings}
            settings = {**inherited, **_one_spelling(_load(_as_dict(key, settings[key])))}
    model_type = str(settings.get("model_type", "")).removesuffix("_text")
    if model_type in UNDESCRIBED:
        raise ValueError(f"config is of type {model_type!r}, whose rotation needs a Table")
    # A bare dict means the usual base. An unknown family may have another, or no rotation at all.
    defaults = FAMILIES.get(model_type, {}) if model_type else {"rope_theta": 10000.0}
    return {**defaults, **settings, "model_type": model_type}


def _as_dict(name: str, value: Any) -> Settings:
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if not isinstance(value, Mapping):
        raise TypeError(f"config[{name!r}] must be a dict, got {value!r}")
    return {key: entry for key, entry in value.items() if entry is not None}


def _count(settings: Settings, name: str) -> int:
    if name not in settings:
        spellings = " or ".join(map(repr, (name, *_SPELLINGS.get(name, ()))))
        raise ValueError(f"config has no {spellings}")
    value = settings[name]
    is_whole = isinstance(value, float) and value.is_integer()  # JSON has one kind of number
    return whole_number(f"config[{name!r}]", int(value) if is_whole else value)


def _parameters_by_layer(settings: Settings) -> dict[str | None, Settings]:
    """The parameters as the config gives them, under None if all layers share them."""
    current = _as_dict("rope_parameters", settings.get("rope_parameters", {}))
    older = _as_dict("rope_scaling", settings.get("rope_scaling", {}))
    for given in (older, current):
        if given and all(isinstance(entry, Mapping) for entry in given.values()):
            layers: dict[str | None, Settings] = {n: _as_dict(n, given[n]) for n in given}
            break
    else:
        # Model cards tell people to add `rope_scaling` to a config, so it wins over the rest.
        kept = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
        shared = {n: current[n] for n in kept if n in current} | older if older else current
        if "rope_local_base_freq" not in settings and "scaled_layers" not in settings:
            return {None: shared}
        given, older, layers = {}, shared, {"full_attention": {}, "sliding_attention": {}}
    if older is not given:
        for name in settings.get("scaled_layers", layers):
            unnamed = {n: v for n, v in layers.get(name, {}).items() if n != "rope_type"}
            layers[name] = unnamed | older if older else layers.get(name, {})
    if "sliding_attention" in layers and "rope_local_base_freq" in settings:
        layers["sliding_attention"].setdefault("rope_theta", settings["rope_local_base_freq"])
    return layers


def _layer_parameters(settings: Settings, layer_type: str | None) -> Settings:
    layers = _parameters_by_layer(settings)
    if None in layers:
        known = settings.get("layer_types")
        if layer_type is not None and known and layer_type not in known:
            raise ValueError(f"layer_type must be one of {sorted(set(known))}, got {layer_type!r}")
        layer_type = None
    elif layer_type is None and len(layers) == 1:
        (layer_type,) = layers
    elif layer_type not in layers:
        raise ValueError(
            f"this model rotates by type of layer: layer_type must be one of {list(layers)}, "
            f"got {layer_type!r}"
        )
    outside = (
        "rope_theta",
        "partial_rotary_factor",
        "max_position_embeddings",
        "mrope_section",
        "mrope_interleaved",
    )
    parameters = {n: settings[n] for n in outside if n in settings} | layers[layer_type]
    if "rope_theta" not in parameters or settings.get("alibi"):
        raise ValueError(
            f"config of type {settings['model_type']!r} describes no rotary embedding: "
            "expected 'rope_theta' or 'rope_parameters', and no 'alibi'"
        )
    if "rope_ratio" in settings:  # ChatGLM
        parameters["rope_theta"] *= positive_number("config['rope_ratio']", settings["rope_ratio"])
    if "short_factor" in parameters and scaling_type(parameters) == "yarn":  # early Phi-3
        parameters["rope_type"] = "longrope"
    trained = "original_max_position_embeddings"
    if trained in settings and layer_type is None:  # Phi-3 keeps it outside, and that one counts
        parameters[trained] = settings[trained]
    elif "max_position_embeddings" in parameters:
        parameters.setdefault(trained, parameters["max_position_embeddings"])
    return parameters


def _layer_settings(settings: Settings, layer_type: str | None) -> Settings:
    """Gemma 4 gives its global layers wider heads, in either of two spellings."""
    if "per_layer_config" in settings and layer_type in settings.get("layer_types", ()):
        first = settings["layer_types"].index(layer_type)
        overrides = _as_dict("per_layer_config", settings["per_layer_config"])
        return {**settings, **{int(index): own for index, own in overrides.items()}.get(first, {})}
    if layer_type != "full_attention" or "global_head_dim" not in settings:
        return settings
    wider = {"head_dim": settings["global_head_dim"]}
    if settings.get("attention_k_eq_v") and "num_global_key_value_heads" in settings:
        wider["num_key_value_heads"] = settings["num_global_key_value_heads"]
    return settings | wider


def _head_dim(settings: Settings) -> int:
    if "head_dim" in settings:
        return _count(settings, "head_dim")
    return _count(settings, "hidden_size") // _count(settings, "num_attention_heads")


def _rotary_dim(settings: Settings, parameters: Settings) -> int:
    for name in ("qk_rope_head_dim", "rotary_dim"):
        if settings.get(name):
            return _count(settings, name)
    if scaling_type(parameters) == "proportional":
        return _head_dim(settings)
    share = positive_number("partial_rotary_factor", parameters.get("partial_rotary_factor", 1))
    if share > 1:
        raise ValueError(f"partial_rotary_factor must be at most 1, got {share}")
    return int(_head_dim(settings) * share)


def _dtype(settings: Settings) -> str | None:
    return str(settings["dtype"]).removeprefix("torch.") if "dtype" in settings else None


def _rope_shape(settings: Settings, layer_type: str | None) -> RopeShape:
    parameters = _layer_parameters(settings, layer_type)
    settings = _layer_settings(settings, layer_type)
    rotary_dim = _rotary_dim(settings, parameters)
    heads = _count(settings, "num_attention_heads")
    latent = bool(settings.get("qk_rope_head_dim") and settings.get("qk_nope_head_dim"))
    head_dim = rotary_dim + _count(settings, "qk_nope_head_dim") if latent else _head_dim(settings)
    if latent or (settings.get("multi_query") and not settings.get("new_decoder_architecture")):
        kv_heads = 1
    else:
        kv_heads = _count({"num_key_value_heads": heads} | settings, "num_key_value_heads")
    return RopeShape(
        layer_type=layer_type,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        key_head_dim=rotary_dim if latent else head_dim,
        rotary_dim=rotary_dim,
        style="gptj" if settings.get("rope_interleave") else "neox",
        nope_first=latent,
        qk_norm=bool(settings.get("qk_norm")),
        dtype=_dtype(settings),
    )


def _disentangled_shape(settings: Settings) -> DisentangledShape:
    terms = settings.get("pos_att_type", ())
    if isinstance(terms, str):
        terms = [term.strip() for term in terms.lower().split("|")]
    if not settings.get("relative_attention") or not {"c2p", "p2c"} & set(terms):
        raise ValueError(
            "config describes no disentangled attention: expected 'relative_attention' and "
            f"a 'pos_att_type' with c2p or p2c, got pos_att_type={terms!r}"
        )

    def optional(name: str) -> int:  # -1 and 0 both mean absent
        return max(whole_number(f"config[{name!r}]", settings.get(name, 0), least=-1), 0)

    reach = optional("max_relative_positions") or optional("max_position_embeddings") or 512
    buckets = optional("position_buckets") if settings["model_type"] == "deberta-v2" else 0
    return DisentangledShape(
        heads=_count(settings, "num_attention_heads"),
        head_dim=_head_dim(settings),
        span=buckets or reach,
        max_distance=reach if buckets else None,
        c2p="c2p" in terms,
        p2c="p2c" in terms,
        dtype=_dtype(settings),
    )
