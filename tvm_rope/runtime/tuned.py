"""Chooses each kernel's knobs: from the user's logs, else the shipped ones, else the hand's."""

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..spec import ArraySpec, Regimes, Spec
from ..spec.entry import EntrySpec
from ..spec.kernel import Kernel
from ..spec.rope import RopeSpec
from . import logs
from .cache import cache_folder, cached_kernel, source_digest
from .spec_json import encode, spell

_logger = logging.getLogger("tvm_rope")
_VERDICTS = {True: "current", False: "changed"}


class Schedule(NamedTuple):
    """How a kernel that is in use was scheduled."""

    spec: Spec
    source: str
    """"user" or "shipped" for a record in those logs, else "hand"."""
    regimes: Regimes


def note_use(used: list[Schedule], spec: Spec, source: str, kernel: Kernel) -> None:
    if not isinstance(spec, EntrySpec):
        regimes = {regime.least_work: regime.knobs for regime in kernel.regimes}
        used.append(Schedule(spec, source, regimes))
        _logger.info("%s uses the %s schedule %s", spec.operator, source, regimes)


class TunedKernels:
    """A source of kernels for an executor. It reads each log once, when it first needs it."""

    def __init__(self, log_dir: logs.Folder | None = None) -> None:
        self.used: list[Schedule] = []
        self._folder = None if log_dir is None else logs.user_folder(log_dir)
        if self._folder and not self._folder.is_dir():
            raise ValueError(
                f"log_dir is {str(log_dir)!r}; expected a folder that `tvm-rope tune` wrote"
            )
        self.origin = f"logs:{self._folder or ''}"
        self._winners: dict[Path, list[logs.Record]] = {}

    def __call__(self, spec: Spec, target: str, arch: str) -> Kernel:
        source, regimes = self.choose(spec, target, arch)
        kernel = cached_kernel(spec, target, arch, regimes)
        note_use(self.used, spec, source, kernel)
        return kernel

    def choose(self, spec: Spec, target: str, arch: str) -> tuple[str, Regimes | None]:
        measured = _as_measured(spec)
        name = encode(measured)
        for source, folder in ("user", logs.user_folder(self._folder)), ("shipped", logs.SHIPPED):
            path = logs.winners_path(folder, target, arch)
            if path not in self._winners:
                self._winners[path] = logs.read(path)
            for record in reversed(self._winners[path]):
                if record["kernel"] != name:
                    continue
                if record["regimes"] is None:  # nothing beat the hand schedule
                    return "hand", None
                if _is_current(record, measured, target, arch):
                    return source, regimes_of(record)
                logs.report(
                    f"the {spec.operator} kernel has changed since {path} recorded "
                    f"{record['call']}; run `tvm-rope tune` again"
                )
        return "hand", None


def regimes_of(record: logs.Record) -> Regimes:
    return {work: dict(sorted(knobs.items())) for work, knobs in record["regimes"]}


def serving[T](by_least_work: Mapping[int, T], work: int) -> T:
    return by_least_work[max(least for least in by_least_work if least <= work)]


def _as_measured(spec: Spec) -> Spec:
    """One record serves the calls that move the same data in the same way."""
    if not isinstance(spec, RopeSpec):
        return spec

    def wide(indices: ArraySpec | None) -> ArraySpec | None:
        return indices and replace(indices, dtype="int64")

    positions = replace(spec.positions, ids=wide(spec.positions.ids))
    angles = tuple(replace(section, out_of_range="raise") for section in spec.angles)
    return replace(spec, adjoint=False, positions=positions, angles=angles)


def _is_current(record: logs.Record, spec: Spec, target: str, arch: str) -> bool:
    """Only TVM can tell, so the verdict is kept beside the kernels until the sources change."""
    identity = spell([record, target, arch, source_digest(spec.operator, target)])
    path = cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()[:40]}.verdict"
    with suppress(OSError, ValueError):
        if (stored := path.read_text()) in _VERDICTS.values():
            return stored == _VERDICTS[True]

    from ..tuning.fingerprint import matches

    verdict = matches(record["fingerprint"], spec, target, arch, regimes_of(record))
    with suppress(OSError):  # the kernel cache reports a folder that cannot be written
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(_VERDICTS[verdict])
    return verdict
