"""Plans the gradient of the disentangled scores from `grad`, the gradient of their result.

The options are (scale, max_distance, width, wanted): the width of c2p and p2c, and whether each of
d_c2c, d_c2p and d_p2c is wanted. The others come back as None.
"""

from collections.abc import Mapping
from typing import Any

from ..slots import slots_for
from ..spec import FLOATS
from ..spec.plan import ArrayInfo, Plan
from ..spec.scores import ScoresGradientSpec
from . import Scalars, require_dtype
from .scores_matrices import (
    dense_like,
    finite_number,
    merge_leading,
    needs_int64,
    require_square,
    whole_lanes,
)

_RESULTS = ("d_c2c", "d_c2p", "d_p2c")


def plan(options: tuple[Any, ...], arrays: Mapping[str, ArrayInfo], target: str) -> Plan:
    scale, max_distance, width, wanted = options
    grad = arrays["grad"]
    require_dtype("grad", grad, FLOATS)
    require_square("grad", grad)
    length = grad.shape[-1]
    results = tuple(name if it else None for name, it in zip(_RESULTS, wanted, strict=True))
    fresh = {
        name: dense_like(grad, length if name == "d_c2c" else width) for name in results if name
    }
    if not grad.size or not fresh:
        return Plan(None, results, fresh=fresh)

    scalars = Scalars(length=length, width=width, scale=finite_number("scale", scale))
    merged = merge_leading({"grad": grad, **fresh}, scalars)
    lanes = whole_lanes([merged["grad"]])
    specs = {
        name: scalars.array(name, info, lanes if name in ("grad", "d_c2c") else 1)
        for name, info in merged.items()
    }
    d_c2c, d_c2p, d_p2c = map(bool, wanted)
    leading, wide = len(merged["grad"].shape) - 2, needs_int64(merged.values(), target)
    spec = ScoresGradientSpec(specs["grad"], d_c2c, d_c2p, d_p2c, leading, wide)
    constants = {"starts": slots_for(width // 2, max_distance).starts} if d_c2p or d_p2c else {}
    work = sum(info.size for info in merged.values()) * grad.itemsize
    return Plan(spec, results, scalars, fresh, constants, work=work)
