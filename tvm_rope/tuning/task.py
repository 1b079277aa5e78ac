"""The tuning of one kernel: its trials, then a final for each regime, then the record."""

import itertools
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..ops import Ops
from ..rehearsal import Rehearsal
from ..runtime import logs
from ..runtime.spec_json import encode, spell
from ..schedules import hardware_of, rule_for
from ..spec import Knobs, Regimes
from ..spec.kernel import Kernel
from ..spec.plan import Plan
from ..workloads import Inputs, Workload
from . import bench
from .fingerprint import fingerprint
from .search import Search
from .workers import Device, WorkerError

MARGIN = 0.01
"""A winner saves this share of the time over a regime's sizes, and loses no more at any."""
_BATCH = 12
_FINALISTS = 3
_TRIAL_ROUNDS, _FINAL_ROUNDS = 3, 11
_MOST_WORK = {"cuda": 1 << 30, "rocm": 1 << 30, "vulkan": 64 << 20, "llvm": 128 << 20}
_FEWEST_SIZES = 5


class Trial(NamedTuple):
    knobs: Knobs
    ratios: list[float] | None
    """Per regime, its time over that of the hand schedule beside it; None if it failed."""
    error: str | None = None


def plan_of(call: Workload, size: Any, target: str) -> Plan:
    rehearsal = Rehearsal(target)
    call.prepare(size, Inputs("meta")).run(Ops(rehearsal))
    return rehearsal.plans[0]


class Task:
    """Regime r spans sizes 2r to 2r + 2 of the call's ladder. Trials time only the middle one."""

    def __init__(self, call: Workload, target: str, arch: str, device: str, folder: Path) -> None:
        self.call, self._folder, self._device_name = call, folder, device
        plans = [plan_of(call, size, target) for size in call.LADDER]
        while len(plans) > _FEWEST_SIZES and plans[-1].work > _MOST_WORK[target]:
            del plans[-2:]
        self._works, spec = [plan.work for plan in plans], plans[0].spec
        assert spec is not None
        self._regimes = range(len(plans) // 2)
        self.subject = bench.Subject(call, spec, target, arch)

        hardware = hardware_of(target, arch)
        rule = rule_for(spec, hardware)
        self._hand: Regimes = rule.defaults(spec, hardware)
        choices = rule.choices(spec, hardware)
        space = {
            name: [*choices.get(name, ()), *(knobs[name] for knobs in self._hand.values())]
            for name in self._hand[0]
        }
        self._search = Search(space, len(self._regimes))
        self._identity = {
            "kernel": encode(spec),
            "call": str(call),
            "device": device,
            "fingerprint": fingerprint(spec, target, arch, self._hand),
        }
        self.trials: list[Trial] = []
        self.winners: dict[int, Knobs] = {}
        self._best: dict[int, tuple[float, Knobs]] = {}  # by size: the least ratio in the final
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
        hands = [knobs for _, knobs in sorted(self._hand.items(), reverse=True)]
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
        trials, sound = [], []
        for knobs, kernel in zip(batch, kernels, strict=True):
            try:
                sound.append((knobs, _check(device, self.subject, kernel)))
            except WorkerError as error:
                trials.append(Trial(knobs, None, str(error)))
        trials += self._time_trials(device, sound) if sound else []
        path = logs.trials_path(self._folder, self.subject.target, self.subject.arch)
        logs.append(path, [self._identity | trial._asdict() for trial in trials])
        for trial in trials:
            self._add(trial)

    def finalists(self) -> list[Knobs]:
        chosen = (knobs for regime in self._regimes for knobs in self._leaders(regime))
        return list({spell(knobs): knobs for knobs in chosen}.values())

    def hold_final(self, device: Device, kernels: Sequence[Kernel | WorkerError]) -> None:
        """Times each regime's leaders again, at its edges too, and picks its winner if any."""
        built = {}
        for knobs, kernel in zip(self.finalists(), kernels, strict=True):
            with suppress(WorkerError):  # an earlier run's trial may have had other code
                built[spell(knobs)] = _check(device, self.subject, kernel)
        for regime in self._regimes:
            leaders = [knobs for knobs in self._leaders(regime) if spell(knobs) in built]
            rivals = [built[spell(knobs)] for knobs in leaders]
            with suppress(WorkerError):
                ratios = self._ratios(device, _sizes(regime), rivals, _FINAL_ROUNDS)
                entries = list(zip(ratios, leaders, strict=True))
                if wins := [entry for entry in entries if _beats_hand(entry[0])]:
                    self.winners[regime] = min(wins, key=lambda entry: sum(entry[0]))[1]
                for place, size in enumerate(_sizes(regime)):
                    results = [(each[place], knobs) for each, knobs in entries]
                    results += [self._best.get(size, (1.0, self._hand_at(self._works[size])))]
                    self._best[size] = min(results, key=lambda result: result[0])

    def regimes(self) -> Regimes | None:
        """The winners, with the hand's knobs wherever there is none."""
        starts = [0, *self._works[2:-1:2]]
        regimes: Regimes = {}
        for work in sorted({*starts, *self._hand}):
            regime = sum(start <= work for start in starts) - 1
            knobs = self.winners.get(regime) or self._hand_at(work)
            if not regimes or knobs != regimes[max(regimes)]:
                regimes[work] = dict(sorted(knobs.items()))
        return regimes if self.winners else None

    def confirm(self, device: Device, kernel: Kernel | WorkerError) -> bool:
        """Checks and times the kernel that would ship. False if a winner had to be dropped."""
        sizes = range(len(self._works))
        try:
            rivals = [_check(device, self.subject, kernel)] if self.winners else []
            self._times = self._time(device, sizes, rivals, _FINAL_ROUNDS)
        except WorkerError as error:
            if not self.winners:
                raise RuntimeError(f"the hand schedule for {self.call} fails: {error}") from None
            self.winners = {}
            return False
        ratios = [times[-1] / times[0] for times in self._times]
        before, self.winners = (
            self.winners,
            {
                regime: knobs
                for regime, knobs in self.winners.items()
                if _beats_hand([ratios[size] for size in self._served(regime)])
            },
        )
        return self.winners == before

    def save(self) -> logs.Record:
        _, spec, target, arch = self.subject
        regimes, sizes = self.regimes(), []
        for index, times in enumerate(self._times):
            work = self._works[index]
            ratio, knobs = self._best.get(index, (1.0, self._hand_at(work)))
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
            "failed": sum(trial.ratios is None for trial in self.trials),
            "sizes": sizes,
        }
        logs.replace(logs.winners_path(self._folder, target, arch), record)
        return record

    def _served(self, regime: int) -> range:
        """Its upper edge belongs to the next regime, if there is one."""
        return _sizes(regime)[: 3 if regime == self._regimes[-1] else 2]

    def _hand_at(self, work: int) -> Knobs:
        return self._hand[max(least for least in self._hand if least <= work)]

    def _is_new(self, knobs: Knobs) -> bool:
        return all(trial.knobs != knobs for trial in self.trials)

    def _add(self, trial: Trial) -> None:
        self.trials.append(trial)
        self._search.learn(trial.knobs, trial.ratios)

    def _leaders(self, regime: int) -> list[Knobs]:
        timed = [(trial.ratios[regime], trial.knobs) for trial in self.trials if trial.ratios]
        hands = [self._hand_at(self._works[size]) for size in self._served(regime)]
        ranked = (knobs for _, knobs in sorted(timed, key=lambda entry: entry[0]))
        return [knobs for knobs in ranked if any(knobs != hand for hand in hands)][:_FINALISTS]

    def _time_trials(self, device: Device, sound: list[tuple[Knobs, Kernel]]) -> list[Trial]:
        middles = [2 * regime + 1 for regime in self._regimes]
        try:
            ratios = self._ratios(device, middles, [kernel for _, kernel in sound], _TRIAL_ROUNDS)
        except WorkerError as error:
            if len(sound) == 1:
                return [Trial(sound[0][0], None, str(error))]
            half = len(sound) // 2
            return self._time_trials(device, sound[:half]) + self._time_trials(device, sound[half:])
        return [Trial(knobs, each) for (knobs, _), each in zip(sound, ratios, strict=True)]

    def _ratios(
        self, device: Device, sizes: Sequence[int], kernels: list[Kernel], rounds: int
    ) -> list[list[float]]:
        """For each kernel and size, its time over the hand schedule's."""
        times = self._time(device, sizes, kernels, rounds)
        return [[round(row[1 + n] / row[0], 4) for row in times] for n in range(len(kernels))]

    def _time(
        self, device: Device, sizes: Sequence[int], kernels: list[Kernel], rounds: int
    ) -> list[list[float]]:
        rivals = [self._hand_kernel, *kernels]
        heats = [bench.Heat(self.call.LADDER[size], self._works[size], rivals) for size in sizes]
        times: list[list[float]] = device.run(bench.time, self.subject, heats, rounds)
        return times


def _sizes(regime: int) -> range:
    return range(2 * regime, 2 * regime + 3)


def _beats_hand(ratios: Sequence[float]) -> bool:
    return statistics.fmean(ratios) <= 1 - MARGIN and max(ratios) <= 1 + MARGIN


def _check(device: Device, subject: bench.Subject, kernel: Kernel | WorkerError) -> Kernel:
    if isinstance(kernel, WorkerError):
        raise kernel
    device.run(bench.check, subject, kernel)
    return kernel
