"""The native entry point, `entry(block, offset, *arrays)`, and the block that it reads.

A block is an array of int64 prepared once per plan: the `HEADER`, then a value and a source for
each kernel argument. The argument is the value, plus the integer or the DLPack array's address that
the entry received at index `source`, if that is not 0.
"""

from dataclasses import dataclass

from . import Spec

HEADER = (
    "arguments",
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
ENTRY = "entry"


@dataclass(frozen=True)
class EntrySpec(Spec):
    """The entry that launches every kernel of one GPU target. CPU kernels carry their own."""

    operator = "entry"
