"""DeBERTa's map from a distance (query minus key) to a column of c2p and p2c, its slot.

    slot(d) = clamp(bucket(d) + span, 0, 2 * span - 1)

With ``max_distance=None``, bucket(d) = d. With ``max_distance=M`` and m = span // 2, that holds for
|d| <= m, and beyond it bucket(d) = sign(d) * (m + ceil((m - 1) * ln(|d| / m) / ln((M - 1) / m))).
"""

from __future__ import annotations

import functools
import math
import numbers
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MAX_SPAN = 1 << 16
MAX_REACH = 1 << 22
# Stands for an infinite distance; adding a row index to it still fits in int32.
UNBOUNDED = 1 << 30


@dataclass(frozen=True, eq=False)
class Slots:
    """Read-only int32 tables whose size does not depend on the sequence length.

    Attributes:
        reach: Every distance beyond +-reach has the slot of +-reach.
        table: slot(d) is ``table[clamp(d, -reach, reach) + reach]``. It never decreases, but it
            skips slots when ``max_distance`` is below about 1.4 * span.
        starts: Slot r holds the distances ``starts[r] <= d < starts[r + 1]``, possibly none.
            The first entry is -UNBOUNDED and the last +UNBOUNDED.
    """

    span: int
    reach: int
    table: NDArray[np.int32]
    starts: NDArray[np.int32]

    @functools.cached_property
    def gradual(self) -> bool:
        """Whether the next distance always has the same slot or the next."""
        return bool(np.diff(self.table).max() <= 1)


def slots_for(span: int, max_distance: int | None) -> Slots:
    """Checks both arguments and returns their tables, the same object for the same arguments."""
    if not 1 <= span <= MAX_SPAN:
        raise ValueError(f"the span (half the number of slots) is {span}; expected 1 to {MAX_SPAN}")
    if max_distance is None:
        return _build(span, None)
    if isinstance(max_distance, bool) or not isinstance(max_distance, numbers.Integral):
        raise TypeError(f"max_distance is {max_distance!r}; expected an integer or None")
    if span < 4:
        raise ValueError(
            f"the span (half the number of slots) is {span}, too small for log buckets; "
            "expected at least 4, or max_distance=None"
        )
    if not span // 2 + 2 <= max_distance <= MAX_REACH:
        raise ValueError(
            f"max_distance is {max_distance}; expected None for clamped distances, or "
            f"{span // 2 + 2} to {MAX_REACH} for log buckets with a span of {span}"
        )
    return _build(span, int(max_distance))


@functools.lru_cache(maxsize=64)
def _build(span: int, max_distance: int | None) -> Slots:
    # ends[b] is the largest distance whose bucket is at most b.
    ends = list(range(span))
    if max_distance is not None:
        exact = span // 2
        ends[exact:] = [_log_bucket_end(k, exact, max_distance - 1) for k in range(span - exact)]
    reach = ends[-1] + 1
    if reach > MAX_REACH:
        raise ValueError(
            f"max_distance is {max_distance}, which with a span of {span} tells distances apart "
            f"up to {reach}; expected at most {MAX_REACH}"
        )
    distances = np.arange(-reach, reach + 1)
    buckets = np.sign(distances) * np.searchsorted(ends, np.abs(distances))
    table = np.minimum(buckets + span, 2 * span - 1).astype(np.int32)
    starts = (np.searchsorted(table, np.arange(2 * span + 1)) - reach).astype(np.int32)
    starts[0], starts[-1] = -UNBOUNDED, UNBOUNDED
    table.flags.writeable = starts.flags.writeable = False
    return Slots(span, reach, table, starts)


def _log_bucket_end(k: int, exact: int, farthest: int) -> int:
    """floor(exact * (farthest / exact) ** (k / (exact - 1))), with no rounding error."""
    estimate = exact * (farthest / exact) ** (k / (exact - 1))
    nearest = round(estimate)
    if not math.isclose(estimate, nearest, rel_tol=1e-13):
        return math.floor(estimate)
    # Too close to an integer for floats: compare the powers themselves.
    common = math.gcd(k, exact - 1)
    power, root = k // common, (exact - 1) // common
    inside = nearest**root * exact**power <= farthest**power * exact**root
    return nearest if inside else nearest - 1
