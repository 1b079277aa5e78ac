"""Checks the shapes of RoPE's positions against the call."""

from collections.abc import Mapping
from numbers import Integral

from ..spec import INDICES, ArraySpec
from ..spec.plan import ArrayInfo
from ..spec.rope import PositionSpec
from . import Scalars, pick_axes, require_dtype, require_shape
from .rope_angles import PlannedAngles
from .rope_call import LABELS, RopeOptions

_MAX_AXES = 8


def plan_positions(
    call: RopeOptions,
    arrays: Mapping[str, ArrayInfo],
    scalars: Scalars,
    token_shape: tuple[int, ...],
    angles: PlannedAngles,
) -> PositionSpec:
    given = [name for name in ("ids", "offsets", "cu_seqlens") if name in arrays]
    for name in given:
        require_dtype(LABELS.get(name, name), arrays[name], INDICES)
    if angles.specs[0].per_token and given:
        raise ValueError("the angles have one row per token, so positions must be left at 0")
    sequences = token_shape[0] if len(token_shape) == 2 else 1
    ids = offsets = starts = None

    if "cu_seqlens" in arrays:
        info = arrays["cu_seqlens"]
        if len(token_shape) == 2:
            raise ValueError(f'cu_seqlens needs layout "thd", but layout is {call.layout!r}')
        if len(info.shape) != 1 or info.shape[0] < (2 if token_shape[0] else 1):
            raise ValueError(f"cu_seqlens has shape {list(info.shape)}; expected [sequences + 1]")
        sequences = info.shape[0] - 1
        starts = scalars.indices("cu_seqlens", info)
        scalars["search_steps"] = max(sequences - 1, 0).bit_length()
    scalars["sequences"] = sequences

    if "ids" in arrays:
        if call.axes is not None:
            _check_axes(call.axes, arrays["ids"], angles.rotary_dim)
        ids = per_token("ids", arrays["ids"], scalars, token_shape, call.axes is not None)
    if "offsets" in arrays and ids:
        offsets = per_token("offsets", arrays["offsets"], scalars, token_shape)
    elif "offsets" in arrays:
        info = arrays["offsets"]
        require_shape("offsets", info, (sequences,), (1,), (), why="for one offset per sequence")
        offsets = scalars.indices("offsets", info if info.shape else pick_axes(info, [None]))

    if call.grid is not None:
        height, scalars["grid_width"] = call.grid
        if height * call.grid[1] != token_shape[-1]:
            raise ValueError(f"positions is Grid{call.grid}, but q has {token_shape[-1]} tokens")
    axes = call.axes and tuple(map(int, call.axes))
    # With ids, the sequences that cu_seqlens describes do not enter the positions.
    return PositionSpec(ids, offsets, None if ids else starts, axes, call.grid is not None)


def per_token(
    name: str, info: ArrayInfo, scalars: Scalars, token_shape: tuple[int, ...], axes: bool = False
) -> ArraySpec:
    """An index array of shape [T], or [S], [1, S] or [B, S], after any M-RoPE axis."""
    lead, length = info.shape[:axes], token_shape[-1]
    shapes = [token_shape, (1, length), (length,)] if len(token_shape) == 2 else [token_shape]
    allowed = [lead + shape for shape in shapes]
    require_shape(LABELS.get(name, name), info, *allowed, why="for one entry per token")
    if len(info.shape) < len(lead) + len(token_shape):
        info = pick_axes(info, [*range(len(lead)), None, -1])
    return scalars.indices(name, info)


def _check_axes(axes: tuple[int, ...], ids: ArrayInfo, rotary_dim: int) -> None:
    if not all(isinstance(axis, Integral) and 0 <= axis < _MAX_AXES for axis in axes):
        raise ValueError(f"axes is {axes}; expected integers from 0 to {_MAX_AXES - 1}")
    if 2 * len(axes) != rotary_dim:
        raise ValueError(f"axes has {len(axes)} entries; expected {rotary_dim // 2}, one per pair")
    if len(ids.shape) < 2 or ids.shape[0] <= max(axes):
        raise ValueError(
            f"positions has shape {list(ids.shape)}; with axes up to {max(axes)} "
            f"expected a leading dimension of {max(axes) + 1}"
        )
