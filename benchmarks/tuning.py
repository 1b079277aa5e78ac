"""What the shipped logs measured. With --record, renews them on this machine first."""

import argparse
import json
import shutil
from pathlib import Path

import tvm_rope
from benchmarks import report
from tvm_rope.runtime import logs
from tvm_rope.runtime.launcher import TARGETS

CONFIGS = sorted((logs.SHIPPED / "configs").glob("*.json"))
SHOWN = {
    "rope": ("1 token", "32 tokens", "256 tokens", "2,048 tokens", "16,384 tokens"),
    "scores": tuple(
        f"{size} tokens" for size in ("1 x 64", "1 x 256", "1 x 512", "4 x 512", "2 x 2,048")
    ),
}


def row(record: logs.Record) -> report.Row:
    sizes, operator = record["sizes"], record["kernel"]["operator"]
    cells = {
        it["size"]: f"{number(it['hand_us'])} / {number(it['tuned_us'])}"
        for it in sizes
        if it["size"] in SHOWN[operator]
    }
    gain = max(1 - it["tuned_us"] / it["hand_us"] for it in sizes)
    gap = max(it["tuned_us"] / it["best_us"] - 1 for it in sizes)
    return {
        "Kernel": record["call"].removeprefix(operator).lstrip(", "),
        **cells,
        "Most saved": f"{gain:.1%}" if record["regimes"] else "hand kept",
        "Gap": f"{max(gap, 0):.1%}",
    }


def number(microseconds: float) -> str:
    return f"{microseconds:,.{0 if microseconds >= 100 else 1 if microseconds >= 10 else 2}f}"


def publish(path: Path) -> None:
    records = sorted(logs.read(path), key=lambda record: record["call"])
    report.RESULTS.mkdir(parents=True, exist_ok=True)
    for operator in SHOWN:
        if chosen := [it for it in records if it["kernel"]["operator"] == operator]:
            result = {"machine": chosen[0]["device"], "rows": [*map(row, chosen)]}
            name = f"tuning_{operator}_{path.name.partition('-')[0]}"
            (report.RESULTS / f"{name}.json").write_text(json.dumps(result))
            print(f"\n{name}\n{report.markdown(result)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--record", choices=TARGETS)
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--log-dir", type=Path, default=report.RESULTS / "tuning_logs")
    options = parser.parse_args()
    if options.record:
        tvm_rope.tune(options.record, CONFIGS, trials=options.trials, log_dir=options.log_dir)
        for path in options.log_dir.glob(f"{options.record}-*.jsonl"):
            if ".trials" not in path.suffixes:
                shutil.copy(path, logs.SHIPPED)
    for path in sorted(logs.SHIPPED.glob("*.jsonl")):
        publish(path)


if __name__ == "__main__":
    main()
