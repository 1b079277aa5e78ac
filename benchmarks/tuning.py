"""The shipped schedules against the hand's, at sizes that the tuner never timed.

With --record it first renews the shipped logs for this machine's architecture.
"""

import argparse
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import tvm_rope
from benchmarks import report, timing
from tvm_rope.ops import Ops
from tvm_rope.runtime import logs
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor
from tvm_rope.runtime.spec_json import encode
from tvm_rope.tuning import bench
from tvm_rope.tuning.task import plan_of
from tvm_rope.usage import tuned_calls
from tvm_rope.workloads import RopeCall, Workload

CONFIGS = sorted((logs.SHIPPED / "configs").glob("*.json"))
TOKENS = {"cuda": (2, 48, 384, 3072, 12288), "llvm": (2, 48, 384, 3072)}
BATCHES = {
    "cuda": ((1, 96), (1, 320), (16, 128), (12, 512), (3, 1024)),
    "llvm": ((1, 96), (1, 320), (16, 128), (3, 512)),
}


def record(target: str, trials: int, jobs: int | None, log_dir: Path) -> None:
    arch, _ = bench.describe(target, None)
    tvm_rope.tune(target, CONFIGS, trials=trials, jobs=jobs, log_dir=log_dir)
    shutil.copy(logs.winners_path(log_dir, target, arch), logs.SHIPPED)


def row(call: Workload, target: str, sizes: dict[str, tuple[int, int]]) -> report.Row:
    device, (arch, _) = "cuda" if target == "cuda" else "cpu", bench.describe(target, None)
    spec = plan_of(call, call.LADDER[0], target).spec
    with tempfile.TemporaryDirectory() as no_logs:
        shipped = tvm_rope.build(target, log_dir=no_logs)
        bench.check(
            bench.Subject(call, spec, target, arch), shipped._executor.kernel(spec, target, arch)
        )
    rivals, cells = {"hand": Ops(Executor(target, cached_kernel)), "shipped": shipped}, {}
    for label, size in sizes.items():
        inputs, work = bench.QuickInputs(device), plan_of(call, size, target).work
        sets = [
            call.prepare(size, inputs, "apart") for _ in range(timing.copies_to_evict(work, device))
        ]
        calls = {
            name: [functools.partial(it.run, ops) for it in sets] for name, ops in rivals.items()
        }
        times = timing.device_times(calls, device)
        cells[label] = " / ".join(
            f"{times[name]:.3g}" if times[name] < 1e3 else f"{times[name]:,.0f}" for name in rivals
        )
    records = logs.read(logs.winners_path(logs.SHIPPED, target, arch))
    measured = next(it["sizes"] for it in records if it["kernel"] == encode(spec))
    gap = max(it["tuned_us"] / it["best_us"] - 1 for it in measured)
    name = str(call).removeprefix("rope ")
    return {
        "Kernel": name,
        "Uses": shipped.schedules()[0].source,
        **cells,
        "Gap": f"{max(gap, 0):.1%}",
    }


def rows(target: str, of_rope: bool) -> Iterator[report.Row]:
    sizes = {f"{count:,} tokens": (1, count) for count in TOKENS[target]}
    if not of_rope:
        sizes = {f"{batch} x {length:,}": (batch, length) for batch, length in BATCHES[target]}
    for call in tuned_calls(CONFIGS, None):
        if isinstance(call, RopeCall) == of_rope:
            yield row(call, target, sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TOKENS)
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--jobs", type=int)
    parser.add_argument("--log-dir", type=Path, default=report.RESULTS / "tuning_logs")
    options = parser.parse_args()
    if options.record:
        record(options.target, options.trials, options.jobs, options.log_dir)
    device = "cuda" if options.target == "cuda" else "cpu"
    for name in ("rope", "scores"):
        report.publish(
            f"tuning_{name}_{options.target}", rows(options.target, name == "rope"), device
        )


if __name__ == "__main__":
    main()
