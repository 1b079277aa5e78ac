"""Plans a call for the disentangled scores. Its options are (scale, max_distance, int8_scales)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..slots import Slots, slots_for
from ..spec import FLOATS, ArraySpec
from ..spec.plan import ArrayInfo, Options, Plan
from ..spec.scores import MIN_GRADUAL_WIDTH, ScoresSpec
from . import Scalars, require_dtype, require_shape
from .scores_matrices import (
    dense_like,
    finite_number,
    merge_leading,
    needs_int64,
    require_square,
    whole_lanes,
)

_NAMES = ("c2c", "c2p", "p2c", "out")
_FLOAT32 = np.finfo(np.float32)


def plan(options: Options, arrays: Mapping[str, ArrayInfo], target: str) -> Plan:
    scale, max_distance, int8_scales = options
    terms = [name for name in ("c2p", "p2c") if name in arrays]
    _check_arrays(arrays, terms)
    c2c = arrays["c2c"]
    length = c2c.shape[-1]
    scalars = Scalars(length=length, scale=finite_number("scale", scale))
    scalars.update(_units(int8_scales, arrays))
    fresh = {} if "out" in arrays else {"out": dense_like(c2c, length)}
    written: dict[str, str | None] = {} if fresh else {"out": "c2c"}
    slots = _slots(arrays[terms[0]], max_distance) if terms else None
    if not c2c.size:
        return Plan(None, ("out",), fresh=fresh, written=written)

    merged = merge_leading({**arrays, **fresh}, scalars)
    specs: dict[str, ArraySpec] = {}
    for group in filter(None, (["c2c", "out"], terms)):
        lanes = whole_lanes([merged[name] for name in group])
        specs |= {name: scalars.array(name, merged[name], lanes) for name in group}
    gradual, constants = False, {}
    if slots:
        scalars.update(width=2 * slots.span, reach=slots.reach)
        constants = {"table": slots.table}
        contiguous = all(specs[name].contiguous for name in terms)
        gradual = contiguous and slots.gradual and 2 * slots.span >= MIN_GRADUAL_WIDTH
    spec = ScoresSpec(
        specs["c2c"],
        specs.get("c2p"),
        specs.get("p2c"),
        specs["out"],
        leading=len(merged["c2c"].shape) - 2,
        wide=needs_int64(merged.values(), target),
        gradual=gradual,
    )
    # A GPU's regime for little work has small tiles, which also suit any number of short matrices.
    wastes_large_tiles = target != "llvm" and length <= 160 and 0 < length % 64 <= 32
    work = (2 + len(terms)) * (length**2 if wastes_large_tiles else c2c.size) * c2c.itemsize
    return Plan(spec, ("out",), scalars, fresh, constants, written, work)


def _check_arrays(arrays: Mapping[str, ArrayInfo], terms: list[str]) -> None:
    c2c = arrays["c2c"]
    require_dtype("c2c", c2c, (*FLOATS, "int8"))
    require_square("c2c", c2c)
    for name, info in arrays.items():
        require_dtype(name, info, [c2c.dtype])
    for name in terms:
        shape = arrays[name].shape
        if shape[:-1] != c2c.shape[:-1]:
            rows = ", ".join(map(str, c2c.shape[:-1]))
            raise ValueError(
                f"{name} has shape {list(shape)}; expected [{rows}, 2 * span] to match c2c"
            )
        if shape[-1] % 2:
            raise ValueError(f"{name} has width {shape[-1]}; expected an even one, 2 * span")
        require_shape(name, arrays[name], arrays[terms[0]].shape, why=f"like {terms[0]}")
    if "out" in arrays:
        require_shape("out", arrays["out"], c2c.shape, why="like c2c")


def _slots(term: ArrayInfo, max_distance: Any) -> Slots | None:
    """DeBERTa v1 takes its span from the length, so an empty sequence may have no slots."""
    return slots_for(term.shape[-1] // 2, max_distance) if any(term.shape[-2:]) else None


def _units(int8_scales: Any, arrays: Mapping[str, ArrayInfo]) -> dict[str, float]:
    dtype = arrays["c2c"].dtype
    if dtype != "int8":
        if int8_scales is not None:
            raise ValueError(f"int8_scales is given, but c2c has dtype {dtype}; expected int8")
        return {}
    if not isinstance(int8_scales, tuple) or len(int8_scales) != len(_NAMES):
        raise ValueError(
            f"int8_scales is {int8_scales!r}; int8 arrays need four numbers: (c2c, c2p, p2c, out)"
        )
    units = {}
    for name, value in zip(_NAMES, int8_scales, strict=True):
        if name in arrays or name == "out":
            label = f"the scale of {name} in int8_scales"
            unit = units[f"{name}_unit"] = finite_number(label, value)
            if not float(_FLOAT32.tiny) <= unit <= float(_FLOAT32.max):
                raise ValueError(f"{label} is {value!r}; expected a positive float32 number")
    return units
