"""Plans a call of the fused disentangled attention."""

import numbers
from collections.abc import Mapping
from typing import Any

from ..slots import slots_for
from ..spec import FLOATS
from ..spec.attention import HEAD_DIMS, TABLES, AttentionSpec
from ..spec.plan import ArrayInfo, Options, Plan
from . import Scalars, fresh_like, lanes_of, one_of, require_dtype, require_shape

DTYPES = {"cuda": ("float16", "bfloat16"), "llvm": ("float16", "bfloat16", "float32")}
MASK_DTYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", *FLOATS)
# Tokens, distances and tiles are counted in int32.
MAX_LENGTH = 1 << 30
MAX_ROWS = 1 << 36
_TILE_ROWS = 32
_MAX_ROW_STRIDE = 1 << 31


def plan(options: Options, arrays: Mapping[str, ArrayInfo], target: str) -> Plan:
    if target not in DTYPES:
        raise ValueError(
            f"disentangled_attention has no kernel for the {target} target; "
            f"expected {one_of(DTYPES)}. Use disentangled_scores between your own matmuls"
        )
    check(options, arrays)
    spans = [arrays[name].shape[1] // 2 for name in TABLES if name in arrays]
    slots = slots_for(spans[0], options[1]) if spans else slots_for(1, None)  # type: ignore[arg-type]
    q = arrays["q"]
    batch, heads, length, head_dim = q.shape
    if q.dtype not in DTYPES[target]:
        raise TypeError(f"q has dtype {q.dtype}; expected {one_of(DTYPES[target])} on {target}")
    if head_dim not in HEAD_DIMS:
        raise ValueError(f"q has heads of {head_dim}; expected {one_of(map(str, HEAD_DIMS))}")
    if length > MAX_LENGTH or batch * heads * -(-length // _TILE_ROWS) * _TILE_ROWS >= MAX_ROWS:
        raise ValueError(
            f"q has shape {list(q.shape)}; expected at most {MAX_LENGTH} tokens in a sequence, "
            f"and fewer than {MAX_ROWS} rows in all"
        )
    fresh = {"out": fresh_like(q)._replace(alignment=16 if target == "cuda" else 1)}
    if not q.size:
        return Plan(None, ("out",), fresh=fresh)

    scalars = Scalars(batch=batch, heads=heads, length=length, span=slots.span, reach=slots.reach)
    scalars["scale"] = float(options[0])  # type: ignore[arg-type]
    specs: dict[str, Any] = dict.fromkeys((*TABLES, "mask"))
    for name, info in {**arrays, **fresh}.items():
        if name == "mask":
            specs[name] = scalars.array(name, info, lanes=1)
        else:
            # A row is copied 16 bytes at a time or else number by number: two kernels, not four.
            whole = (
                lanes_of([info]) * info.itemsize == 16 and 0 <= info.strides[-2] < _MAX_ROW_STRIDE
            )
            specs[name] = scalars.array(name, info, lanes=None if whole else 1)
    return Plan(
        AttentionSpec(head_dim, **specs),
        ("out",),
        scalars,
        fresh,
        {"slots": slots.table},
        # A GPU's regime goes by the bytes of q, k, v and the result; a CPU's threads by the time.
        work=q.size * (4 * q.itemsize if target == "cuda" else max(length, _TILE_ROWS)),
    )


def check(options: Options, arrays: Mapping[str, ArrayInfo]) -> None:
    """What holds for the fused and the composed path alike."""
    scale, _, dropout = options
    for name, value in (("scale", scale), ("dropout", dropout)):
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            raise TypeError(f"{name} is {value!r}; expected a number")
    if not 1e-30 <= scale <= 1e30:  # type: ignore[operator]
        raise ValueError(f"scale is {scale}; expected a positive number, from 1e-30 to 1e30")
    if not 0 <= dropout <= 1:  # type: ignore[operator]
        raise ValueError(f"dropout is {dropout}; expected a probability, from 0 to 1")

    q = arrays["q"]
    require_dtype("q", q, FLOATS)
    if len(q.shape) != 4:
        raise ValueError(f"q has shape {list(q.shape)}; expected [batch, heads, length, channels]")
    batch, heads, length, head_dim = q.shape
    for name in ("k", "v"):
        require_shape(name, arrays[name], q.shape, why="like q")
    tables = [name for name in TABLES if name in arrays]
    for name in ("k", "v", *tables):
        require_dtype(name, arrays[name], [q.dtype])
    if "mask" in arrays:
        require_shape("mask", arrays["mask"], (batch, length), why="for q's batch and length")
        require_dtype("mask", arrays["mask"], MASK_DTYPES)
    if not tables:
        return
    first, shape = tables[0], arrays[tables[0]].shape
    if len(shape) != 3 or (shape[0], shape[2]) != (heads, head_dim) or shape[1] % 2:
        raise ValueError(
            f"{first} has shape {list(shape)}; expected [{heads}, 2 * span, {head_dim}] to match q"
        )
    require_shape(tables[-1], arrays[tables[-1]], shape, why=f"like {first}")
