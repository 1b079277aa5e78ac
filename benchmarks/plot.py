"""Draws `benchmarks.rope`'s saved results for the manual."""

import json
from pathlib import Path

from matplotlib import pyplot

_PANELS = {"rope_cuda": None, "rope_cpu": "float32"}
_HEADS = "32+8 x 128"
_LINES = {
    "Limit": {"color": "black", "linestyle": "--"},
    "tvm_rope": {"color": "C3", "marker": "o", "linewidth": 2},
    "FlashInfer": {"color": "C0", "marker": "."},
    "Liger": {"color": "C2", "marker": "."},
    "ONNX Runtime": {"color": "C4", "marker": "."},
    "torch.compile": {"color": "C7", "marker": "."},
}


def draw(results: Path, picture: Path) -> None:
    """Needs the results of both devices."""
    paths = {results / f"{name}.json": dtype for name, dtype in _PANELS.items()}
    if not all(path.exists() for path in paths):
        return
    figure, panels = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    for panel, (path, dtype) in zip(panels, paths.items(), strict=True):
        result = json.loads(path.read_text())
        rows = [row for row in result["rows"] if (row["Heads"], row.get("Type")) == (_HEADS, dtype)]
        tokens = [row["Tokens"] for row in rows]
        for name in (name for name in _LINES if name in rows[0]):
            ratios = [row[name] / row["Limit"] for row in rows]
            panel.loglog(tokens, ratios, label=name, **_LINES[name])
        title = f"{result['machine'].partition(',')[0]}, {dtype or 'bfloat16'}"
        panel.set(title=title, xlabel="Tokens", ylabel="Time / memory limit")
        panel.set_xticks(tokens, [f"{count:,}" for count in tokens])
        for formatter in (panel.yaxis.set_major_formatter, panel.yaxis.set_minor_formatter):
            formatter(
                lambda value, _: f"{value:g}" if f"{value:g}".strip("0") in ("1", "2", "5") else ""
            )
        panel.legend(frameon=False)
    figure.savefig(picture, dpi=90)
    print(f"drew {picture.name}")
