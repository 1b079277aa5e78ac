"""`tune`: takes all of a model's kernels through the search together, batch by batch."""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from importlib.util import find_spec
from typing import Any

import tvm_ffi
from tqdm import tqdm

from ..ops import parse_target
from ..runtime import logs
from ..scaling import whole_number
from ..spec import Knobs
from ..usage import tuned_calls
from . import bench
from .remote import RemoteDevice
from .report import table
from .task import Task, plan_of
from .workers import Compilers, Device, LocalDevice

_NEEDED = ("cloudpickle", "psutil", "xgboost")
_MOST_JOBS = 8
_FFI = "0.1.14.post1"  # with later releases, MetaSchedule's search ends in a segmentation fault


def tune(
    target: str | Mapping[str, Any],
    config: Any,
    *,
    trials: int = 64,
    log_dir: logs.Folder | None = None,
    dtype: Any = None,
    rpc: str | None = None,
    jobs: int | None = None,
    quiet: bool = False,
) -> list[logs.Record]:
    """Searches for faster schedules for a model, stores them, and returns one record per kernel.

    Args:
        config: a model's config in any form that `Frequencies.from_config` takes, or a list.
        trials: candidates per kernel, counting those that `log_dir` already holds.
        log_dir: by default where `build` looks: `TVM_ROPE_LOGS`, else the user's data folder.
        dtype: the data's type, or a list of types; by default the config's, else float32.
        rpc: a TVM RPC tracker, "HOST:PORT" or "HOST:PORT/KEY", that lends the device.
        jobs: processes that compile; by default one per core, up to 8.
        quiet: show neither the progress bar nor the closing table.
    """
    if tvm_ffi.__version__ != _FFI:
        raise RuntimeError(
            f"tuning needs apache-tvm-ffi {_FFI}, not {tvm_ffi.__version__}: tune under Python "
            "3.14 or earlier, and the logs will serve every version of Python"
        )
    if missing := [name for name in _NEEDED if not find_spec(name)]:
        raise RuntimeError(f"tuning needs {', '.join(missing)}: install tvm_rope's tuning extra")
    kind, wanted = parse_target(target)
    trials = whole_number("trials", trials)
    cores = min(len(os.sched_getaffinity(0)), _MOST_JOBS)
    jobs = cores if jobs is None else whole_number("jobs", jobs)
    calls = {plan_of(call, call.LADDER[0], kind).spec: call for call in tuned_calls(config, dtype)}
    folder = logs.writable_folder("log_dir", logs.user_folder(log_dir))
    with ExitStack() as held:
        device = held.enter_context(closing(LocalDevice() if rpc is None else RemoteDevice(rpc)))
        compilers = held.enter_context(closing(Compilers(jobs)))
        arch, name = device.run(bench.describe, kind, wanted)
        tasks = [Task(call, kind, arch, name, folder) for call in calls.values()]
        earlier = logs.read(logs.trials_path(folder, kind, arch))
        for task in tasks:
            task.resume(earlier)
        done = sum(min(len(task.trials), trials) for task in tasks)
        bar = tqdm(
            None, "searching", trials * len(tasks), unit="trial", initial=done, disable=quiet
        )
        with bar:
            records = _run(tasks, trials, device, compilers, bar)
    if not quiet:
        print(table(records, folder))
    return records


def _run(
    tasks: Sequence[Task], trials: int, device: Device, compilers: Compilers, bar: Any
) -> list[logs.Record]:
    def built(
        batches: Mapping[Task, Sequence[Knobs]], tick: Callable[[], object] = bool
    ) -> Iterator[tuple[Task, list[Any]]]:
        requests = [task.request({0: knobs}) for task, batch in batches.items() for knobs in batch]
        kernels = iter(compilers.compile(requests, tick))
        return ((task, [*itertools.islice(kernels, len(it))]) for task, it in batches.items())

    hands = compilers.compile([task.request(None) for task in tasks])
    for task, hand in zip(tasks, hands, strict=True):
        task.start(device, hand)
    while batches := {task: batch for task in tasks if (batch := task.next_batch(trials))}:
        for task, kernels in built(batches, bar.update):
            task.measure(device, batches[task], kernels)

    bar.total = bar.n  # a small space may have run out
    bar.set_description("measuring the winners again")
    for task, kernels in built({task: task.finalists() for task in tasks}):
        task.hold_final(device, kernels)
    records: dict[Task, logs.Record] = {}
    while pending := [task for task in tasks if task not in records]:
        kernels = compilers.compile([task.request(task.regimes()) for task in pending])
        for task, kernel in zip(pending, kernels, strict=True):
            if task.confirm(device, kernel):
                records[task] = task.save()
    return [records[task] for task in tasks]
