"""The arithmetic that WGSL lacks, run on the adapter and compared with NumPy's."""

import operator
import re

import numpy as np
import pytest
from tvm import s_tir, tirx
from vulkan_resident import vulkan_ops  # noqa: F401

from tvm_rope.compiler import compile_kernel
from tvm_rope.compiler.vulkan import generate
from tvm_rope.runtime.vulkan import launcher
from tvm_rope.spec import ArraySpec
from tvm_rope.spec.kernel import Kernel, Regime
from tvm_rope.spec.plan import CPU, Plan
from tvm_rope.spec.scores import ScoresSpec
from tvm_rope.spec.vulkan import ARCHS, shaders_from_bytes
from tvm_rope.te.builder import Definition, Machine, store


def run(ops, formulas, dtype, *inputs, arch="generic"):
    """Each of `formulas` applied to the elements of `inputs`, as one row of `dtype`."""
    kernel = Definition("elementwise", Machine("int32"))
    count, names = len(inputs[0]), [f"in{number}" for number in range(len(inputs))]
    sources = [
        kernel.array(name, ArraySpec(str(values.dtype)), [count])
        for name, values in zip(names, inputs, strict=True)
    ]
    out = kernel.array("out", ArraySpec(dtype), [len(formulas), count])

    def body(i):
        for row, formula in enumerate(formulas):
            store(out, [row, i], formula(*(source[i] for source in sources)).astype(dtype))

    kernel.stage("each", [count], body)
    schedule = s_tir.Schedule(kernel.finish())
    block, thread = schedule.split(*schedule.get_loops(schedule.get_sblock("each")), [None, 64])
    schedule.bind(block, "blockIdx.x")
    schedule.bind(thread, "threadIdx.x")
    code, (launches,) = generate({"elementwise": schedule.mod["main"]}, {}, arch)
    plan = Plan(None, (), {"out_stride0": count})
    call = launcher().bind(
        Kernel(code, [Regime(0, {}, launches)]), plan, [*names, "out"], CPU, None
    )
    result = ops.array(np.zeros((len(formulas), count), dtype))
    call(0, *map(ops.array, inputs), result)
    return result.numpy()


def pairs_of_integers(dtype):
    """All pairs of values at the edges of words, and of random ones of every size."""
    edges = [
        sign * (2**bits + near)
        for bits in (0, 16, 31, 32, 62)
        for near in (-1, 0, 1)
        for sign in (1, -1)
    ]
    random = np.random.default_rng(0).integers(-(2**63), 2**63, 64) >> np.arange(64)
    values = np.concatenate([edges, random, [2**63 - 1, 1 - 2**63]]).astype(dtype)
    return [grid.ravel() for grid in np.meshgrid(values, values)]


@pytest.mark.parametrize("dtype", ["int64", "uint64", "int8", "uint16"])
def test_integer_arithmetic(ops, dtype):
    a, b = pairs_of_integers(dtype)
    names = "add sub mul and_ or_ xor eq ne lt le gt ge"
    both = [getattr(operator, name) for name in names.split()] + [lambda x, _: ~x]
    results = run(ops, [*both, tirx.min, tirx.max], dtype, a, b)
    expected = [formula(a, b).astype(dtype) for formula in (*both, np.minimum, np.maximum)]
    np.testing.assert_array_equal(results, expected)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_shifts_and_division_of_64_bits(ops, dtype):
    a, b = pairs_of_integers(dtype)
    counts, b = (np.arange(len(a)) % 64).astype(dtype), np.where(b == 0, 1, b)
    formulas = [lambda x, _, n: x << n, lambda x, _, n: x >> n]
    formulas += [lambda x, y, _: x // y, lambda x, y, _: x % y, lambda x, *_: x // 5]
    expected = [formula(a, b, counts) for formula in formulas]
    np.testing.assert_array_equal(run(ops, formulas, dtype, a, b, counts), expected)


def test_casts_between_integers(ops):
    values = pairs_of_integers("int64")[0][:128]
    kinds = ["int8", "uint8", "uint16", "int32", "uint32", "uint64", "bool"]
    formulas = [lambda x, kind=kind: x.astype(kind) for kind in kinds]
    expected = [formula(values).astype("int64") for formula in formulas]
    np.testing.assert_array_equal(run(ops, formulas, "int64", values), expected)


def test_every_float16_widens_exactly(ops):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    np.testing.assert_array_equal(run(ops, [lambda x: x], "float32", halves)[0], halves)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
def test_float16_rounds_to_even_around_every_tie(ops):
    finite = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (finite + np.append(finite[1:], np.float32(65536))) / 2
    extremes = np.array([1e-30, 65536, 1e30, np.inf, np.nan], np.float32)
    values = np.concatenate([finite, ties, *(np.nextafter(ties, to) for to in (0, 1e9)), extremes])
    values = np.concatenate([values, -values])
    for arch in {"generic", launcher().arch(CPU)}:
        (result,) = run(ops, [lambda x: x], "float16", values, arch=arch)
        np.testing.assert_array_equal(result, values.astype(np.float16))
        assert (np.signbit(result) == np.signbit(values))[~np.isnan(values)].all()


def test_constants_keep_every_bit_and_nan_is_recognised(ops):
    values = np.array([1, np.inf, np.nan], np.float32)
    formulas = [lambda x: x * 1.2345678, tirx.isnan, lambda x: tirx.const(np.nan, "float32")]
    expected = [values * np.float32(1.2345678), np.isnan(values), [np.nan] * 3]
    np.testing.assert_array_equal(run(ops, formulas, "float32", values), expected)


@pytest.mark.parametrize("arch", ARCHS)
def test_aligned_rows_move_in_128_bits_without_atomics(arch):
    array = ArraySpec("float16", lanes=8)
    kernel = compile_kernel(ScoresSpec(array, array, array, array, gradual=True), "vulkan", arch)
    for shader in shaders_from_bytes(kernel.code).values():
        assert {"c2c", "out"} <= set(re.findall(r"> (\w+)_\d+ : array<vec4<u32>>;", shader.source))
        assert "atomic" not in shader.source


def test_compiling_refuses_float64_and_unknown_architectures():
    array = ArraySpec("float64")
    with pytest.raises(TypeError, match="c2c has dtype float64"):
        compile_kernel(ScoresSpec(array, None, None, array), "vulkan", "generic")
    with pytest.raises(ValueError, match="architecture is 'gfx942'"):
        compile_kernel(ScoresSpec(array, None, None, array), "vulkan", "gfx942")
