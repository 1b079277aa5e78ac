"""Checks RoPE's tables, angles and frequencies against the call."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ..frequencies import Frequencies
from ..spec import FLOATS, ArraySpec
from ..spec.plan import ArrayInfo
from ..spec.rope import ANGLE_ARRAYS, SECTION_PREFIXES, AngleSpec
from ..turns import turns_per_position
from . import Scalars, lanes_of, pick_axes, require_dtype, require_shape
from .rope_call import LABELS, RopeOptions


class PlannedAngles(NamedTuple):
    specs: tuple[AngleSpec, ...]
    rotary_dim: int
    constants: dict[str, np.ndarray]


def plan_angles(
    call: RopeOptions,
    arrays: Mapping[str, ArrayInfo],
    scalars: Scalars,
    token_shape: tuple[int, ...],
    head_dim: int,
) -> PlannedAngles:
    if (call.grid is None) != (len(call.angles) == 1):
        raise ValueError(
            "a Grid of positions and a pair (for_rows, for_columns) of angles go together"
        )
    specs, widths, constants = [], [], {}
    for prefix, source in zip(SECTION_PREFIXES, call.angles, strict=False):
        if source[0] == "frequencies":
            rotary_dim, constants[f"{prefix}turns"], factor = _turns(source[1])
            scalars.update({f"{prefix}attention_factor": factor, f"{prefix}rows": 0})
            specs.append(AngleSpec("frequencies", (ArraySpec("uint64", 2),)))
        else:
            spec, rotary_dim = _plan_table(prefix, source, arrays, scalars, token_shape)
            specs.append(spec)
        widths.append(rotary_dim)

    if call.grid is None and widths[0] > head_dim:
        raise ValueError(f"rotary_dim is {widths[0]}, but q has heads of only {head_dim}")
    if call.grid is not None:
        _check_sections(specs, widths, head_dim)
    return PlannedAngles(tuple(specs), widths[0], constants)


@functools.lru_cache(maxsize=64)
def _turns(key: str) -> tuple[int, np.ndarray, float]:
    frequencies = Frequencies.from_key(key)
    turns = turns_per_position(frequencies.inverse_frequencies)
    return frequencies.rotary_dim, turns, frequencies.attention_factor


def _plan_table(
    prefix: str,
    source: tuple[Any, ...],
    arrays: Mapping[str, ArrayInfo],
    scalars: Scalars,
    token_shape: tuple[int, ...],
) -> tuple[AngleSpec, int]:
    kind, rotary_dim, out_of_range = source
    names = [prefix + name for name in ANGLE_ARRAYS[kind]]
    first, label = arrays[names[0]], LABELS.get(names[0], names[0])
    shape = first.shape
    require_dtype(label, first, FLOATS)
    for name in names[1:]:
        require_dtype(name, arrays[name], [first.dtype])
        require_shape(name, arrays[name], shape, why=f"like {label}")

    per_token = len(shape) == 3
    if len(shape) not in (2, 3) and shape[1:-1] != (1, 1):
        raise ValueError(
            f"{label} has shape {list(shape)}; "
            "expected [rows, w], [rows, 1, 1, w] or [B or 1, S, w]"
        )
    width = shape[-1]
    if kind == "packed":
        rotary_dim = width
        if width % 2 or not width:
            raise ValueError(f"{label} has rows of {width}; expected an even width: cos, then sin")
    elif width not in (rotary_dim // 2, rotary_dim):
        raise ValueError(
            f"{label} has rows of {width}; for rotary_dim {rotary_dim} expected {rotary_dim // 2} "
            f"(one value per pair) or {rotary_dim} (one per channel)"
        )
    if per_token:
        batch = token_shape[0] if len(token_shape) == 2 else 1
        shapes = [(count, token_shape[-1], width) for count in (batch, 1)]
        require_shape(label, first, *shapes, why="for one row per token")

    views = [arrays[name] if per_token else pick_axes(arrays[name], (0, -1)) for name in names]
    scalars[f"{prefix}rows"] = views[0].shape[-2]
    lanes = lanes_of(views)
    specs = tuple(scalars.array(name, view, lanes) for name, view in zip(names, views, strict=True))
    per_channel = kind != "packed" and width == rotary_dim
    return AngleSpec(kind, specs, per_channel, per_token, out_of_range), rotary_dim


def _check_sections(specs: list[AngleSpec], widths: list[int], head_dim: int) -> None:
    forms = {(spec.kind, spec.arrays[0].dtype, spec.per_channel) for spec in specs}
    if len(forms) > 1 or widths[0] != widths[1]:
        raise ValueError("the two angles of a Grid must have the same kind, dtype and width")
    if any(spec.per_token for spec in specs):
        raise ValueError("the angles of a Grid have a row per image row or column, not per token")
    if head_dim % 2 or widths[0] > head_dim // 2:
        raise ValueError(
            f"a Grid rotates each half of a head on its own, but q has heads of {head_dim} "
            f"and rotary_dim is {widths[0]}"
        )
