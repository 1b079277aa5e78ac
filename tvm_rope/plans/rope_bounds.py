"""Refuses positions and slots that are out of range, wherever the host can see them.

Arrays on a GPU are never read from here. The kernel stays in bounds by itself.
"""

from collections.abc import Callable, Mapping

import numpy as np

from ..positions import OFFSET_LIMIT, check_offset
from ..spec.plan import CPU, Array, ArrayInfo, Arrays
from ..spec.rope import SECTION_PREFIXES, RopeSpec
from . import Scalars

Check = Callable[[Arrays, int], None]
Extremes = Callable[[Arrays, int], tuple[int, int]]
_FEW = 24  # up to here, Python's min and max take less time than NumPy's


def bounds_check(spec: RopeSpec, infos: Mapping[str, ArrayInfo], scalars: Scalars) -> Check | None:
    visible = {name for name, info in infos.items() if info.device == CPU}
    positions = _position_check(spec, infos, visible, scalars)
    if not spec.slots or "slots" not in visible:
        return positions
    capacity, extremes = scalars["pages"] * scalars["page_size"], _extremes_of(infos["slots"])

    def check(arrays: Arrays, offset: int) -> None:
        if positions:
            positions(arrays, offset)
        low, high = extremes(arrays["slots"])
        if low < -1 or high >= capacity:
            raise IndexError(
                f"slot {low if low < -1 else high} is outside the cache's {capacity} slots "
                "(-1 marks padding)"
            )

    return check


def _position_check(
    spec: RopeSpec, infos: Mapping[str, ArrayInfo], visible: set[str], scalars: Scalars
) -> Check | None:
    length, angles = int(scalars["length"]), spec.angles[0]
    width = int(scalars.get("grid_width", 1))
    for prefix, source, count in zip(
        SECTION_PREFIXES, spec.angles, (length // width, width), strict=False
    ):
        rows = scalars[f"{prefix}rows"]
        needed = count if spec.positions.grid and source.out_of_range == "raise" else 1
        if source.kind != "frequencies" and rows < needed:
            raise IndexError(f"position {needed - 1} is outside the table's {rows} rows")
    if spec.positions.grid:
        return None
    if angles.per_token:
        return _no_offset

    rows = scalars["rows"]
    bounded = angles.kind != "frequencies" and angles.out_of_range == "raise"
    used = [name for name in ("ids", "offsets", "cu_seqlens") if getattr(spec.positions, name)]
    if not used:
        least, most = (0, rows - length) if bounded else (1 - OFFSET_LIMIT, OFFSET_LIMIT - 1)

        def check_range(_: Arrays, offset: int) -> None:
            if not least <= offset <= most:
                if bounded:
                    raise _outside(offset, offset + length - 1, rows)
                check_offset("positions", offset)

        return check_range
    if not visible.issuperset(used) or not (bounded or spec.positions.cu_seqlens):
        return None
    extremes = _position_extremes(spec, infos, length)

    def check(arrays: Arrays, offset: int) -> None:
        low, high = extremes(arrays, offset)
        if bounded and (low < 0 or high >= rows):
            raise _outside(low, high, rows)

    return check


def _position_extremes(spec: RopeSpec, infos: Mapping[str, ArrayInfo], length: int) -> Extremes:
    source = spec.positions
    used_axes = sorted(set(source.axes or ()))

    def of_packed(arrays: Arrays, offset: int) -> tuple[int, int]:
        lengths, longest = _sequence_lengths(_values(arrays["cu_seqlens"]), length)
        if not source.offsets:
            return offset, offset + longest - 1
        first, used = _values(arrays["offsets"]), lengths.nonzero()
        first = first[used] if first.size > 1 else first
        # In float64, which cannot wrap around and is exact near any table.
        last = np.add(first, lengths[used], dtype=np.float64)
        return _extremes(first)[0], _extremes(last)[1] - 1

    def of_sums(arrays: Arrays, offset: int) -> tuple[int, int]:
        ids = _values(arrays["ids"])
        if source.axes:
            ids = ids.reshape(len(ids), -1, length)
            ids = ids[used_axes] if len(used_axes) < len(ids) else ids
        if source.offsets:
            ids = np.add(ids, _values(arrays["offsets"]), dtype=np.float64)
        low, high = _extremes(ids)
        return low + offset, high + offset

    if source.cu_seqlens:
        return of_packed
    if source.ids and (source.offsets or source.axes):
        return of_sums
    name, extent = ("ids", 0) if source.ids else ("offsets", length - 1)
    extremes = _extremes_of(infos[name])

    def of_one_array(arrays: Arrays, offset: int) -> tuple[int, int]:
        low, high = extremes(arrays[name])
        return low + offset, high + offset + extent

    return of_one_array


def _sequence_lengths(starts: np.ndarray, tokens: int) -> tuple[np.ndarray, int]:
    """Each sequence's length, and the longest."""
    lengths = np.subtract(starts[1:], starts[:-1], dtype=np.int64)
    shortest, longest = _extremes(lengths)
    if starts.item(0) != 0 or starts.item(-1) != tokens or shortest < 0 or longest > tokens:
        raise IndexError(
            f"cu_seqlens is {np.array2string(starts, threshold=12)}; expected it to run from 0 "
            f"to the number of tokens, {tokens}, without decreasing"
        )
    return lengths, longest


def _extremes_of(info: ArrayInfo) -> Callable[[Array], tuple[int, int]]:
    def of_few(array: Array) -> tuple[int, int]:
        values = array.tolist()
        return min(values), max(values)

    def of_few_rows(array: Array) -> tuple[int, int]:
        rows = array.tolist()
        return min(map(min, rows)), max(map(max, rows))

    def of_many(array: Array) -> tuple[int, int]:
        return _extremes(_values(array))

    if info.size > _FEW or not info.shape:
        return of_many
    return of_few if len(info.shape) == 1 else of_few_rows


def _extremes(values: np.ndarray) -> tuple[int, int]:
    """`min` and `max` each take a microsecond longer to start than these."""
    return int(values.item(values.argmin())), int(values.item(values.argmax()))


def _values(array: Array) -> np.ndarray:
    return array if isinstance(array, np.ndarray) else array.numpy()


def _outside(low: int, high: int, rows: float) -> IndexError:
    return IndexError(f"position {low if low < 0 else high} is outside the table's {rows} rows")


def _no_offset(_: Arrays, offset: int) -> None:
    if offset:
        raise ValueError(f"positions is {offset}, but angles with one row per token take only 0")
