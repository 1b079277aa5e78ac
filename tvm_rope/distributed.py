"""Positions for context parallelism."""

from collections.abc import Iterable

import numpy as np

from .runtime.arrays import place_beside
from .scaling import whole_number
from .spec.plan import Array


def zigzag_positions(
    length: int | Iterable[int], rank: int, world_size: int, like: Array | None = None
) -> Array:
    """The int64 positions of one rank's tokens, on the device of `like` (None: NumPy).

    A sequence is cut into `2 * world_size` equal chunks, and each rank holds chunk `rank` and
    the chunk as far from the end, which evens out the work of causal attention. `length` is that
    of the whole sequence, or one length for each of several packed sequences.
    """
    world_size, rank = whole_number("world_size", world_size), whole_number("rank", rank, least=0)
    if rank >= world_size:
        raise ValueError(f"rank is {rank}; expected less than world_size, {world_size}")
    chunks, runs = 2 * world_size, [np.empty(0, np.int64)]
    for each in length if isinstance(length, Iterable) else [length]:
        size, rest = divmod(whole_number("length", each, least=0), chunks)
        if rest:
            raise ValueError(f"length is {each}; expected a multiple of 2 * world_size, {chunks}")
        runs += [np.arange(size) + chunk * size for chunk in (rank, chunks - 1 - rank)]
    return place_beside(np.concatenate(runs), like)
