"""Plans the gradient of RoPE's norm stage. Its options are `(layout, eps)`.

The arrays are `q`, `q_weight` and `q_upstream`, the gradient of the normalised q; likewise for k.
"""

import math
from collections.abc import Mapping
from typing import Any

from ..spec import FLOATS
from ..spec.plan import ArrayInfo, Options, Plan
from ..spec.rope_norm_gradient import NormedHeads, NormGradientSpec
from . import Scalars, fresh_like, lanes_of, pick_axes, require_dtype, require_shape
from .rope import LAYOUTS

_STRIPS = 2048  # enough to fill any GPU, and few enough that their sums stay in its cache
_STRIP_TOKENS = 32


def plan(options: Options, arrays: Mapping[str, ArrayInfo], target: str) -> Plan:
    layout, eps = options
    order: Any = (None, *LAYOUTS[str(layout)])[-4:]
    names, q = [name for name in ("q", "k") if name in arrays], arrays["q"]
    fresh = {f"{name}_gradient": fresh_like(arrays[name]) for name in names}
    data = {}
    for name in names:
        upstream = f"{name}_upstream"
        require_dtype(name, arrays[name], FLOATS if name == "q" else [q.dtype])
        require_dtype(upstream, arrays[upstream], [q.dtype])
        require_shape(upstream, arrays[upstream], arrays[name].shape, why=f"like {name}")
        for each in (name, upstream, f"{name}_gradient"):
            data[each] = pick_axes({**arrays, **fresh}[each], order)
    batch, length, _, head_dim = data["q"].shape

    scalars, lanes, heads = Scalars(), lanes_of(data.values()), []
    specs = {name: scalars.array(name, info, lanes) for name, info in data.items()}
    for name in names:
        label, count = f"{name}_weight", data[name].shape[2]
        require_shape(name, data[name], (batch, length, count, head_dim), why="to match q")
        require_dtype(label, arrays[label], FLOATS)
        require_shape(label, arrays[label], (head_dim,), why="for one weight per channel")
        fresh[f"{label}_gradient"] = fresh_like(arrays[label])
        source, incoming, result = (specs[name + end] for end in ("", "_upstream", "_gradient"))
        weight = scalars.indices(label, arrays[label])
        heads.append(NormedHeads(name, count, source, incoming, result, weight))
    spec, results = NormGradientSpec(tuple(heads), head_dim), tuple(fresh)

    # The cut into strips depends on the shapes alone, and so does the order of every sum.
    tokens, count = batch * length if spec.head_count else 0, max(spec.head_count, 1)
    share = _STRIP_TOKENS * max(math.ceil(tokens * count / (_STRIPS * _STRIP_TOKENS)), 1)
    parts = max(math.ceil(tokens / share), 1)
    real = "float64" if q.dtype == "float64" else "float32"
    fresh["strip_sums"] = ArrayInfo((count * parts, head_dim), (head_dim, 1), real, q.device)
    scalars.update(tokens=tokens, batch=batch, length=length, share=share, parts=parts)
    scalars["eps"] = float(eps)  # type: ignore[arg-type]
    return Plan(spec, results, scalars, fresh, work=3 * tokens * count * head_dim * q.itemsize)
