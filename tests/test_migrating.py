"""Runs each row of docs/migrating.md, as printed, against a float64 model of its entry point.

A case returns the names that the row uses, and the values expected of its results or, for a row
that works in place, of its arrays by name.
"""

import math
import re
from pathlib import Path

import numpy as np
import pytest

import tvm_rope

torch = pytest.importorskip("torch")

PAGE = (Path(__file__).parents[1] / "docs" / "migrating.md").read_text(encoding="utf-8")
ROWS = {
    entry.replace("`", ""): call
    for entry, call in re.findall(r"^\| ([^|]+) \| `(\w+\([^|]+)` \|$", PAGE, flags=re.MULTILINE)
}
CASES = {}
D, ROWS_IN_TABLE = 64, 40
LENGTHS = [3, 0, 5, 2]
CU_SEQLENS = torch.tensor([0, 3, 3, 8, 10], dtype=torch.int32)
STARTS = torch.tensor([7, 1, 0, 20], dtype=torch.int32)
RESTARTING = torch.cat([torch.arange(n) for n in LENGTHS])
SHIFTED = RESTARTING + STARTS.repeat_interleave(torch.tensor(LENGTHS))


def case(*entries):
    def register(function):
        CASES.update(dict.fromkeys(entries, function))
        return function

    return register


def turned(x, cos, sin, style, at_end=False):
    """x * cos + partner * sin, on as many channels as the per-channel cos has."""
    result = x.double().clone()
    width = cos.shape[-1]
    part = result[..., -width:] if at_end else result[..., :width]
    if style == "neox":
        partner = torch.cat([-part[..., width // 2 :], part[..., : width // 2]], -1)
    else:
        partner = torch.stack([-part[..., 1::2], part[..., ::2]], -1).flatten(-2)
    part.copy_(part * cos.double() + partner * sin.double())
    return result


def per_channel(pairs, style):
    return torch.cat([pairs, pairs], -1) if style == "neox" else pairs.repeat_interleave(2, -1)


def turned_by_pairs(x, cos, sin, style):
    """cos and sin have x's leading axes, without the heads."""
    cos, sin = (per_channel(values, style).unsqueeze(-2) for values in (cos, sin))
    return turned(x, cos, sin, style)


def speeds(width, base):
    return base ** (-torch.arange(0, width, 2).double() / width)


@case(
    "rotary_embedding",
    "rotary_embedding, on [T, H, D] views",
    "batched_rotary_embedding",
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
)
def packed_cache(entry, style):
    query, key, cache = torch.randn(10, 4, D), torch.randn(10, 2, D), torch.randn(ROWS_IN_TABLE, 32)
    positions, offsets = torch.randint(20, (10,)), torch.randint(2, (10,)) * 20
    rows = positions + offsets if "batched" in entry else positions
    expected = [turned_by_pairs(x, *cache[rows].chunk(2, -1), style) for x in (query, key)]
    if "views" not in entry and "batched" not in entry:
        query, key = query.flatten(1), key.flatten(1)
    names = {"query": query, "key": key, "cos_sin_cache": cache, "positions": positions}
    names |= {"cos_sin_cache_offsets": offsets, "head_size": D, "is_neox": style == "neox", "T": 10}
    if entry == "apply_rope_with_cos_sin_cache":
        return names, expected
    return names, {"query": expected[0].view(query.shape), "key": expected[1].view(key.shape)}


@case("rope_fwd", "rope_2c_fwd", "rope_cached_fwd", "rope_cached_2c_fwd", "rope_thd_fwd")
def aiter(entry, style):
    # One style is tried per pair at the front of the head, the other per channel at its end.
    reuse_freqs_front_part = style == "neox"
    nope_first = not reuse_freqs_front_part
    freqs = torch.randn(10, 1, 1, 16) * 50
    cos, sin = freqs.double().cos(), freqs.double().sin()
    names = {"freqs": freqs, "cos": cos.float(), "sin": sin.float(), "nope_first": nope_first}
    if reuse_freqs_front_part:
        cos, sin = per_channel(cos, style), per_channel(sin, style)
    x, y = torch.randn(10, 2, 4, D), torch.randn(10, 2, 2, D)
    if "thd" in entry:
        x, cos, sin = x[:, 0], cos[RESTARTING, 0], sin[RESTARTING, 0]
    names |= {"x": x, "y": y, "R": cos.shape[-1], "cu_seqlens": CU_SEQLENS}
    if "2c" not in entry:
        return names, [turned(x, cos, sin, style, nope_first)]
    names |= {"out_x": torch.empty_like(x), "out_y": torch.empty(2, 10, 2, D).transpose(0, 1)}
    return names, {f"out_{n}": turned(names[n], cos, sin, style, nope_first) for n in "xy"}


@case("rope_2d_fwd")
def aiter_image(entry, style):
    x = torch.randn(2, 3 * 5, 4, D)
    (cos_h, sin_h), (cos_w, sin_w) = torch.randn(2, 3, D // 2), torch.randn(2, 5, D // 2)
    front, back = x.unflatten(1, (3, 5)).chunk(2, -1)
    by_row = turned(front, cos_h[:, None, None], sin_h[:, None, None], style)
    by_column = turned(back, cos_w[:, None], sin_w[:, None], style)
    names = {"x": x, "cos_h": cos_h, "sin_h": sin_h, "cos_w": cos_w, "sin_w": sin_w}
    return names | {"height": 3, "width": 5}, [torch.cat([by_row, by_column], -1).flatten(1, 2)]


@case("rope_cuda")
def exllama(entry, style):
    x, (cos, sin) = torch.randn(2, 5, 4, D).half(), torch.randn(2, ROWS_IN_TABLE, D).half()
    expected = turned(x, cos[9:14, None], sin[9:14, None], "neox")
    return {"x": x, "cos": cos, "sin": sin, "head_dim": D, "past_len": 9}, {"x": expected}


@case("RoPE, packed QKV", "RoPE, one array", "RoPE, scaled", "RoPE, scaled, with no table")
def neuroflow(entry, style):
    scale = 4 if "scaled" in entry else 1
    radians = torch.outer(torch.arange(ROWS_IN_TABLE).double() / scale, speeds(D, 10000))
    offset = 20 if "no table" in entry else ROWS_IN_TABLE - 4
    rows = offset + torch.arange(10)
    rows = rows % ROWS_IN_TABLE if "scaled" in entry else rows.clamp(max=ROWS_IN_TABLE - 1)
    packed = torch.randn(10, 3, 2, D)
    expected = packed.double()
    for part in range(1 if "one array" in entry else 2):
        expected[:, part] = turned_by_pairs(
            packed[:, part], radians[rows].cos(), radians[rows].sin(), style
        )
    names = {"packed": packed, "q": packed[:, 0], "k": packed[:, 1], "x": packed[:, 0]}
    names |= {"cos": radians.cos().float(), "sin": radians.sin().float()}
    return names | {"offset": offset, "scale": scale}, {"packed": expected}


@case("apply_rope", "apply_rope_pos_ids", "apply_llama31_rope", "apply_llama31_rope_pos_ids")
def flashinfer(entry, style):
    def llama31(speed):
        wavelength = 2 * math.pi / speed
        if wavelength < 8192 / 4:
            return speed
        if wavelength > 8192 / 1:
            return speed / 8
        smooth = (8192 / wavelength - 1) / (4 - 1)
        return (1 - smooth) * speed / 8 + smooth * speed

    plain = speeds(32, 5e5)
    scaled = plain.new_tensor([*map(llama31, plain.tolist())]) if "llama" in entry else plain / 8
    radians = torch.outer(SHIFTED.double(), scaled)
    q, k = torch.randn(10, 4, D), torch.randn(10, 2, D)
    names = {"q": q, "k": k, "indptr": CU_SEQLENS, "offsets": STARTS, "pos_ids": SHIFTED.int()}
    names |= {"rotary_dim": 32, "rope_theta": 5e5, "rope_scale": 8, "interleave": style == "gptj"}
    names |= {"low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
    for scaling in ("linear", "llama3"):
        names[scaling] = eval(re.search(rf"`{scaling}` is\s`([^`]+)`", PAGE)[1], dict(names))
    return names, [turned_by_pairs(x, radians.cos(), radians.sin(), style) for x in (q, k)]


@case(
    "apply_rotary_emb",
    "apply_rotary_emb, with cu_seqlens",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_kv_",
    "apply_rotary, with conjugate=True",
)
def flash_attn(entry, style):
    cos, sin = torch.randn(2, ROWS_IN_TABLE, 16)
    offsets = STARTS if style == "neox" else 6
    names = {"cos": cos, "sin": sin, "R": 32, "seqlen_offsets": offsets, "cu_seqlens": CU_SEQLENS}
    if "cu_seqlens" in entry:
        x, rows = torch.randn(10, 2, D), SHIFTED if style == "neox" else RESTARTING + 6
        return names | {"x": x}, [turned_by_pairs(x, cos[rows], sin[rows], style)]
    rows = torch.arange(5) + torch.as_tensor(offsets).reshape(-1, 1)
    cos, sin = cos[rows], -sin[rows] if "conjugate" in entry else sin[rows]
    if not entry.endswith("_"):
        x = torch.randn(4, 5, 2, D)
        return names | {"x": x}, [turned_by_pairs(x, cos, sin, style)]
    name = entry.split("_")[-2]
    fused = torch.randn(4, 5, len(name), 2, D)
    expected = fused.double()
    for part in range(len(name) - 1):
        expected[:, :, part] = turned_by_pairs(fused[:, :, part], cos, sin, style)
    return names | {name: fused}, {name: expected}


@case("apply_rotary_pos_emb", 'apply_rotary_pos_emb, with "thd"')
def transformer_engine(entry, style):
    freqs = per_channel(torch.randn(ROWS_IN_TABLE, 1, 1, 16) * 50, style)
    layout = "sbhd" if style == "neox" else "bshd"
    rows = SHIFTED if "thd" in entry else torch.arange(5)[:, None] + STARTS
    if "thd" not in entry and layout == "bshd":
        rows = rows.T
    t, radians = torch.randn(*rows.shape, 2, D), freqs[rows, 0].double()
    names = {"t": t, "freqs": freqs, "R": 32, "start_positions": STARTS, "cu_seqlens": CU_SEQLENS}
    return names | {"tensor_format": layout}, [turned(t, radians.cos(), radians.sin(), style)]


@case("disentangled attention plugin")
def tensorrt(entry, style):
    span, length, middle = 8, 20, 4
    c2c, (c2p, p2c) = torch.randn(2, length, length), torch.randn(2, 2, length, 2 * span)
    expected = c2c.double()
    for i, j in np.ndindex(length, length):
        size = abs(i - j)
        if size > middle:
            growth = math.log(size / middle) / math.log((2 * span - 1) / middle)
            size = middle + math.ceil(growth * (middle - 1))
        slot = min(max(span + (size if i > j else -size), 0), 2 * span - 1)
        expected[:, i, j] += c2p[:, i, slot].double() + p2c[:, j, slot].double()
    return {"c2c": c2c, "c2p": c2p, "p2c": p2c, "span": span, "factor": 0.125}, [expected / 8]


def moved(names, device):
    """The tensors on `device`, with their strides and the memory that they share."""
    storages = {}

    def move(x):
        storage = x.untyped_storage()
        storage = storages.setdefault(storage.data_ptr(), storage.to(device=torch.device(device)))
        return x.new_empty(0, device=device).set_(storage, x.storage_offset(), x.shape, x.stride())

    return {name: move(x) if torch.is_tensor(x) else x for name, x in names.items()}


def run_row(entry, names, style):
    scope = {"style": style, "D": D, "disentangled_scores": tvm_rope.disentangled_scores}
    exec(re.search(r"```python\n(.*?)```", PAGE, flags=re.DOTALL)[1], scope)
    results = eval(ROWS[entry], scope | names)
    return [x for x in results if x is not None] if isinstance(results, tuple) else [results]


def test_every_row_has_a_reference():
    assert sorted(ROWS) == sorted(CASES)


@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize("entry", CASES)
def test_row(entry, style, torch_device):
    torch.manual_seed(0)
    names, expected = CASES[entry](entry, style)
    names = moved(names, torch_device)
    results = run_row(entry, names, style)
    if isinstance(expected, dict):
        results, expected = [names[name] for name in expected], expected.values()
    for result, wanted in zip(results, expected, strict=True):
        rounding = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result.double().cpu(), wanted, rtol=rounding, atol=3e-6)


@pytest.mark.parametrize("style", ["neox", "gptj"])
@pytest.mark.parametrize("entry", [entry for entry in CASES if re.match("apply_(rope|ll)", entry)])
def test_row_matches_flashinfer_itself(entry, style):
    if not torch.cuda.is_available():
        pytest.skip("FlashInfer needs a CUDA device")
    import inspect

    theirs = getattr(pytest.importorskip("flashinfer.rope"), entry)
    torch.manual_seed(0)
    names = moved(CASES[entry](entry, style)[0], "cuda")
    data = [name for name in ("q", "k", "query", "key") if name in names]
    names |= {name: names[name].half() for name in data}
    arguments = {name: names[name] for name in inspect.signature(theirs).parameters}
    arguments |= {name: names[name].clone() for name in data}
    expected, results = theirs(**arguments), run_row(entry, names, style)
    if entry.endswith("inplace"):
        expected, results = ([source[name] for name in data] for source in (arguments, names))
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result.flatten(1), wanted.flatten(1), rtol=1e-3, atol=1e-4)
