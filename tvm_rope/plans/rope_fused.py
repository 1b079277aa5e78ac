"""Checks the stages that are fused with RoPE: the norm before it and the cache write after it."""

from collections.abc import Mapping

from ..spec import FLOATS, INDICES, ArraySpec
from ..spec.plan import ArrayInfo
from . import Scalars, lanes_of, pick_axes, require_dtype, require_shape
from .rope_call import RopeOptions
from .rope_positions import per_token

FLOAT8 = "float8_e4m3fn"
MAX_SLOTS = 2**31 - 1


def plan_norm(
    call: RopeOptions,
    arrays: Mapping[str, ArrayInfo],
    scalars: Scalars,
    rotated: list[str],
    head_dim: int,
) -> dict[str, ArraySpec]:
    """The weight of each of q and k."""
    if call.eps is None:
        return {}
    scalars["eps"] = call.eps
    weights: dict[str, ArraySpec] = {}
    for name in rotated:
        label = f"{name}_weight"
        if label not in arrays:
            raise ValueError(f"norm has no {label}, but {name} is given")
        require_dtype(label, arrays[label], FLOATS if name == "q" else [weights["q"].dtype])
        require_shape(label, arrays[label], (head_dim,), why="for one weight per channel")
        weights[name] = scalars.array(label, arrays[label])
    return weights


def plan_cache(
    call: RopeOptions,
    arrays: Mapping[str, ArrayInfo],
    scalars: Scalars,
    data: Mapping[str, ArrayInfo],
) -> tuple[ArraySpec | None, dict[str, tuple[ArraySpec, ArraySpec | None]]]:
    """The slots, and for each of k and v its cache and any array that holds its scale."""
    if call.cache_scales is None:
        return None, {}
    k, k_cache = data["k"], arrays["k_cache"]
    require_dtype("slots", arrays["slots"], INDICES)
    slots = per_token("slots", arrays["slots"], scalars, k.shape[:-2])
    require_dtype("k_cache", k_cache, (*FLOATS, FLOAT8))
    require_dtype("v_cache", arrays["v_cache"], [k_cache.dtype])
    if len(k_cache.shape) not in (3, 4) or k_cache.shape[-2:] != k.shape[-2:]:
        heads = f"{k.shape[-2]}, {k.shape[-1]}"
        raise ValueError(
            f"k_cache has shape {list(k_cache.shape)}; "
            f"expected [slots, {heads}] or [pages, page_size, {heads}]"
        )
    require_shape("v_cache", arrays["v_cache"], k_cache.shape, why="like k_cache")

    axes = (0, None, 1, 2) if len(k_cache.shape) == 3 else range(4)
    views = {name: pick_axes(arrays[f"{name}_cache"], axes) for name in "kv"}
    pages, page_size = views["k"].shape[:2]
    if pages * page_size > MAX_SLOTS:
        raise ValueError(f"k_cache has {pages * page_size} slots; the limit is {MAX_SLOTS}")
    scalars.update(pages=pages if page_size else 0, page_size=page_size or 1)

    lanes, caches = lanes_of(views.values()), {}
    for (name, view), number in zip(views.items(), call.cache_scales, strict=True):
        label, scale = f"{name}_scale", None
        if k_cache.dtype != FLOAT8 and (number is not None or label in arrays):
            raise ValueError(f"{label} applies to a {FLOAT8} cache, but k_cache is {k_cache.dtype}")
        if label in arrays:
            require_dtype(label, arrays[label], ["float32"])
            require_shape(label, arrays[label], (), (1,), why="for one scale per cache")
            scale = ArraySpec("float32")
        else:
            scalars[label] = 1.0 if number is None else number
        caches[name] = scalars.array(f"{name}_cache", view, lanes), scale
    return slots, caches
