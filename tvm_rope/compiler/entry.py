"""The native entry point (see `spec.entry`), in TIR with TVM's packed calling convention.

TVM's own entry wants each array in the kernel's shape, which would cost a view per call, and it
brings TVM's runtime libraries with it. This one compares the arrays with a plan's, and launches.
"""

from collections.abc import Callable
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.target import Target
from tvm.tirx.script import builder as T

from ..spec.entry import (
    ENTRY,
    FIRST_ARRAY,
    GUARD_ARRAY_WORDS,
    GUARD_PAIR_WORDS,
    HEADER,
    MAX_ARGUMENTS,
    MISMATCH,
)
from ..te.builder import Buffer, Expr, let, store, when
from .linking import link
from .lowering import generate_host_code

# From TVM's C ABI: a packed argument is a type index and a value, of eight bytes each.
_INT, _TENSOR_OBJECT = 1, 70
_OBJECT_BYTES = 24  # before the DLTensor in a tensor object
_DATA, _DEVICE, _RANK_AND_TYPE, _SHAPE, _STRIDES, _BYTE_OFFSET = range(6)  # a DLTensor's words

ON_STACK = {"disable_lower_builtin": tirx.const(True)}
"""Without this annotation, TVM takes any larger allocation from the heap."""
Header = dict[str, Expr]


class Driver(NamedTuple):
    """The C functions of a GPU driver that a launch needs."""

    device_type: int
    launch: str
    get_context: str
    set_context: str
    """A context is whatever makes a device current in a thread: for HIP, its number."""


def pointer(word: Expr, dtype: str = "void") -> Expr:
    return tirx.reinterpret(tvm.ir.PointerType(tvm.ir.PrimType(dtype), "global"), word)


def words_at(address: Expr) -> Buffer:
    return T.decl_buffer(
        [2**20], "int64", data=let(pointer(address, "int64")), align=8, layout=None
    )


def stack(size: int) -> Buffer:
    return T.alloc_buffer([size], "int64", annotations=ON_STACK, layout=None)


def address_of(buffer: Buffer, index: Expr = 0) -> Expr:
    return tirx.reinterpret("int64", tirx.address_of(buffer[index]))


def native_function(name: str, parameters: list[str], body: Callable[..., Expr]) -> tirx.PrimFunc:
    """A C function of register-sized parameters, which returns the int32 that `body` gives."""
    with IRBuilder() as builder, T.prim_func():
        T.func_name(name)
        T.func_ret(tvm.ir.PrimType("int32"))
        T.Return(body(*[T.arg(each, tirx.Var(each, "int64")) for each in parameters]))
    return builder.get()


def define_entry(name: str, launch: Callable[[Header, Buffer], Expr]) -> tirx.PrimFunc:
    """`launch` gets the arguments, one per word with a spare word after, and gives a status."""

    def body(_handle: Expr, packed: Expr, count: Expr, result: Expr) -> Expr:
        received = words_at(packed)
        block = words_at(received[1])
        header = {field: block[index] for index, field in enumerate(HEADER)}
        # What each source stands for: nothing, the offset, then the arrays' addresses.
        sources, tensors, status = stack(MAX_ARGUMENTS), stack(MAX_ARGUMENTS), stack(1)
        store(sources, [0], T.int64(0))
        store(sources, [1], received[3])
        with T.serial(FIRST_ARRAY, count.astype("int32")) as i:
            is_object = received[2 * i].astype("int32") == _TENSOR_OBJECT
            store(tensors, [i], received[2 * i + 1] + tirx.Select(is_object, _OBJECT_BYTES, 0))
            tensor = words_at(tensors[i])
            store(sources, [i], tensor[_DATA] + tensor[_BYTE_OFFSET])
        store(status, [0], T.int64(0))
        with when(header["guard"] != 0):
            _check_guard(words_at(header["guard"]), tensors, sources, status)
        with when(status[0] == 0):
            frame = stack(MAX_ARGUMENTS + 1)
            with T.serial(header["arguments"]) as i:
                value, source = (block[len(HEADER) + 2 * i + word] for word in range(2))
                store(frame, [i], value + sources[source])
            store(status, [0], launch(header, frame).astype("int64"))
        returned = words_at(result)
        store(returned, [0], T.int64(_INT))
        store(returned, [1], status[0])
        return tirx.const(0, "int32")

    return native_function(name, ["handle", "packed", "count", "result"], body)


def _check_guard(guard: Buffer, tensors: Buffer, addresses: Buffer, status: Buffer) -> None:
    def refuse(condition: Expr) -> None:
        with when(condition):
            store(status, [0], T.int64(MISMATCH))

    with T.serial(guard[0]) as i:
        tensor, at = words_at(tensors[FIRST_ARRAY + i]), 2 + GUARD_ARRAY_WORDS * i
        refuse((tensor[_DEVICE] != guard[at]) | (tensor[_RANK_AND_TYPE] != guard[at + 1]))
        refuse((addresses[FIRST_ARRAY + i] & 15) != guard[at + 2])
        refuse((tensor[_STRIDES] == 0) & (guard[at + 1].astype("int32") != 0))
        with when(status[0] == 0), T.serial(guard[at + 1].astype("int32")) as axis:
            size, stride = (words_at(tensor[word])[axis] for word in (_SHAPE, _STRIDES))
            refuse(size != guard[at + 3 + 2 * axis])
            refuse((size > 1) & (stride != guard[at + 4 + 2 * axis]))
    with T.serial(guard[1]) as pair:
        at = 2 + GUARD_ARRAY_WORDS * guard[0] + GUARD_PAIR_WORDS * pair
        i, j, low, high, allowed = (guard[at + word] for word in range(GUARD_PAIR_WORDS))
        distance = let(addresses[FIRST_ARRAY + j] - addresses[FIRST_ARRAY + i])
        refuse(tirx.all(low < distance, distance < high, distance != allowed))


def gpu_entry(driver: Driver) -> bytes:
    """A shared library that launches on the stream which the arrays' framework is using."""

    def launch(header: Header, frame: Buffer) -> Expr:
        addresses = stack(MAX_ARGUMENTS)
        with T.serial(header["arguments"]) as i:
            store(addresses, [i], address_of(frame, i))
        device = header["device"].astype("int32")
        stream = tirx.call_extern("int64", "TVMFFIEnvGetStream", driver.device_type, device)
        sizes = [header[field].astype("uint32") for field in HEADER[HEADER.index("blockIdx.x") :]]
        arguments = [header["function"], *sizes, stream, address_of(addresses), T.int64(0)]
        status, previous = stack(1), stack(1)

        def call(function: str, *values: Expr) -> Expr:
            return tirx.call_extern("int32", function, *values).astype("int64")

        store(previous, [0], T.int64(0))  # a driver may write only the low half
        store(status, [0], call(driver.get_context, address_of(previous)))
        elsewhere = let((status[0] == 0) & (previous[0] != header["context"]))
        with when(elsewhere):
            store(status, [0], call(driver.set_context, header["context"]))
        with when(status[0] == 0):
            store(status, [0], call(driver.launch, *arguments))
            with when(elsewhere):
                T.evaluate(call(driver.set_context, previous[0]))
        return status[0]

    module = tvm.IRModule({ENTRY: define_entry(ENTRY, launch)})
    return link(generate_host_code(module, Target("llvm")))
