"""Other libraries' entry points, under their own names and argument orders."""

from .ops import by_device
from .spec.plan import Array

_executor = by_device._executor


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool = True,
) -> None:
    """Rotates `query` and `key` in place, as vLLM, SGLang and FlashInfer do.

    Args:
        positions: `[T]` or `[B, S]`, int32 or int64.
        query: the shape of `positions`, then `H * head_size` or `H, head_size`; likewise `key`.
        cos_sin_cache: `[rows, R]`: each pair's cosine, then each pair's sine.
    """
    if key is None:
        arrays = {"q": query, "ids": positions, "cos_sin": cos_sin_cache}
    else:
        arrays = {"q": query, "k": key, "ids": positions, "cos_sin": cos_sin_cache}
    _executor.call("rope_flat", (head_size, is_neox), arrays)
