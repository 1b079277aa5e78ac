"""Whole transformers models in eager mode, patched against unpatched.

The weights are random, in the shapes of published models, so nothing is downloaded.
"""

import argparse
import copy
import importlib.util
import time
from collections.abc import Iterator, Mapping

import torch
import transformers

from tvm_rope import hf

from . import report, timing

PROMPT_TOKENS, DECODED_TOKENS = 128, 4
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


def twins(kind, config, device: str, dtype: torch.dtype) -> dict[str, torch.nn.Module]:
    """Both share their weights, so both meet the same memory."""
    torch.manual_seed(0)
    with torch.device(device):
        stock = kind.from_config(config, dtype=dtype).eval()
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


def milliseconds(calls: Mapping[str, timing.Call], device: str) -> dict[str, float]:
    """One call a round: a whole model takes long enough."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def timer(call: timing.Call) -> timing.Timer:
        def timed() -> float:
            start = time.perf_counter()
            call()
            wait()
            return time.perf_counter() - start

        timed()
        return timed

    times = timing.sample({name: timer(call) for name, call in calls.items()})
    return {name: microseconds / 1e3 for name, microseconds in times.items()}


@torch.inference_mode()
def decode_rates(models, device: str) -> dict[str, float]:
    prompt = random_tokens(models["patched"], (1, PROMPT_TOKENS))

    def decoding(model) -> timing.Call:
        cache = model(prompt).past_key_values

        def decode() -> torch.Tensor:
            for index in range(DECODED_TOKENS):
                logits = model(prompt[:, index, None], past_key_values=cache).logits
                logits.argmax().item()
            cache.crop(-DECODED_TOKENS)
            return logits

        return decode

    calls = {name: decoding(model) for name, model in models.items()}
    check(calls)
    return {name: 1e3 * DECODED_TOKENS / ms for name, ms in milliseconds(calls, device).items()}


def training_times(models, shape: tuple[int, int], device: str) -> dict[str, float]:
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

    return milliseconds({name: training(model) for name, model in models.items()}, device)


def decoder_rows(names: list[str], device: str, dtype: torch.dtype) -> Iterator[report.Row]:
    for name in names:
        models = twins(transformers.AutoModelForCausalLM, DECODERS[name], device, dtype)
        rates = decode_rates(models, device)
        row = {"Model": name, "Measure": "Decode, tokens/s"}
        yield row | rates | {"Speed-up": rates["patched"] / rates["transformers"]}
        batch, length = shape = TRAINING_BATCH[device]
        times = training_times(models, shape, device)
        yield row | {"Measure": f"Training step, {batch} x {length:,}, ms"} | with_speed_up(times)


def with_speed_up(times: dict[str, float]) -> report.Row:
    return times | {"Speed-up": times["transformers"] / times["patched"]}


def disentangled_flash(backbone, lengths: list[int]):
    """At its best: prepared for each length, and told that there is no padding."""
    from disentangled_flash import optimize_deberta

    twin = copy.deepcopy(backbone)
    optimize_deberta(twin, sequence_lengths=lengths, assume_unpadded=True)
    return twin


def deberta_rows(device: str, dtype: torch.dtype) -> Iterator[report.Row]:
    models = twins(transformers.AutoModelForSequenceClassification, DEBERTA_V3_BASE, device, dtype)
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
            times = milliseconds(calls, device)
        yield {"Milliseconds": f"Inference, {batch} x {length:,}"} | with_speed_up(times)
    batch, length = shape = DEBERTA_TRAINING_BATCH[device]
    times = training_times(models, shape, device)
    yield {"Milliseconds": f"Training step, {batch} x {length:,}"} | with_speed_up(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["decoders", "deberta"])
    parser.add_argument("--device", choices=["cuda", "cpu"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    parser.add_argument("--decoders", nargs="+", choices=DECODERS)
    arguments = parser.parse_args()
    device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if device == "cuda" else "float32"))
    if arguments.suite == "deberta":
        rows = deberta_rows(device, dtype)
    else:
        rows = decoder_rows(arguments.decoders or DEFAULT_DECODERS[device], device, dtype)
    report.publish(f"models_{arguments.suite}_{device}", rows, device)


if __name__ == "__main__":
    main()
