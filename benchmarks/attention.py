"""Fused disentangled attention beside its peers: 12 heads of 64, DeBERTa-v3's distances."""

import argparse
from collections.abc import Iterator
from functools import partial

import torch

from . import attention_peers as peers
from . import report, timing

SHAPES = {
    "cuda": ["1x128", "1x512", "64x128", "16x512", "2x2048", "1x8192"],
    "cpu": ["1x32", "1x128", "1x512", "1x2048"],
}
OURS, LIMIT = "tvm_rope", "No position terms (SDPA)"


def rows(device: str, dtype: torch.dtype, shapes: list[str], tuning: str) -> Iterator[report.Row]:
    for shape in shapes:
        batch, length = map(int, shape.split("x"))
        makers = {OURS: peers.tvm_rope}
        if device == "cuda":
            makers["FlashDeBERTa"] = peers.flashdeberta
            makers["disentangled-flash"] = partial(peers.disentangled_flash, tuning=tuning)
        else:
            makers["transformers"] = peers.transformers
        x = peers.Inputs.random(batch, length, dtype, device)
        calls = {name: make(x) for name, make in makers.items()}
        ours = calls[OURS]()
        for name, call in calls.items():
            error = (call() - ours).norm() / ours.norm()
            if not error < 16 * torch.finfo(dtype).eps:
                raise AssertionError(f"{name} differs from {OURS} by {error:.2g} at {shape}")
        calls[LIMIT] = peers.plain_attention(x)
        times = timing.device_times({name: [call] for name, call in calls.items()}, device)
        fastest_peer = min(times[name] for name in makers if name != OURS)
        speed_up = fastest_peer / times[OURS]
        yield {"Batch x length": f"{batch} x {length:,}", **times, "Speed-up": speed_up}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", help="default: bfloat16 on cuda, float32 on the CPU")
    parser.add_argument("--shapes", nargs="+", metavar="BATCHxLENGTH")
    parser.add_argument("--tuning", default="auto", help="disentangled-flash's tuning mode")
    arguments = parser.parse_args()
    device = arguments.device
    dtype = getattr(torch, arguments.dtype or ("bfloat16" if device == "cuda" else "float32"))
    torch.manual_seed(0)
    with torch.no_grad():
        results = rows(device, dtype, arguments.shapes or SHAPES[device], arguments.tuning)
        report.publish(f"attention_{device}", results, device)


if __name__ == "__main__":
    main()
