"""The native entry point, `entry(block, offset, *arrays)`, and the block that it reads.

A block is an array of int64 prepared once per plan: the `HEADER`, then a value and a source for
each kernel argument. The argument is the value, plus the offset or the DLPack array's address that
the entry received at index `source`, if that is not 0.

A block with a guard launches only if the arrays are as the guard's words say, and otherwise returns
`MISMATCH`. The words are the numbers of arrays and of pairs; then per array the DLTensor's device,
its rank and dtype, its address modulo 16, and each axis's size and stride; then per pair
(i, j, low, high, allowed): array j's address less array i's is `allowed`, or outside (low, high).
"""

from dataclasses import dataclass

from . import Spec

HEADER = (
    "arguments",
    "guard",
    "function",
    "threads",
    "context",  # on a CPU: the address of the process's limit on threads
    "device",
    "blockIdx.x",
    "blockIdx.y",
    "blockIdx.z",
    "threadIdx.x",
    "threadIdx.y",
    "threadIdx.z",
    "tirx.use_dyn_shared_memory",
)
MAX_ARGUMENTS = 128
OFFSET, FIRST_ARRAY = 1, 2
ENTRY = "entry"
MISMATCH = -1
GUARD_MAX_RANK = 6
GUARD_ARRAY_WORDS = 3 + 2 * GUARD_MAX_RANK
GUARD_PAIR_WORDS = 5


@dataclass(frozen=True)
class EntrySpec(Spec):
    """The entry that launches every kernel of one GPU target. CPU kernels carry their own."""

    operator = "entry"
