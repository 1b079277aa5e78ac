"""Prints and saves a benchmark's rows. As a command, copies saved results into the manual.

A page marks a table's place with `<!-- results: NAME -->` and `<!-- end -->`.
"""

import argparse
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tvm_rope.runtime.launcher import launcher_for

Row = dict[str, Any]
RESULTS = Path(os.environ.get("TVM_ROPE_RESULTS") or Path(__file__).parent / "results")
DOCS = Path(__file__).parent.parent / "docs"


def publish(name: str, rows: Iterable[Row], device: str) -> list[Row]:
    """Prints rows as they come and saves after each, so an interrupted run keeps what it has."""
    if device == "cuda":
        machine = torch.cuda.get_device_name()
    else:
        launcher, cpu = launcher_for("llvm"), ("cpu", 0)
        model = f"{launcher.device_name(cpu)} ({launcher.arch(cpu, None)})"
        machine = f"{model}, {torch.get_num_threads()} threads"
    result: Row = {"machine": f"{machine}, PyTorch {torch.__version__}", "rows": []}
    RESULTS.mkdir(parents=True, exist_ok=True)
    print(f"\n{name}: {result['machine']}")
    for row in rows:
        if not result["rows"]:
            print(_line(row))
        print(_line(row.values()), flush=True)
        result["rows"].append(row)
        (RESULTS / f"{name}.json").write_text(json.dumps(result))
    return result["rows"]


def markdown(result: Row) -> str:
    columns = list(dict.fromkeys(column for row in result["rows"] for column in row))
    lines = [_line(columns), "|---" * len(columns) + "|"]
    lines += [_line(row.get(column) for column in columns) for row in result["rows"]]
    return "\n".join([*lines, "", f"Measured on {result['machine']}."])


def _line(cells: Iterable[Any]) -> str:
    def text(cell: Any) -> str:
        if isinstance(cell, float):
            return f"{cell:,.{0 if cell >= 100 else 1 if cell >= 10 else 2}f}"
        return "" if cell is None else f"{cell:,}" if isinstance(cell, int) else str(cell)

    return f"| {' | '.join(map(text, cells))} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help=f"default: all in {RESULTS}")
    for path in parser.parse_args().files or sorted(RESULTS.glob("*.json")):
        marker, result = f"<!-- results: {path.stem} -->", json.loads(path.read_text())
        for page in DOCS.glob("*.md"):
            before, found, rest = page.read_text().partition(marker)
            if found:
                after = rest[re.search("<!-- end -->", rest).start() :]
                page.write_text(f"{before}{marker}\n{markdown(result)}\n{after}")
                print(f"{path.stem} -> {page.name}")

    from .plot import draw

    draw(RESULTS, DOCS / "performance.png")


if __name__ == "__main__":
    main()
