"""Every operator, compiled for AMD GPUs, launched on a mock HIP and checked from its code."""

import math
import re
import struct
from typing import NamedTuple
from unittest.mock import patch

import pytest
import rocm_code
from rocm_calls import ALIGNED, OTHERS
from rocm_hip import Hip, installed

import tvm_rope
from tvm_rope.runtime.rocm import Rocm
from tvm_rope.spec.kernel import POINTER, Kernel, evaluate
from tvm_rope.spec.plan import Plan

WAVEFRONTS = {"gfx90a": 64, "gfx942": 64, "gfx1100": 32}
FORMATS = {POINTER: "Q", "int64": "q", "int32": "i", "uint32": "I", "float32": "f", "float64": "d"}
CALLS = ALIGNED | OTHERS


class Run(NamedTuple):
    """What the launcher was asked for, and what reached HIP."""

    kernel: Kernel
    plan: Plan
    values: dict
    launched: list


def runs_of(call, hip):
    runs, bind = [], Rocm.bind

    def recording_bind(self, kernel, plan, names, device, find):
        run = bind(self, kernel, plan, names, device, find)

        def record(offset, *arrays):
            hip.launched = []
            addresses = {name: it.data_ptr() for name, it in zip(names, arrays, strict=True)}
            runs.append(Run(kernel, plan, {"offset": offset, **addresses}, hip.launched))
            return run(offset, *arrays)

        return record

    with installed(hip), patch.object(Rocm, "bind", recording_bind):
        call(tvm_rope.build("rocm"))
    assert runs
    return runs


def assert_well_formed(launch, function, arch):
    metadata = function.metadata
    assert metadata[".wavefront_size"] == WAVEFRONTS[arch]
    threads = math.prod(size for tag, size in launch.extents.items() if "threadIdx" in tag)
    assert threads <= metadata[".max_flat_workgroup_size"]
    assert metadata[".group_segment_fixed_size"] <= 65536
    declared = [(each[".value_kind"], each[".size"]) for each in metadata[".args"]]
    assert declared == [
        ("global_buffer" if kind == POINTER else "by_value", struct.calcsize(FORMATS[kind]))
        for kind, _ in launch.arguments
    ]


def assert_nothing_spills(function):
    keys = (".sgpr_spill_count", ".vgpr_spill_count", ".private_segment_fixed_size")
    assert {key: function.metadata[key] for key in keys} == dict.fromkeys(keys, 0)
    assert not function.metadata[".uses_dynamic_stack"]


def assert_barriers_wait(function):
    """A wavefront must not pass a barrier while its writes to shared memory are in flight."""
    in_flight = False
    for instruction in function.instructions:
        if re.match("ds_(write|store)", instruction):
            in_flight = True
        elif "lgkmcnt(0)" in instruction:
            in_flight = False
        assert not (instruction == "s_barrier" and in_flight)


def assert_shared_memory_is_used(function):
    """Its addresses must not reach instructions for global memory, as TVM's views of it do."""
    if function.metadata[".group_segment_fixed_size"]:
        assert any(re.match("ds_(write|store)", it) for it in function.instructions)
        assert any(re.match("ds_(read|load)", it) for it in function.instructions)


def assert_accesses_are_wide(function):
    """Narrower loads remain for what a thread needs only one of: a position, an angle, a slot."""
    loads, stores = function.widths("load"), function.widths("store")
    assert set(stores) == {128}
    assert min(loads) >= 32
    assert loads.count(128) >= len(loads) / 2


def assert_arguments_arrive(run, hip):
    """Each parameter, as the code object names it, gets the value that has that name."""
    launches = run.kernel.regime_for(run.plan.work).launches
    values = {**run.plan.scalars, **run.values}
    for launch, launched in zip(launches, run.launched, strict=True):
        assert launched.function.metadata[".name"] == launch.function
        for space, sizes in (("blockIdx", launched.grid), ("threadIdx", launched.block)):
            formulas = [launch.extents.get(f"{space}.{axis}", 1) for axis in "xyz"]
            assert list(sizes) == [evaluate(formula, values) for formula in formulas]
        for (kind, _), (name, got) in zip(
            launch.arguments, launched.arguments.items(), strict=True
        ):
            if name in run.plan.constants:
                _, copy = hip.memory[int.from_bytes(got, "little")]
                assert copy.raw == run.plan.constants[name].tobytes()
            else:
                assert got == struct.pack(FORMATS[kind], values[name]), name


@pytest.mark.parametrize("arch", WAVEFRONTS)
@pytest.mark.parametrize("name", CALLS)
def test_kernel(name, arch):
    hip = Hip(arch)
    for run in runs_of(CALLS[name], hip):
        code = rocm_code.read(run.kernel.code)
        assert (code.arch, code.version) == (arch, 5)
        for launch in (each for regime in run.kernel.regimes for each in regime.launches):
            function = code.functions[launch.function]
            assert_well_formed(launch, function, arch)
            assert_nothing_spills(function)
            assert_shared_memory_is_used(function)
            assert_barriers_wait(function)
            if name in ALIGNED:
                assert_accesses_are_wide(function)
        assert_arguments_arrive(run, hip)
