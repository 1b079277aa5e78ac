"""Plans a RoPE call: q, k and v here, the other stages in the modules beside this one."""

import math
from collections.abc import Mapping
from dataclasses import replace

from ..spec import FLOATS
from ..spec.plan import ArrayInfo, Options, Plan
from ..spec.rope import HeadsSpec, RopeSpec
from . import Scalars, fresh_like, lanes_of, one_of, pick_axes, require_dtype, require_shape
from .rope_angles import plan_angles
from .rope_bounds import bounds_check
from .rope_call import LABELS, RopeOptions
from .rope_fused import plan_cache, plan_norm
from .rope_positions import plan_positions

# The axes of each layout in the kernel's order: (batch,) token, head, channel.
LAYOUTS = {"thd": (0, 1, 2), "bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}
STYLES = ("neox", "gptj")
MAX_HEAD_DIM = 4096
MAX_TOKENS = 2**31 - 1


def plan(options: Options, arrays: Mapping[str, ArrayInfo], target: str) -> Plan:
    call = RopeOptions._make(options)
    _check_options(call, arrays)
    names = [name for name in ("q", "k", "v") if name in arrays]
    rotated = names[:2]
    outputs = {name: name if call.inplace else f"{name}_out" for name in rotated}
    fresh = {out: fresh_like(arrays[name]) for name, out in outputs.items() if out not in arrays}
    data = _check_heads(call, {**arrays, **fresh}, names, outputs)
    *leading, _, head_dim = data["q"].shape
    token_shape, tokens = tuple(leading), math.prod(leading)
    if head_dim > MAX_HEAD_DIM or tokens > MAX_TOKENS:
        raise ValueError(
            f"q has {tokens} tokens and heads of {head_dim}; "
            f"the limits are {MAX_TOKENS} and {MAX_HEAD_DIM}"
        )

    scalars = Scalars(tokens=tokens, batch=token_shape[0], length=token_shape[-1])
    angles = plan_angles(call, arrays, scalars, token_shape, head_dim)
    positions = plan_positions(call, arrays, scalars, token_shape, angles)
    weights = plan_norm(call, arrays, scalars, rotated, head_dim)
    slots, caches = plan_cache(call, arrays, scalars, data)

    lanes = lanes_of(data.values())
    specs = {name: scalars.array(name, info, lanes) for name, info in data.items()}
    heads = []
    for name in names:
        result = specs[outputs[name]] if name in outputs else None
        group = HeadsSpec(name, data[name].shape[-2], specs[name], result, weights.get(name))
        if name in caches:
            group = replace(group, cache=caches[name][0], cache_scale=caches[name][1])
        if group.count:
            heads.append(group)
        if call.inplace and result:
            scalars.array(f"{name}_out", data[name], lanes)
    spec = RopeSpec(
        tuple(heads),
        head_dim,
        angles.rotary_dim,
        positions,
        angles.specs,
        batched=len(token_shape) == 2,
        style=call.style,
        nope_first=bool(call.nope_first) and angles.rotary_dim * len(angles.specs) < head_dim,
        adjoint=bool(call.adjoint),
        inplace=bool(call.inplace),
        slots=slots if any(group.cache for group in heads) else None,
    )
    written: dict[str, str | None] = {f"{name}_cache": None for name in caches}
    written |= {out: name for name, out in outputs.items() if out in arrays}
    results = (outputs["q"], outputs.get("k"))
    if not tokens or not heads:
        return Plan(None, results, fresh=fresh, written=written, labels=LABELS)
    moved = 2 * spec.pairs * spec.sections * spec.head_count * data["q"].itemsize
    return Plan(
        spec,
        results,
        scalars,
        fresh,
        angles.constants,
        written,
        work=2 * tokens * moved,
        check=bounds_check(spec, arrays, scalars),
        labels=LABELS,
    )


def _check_options(call: RopeOptions, arrays: Mapping[str, ArrayInfo]) -> None:
    for name, value, allowed in (("layout", call.layout, LAYOUTS), ("style", call.style, STYLES)):
        if not isinstance(value, str) or value not in allowed:
            raise ValueError(f"{name} is {value!r}; expected {one_of(map(repr, allowed))}")
    for name in ("nope_first", "adjoint", "inplace"):
        if (value := getattr(call, name)) not in (False, True):
            raise TypeError(f"{name} is {value!r}; expected True or False")
    if call.inplace and "q_out" in arrays:
        raise ValueError("inplace=True and out= both say where the results go; give only one")
    if call.adjoint and call.eps is not None:
        raise ValueError("adjoint=True cannot be combined with norm=, which is not linear")
    if "v" in arrays and "k" not in arrays:
        raise ValueError("k is None, but kv_cache= stores k")


def _check_heads(
    call: RopeOptions, arrays: Mapping[str, ArrayInfo], names: list[str], outputs: Mapping[str, str]
) -> dict[str, ArrayInfo]:
    """q, k, v and their results, with their axes in the kernel's order."""
    q, order = arrays["q"], LAYOUTS[call.layout]
    require_dtype("q", q, FLOATS)
    for name in names:
        if len(arrays[name].shape) != len(order):
            needs_layout = len(arrays[name].shape) == 4
            hint = '; name its layout: "bshd", "bhsd" or "sbhd"' if needs_layout else ""
            raise ValueError(
                f"{name} has shape {list(arrays[name].shape)}, "
                f"but layout {call.layout!r} has {len(order)} axes{hint}"
            )
    head_axis = order[-2]
    for name in names[1:]:
        expected = list(q.shape)
        expected[head_axis] = arrays["k"].shape[head_axis]
        like = "to match k" if name == "v" else f"to match q in layout {call.layout!r}"
        require_shape(name, arrays[name], tuple(expected), why=like)
        require_dtype(name, arrays[name], [q.dtype])
    for name, out in outputs.items():
        require_shape(LABELS.get(out, out), arrays[out], arrays[name].shape, why=f"like {name}")
        require_dtype(LABELS.get(out, out), arrays[out], [q.dtype])
    return {name: pick_axes(arrays[name], order) for name in (*names, *outputs.values())}
