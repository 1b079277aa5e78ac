"""Whole transformers models in eager mode, patched against unpatched.

The weights are random, in the shapes of published models, so nothing is downloaded.
"""

import argparse
import copy
import importlib.util
import statistics
import time
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
import transformers

from tvm_rope import hf

from . import report, timing

PROMPT_TOKENS = 128
_MIN_ROUNDS = 2
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")


def _config(model_type: str, sizes: tuple[int, ...], vocabulary: int, **rest):
    rest |= dict(zip(_SIZES, sizes, strict=True), vocab_size=vocabulary, tie_word_embeddings=True)
    return transformers.AutoConfig.for_model(model_type, **rest)


DECODERS = {
    "SmolLM2-135M": _config("llama", (30, 576, 1536, 9), 49152, num_key_value_heads=3),
    "Qwen3-0.6B": _config("qwen3", (28, 1024, 3072, 16), 151936, num_key_value_heads=8),
    "Llama-3.2-1B": _config("llama", (16, 2048, 8192, 32), 128256, num_key_value_heads=8),
}
DEBERTA_V3_BASE = _config(
    "deberta-v2",
    (12, 768, 3072, 12),
    128100,
    relative_attention=True,
    position_buckets=256,
    position_biased_input=False,
    pos_att_type="p2c|c2p",
    norm_rel_ebd="layer_norm",
    share_att_key=True,
)
# Batch and length, by device.
TRAINING_BATCH = {"cuda": (4, 1024), "cpu": (1, 256)}
DEBERTA_BATCHES = {"cuda": [(16, 512), (2, 2048), (1, 128)], "cpu": [(1, 512), (1, 128)]}
DEBERTA_TRAINING_BATCH = {"cuda": (16, 512), "cpu": (1, 512)}
DEFAULT_DECODERS = {"cuda": [*DECODERS], "cpu": ["SmolLM2-135M"]}


class Bench(NamedTuple):
    device: str
    dtype: torch.dtype
    seconds: float


def twins(kind, config, bench: Bench) -> dict[str, torch.nn.Module]:
    """Both share their weights, so both meet the same memory."""
    torch.manual_seed(0)
    with torch.device(bench.device):
        stock = kind.from_config(config, dtype=bench.dtype).eval()
    shared = {id(parameter): parameter for parameter in stock.parameters()}
    return {"transformers": stock, "patched": hf.patch(copy.deepcopy(stock, shared))}


def random_tokens(model, shape: tuple[int, int]) -> torch.Tensor:
    return torch.randint(1, model.config.vocab_size, shape, device=model.device)


def check(calls: Mapping[str, timing.Call]) -> None:
    expected = calls["transformers"]()
    tolerance = 1e-4 if expected.dtype == torch.float32 else 8 * torch.finfo(expected.dtype).eps
    for name, call in calls.items():
        error = (call().float() - expected.float()).norm() / expected.float().norm()
        if not error < tolerance:
            raise AssertionError(f"{name} differs from transformers by {error:.2g}")


def compare(calls: Mapping[str, timing.Call], bench: Bench) -> report.Row:
    """Median milliseconds. A machine drifts by more than RoPE costs, so ratios are per round."""
    wait = torch.cuda.synchronize if bench.device == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}

    def timed(name: str) -> float:
        start = time.perf_counter()
        calls[name]()
        wait()
        times[name].append(time.perf_counter() - start)
        return times[name][-1]

    # Each round runs the rivals there and back, so that none profits from its place.
    timers = dict(enumerate(partial(timed, name) for name in [*calls, *reversed(calls)]))
    for call in calls.values():
        call()
    wait()
    round_seconds = sum(timing.sample(timers, 1).values()) / 1e6
    rounds = max(_MIN_ROUNDS, int(bench.seconds / round_seconds))
    timing.sample(timers, rounds)
    kept = {name: each[-2 * rounds :] for name, each in times.items()}
    ratios = [a / b for a, b in zip(kept["transformers"], kept["patched"], strict=True)]
    return {name: 1e3 * statistics.median(each) for name, each in kept.items()} | {
        "Speed-up": f"{statistics.median(ratios):.3f}",
        "Pairs won": f"{sum(ratio > 1 for ratio in ratios)} of {len(ratios)}",
    }


@torch.inference_mode()
def decode_rates(models, bench: Bench) -> report.Row:
    prompt = random_tokens(models["patched"], (1, PROMPT_TOKENS))

    def decoding(model) -> timing.Call:
        cache = model(prompt).past_key_values

        def decode() -> torch.Tensor:
            logits = model(prompt[:, :1], past_key_values=cache).logits
            logits.argmax().item()
            cache.crop(-1)
            return logits

        return decode

    calls = {name: decoding(model) for name, model in models.items()}
    check(calls)
    row = compare(calls, bench)
    return row | {name: 1e3 / row[name] for name in calls}


def training_times(models, shape: tuple[int, int], bench: Bench) -> report.Row:
    ids = random_tokens(models["patched"], shape)
    # A rate of zero does the same work and keeps the weights.
    optimiser = torch.optim.AdamW(models["patched"].parameters(), lr=0.0, fused=True)

    def training(model) -> timing.Call:
        labels = ids if model.can_generate() else ids[:, 0] % 2

        def step() -> None:
            model.train()(ids, labels=labels, use_cache=False).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        return step

    return compare({name: training(model) for name, model in models.items()}, bench)


def decoder_rows(names: list[str], bench: Bench) -> Iterator[report.Row]:
    for name in names:
        models = twins(transformers.AutoModelForCausalLM, DECODERS[name], bench)
        yield {"Model": name, "Measure": "Decode, tokens/s"} | decode_rates(models, bench)
        batch, length = shape = TRAINING_BATCH[bench.device]
        row = {"Model": name, "Measure": f"Training step, {batch} x {length:,}, ms"}
        yield row | training_times(models, shape, bench)


def disentangled_flash(backbone, lengths: list[int]):
    """At its best: prepared for each length, and told that there is no padding."""
    from disentangled_flash import optimize_deberta

    twin = copy.deepcopy(backbone)
    optimize_deberta(twin, sequence_lengths=lengths, assume_unpadded=True)
    return twin


def deberta_rows(bench: Bench) -> Iterator[report.Row]:
    device = bench.device
    models = twins(transformers.AutoModelForSequenceClassification, DEBERTA_V3_BASE, bench)
    backbones = {name: model.deberta for name, model in models.items()}
    if device == "cuda" and importlib.util.find_spec("disentangled_flash"):
        lengths = [length for _, length in DEBERTA_BATCHES[device]]
        backbones["disentangled-flash"] = disentangled_flash(backbones["transformers"], lengths)
    for batch, length in DEBERTA_BATCHES[device]:
        ids = random_tokens(models["patched"], (batch, length))
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if peer := backbones.get("disentangled-flash"):
            peer.encoder.activate_shape(length)
        calls = {name: lambda m=model, x=inputs: m(**x)[0] for name, model in backbones.items()}
        with torch.inference_mode():
            check(calls)
            times = compare(calls, bench)
        yield {"Milliseconds": f"Inference, {batch} x {length:,}"} | times
    batch, length = shape = DEBERTA_TRAINING_BATCH[device]
    times = training_times(models, shape, bench)
    yield {"Milliseconds": f"Training step, {batch} x {length:,}"} | times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["decoders", "deberta"])
    parser.add_argument("--device", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--seconds", type=float, help="per row; default: 0.5 on a GPU, 10 on a CPU")
    parser.add_argument("--decoders", nargs="+", choices=DECODERS)
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    seconds = arguments.seconds or (0.5 if device == "cuda" else 10)
    bench = Bench(device, getattr(torch, arguments.dtype), seconds)
    if arguments.suite == "deberta":
        rows = deberta_rows(bench)
    else:
        rows = decoder_rows(arguments.decoders or DEFAULT_DECODERS[device], bench)
    report.publish(f"models_{arguments.suite}_{device}", rows, device)


if __name__ == "__main__":
    main()
