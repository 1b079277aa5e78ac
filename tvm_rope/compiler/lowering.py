"""TVM's lowering passes, stopped before they wrap a function in TVM's own calling convention."""

from collections.abc import Mapping
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx
from tvm.target import Target
from tvm.tirx.build import codegen_build

from ..spec.kernel import OPERATIONS, POINTER, Formula, Launch
from ..te.builder import substitute

_PIPELINE, _finish_host, _finish_device = tirx.get_tir_pipeline("s_tir")
_SKIPPED = [
    "tirx.MakePackedAPI",
    # It hoists a condition out of one arm of an if-else, over the other arm too.
    "s_tir.InsertHoistIfThenElse",
    # The definitions convert these types themselves where the machine cannot.
    "tirx.BF16ComputeLegalize",
    "tirx.BF16StorageLegalize",
    "tirx.FP8ComputeLegalize",
    "tirx.FP8StorageLegalize",
]
# A schedule that sets one of these attributes does without the pass.
_OPTIONAL = {
    "separate_scratch": "tirx.StorageRewrite",  # scratch reused for other types leaves registers
    "safe_selects": "s_tir.RewriteUnsafeSelect",  # it branches on every choice between loads
    "own_barriers": "s_tir.ThreadSync",
}
_DEVICE_KERNEL = 2  # TVM's calling convention for a function that is launched


def collect(node: Any, kind: Any) -> list[Any]:
    found: list[Any] = []
    tvm_ffi.structural_walk(node, (kind, found.append))
    return found


def lower(
    name: str, function: tirx.PrimFunc, aliases: Mapping[str, str], target: Target
) -> tvm.IRModule:
    function = _share_arrays(function, aliases).with_attr("global_symbol", name)
    module = tirx.transform.BindTarget(target.with_host("llvm"))(tvm.IRModule({name: function}))
    # LLVM and NVRTC find common subexpressions faster, and TVM's pass hides vector alignment.
    config = {"tirx.disable_cse_tir": True}
    skipped = [*_SKIPPED, *(it for flag, it in _OPTIONAL.items() if flag in function.attrs)]
    with tvm.transform.PassContext(config=config, disabled_pass=skipped):
        module = _PIPELINE(module)
    return tvm.IRModule({key: _fixed_scratch(it) for key, it in module.functions.items()})


def lower_for_gpu(
    functions: Mapping[str, tirx.PrimFunc], aliases: Mapping[str, str], target: Target
) -> tuple[tvm.IRModule, list[list[Launch]]]:
    """The device functions of all `functions`, and how each of those launches them."""
    kernels, launches = {}, []
    for name, function in functions.items():
        module = lower(name, function, aliases, target)
        noalias = function.attrs.get("tirx.noalias", False)
        for symbol, kernel in module.functions.items():
            if kernel.attrs.get("calling_conv") == _DEVICE_KERNEL:
                # TVM marks every kernel's pointers as unaliased, whatever the definition says.
                kernel = kernel.with_attr("tirx.noalias", noalias)
                if "merge_branches" in function.attrs:
                    kernel = _merge_branches(_settle_minimums(kernel))
                kernels[symbol.name_hint] = kernel
        launches.append(_launches(module[name], kernels))
    return tvm.IRModule(kernels), launches


def generate_device_code(module: tvm.IRModule, target: Target) -> Any:
    return codegen_build(_finish_device()(module), target)


def generate_host_code(module: tvm.IRModule, target: Target) -> Any:
    return codegen_build(_finish_host()(tirx.transform.BindTarget(target)(module)), target)


def formula(value: Any, bound: Mapping[Any, Any] | None = None) -> Formula:
    """An expression of the kernel's scalars as plain data. `bound` resolves other variables."""
    kind = type(value).__name__
    if kind in OPERATIONS:
        return [kind, formula(value.a, bound), formula(value.b, bound)]
    if kind == "Var":
        return formula(bound[value], bound) if bound and value in bound else value.name
    return formula(value.value, bound) if kind == "Cast" else value.value


def _share_arrays(function: tirx.PrimFunc, aliases: Mapping[str, str]) -> tirx.PrimFunc:
    """A schedule needs distinct inputs and outputs, so they become one array only afterwards."""
    if not aliases:
        return function
    by_name = {parameter.name: parameter for parameter in function.params}
    same = {by_name[output]: by_name[source] for output, source in aliases.items()}
    parameters = [parameter for parameter in function.params if parameter.name not in aliases]
    return tirx.PrimFunc(parameters, substitute(function.body, same), attrs=function.attrs)


def _fixed_scratch(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """TVM cuts a tile's scratch down to `min(tokens, tile)`, but can allocate only fixed sizes."""
    bound, fixed = tvm.sym.Analyzer().const_int_bound, {}
    for old in (allocation.buffer for allocation in collect(function.body, tirx.AllocBuffer)):
        if not isinstance(size := old.shape[0], tirx.IntImm):
            shape = [bound(size).max_value]
            assert shape[0] < 2**31, f"the schedule leaves {old.name} with {size} elements"
            fixed[old] = tirx.decl_buffer(
                shape, old.dtype, old.name, scope=old.scope(), layout=None
            )
    return function.with_body(substitute(function.body, fixed))


def _settle_minimums(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Scratch that both arms of a branch use starts at `min(a, a + max(b, 0))`.

    TVM leaves that in every index, and an array with computed indices cannot stay in registers.
    """
    bound = tvm.sym.Analyzer().const_int_bound

    def settled(least: tirx.Min) -> Any:
        for start, other in ((least.a, least.b), (least.b, least.a)):
            is_shift = isinstance(other, tirx.Add) and tvm_ffi.structural_equal(other.a, start)
            if is_shift and isinstance(other.b, tirx.Max) and bound(other.b).min_value >= 0:
                return start
        return least

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.Min, settled)))


def _merge_branches(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
    """Unrolling repeats a branch for each access, and a GPU would recompute addresses in each."""

    def same_branch(first: tirx.Stmt, second: tirx.Stmt) -> bool:
        return (
            isinstance(first, tirx.IfThenElse)
            and isinstance(second, tirx.IfThenElse)
            and tvm_ffi.structural_equal(first.condition, second.condition)
            and not any(collect(first.condition, it) for it in (tvm.ir.TensorLoad, tvm.ir.Call))
        )

    def merged(*parts: tirx.Stmt | None) -> tirx.Stmt | None:
        runs: list[list[tirx.Stmt]] = []
        for part in filter(lambda it: it is not None, parts):
            for statement in part.seq if isinstance(part, tirx.SeqStmt) else [part]:
                if not (runs and same_branch(runs[-1][0], statement)):
                    runs.append([])
                runs[-1].append(statement)
        statements = [run[0] if len(run) == 1 else one_branch(run) for run in runs]
        return tirx.SeqStmt(statements) if len(statements) > 1 else next(iter(statements), None)

    def one_branch(run: list[tirx.IfThenElse]) -> tirx.Stmt:
        cases = zip(*((it.then_case, it.else_case) for it in run), strict=True)
        return tirx.IfThenElse(run[0].condition, *(merged(*parts) for parts in cases))

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.SeqStmt, merged)))


def _launches(host: tirx.PrimFunc, kernels: Mapping[str, tirx.PrimFunc]) -> list[Launch]:
    bound = {bind.var: bind.value for bind in collect(host.body, tirx.Bind)}
    launches = []
    for call in collect(host.body, tvm.ir.Call):
        if call.op.name != "tirx.call_ffi_kernel":
            continue
        name, *values = call.args
        kernel = kernels[name.value]
        arguments = [
            (str(parameter.ty), formula(value, bound))
            if isinstance(parameter.ty, tvm.ir.PrimType)
            else (POINTER, parameter.name.removesuffix("_ptr"))
            for parameter, value in zip(kernel.params, values, strict=False)
        ]
        tags = map(str, kernel.attrs["tirx.kernel_launch_params"])
        extents = dict(
            zip(tags, [formula(it, bound) for it in values[len(arguments) :]], strict=True)
        )
        launches.append(Launch(name.value, arguments, extents))
    return launches
