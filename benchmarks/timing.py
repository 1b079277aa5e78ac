"""Times rivals in turn, round after round, so that all of them meet the same machine."""

from collections.abc import Mapping, Sequence

import torch

from tvm_rope.timers import Call, copies_to_evict, graph_timer, loop_timer, sample

__all__ = ["Call", "copies_to_evict", "device_times", "sample", "wall_times"]


def device_times(rivals: Mapping[str, Sequence[Call]], device: str) -> dict[str, float]:
    """Microseconds per call; each rival has one call per set of buffers.

    A GPU replays the calls from a CUDA graph, which leaves out the host. A CPU gives wall time.
    """
    if device != "cuda":
        return wall_times({name: calls[0] for name, calls in rivals.items()}, device)
    return sample({name: graph_timer(calls) for name, calls in rivals.items()})


def wall_times(rivals: Mapping[str, Call], device: str) -> dict[str, float]:
    """Microseconds per call in a Python loop, including the wait for the device at its end."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    rounds = 7 if device == "cuda" else 31  # a CPU's times scatter most
    return sample({name: loop_timer(call, wait) for name, call in rivals.items()}, rounds)
