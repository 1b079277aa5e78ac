"""The native entry point (see `spec.entry`), in TIR with TVM's packed calling convention.

TVM's own entry checks every shape and stride on each call, and cannot take one array under two
shapes. A plan has checked all that once, so this one only collects addresses and launches.
"""

from collections.abc import Callable
from typing import NamedTuple

import tvm
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.target import Target
from tvm.tirx.script import builder as T

from ..spec.entry import ENTRY, HEADER, MAX_ARGUMENTS
from ..te.builder import Buffer, Expr, let, store, when
from .linking import link
from .lowering import generate_host_code

# From TVM's C ABI: a packed argument is a type index and a value, of eight bytes each.
_INT, _TENSOR_OBJECT = 1, 70
_OBJECT_HEADER_BYTES = 24
_DATA_WORD, _BYTE_OFFSET_WORD = 0, 5  # of a DLTensor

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

    def body(_handle: Expr, packed: Expr, _count: Expr, result: Expr) -> Expr:
        received = words_at(packed)
        block = words_at(received[1])
        header = {field: block[index] for index, field in enumerate(HEADER)}
        frame = stack(MAX_ARGUMENTS + 1)
        with T.serial(header["arguments"]) as i:
            store(frame, [i], block[len(HEADER) + 2 * i])
            source = let(block[len(HEADER) + 2 * i + 1])
            with when(source != 0):
                kind, value = let(received[2 * source].astype("int32")), received[2 * source + 1]
                with T.If(kind == _INT):
                    with T.Then():
                        store(frame, [i], frame[i] + value)
                    with T.Else():
                        skip = tirx.Select(kind == _TENSOR_OBJECT, _OBJECT_HEADER_BYTES, 0)
                        tensor = words_at(value + skip)
                        store(frame, [i], frame[i] + tensor[_DATA_WORD] + tensor[_BYTE_OFFSET_WORD])
        status = let(launch(header, frame))
        returned = words_at(result)
        store(returned, [0], tirx.const(_INT, "int64"))
        store(returned, [1], status.astype("int64"))
        return tirx.const(0, "int32")

    return native_function(name, ["handle", "packed", "count", "result"], body)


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
