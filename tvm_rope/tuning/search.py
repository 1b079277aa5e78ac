"""MetaSchedule's evolutionary search and XGBoost model, over the knobs of one kernel.

Rules take their knobs as Python values, and kernels have dynamic shapes, which MetaSchedule cannot
analyse. So a trace only samples knobs and annotates an empty function with them; those are the
model's features, and the tuner compiles the real kernel from them. Each regime of size is a task.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.cost_model.xgb_model import XGBConfig

from ..spec import Knobs
from ..te.builder import Definition, Machine

_POPULATION = 128
_REGIME = "regime"
_NO_TIME = 1e9


class Search:
    def __init__(self, choices: Mapping[str, Sequence[int]], regimes: int) -> None:
        self._choices = {name: sorted(set(values)) for name, values in sorted(choices.items())}
        self._size = math.prod(map(len, self._choices.values()))
        self._taken: list[Knobs] = []
        # Rivals are a few percent apart, which the default gamma would take for noise.
        self._model = ms.cost_model.XGBModel(
            extractor=_KnobFeatures(),
            config=XGBConfig(max_depth=4, gamma=1e-4, eta=0.3, nthread=1),
            num_warmup_samples=0,
            early_stopping_rounds=5,
        )
        self._contexts = [self._context(regime) for regime in range(regimes)]
        self._turns = itertools.cycle(self._contexts)
        self._unlearned: list[tuple[Knobs, Sequence[float]]] = []

    def allows(self, knobs: Knobs) -> bool:
        return knobs.keys() == self._choices.keys() and all(
            value in self._choices[name] for name, value in knobs.items()
        )

    def neighbours(self, knobs: Knobs) -> Iterable[Knobs]:
        """The nearest values of each knob first, so that a few trials show what each one does."""
        steps = [
            (abs(index - values.index(knobs[name])), name, value)
            for name, values in self._choices.items()
            for index, value in enumerate(values)
        ]
        return [knobs | {name: value} for distance, name, value in sorted(steps) if distance]

    def learn(self, knobs: Knobs, times: Sequence[float]) -> None:
        """`times` has one entry per regime, or none for a candidate that failed."""
        self._unlearned.append((knobs, times))
        self._take(knobs)

    def propose(self, count: int) -> list[Knobs]:
        """Up to `count` untried candidates, for each regime in turn; none if none are left."""
        self._train()
        before, each = len(self._taken), math.ceil(count / len(self._contexts))
        while len(self._taken) < min(before + count, self._size):
            context = next(self._turns)
            context.pre_tuning(each, each, cost_model=_Untried(self._model, self._taken))
            for candidate in context.generate_measure_candidates() or ():
                self._take(_knobs(candidate))
            context.post_tuning()
        del self._taken[before + count :]
        return self._taken[before:]

    def _take(self, knobs: Knobs) -> None:
        if knobs not in self._taken:
            self._taken.append(knobs)

    def _train(self) -> None:
        for regime, context in enumerate(self._contexts):
            candidates, results = [], []
            for knobs, times in self._unlearned:
                sch = _annotated(s_tir.Schedule(context.mod), knobs)
                candidates.append(ms.MeasureCandidate(sch, []))
                results.append(ms.runner.RunnerResult([times[regime] if times else _NO_TIME], None))
            # It trains on all regimes at once, so only the last update has to train.
            is_last = regime == len(self._contexts) - 1
            self._model.last_train_size = 0 if is_last else 1 << 30
            self._model.update(context, candidates, results)
        self._unlearned = []

    def _context(self, regime: int) -> ms.TuneContext:
        def sample(sch: s_tir.Schedule) -> s_tir.Schedule:
            sampled = {
                name: sch.sample_categorical(values, [1 / len(values)] * len(values))
                for name, values in self._choices.items()
            }
            return _annotated(sch, sampled)

        empty = Definition("main", Machine())
        empty.statement(lambda: tvm.tirx.script.builder.evaluate(0))
        module = tvm.IRModule({"main": empty.finish().with_attr(_REGIME, regime)})
        space = ms.space_generator.ScheduleFn(sample, sch_rules=[], postprocs=[], mutator_probs={})
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION, init_min_unmeasured=1, genetic_num_iters=0, eps_greedy=0.0
        )
        # TuneContext's own constructor first registers every tensor intrinsic: 15 s of no use here.
        log = ms.logging.get_logging_func(logging.getLogger(__name__))
        context = ms._ffi_api.TuneContext(
            module, tvm.target.Target("llvm"), space, strategy, "main", 1, regime + 1, log
        )
        ms._ffi_api.TuneContextInitialize(context)
        return context


@derived_object
class _KnobFeatures(ms.feature_extractor.PyFeatureExtractor):
    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        regime = int(context.mod["main"].attrs[_REGIME])
        rows = ([regime, *_knobs(candidate).values()] for candidate in candidates)
        return [tvm.runtime.tensor(np.array([row], np.float32)) for row in rows]


@derived_object
class _Untried(ms.cost_model.PyCostModel):
    """MetaSchedule itself would not remember what another regime, or an earlier run, has tried."""

    def __init__(self, model: Any, taken: list[Knobs]) -> None:
        self.model, self.taken = model, taken

    def predict(self, context: Any, candidates: Sequence[Any]) -> np.ndarray:
        untried = [_knobs(candidate) not in self.taken for candidate in candidates]
        return np.where(untried, np.maximum(self.model.predict(context, candidates), 1e-3), 0.0)


def _annotated(sch: s_tir.Schedule, knobs: Mapping[str, Any]) -> s_tir.Schedule:
    root = sch.get_sblock("root")
    for name, value in knobs.items():
        sch.annotate(root, name, value)
    return sch


def _knobs(candidate: Any) -> Knobs:
    annotations = candidate.sch.mod["main"].body.block.annotations
    return {str(name): int(value) for name, value in sorted(annotations.items())}
