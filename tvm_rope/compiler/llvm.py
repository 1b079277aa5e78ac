"""CPU code: a shared library whose parallel loops run on the process's OpenMP threads.

TVM's own thread pool would compete with PyTorch's for the cores, and hangs after `fork`. Every
thread runs the whole function and takes its share of each parallel loop.
"""

from collections.abc import Mapping

import tvm
import tvm_ffi
from tvm import tirx
from tvm.tirx.script import builder as T

from ..schedules.llvm import tvm_target
from ..spec.entry import ENTRY
from ..spec.kernel import POINTER, Launch
from ..te.builder import Buffer, Expr, let, store
from .entry import ON_STACK, Header, address_of, define_entry, native_function, pointer, words_at
from .linking import link
from .llvm_bfloat16 import use_native_rounding
from .lowering import collect, generate_host_code, lower

# Without this, one test for NaN makes TVM give up on vectorising its whole loop.
tvm.ir.register_op_attr("tirx.isnan", "TVectorizable", True)


def generate(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[bytes, list[list[Launch]]]:
    module, launches = native_module(functions, aliases, arch)
    return link(module), launches


def native_module(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], arch: str
) -> tuple[tvm.runtime.Module, list[list[Launch]]]:
    target = tvm_target(arch)
    natives, launches = [], []
    for name, function in functions.items():
        lowered = use_native_rounding(lower(name, function, aliases, target)[name], arch)
        share, arguments = _one_share(lowered)
        natives.append(share.with_attr("global_symbol", f"{name}_share"))
        natives += [_worker(name, share), _entry(name, share.params[:-2])]
        launches.append([Launch(name, arguments, {})])
    module = tvm.IRModule({str(each.attrs["global_symbol"]): each for each in natives})
    return generate_host_code(module, target), launches


def _one_share(function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, list[tuple[str, str]]]:
    """One thread's part of a lowered function: `(*pointers and scalars, thread, threads)`."""
    thread, threads = tirx.Var("thread", "int64"), tirx.Var("threads", "int64")
    parallel = [it for it in collect(function.body, tirx.For) if it.kind == tirx.ForKind.PARALLEL]

    def divide(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        begin, end = (
            tirx.truncdiv(loop.extent.astype("int64") * n, threads).astype(loop.loop_var.ty)
            for n in (thread, thread + 1)
        )
        part = tirx.For(
            loop.loop_var, loop.min + begin, end - begin, tirx.ForKind.SERIAL, loop.body
        )
        if loop.loop_var.same_as(parallel[-1].loop_var):
            return part
        barrier = tirx.Evaluate(tirx.call_extern("int32", "GOMP_barrier"))
        return tirx.SeqStmt([part, tirx.IfThenElse(threads > 1, barrier, None)])

    def on_stack(allocation: tirx.AllocBuffer) -> tirx.Stmt:
        return tirx.AllocBuffer(allocation.buffer, {**allocation.annotations, **ON_STACK})

    body = tvm_ffi.structural_map(function.body, [(tirx.For, divide), (tirx.AllocBuffer, on_stack)])
    if not parallel:
        body = tirx.IfThenElse(thread == 0, body, None)
    parameters, arguments, declarations = [], [], []
    for parameter in function.params:
        if isinstance(parameter.ty, tvm.ir.PrimType):
            parameters.append(parameter)
            arguments.append((str(parameter.ty), parameter.name))
        else:
            parameters.append(tirx.Var(f"{parameter.name}_ptr", parameter.data.ty))
            arguments.append((POINTER, parameter.name))
            declarations.append(tirx.DeclBuffer(parameter, data=parameters[-1]))
    share = tirx.PrimFunc([*parameters, thread, threads], tirx.SeqStmt([*declarations, body]))
    return share.with_attr("tirx.noalias", function.attrs.get("tirx.noalias", False)), arguments


def _worker(name: str, share: tirx.PrimFunc) -> tirx.PrimFunc:
    """What OpenMP calls on each thread. The word after the arguments says whether it did."""
    parameters = share.params[:-2]

    def body(address: Expr) -> Expr:
        frame = words_at(address)
        in_team = let(frame[len(parameters)] > 1)
        thread, threads = (
            tirx.if_then_else(in_team, tirx.call_extern("int32", query), alone).astype("int64")
            for query, alone in (("omp_get_thread_num", 0), ("omp_get_num_threads", 1))
        )
        values = [_unpack(frame[i], parameter) for i, parameter in enumerate(parameters)]
        T.evaluate(tirx.call_extern("void", f"{name}_share", *values, thread, threads))
        return tirx.const(0, "int32")

    return native_function(name, ["frame"], body)


def _unpack(word: Expr, parameter: tirx.Var) -> Expr:
    if not isinstance(parameter.ty, tvm.ir.PrimType):
        return pointer(word, str(parameter.ty.element_type))
    dtype = tvm.DataType(str(parameter.ty))
    return tirx.reinterpret(str(dtype), word.astype(f"int{dtype.bits}"))


def _entry(name: str, parameters: list[tirx.Var]) -> tirx.PrimFunc:
    def launch(header: Header, frame: Buffer) -> Expr:
        allowed = tirx.call_extern("int32", "omp_get_max_threads")
        wanted = tirx.min(header["threads"], words_at(header["context"])[0])
        threads = let(tirx.min(wanted.astype("int32"), allowed))
        store(frame, [len(parameters)], threads.astype("int64"))
        with T.If(threads > 1):
            with T.Then():
                team = (header["function"], address_of(frame), threads, 0)
                T.evaluate(tirx.call_extern("int32", "GOMP_parallel", *team))
            with T.Else():
                # Not through the worker: once inlined, LLVM takes its frame for other memory.
                values = [_unpack(frame[i], parameter) for i, parameter in enumerate(parameters)]
                alone = (tirx.const(0, "int64"), tirx.const(1, "int64"))
                T.evaluate(tirx.call_extern("void", f"{name}_share", *values, *alone))
        return tirx.const(0, "int32")

    return define_entry(f"{name}_{ENTRY}", launch)
