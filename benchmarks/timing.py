"""Times rivals in turn, round after round, so that all of them meet the same machine."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch

Call = Callable[[], object]
Timer = Callable[[], float]
_ROUNDS = 7
_ROUND_SECONDS = 2e-3
_GRAPH_CALLS = 32
_GPU_CACHE_BYTES = 200 << 20  # several times any L2 cache


def copies_to_evict(size_bytes: int, device: str) -> int:
    """How many sets of buffers a GPU benchmark cycles through, so that none stays in cache."""
    return min(math.ceil(_GPU_CACHE_BYTES / size_bytes), _GRAPH_CALLS) if device == "cuda" else 1


def device_times(rivals: Mapping[str, Sequence[Call]], device: str) -> dict[str, float]:
    """Microseconds per call; each rival has one call per set of buffers.

    A GPU replays the calls from a CUDA graph, which leaves out the host. On a CPU this is wall time.
    """
    if device != "cuda":
        return wall_times({name: calls[0] for name, calls in rivals.items()}, device)
    return sample({name: _graph_timer(calls) for name, calls in rivals.items()})


def wall_times(rivals: Mapping[str, Call], device: str) -> dict[str, float]:
    """Microseconds per call in a Python loop, including the wait for the device at its end."""
    return sample({name: _loop_timer(call, device) for name, call in rivals.items()})


def sample(timers: Mapping[str, Timer]) -> dict[str, float]:
    """The median of several rounds, after one that warms up."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(_ROUNDS + 1)]
    return {name: 1e6 * statistics.median(each[name] for each in rounds[1:]) for name in timers}


def _graph_timer(calls: Sequence[Call]) -> Timer:
    for call in (calls[0], *calls):
        call()
    repeated = [*calls] * (math.ceil(_GRAPH_CALLS / len(calls)) if len(calls) > 4 else 3)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        for call in repeated:
            call()
        graph.capture_end()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replays = 1

    def timer() -> float:
        nonlocal replays
        graph.replay()  # keeps the GPU busy while the timed replays are queued
        start.record()
        for _ in range(replays):
            graph.replay()
        end.record()
        end.synchronize()
        seconds = start.elapsed_time(end) / 1e3 / replays
        replays = math.ceil(_ROUND_SECONDS / 2 / seconds)
        return seconds / len(repeated)

    timer.keeps_alive = calls  # type: ignore[attr-defined]
    return timer


def _loop_timer(call: Call, device: str) -> Timer:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    call()
    call()
    repeats = 3

    def timer() -> float:
        nonlocal repeats
        call()  # brings this rival's buffers and threads back
        wait()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        wait()
        seconds = (time.perf_counter() - start) / repeats
        repeats = math.ceil(_ROUND_SECONDS / seconds)
        return seconds

    return timer
