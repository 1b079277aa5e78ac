"""The tuning of one kernel: its trials, then a final, then the record."""

import itertools
from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from ..ops import Ops
from ..rehearsal import Rehearsal
from ..runtime import logs
from ..runtime.spec_json import encode, spell
from ..runtime.tuned import serving
from ..schedules import hardware_of, rule_for
from ..spec import Knobs, Regimes
from ..spec.kernel import Kernel
from ..spec.plan import Plan
from ..workloads import Inputs, Workload
from . import bench
from .fingerprint import fingerprint
from .search import Search
from .winners import HAND, Winners
from .workers import Device, WorkerError

_BATCH = 12
_FINALISTS = 15
# In a trial and in a final. A CPU's times scatter most.
_ROUNDS = {"cuda": (3, 11), "rocm": (3, 11), "vulkan": (3, 11), "llvm": (5, 31)}
_MOST_WORK = {"cuda": 1 << 30, "rocm": 1 << 30, "vulkan": 64 << 20, "llvm": 128 << 20}
_FEWEST_SIZES = 7
# A CPU's best thread count changes from one size to the next.
_PROBE_STEP = {"cuda": 3, "rocm": 3, "vulkan": 3, "llvm": 1}


class Trial(NamedTuple):
    knobs: Knobs
    ratios: list[float]
    """Per size, its time over that of the hand schedule beside it; none if it failed."""
    error: str | None = None


def plan_of(call: Workload, size: Any, target: str) -> Plan:
    rehearsal = Rehearsal(target)
    call.prepare(size, Inputs("meta")).run(Ops(rehearsal))
    return rehearsal.plans[0]


class Task:
    """Trials probe some sizes of the call's ladder, and the final times them all."""

    def __init__(self, call: Workload, target: str, arch: str, device: str, folder: Path) -> None:
        self.call, self._folder = call, folder
        plans = [plan_of(call, size, target) for size in call.LADDER]
        while len(plans) > _FEWEST_SIZES and plans[-1].work > _MOST_WORK[target]:
            plans.pop()
        self._works, spec = [plan.work for plan in plans], plans[0].spec
        assert spec is not None
        self._trial_rounds, self._final_rounds = _ROUNDS[target]
        self._sizes = range(len(plans))
        self._probes = self._sizes[:: _PROBE_STEP[target]]
        self.subject = bench.Subject(call, spec, target, arch)

        hardware = hardware_of(target, arch)
        rule = rule_for(spec, hardware)
        self._hand: Regimes = rule.defaults(spec, hardware)
        choices = rule.choices(spec, hardware)
        space = {
            name: [*choices.get(name, ()), *(knobs[name] for knobs in self._hand.values())]
            for name in self._hand[0]
        }
        self._search = Search(space, len(self._probes))
        self._identity = {
            "kernel": encode(spec),
            "call": str(call),
            "device": device,
            "probes": [self._works[size] for size in self._probes],
            "fingerprint": fingerprint(spec, target, arch, self._hand),
        }
        self.trials: list[Trial] = []
        self._final: list[Trial] = []
        self._winners = Winners([], len(plans))
        self._times: list[list[float]] = []

    def request(self, regimes: Regimes | None) -> tuple[Any, ...]:
        return (*self.subject[1:], regimes)

    def resume(self, records: Sequence[logs.Record]) -> None:
        for record in records:
            is_ours = self._identity.items() <= record.items()
            if is_ours and self._search.allows(record["knobs"]) and self._is_new(record["knobs"]):
                self._add(Trial(*(record[field] for field in Trial._fields)))

    def start(self, device: Device, hand: Kernel | WorkerError) -> None:
        try:
            self._hand_kernel = _check(device, self.subject, hand)
            self._time(device, [0], [], rounds=1)
        except WorkerError as error:
            raise RuntimeError(f"the hand schedule for {self.call} fails: {error}") from None

    def next_batch(self, trials: int) -> list[Knobs]:
        """The hand's knobs and their neighbours take up to half of the trials; then the model."""
        hands = [dict(sorted(self._hand[work].items())) for work in sorted(self._hand)[::-1]]
        near = itertools.chain(hands, *itertools.zip_longest(*map(self._search.neighbours, hands)))
        seeds = {spell(knobs): knobs for knobs in near if knobs and self._is_new(knobs)}
        room = min(-(-trials // 2) - len(self.trials), 2 * _BATCH)
        if seeds and room > 0:
            return list(seeds.values())[:room]
        room = min(trials - len(self.trials), _BATCH)
        return self._search.propose(room) if room > 0 else []

    def measure(
        self, device: Device, batch: Sequence[Knobs], kernels: Sequence[Kernel | WorkerError]
    ) -> None:
        timed, failed = self._race(device, batch, kernels, self._probes, self._trial_rounds)
        trials = failed + timed
        path = logs.trials_path(self._folder, self.subject.target, self.subject.arch)
        logs.append(path, [self._identity | trial._asdict() for trial in trials])
        for trial in trials:
            self._add(trial)

    def finalists(self) -> list[Knobs]:
        chosen = (knobs for probe in range(len(self._probes)) for knobs in self._leaders(probe))
        return list({spell(knobs): knobs for knobs in chosen}.values())

    def hold_final(self, device: Device, kernels: Sequence[Kernel | WorkerError]) -> None:
        """Times the leaders again, at every size. They are checked again, since code may change."""
        self._final, _ = self._race(
            device, self.finalists(), kernels, self._sizes, self._final_rounds
        )
        self._winners = Winners([trial.ratios for trial in self._final], len(self._works))

    def regimes(self) -> Regimes | None:
        """The winners, with the hand's knobs wherever there is none."""
        starts = self._winners.starts(self._works)
        regimes: Regimes = {}
        for work in sorted({*starts, *self._hand}):
            winner = serving(starts, work)
            knobs = serving(self._hand, work) if winner == HAND else self._final[winner].knobs
            if not regimes or knobs != regimes[max(regimes)]:
                regimes[work] = dict(sorted(knobs.items()))
        return regimes if self._winners else None

    def confirm(self, device: Device, kernel: Kernel | WorkerError) -> bool:
        """Checks and times the kernel that would ship. False if a winner had to be dropped."""
        try:
            rivals = [_check(device, self.subject, kernel)] if self._winners else []
            self._times = self._time(device, self._sizes, rivals, self._final_rounds)
        except WorkerError as error:
            if not self._winners:
                raise RuntimeError(f"the hand schedule for {self.call} fails: {error}") from None
            self._winners = Winners([], len(self._works))
            return False
        return self._winners.confirm([times[-1] / times[0] for times in self._times])

    def save(self) -> logs.Record:
        _, spec, target, arch = self.subject
        regimes, sizes = self.regimes(), []
        for index, times in enumerate(self._times):
            work = self._works[index]
            results = [(trial.ratios[index], trial.knobs) for trial in self._final]
            ratio, knobs = min([(1.0, serving(self._hand, work)), *results], key=itemgetter(0))
            figures = {"hand": times[0], "tuned": times[-1], "best": ratio * times[0]}
            sizes.append(
                {"size": self.call.spell(self.call.LADDER[index]), "work": work}
                | {f"{name}_us": round(value, 3) for name, value in figures.items()}
                | {"best_knobs": knobs}
            )
        record = self._identity | {
            "regimes": regimes and sorted(regimes.items()),
            "fingerprint": regimes and fingerprint(spec, target, arch, regimes),
            "trials": len(self.trials),
            "failed": sum(not trial.ratios for trial in self.trials),
            "sizes": sizes,
        }
        logs.replace(logs.winners_path(self._folder, target, arch), record)
        return record

    def _is_new(self, knobs: Knobs) -> bool:
        return all(trial.knobs != knobs for trial in self.trials)

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._search.learn(trial.knobs, trial.ratios)

    def _leaders(self, probe: int) -> list[Knobs]:
        timed = [(trial.ratios[probe], trial.knobs) for trial in self.trials if trial.ratios]
        hand = serving(self._hand, self._works[self._probes[probe]])
        ranked = [knobs for _, knobs in sorted(timed, key=itemgetter(0)) if knobs != hand]
        return ranked[: -(-_FINALISTS // len(self._probes))]

    def _race(
        self,
        device: Device,
        batch: Sequence[Knobs],
        kernels: Sequence[Kernel | WorkerError],
        sizes: Sequence[int],
        rounds: int,
    ) -> tuple[list[Trial], list[Trial]]:
        """Checks and times candidates. Returns those that finish, and those that fail."""
        timed, failed, sound = [], [], []
        for knobs, kernel in zip(batch, kernels, strict=True):
            try:
                sound.append((knobs, _check(device, self.subject, kernel)))
            except WorkerError as error:
                failed.append(Trial(knobs, [], str(error)))
        groups = [sound] if sound else []
        while groups:
            group = groups.pop()
            try:
                times = self._time(device, sizes, [kernel for _, kernel in group], rounds)
            except WorkerError as error:
                if len(group) > 1:  # find the one that fails only at a large size
                    groups += [group[::2], group[1::2]]
                else:
                    failed.append(Trial(group[0][0], [], str(error)))
                continue
            for place, (knobs, _) in enumerate(group, 1):
                timed.append(Trial(knobs, [round(row[place] / row[0], 4) for row in times]))
        return timed, failed

    def _time(
        self, device: Device, sizes: Sequence[int], kernels: list[Kernel], rounds: int
    ) -> list[list[float]]:
        rivals = [self._hand_kernel, *kernels]
        heats = [bench.Heat(self.call.LADDER[size], self._works[size], rivals) for size in sizes]
        times: list[list[float]] = device.run(bench.time, self.subject, heats, rounds)
        return times


def _check(device: Device, subject: bench.Subject, kernel: Kernel | WorkerError) -> Kernel:
    if isinstance(kernel, WorkerError):
        raise kernel
    device.run(bench.check, subject, kernel)
    return kernel
