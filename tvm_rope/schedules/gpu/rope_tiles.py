"""What RoPE's knobs come to on a GPU: the size of an access, of a thread's share and of a block."""

import math

from ...spec import ITEMSIZE, ArraySpec, Knobs
from ...spec.rope import RopeSpec
from .. import Hardware, largest_divisor
from ..rope_blocks import run_of_pairs


def data_arrays(spec: RopeSpec) -> list[ArraySpec | None]:
    return [array for heads in spec.heads for array in (heads.source, heads.result, heads.cache)]


def access_lanes(
    spec: RopeSpec, hardware: Hardware, knobs: Knobs, *arrays: ArraySpec | None
) -> int:
    """The widest access that all of `arrays` allow at the start of every run of pairs."""
    present = [array for array in arrays if array]
    widest = min(knobs["vector_bytes"] // ITEMSIZE[array.dtype] for array in present)
    starts = (spec.section_dim, spec.rotary_dim // (2 if spec.style == "neox" else 1))
    return math.gcd(max(widest, 1), hardware.max_lanes, *starts, *(a.lanes for a in present))


def chunk_width(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> int:
    """How many pairs of one head a thread owns."""
    lanes = access_lanes(spec, hardware, knobs, *data_arrays(spec))
    width = math.gcd(run_of_pairs(spec), lanes if spec.style == "neox" else max(lanes // 2, 1))
    # A whole head belongs to one block, whatever its size.
    return width * -(-spec.sections * spec.pairs // (width * min(hardware.max_threads, 256)))


def shareable_heads(spec: RopeSpec, hardware: Hardware) -> int:
    """A thread with heads of both q and k is known to pay on NVIDIA's GPUs alone."""
    counts = [heads.count for heads in spec.heads]
    return sum(counts) if hardware.target == "cuda" else math.gcd(*counts)


def heads_per_thread(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> int:
    return largest_divisor(shareable_heads(spec, hardware), knobs["heads_per_thread"])


def block_tile(spec: RopeSpec, hardware: Hardware, knobs: Knobs) -> list[int]:
    """Threads along tokens, heads and chunks: full warps, and near the wanted block size."""
    chunks = spec.sections * -(-spec.pairs // chunk_width(spec, hardware, knobs))
    rows = spec.head_count // heads_per_thread(spec, hardware, knobs)
    wanted = min(knobs["threads"], hardware.max_threads)
    most = min(max(2 * wanted, chunks), hardware.max_threads)

    def cost(tile: list[int]) -> float:
        size = math.prod(tile)
        idle = -size % hardware.warp_size / size
        # The heads of one token share its row of the table.
        spread = abs(math.log2(tile[0] / knobs.get("tokens", 1)))
        return 4 * idle + abs(math.log2(size / wanted)) / 2 + spread / 4

    angle_bytes = 4 * spec.sections * spec.pairs * max(ITEMSIZE[spec.dtype], 4)
    tokens = min(64, max(hardware.shared_bytes // 2 // angle_bytes, 1))
    tiles = [
        [count, heads, chunks]
        for heads in range(1, min(rows, most) + 1)
        for count in range(1, tokens + 1)
        if rows % heads == 0 and count * heads * chunks <= most
    ]
    return min(tiles, key=cost)
