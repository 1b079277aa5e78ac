"""Schedules other than the default: older CPUs, and knobs that the tuner may choose."""

import platform

import pytest
import torch
from scores_reference import SCALE, assert_gradients, assert_scores, random_terms
from tvm import ir, tirx
from tvm.target import Target

import tvm_rope
from tvm_rope.compiler.lowering import collect, lower_for_gpu
from tvm_rope.ops import Ops
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor
from tvm_rope.schedules import hardware_of, rule_for
from tvm_rope.spec import ArraySpec
from tvm_rope.spec.scores import ScoresGradientSpec, ScoresSpec

BFLOAT16 = ArraySpec("bfloat16", lanes=8)


def check_both_ways(ops, terms):
    result = ops.disentangled_scores(
        *(term.requires_grad_() for term in terms), scale=SCALE, max_distance=100
    )
    assert_scores(result, terms, 100)
    grad = terms[0].detach()
    assert_gradients(torch.autograd.grad(result, terms, grad), grad, terms[1].shape[-1], 100)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize(("level", "dtype"), [("", torch.float32), ("-v3", torch.bfloat16)])
def test_older_cpus(level, dtype):
    try:
        ops = tvm_rope.build({"kind": "llvm", "mcpu": f"x86-64{level}"})
    except ValueError as error:
        pytest.skip(str(error))
    check_both_ways(ops, [torch.randn(2, 203, width).to(dtype) for width in (203, 96, 96)])


@pytest.mark.parametrize(("pick", "length"), [(min, 304), (max, 304), (max, 301)])
def test_extreme_knobs(backend, pick, length):
    def kernels(spec, target, arch):
        if not spec.operator.startswith("scores"):
            return cached_kernel(spec, target, arch)
        hardware = hardware_of(target, arch)
        choices = rule_for(spec, hardware).choices(spec, hardware)
        knobs = {name: pick(values) for name, values in choices.items()}
        return cached_kernel(spec, target, arch, {0: knobs})

    ops = Ops(Executor(backend.target, kernels))
    check_both_ways(ops, random_terms(backend, (2,), length, 48, torch.float16))


@pytest.mark.parametrize(
    "spec", [ScoresSpec(*[BFLOAT16] * 4, gradual=True), ScoresGradientSpec(BFLOAT16)]
)
def test_bfloat16_compiles_for_gpus_that_lack_it(spec):
    assert cached_kernel(spec, "cuda", "sm_75").code.startswith(b"\x7fELF")


def statements_in_order(node):
    if isinstance(node, tirx.AttrStmt):
        return statements_in_order(node.body)
    if isinstance(node, tirx.SeqStmt):
        return [statement for part in node.seq for statement in statements_in_order(part)]
    return [node]


@pytest.mark.parametrize("array", [BFLOAT16, ArraySpec("float32", lanes=4)], ids=["2", "4"])
def test_the_gradient_relies_on_no_barrier_in_a_loop_that_may_not_run(array):
    spec, hardware = ScoresGradientSpec(array), hardware_of("cuda", "sm_90")
    rule = rule_for(spec, hardware)
    function = rule.lower(spec, hardware, rule.defaults(spec, hardware)[0])
    module, _ = lower_for_gpu({"gradient": function}, {}, Target({"kind": "cuda", "arch": "sm_90"}))
    being_read, stores = set(), 0
    for statement in statements_in_order(module["gradient_kernel"].body):
        if isinstance(statement, tirx.Evaluate):
            assert statement.value.op.name == "tirx.tvm_storage_sync"
            being_read.clear()
        elif isinstance(statement, tirx.BufferStore) and statement.buffer.scope() == "shared":
            assert not being_read
            stores += 1
        elif not isinstance(statement, tirx.For):
            loads = collect(statement, ir.TensorLoad)
            being_read |= {load.source for load in loads if load.source.scope() == "shared"}
    assert stores == 4  # two sums per thread, for each side
