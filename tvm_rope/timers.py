"""Timers for the tuner and the benchmarks. Rivals take turns, so all meet the same machine."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

Call = Callable[[], object]
Timer = Callable[[], float]
"""Runs one round, and returns the seconds per call."""

_GRAPH_CALLS = 32
_GPU_CACHE_BYTES = 200 << 20  # several times any L2 cache


def copies_to_evict(size_bytes: int, device: str) -> int:
    """How many sets of buffers a GPU timing cycles through, so that none stays in cache."""
    return min(math.ceil(_GPU_CACHE_BYTES / size_bytes), _GRAPH_CALLS) if device == "cuda" else 1


def sample[Name](timers: Mapping[Name, Timer], rounds: int = 7) -> dict[Name, float]:
    """Microseconds per call: the median of `rounds`, after one that warms up."""
    times = [{name: timer() for name, timer in timers.items()} for _ in range(rounds + 1)]
    return {name: 1e6 * statistics.median(each[name] for each in times[1:]) for name in timers}


def graph_timer(calls: Sequence[Call], round_seconds: float = 2e-3) -> Timer:
    """Replays one call per set of buffers from a CUDA graph, which leaves out the host."""
    import torch  # the other timers work without it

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
        seconds: float = start.elapsed_time(end) / 1e3 / replays
        replays = math.ceil(round_seconds / 2 / seconds)
        return seconds / len(repeated)

    timer.keeps_alive = calls  # type: ignore[attr-defined]
    return timer


def loop_timer(call: Call, wait: Call, round_seconds: float = 2e-3) -> Timer:
    """Wall time in a Python loop, including the `wait` for the device at its end."""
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
        repeats = math.ceil(round_seconds / seconds)
        return seconds

    return timer
