"""The closing table of a tuning run."""

from collections.abc import Sequence
from pathlib import Path

from ..runtime import logs
from ..runtime.tuned import regimes_of, serving


def table(records: Sequence[logs.Record], folder: Path) -> str:
    lines = [f"\nMicroseconds per call on {records[0]['device']}"]
    for record in records:
        lines.append(f"\n{record['call']}: {record['trials']} trials, {record['failed']} failed")
        lines.append(f"{'':>18} {'hand':>9} {'tuned':>9} {'saved':>7}  knobs")
        for row in record["sizes"]:
            hand, tuned = row["hand_us"], row["tuned_us"]
            figures = f"{hand:9.2f} {tuned:9.2f} {1 - tuned / hand:7.1%}"
            lines.append(f"{row['size']:>18} {figures}  {_knobs(record, row['work'])}")
    lines.append(f"\nThe logs are in {folder}.")
    if any(record["failed"] for record in records):
        lines.append("The file of trials there says why each failed candidate did.")
    if folder != logs.user_folder():
        lines.append(
            "To use them, set TVM_ROPE_LOGS to that folder or give it to build as log_dir."
        )
    return "\n".join(lines)


def _knobs(record: logs.Record, work: int) -> str:
    if not record["regimes"]:
        return "the hand schedule's"
    knobs = serving(regimes_of(record), work)
    return " ".join(f"{name}={value}" for name, value in knobs.items())
