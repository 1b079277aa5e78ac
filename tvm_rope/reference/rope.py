"""RoPE as its formula reads, with `Ops.rope`'s arguments."""

from typing import Any

import numpy as np

from ..angles import Angles
from ..frequencies import Frequencies
from ..positions import Grid, Positions, is_array
from . import values


def rope(
    x: Any,
    angles: Any,
    positions: Any = 0,
    *,
    layout: str = "thd",
    style: str = "neox",
    nope_first: bool = False,
    adjoint: bool = False,
    weight: Any = None,
    eps: float = 0.0,
) -> np.ndarray:
    """One of q and k, after an RMS norm if `weight` is given. Invalid positions give NaN."""
    named = "bshd" if layout == "thd" else layout
    x = np.einsum(f"{named}->bshd", values(x)[None] if layout == "thd" else values(x))
    if weight is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * values(weight)
    if isinstance(positions, Grid):
        places = np.divmod(np.arange(x.shape[1]), positions.width)
        parts = zip(np.split(x, 2, -1), angles, places, strict=True)
    else:
        parts = zip([x], [angles], [positions], strict=True)
    turned = [_rotate(part, source, at, style, nope_first, adjoint) for part, source, at in parts]
    result = np.einsum(f"bshd->{named}", np.concatenate(turned, -1))
    return result[0] if layout == "thd" else result


def _rotate(
    x: np.ndarray, angles: Any, positions: Any, style: str, nope_first: bool, adjoint: bool
) -> np.ndarray:
    width = angles.rotary_dim
    pair = np.arange(width // 2)
    a, b = (pair, pair + width // 2) if style == "neox" else (2 * pair, 2 * pair + 1)
    rows, valid = _rows(positions, x.shape[0], x.shape[1], width // 2)
    (cos_a, sin_a), (cos_b, sin_b) = (_cos_sin(angles, rows, valid, it) for it in (a, b))
    start = x.shape[-1] - width if nope_first else 0
    first, second, y = x[..., start + a], x[..., start + b], x.copy()
    if adjoint:
        sin_a, sin_b = -sin_b, -sin_a
    y[..., start + a] = first * cos_a - second * sin_a
    y[..., start + b] = second * cos_b + first * sin_b
    return y


def _rows(positions: Any, batch: int, length: int, pairs: int) -> tuple[np.ndarray, np.ndarray]:
    """The position of each pair, `[B, S, pairs]`, and whether its token is in any sequence."""
    if not isinstance(positions, Positions):
        positions = Positions(positions) if is_array(positions) else Positions(offsets=positions)
    offsets, valid = values(positions.offsets), np.ones((batch, length, 1), bool)
    if positions.ids is not None:
        ids = values(positions.ids)
        rows = (
            np.stack([ids[axis] for axis in positions.axes], -1)
            if positions.axes
            else ids[..., None]
        )
        rows = rows + offsets[..., None]
    elif positions.cu_seqlens is not None:
        starts = values(positions.cu_seqlens)
        rows, valid = np.zeros((length, 1), np.int64), ~valid
        for i, offset in enumerate(np.broadcast_to(offsets, len(starts) - 1)):
            tokens = np.arange(starts[i], min(starts[i + 1], length))
            rows[tokens, 0], valid[:, tokens] = tokens - starts[i] + offset, True
    else:
        rows = (np.arange(length) + offsets.reshape(-1, 1))[..., None]
    return np.broadcast_to(rows, (batch, length, pairs)), valid


def _cos_sin(angles: Any, rows: np.ndarray, valid: np.ndarray, channels: np.ndarray) -> list[Any]:
    """The cosines and sines for `channels`, as `[B, S, 1, pairs]`."""
    if isinstance(angles, Frequencies):
        radians = rows.astype(np.longdouble) * angles.inverse_frequencies
        parts = [
            angles.attention_factor * it(radians).astype(np.float64) for it in (np.cos, np.sin)
        ]
    else:
        if isinstance(angles, Angles):
            tables = [np.cos(values(angles.radians)), np.sin(values(angles.radians))]
        else:
            tables = [values(angles.cos), values(angles.sin)]
        columns = channels if tables[0].shape[-1] == angles.rotary_dim else np.arange(len(channels))
        if tables[0].ndim == 3:
            parts = [table[..., columns] for table in tables]
        else:
            count = len(tables[0])
            inside = rows % count if angles.out_of_range == "wrap" else rows.clip(0, count - 1)
            if angles.out_of_range == "raise":
                valid = valid & (inside == rows).all(-1, keepdims=True)
            parts = [table.reshape(count, -1)[inside, columns] for table in tables]
    return [np.where(valid, part, np.nan)[:, :, None] for part in parts]
