"""A RoPE call in flat form: hashable options, named arrays and an offset."""

import operator
from typing import Any, NamedTuple

from ..angles import Angles, Table
from ..frequencies import Frequencies
from ..fused import KVCache, RMSNorm
from ..positions import Grid, Positions, is_array, is_symbol
from ..spec.plan import Array, Arrays, Options
from ..spec.rope import SECTION_PREFIXES

_SOURCES = (Table, Frequencies, Angles)
LABELS = {
    "ids": "positions",
    "q_out": "out[0]",
    "k_out": "out[1]",
    "cos_sin": "the packed table",
    "column_cos_sin": "the packed table for columns",
}


class RopeOptions(NamedTuple):
    """Names the fields of the plain tuple that `flatten` builds."""

    layout: str
    style: str
    nope_first: bool
    adjoint: bool
    inplace: bool
    angles: tuple[tuple[Any, ...], ...]
    """Per section: (kind, rotary_dim or None, out_of_range), or ("frequencies", key)."""
    axes: tuple[int, ...] | None
    grid: tuple[int, int] | None
    eps: float | None
    cache_scales: tuple[float | None, float | None] | None
    """Those of k and v that are numbers; the others are absent or among the arrays."""


def flatten(
    q: Array,
    k: Array | None,
    angles: Any,
    positions: Any,
    layout: str,
    style: str,
    nope_first: bool,
    adjoint: bool,
    inplace: bool,
    out: Any,
    norm: RMSNorm | None,
    kv_cache: KVCache | None,
) -> tuple[Options, Arrays, int]:
    arrays = {"q": q} if k is None else {"q": q, "k": k}
    if isinstance(angles, _SOURCES):
        sources: tuple[Any, ...] = (angles._options,)
        arrays |= angles._arrays
    else:
        sources = _add_sections(arrays, angles)

    offset, axes, grid = 0, None, None
    if type(positions) is int:
        offset = positions
    elif type(positions) is type(q):
        arrays["ids"] = positions
    elif isinstance(positions, Positions):
        arrays.update(positions._arrays)
        offset, axes = positions._offset, positions.axes
    elif isinstance(positions, Grid):
        grid = (positions.height, positions.width)
    elif is_array(positions):
        arrays["ids"] = positions
    else:
        offset = _offset(positions)

    if out is not None:
        _add_outputs(arrays, out)
    eps = None if norm is None else _add_stage(arrays, "norm", norm, RMSNorm)
    scales = None if kv_cache is None else _add_stage(arrays, "kv_cache", kv_cache, KVCache)
    options = (layout, style, nope_first, adjoint, inplace, sources, axes, grid, eps, scales)
    return options, arrays, offset


def _add_sections(arrays: Arrays, angles: Any) -> tuple[Any, ...]:
    is_pair = isinstance(angles, tuple | list) and len(angles) == len(SECTION_PREFIXES)
    if not is_pair or not all(isinstance(source, _SOURCES) for source in angles):
        raise TypeError(
            f"angles is a {type(angles).__name__}; expected Frequencies, a Table or Angles, or a "
            "pair of them for a Grid (wrap cos and sin arrays in Table)"
        )
    for prefix, source in zip(SECTION_PREFIXES, angles, strict=True):
        arrays.update({prefix + name: array for name, array in source._arrays.items()})
    return tuple(source._options for source in angles)


def _offset(positions: Any) -> int:
    if isinstance(positions, bool) or not hasattr(positions, "__index__"):
        raise TypeError(
            f"positions is a {type(positions).__name__}; expected an int, an int32 or int64 array, "
            "Positions or Grid"
        )
    return positions if is_symbol(positions) else operator.index(positions)


def _add_outputs(arrays: Arrays, out: Any) -> None:
    if not isinstance(out, tuple | list) or len(out) != 2:
        raise TypeError(f"out is a {type(out).__name__}; expected a pair (q_out, k_out)")
    if (out[1] is None) != ("k" not in arrays):
        raise ValueError("out[1] must be None exactly when k is None")
    arrays["q_out"] = out[0]
    if out[1] is not None:
        arrays["k_out"] = out[1]


def _add_stage(arrays: Arrays, name: str, stage: Any, kind: type) -> Any:
    if not isinstance(stage, kind):
        raise TypeError(f"{name} is a {type(stage).__name__}; expected {kind.__name__} or None")
    fused: Any = stage
    arrays.update(fused._arrays)
    return fused._options
