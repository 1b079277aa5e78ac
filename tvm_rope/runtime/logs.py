"""Tuning logs on disk: one JSON record per line, each with a format version and a checksum.

A folder has two files per target and architecture: the winners, and every trial behind them.
"""

import json
import os
import warnings
import zlib
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from filelock import FileLock
from platformdirs import user_data_path

from .spec_json import spell

FORMAT = 1
SHIPPED = Path(__file__).parent.parent / "tuning_logs"

Record = dict[str, Any]
Folder = str | os.PathLike[str]


def user_folder(log_dir: Folder | None = None) -> Path:
    if log_dir is not None and not isinstance(log_dir, str | os.PathLike):
        raise TypeError(f"log_dir is a {type(log_dir).__name__}; expected a path or None")
    chosen = log_dir or os.environ.get("TVM_ROPE_LOGS")
    default = user_data_path("tvm_rope") / "tuning_logs"
    return Path(chosen or default).expanduser().absolute()


def writable_folder(label: str, path: Folder) -> Path:
    """Creates it if need be, so that a mistake shows before any long work."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{label} is a {type(path).__name__}; expected a path")
    folder = Path(path).expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(
            f"{label} is {str(path)!r}; expected a folder that can be written ({error.strerror})"
        ) from None
    return folder


def winners_path(folder: Path, target: str, arch: str) -> Path:
    return folder / f"{target}-{arch}.jsonl"


def trials_path(folder: Path, target: str, arch: str) -> Path:
    return folder / f"{target}-{arch}.trials.jsonl"


def read(path: Path) -> list[Record]:
    """The sound records, oldest first. Each other line is reported."""
    try:
        lines = path.read_bytes().splitlines()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        report(f"{path} cannot be read ({error.strerror})")
        return []
    records = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                records.append(_parse(line))
        except ValueError as error:
            report(f"line {number} of {path} {error}")
    return records


def append(path: Path, records: Iterable[Record]) -> None:
    with _lock(path), path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        if file.read(1) not in (b"", b"\n"):  # a run was killed in the middle of a line
            file.write(b"\n")
        file.writelines(map(_line, records))


def replace(path: Path, record: Record) -> None:
    """Stores `record` in place of any for the same kernel, and drops damaged lines."""

    def stays(line: bytes) -> bool:
        try:
            return bool(_parse(line)["kernel"] != record["kernel"])
        except ValueError as error:
            return isinstance(error, _LaterFormatError)

    with _lock(path):
        lines = path.read_bytes().splitlines() if path.exists() else []
        draft = path.with_suffix(".part")
        draft.write_bytes(b"".join(line + b"\n" for line in lines if stays(line)) + _line(record))
        draft.replace(path)


def report(problem: str) -> None:
    warnings.warn(f"tuning log skipped: {problem}", RuntimeWarning, stacklevel=1)


class _LaterFormatError(ValueError):
    pass


def _lock(path: Path) -> FileLock:
    return FileLock(path.with_name(".lock"))


def _checksum(record: Record) -> int:
    return zlib.crc32(spell(record).encode())


def _line(record: Record) -> bytes:
    record = {**record, "format": FORMAT}
    return spell({**record, "checksum": _checksum(record)}).encode() + b"\n"


def _parse(line: bytes) -> Record:
    try:
        record: Record = dict(json.loads(line))
        version = record["format"]
        is_later = version > FORMAT
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ValueError("is damaged") from None
    if is_later:
        raise _LaterFormatError(f"has format {version}; this release reads up to {FORMAT}")
    if record.pop("checksum", None) != _checksum(record):
        raise ValueError("is damaged")
    return record
