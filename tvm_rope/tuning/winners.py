"""Which candidate serves which sizes, from their times over the hand schedule's at rising sizes.

Each gap between neighbouring sizes goes to a candidate that holds its own at both ends.
"""

import itertools
from collections.abc import Mapping, Sequence

MARGIN = 0.01
"""Differences below this share of the time count as noise."""
HAND = -1


class Winners:
    """`ratios` has a row per candidate and a column per size. Candidates are named by their row."""

    def __init__(self, ratios: Sequence[Sequence[float]], sizes: int) -> None:
        self._ratios: Mapping[int, Sequence[float]] = {
            HAND: [1.0] * sizes,
            **dict(enumerate(ratios)),
        }
        self._gaps: list[int] = []
        for size in range(sizes - 1):
            ends = {name: row[size : size + 2] for name, row in self._ratios.items()}
            costs = {name: min(it) + max(it) for name, it in ends.items() if max(it) <= 1 + MARGIN}
            best = min(costs, key=costs.__getitem__)
            # Each change of schedule is one more function to compile, so it has to be worth it.
            preferred = (*self._gaps[-1:], HAND, best)
            near = costs[best] + 2 * MARGIN
            self._gaps.append(next(name for name in preferred if costs.get(name, near + 1) <= near))

    def __bool__(self) -> bool:
        return any(name != HAND for name in self._gaps)

    def at(self, size: int) -> int:
        """A size itself goes to the better of the candidates on its two sides."""
        sides = self._gaps[max(size - 1, 0) : size + 1]
        return min(sides, key=lambda name: self._ratios[name][size])

    def starts(self, works: Sequence[int]) -> dict[int, int]:
        """The candidate from each least work on."""
        starts = {0: self._gaps[0]}
        for size, name in enumerate(self._gaps):
            if size and name != self._gaps[size - 1]:
                starts[works[size] + (self.at(size) != name)] = name
        return starts

    def confirm(self, ratios: Sequence[float]) -> bool:
        """Given the finished kernel's ratios, hands back what does not win. True if all does."""
        before = self._gaps.copy()
        owners = [self.at(size) for size in range(len(ratios))]
        for name, run in itertools.groupby(range(len(before)), before.__getitem__):
            gaps = list(run)
            served = {size for size in range(gaps[0], gaps[-1] + 2) if owners[size] == name}
            wins = any(ratios[size] <= 1 - MARGIN for size in served)
            losing = {size for size in served if ratios[size] > 1 + MARGIN}
            for gap in gaps:
                if not wins or losing & {gap, gap + 1}:
                    self._gaps[gap] = HAND
        return self._gaps == before
