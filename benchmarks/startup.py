"""From `build` or `load` to the first result, in a fresh process that has done its imports."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator

from benchmarks import report
from tvm_rope import export
from tvm_rope.runtime.logs import SHIPPED

CONFIG = SHIPPED / "configs" / "llama-3-8b.json"
PROGRAM = """
import sys, time, torch, tvm_rope
target, device, config, bundle = sys.argv[1:]
q, k = (torch.ones(4, heads, 128, dtype=torch.bfloat16, device=device) for heads in (32, 8))
angles, positions = tvm_rope.Frequencies.from_config(config), torch.arange(4, device=device)
start = time.perf_counter()
ops = tvm_rope.load(bundle) if bundle else tvm_rope.build(target)
ops.rope(q, k, angles, positions, inplace=True)
if device == "cuda":
    torch.cuda.synchronize()
print(time.perf_counter() - start, "tvm" in sys.modules)
"""


def rows(target: str, device: str, repeats: int) -> Iterator[report.Row]:
    def first_call(name: str, cache: str, bundle: str = "", repeats: int = 1) -> report.Row:
        command = [sys.executable, "-c", PROGRAM, target, device, CONFIG, bundle]
        environment = os.environ | {"TVM_ROPE_CACHE": cache}
        runs = [subprocess.check_output(command, env=environment).split() for _ in range(repeats)]
        milliseconds = 1e3 * statistics.median(float(seconds) for seconds, _ in runs)
        return {
            "Start": name,
            "ms": milliseconds,
            "Imports TVM": "yes" if runs[0][1] == b"True" else "no",
        }

    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryDirectory() as bundle:
        yield first_call("`build`, empty cache", cache)
        yield first_call("`build`, filled cache", cache, repeats=repeats)
        start = time.perf_counter()
        count = export(target, CONFIG, out=bundle, quiet=True)
        size = sum(entry.stat().st_size for entry in os.scandir(bundle)) / 1e6
        print(f"export took {time.perf_counter() - start:.0f} s")
        yield first_call(f"`load`, {count} kernels in {size:.1f} MB", cache, bundle, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=("cuda", "llvm"))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    device = "cuda" if options.target == "cuda" else "cpu"
    report.publish(
        f"startup_{options.target}", rows(options.target, device, options.repeats), device
    )


if __name__ == "__main__":
    main()
