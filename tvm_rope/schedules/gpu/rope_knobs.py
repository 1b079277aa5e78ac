"""The knobs of RoPE's GPU schedule: the hand's choice, and what the tuner may try."""

import math

from ...spec import ITEMSIZE, Knobs, Regimes
from ...spec.rope import RopeSpec
from .. import Hardware, largest_divisor
from .rope_tiles import block_tile, chunk_width, data_arrays, shareable_heads

_PREFILL_BYTES = 6_000_000
_BYTES_IN_FLIGHT = 32  # per thread; fewer leave the memory bus idle


def defaults(spec: RopeSpec, hardware: Hardware) -> Regimes:
    # A table row is cheaper to reread from cache than to share; a computed angle is not.
    share = int(spec.angles[0].kind in ("radians", "frequencies") or bool(spec.positions.axes))
    base = {"vector_bytes": 16, "heads_per_thread": 1, "share_angles": share, "position_first": 0}
    prefill = base | _prefill(spec, hardware, base)
    # Only the heads that gain from `store_bytes` or `tokens` have that knob, and 1 turns it off.
    small = dict.fromkeys(prefill, 1) | base
    # Small calls are fastest when no block spans tokens.
    sized = [small | {"threads": threads} for threads in (64, 32, 128, 256)]
    decode = next((knobs for knobs in sized if block_tile(spec, hardware, knobs)[0] == 1), sized[0])
    return {0: decode, _PREFILL_BYTES: prefill}


def _prefill(spec: RopeSpec, hardware: Hardware, base: Knobs) -> Knobs:
    itemsize = ITEMSIZE[spec.dtype]
    access_bytes = 2 * chunk_width(spec, hardware, base) * itemsize
    least_heads = min(_BYTES_IN_FLIGHT // access_bytes, 4)
    if spec.slots or spec.normed:
        busy = base["share_angles"] and spec.normed
        # q's heads take another path than k's here, so no thread gets both.
        evenly = math.gcd(spec.heads[0].count, spec.head_count)
        heads = largest_divisor(evenly, max(least_heads, 1 if busy else 2))
        threads = 64 if spec.slots and access_bytes >= 16 else 128
        return {"heads_per_thread": heads, "threads": threads}

    gaps = spec.rotary_dim + spec.rest < spec.section_dim
    # A second head shares a thread's way to its angles, but scatters accesses to partial lines.
    whole_lines = spec.pairs * itemsize % 64 == 0 or (spec.style == "gptj" and not gaps)
    heads = 2 + spec.head_count % 2 if whole_lines else 1
    if gaps:
        return {"heads_per_thread": heads, "threads": 128} if whole_lines else {"threads": 256}

    knobs = {"heads_per_thread": max(heads, least_heads), "threads": 128}
    vector = access_bytes // 2 if spec.style == "neox" else access_bytes
    store_bytes = math.gcd(16, *(array.lanes * itemsize for array in data_arrays(spec) if array))
    fits = hardware.target == "cuda" and spec.head_dim <= 512 and not spec.rest % 2
    if fits and store_bytes > vector and (vector <= 4 or spec.rest):
        return knobs | {"store_bytes": store_bytes}
    # In `bhsd`, a head's neighbours in its lines are the same head of other tokens.
    return knobs | {"tokens": 4} if spec.batched and spec.head_dim * itemsize % 64 else knobs


def choices(spec: RopeSpec, hardware: Hardware) -> dict[str, list[int]]:
    return {
        "vector_bytes": [16],
        "heads_per_thread": [n for n in (1, 2, 3, 4) if shareable_heads(spec, hardware) % n == 0],
        "threads": [n for n in (32, 64, 128, 256, 512) if n <= hardware.max_threads],
        "share_angles": [0, 1],
        "position_first": [0, 1],
    }
