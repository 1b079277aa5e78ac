"""Seeded property tests across the cross product of RoPE's options."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rope_cases import Case

import tvm_rope.plans.rope
from tvm_rope.ops import Ops
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor
from tvm_rope.schedules import hardware_of, rule_for

KERNELS = {"llvm": 70, "vulkan": 24}
LARGE_KERNELS = {"llvm": 10, "vulkan": 10}
RAGGED_WIDTHS = [(80, 20), (100, 100), (96, 24), (72, 72), (24, 6)]


@pytest.mark.parametrize("kernel_seed", range(max(KERNELS.values())))
def test_any_call_agrees_with_the_reference_and_touches_nothing_else(backend, kernel_seed):
    if kernel_seed >= KERNELS.get(backend.target, 70):
        pytest.skip("a software renderer compiles too slowly for more")

    @settings(max_examples=4)
    @given(st.integers(0, 2**32))
    def check(call_seed):
        Case(backend, kernel_seed, call_seed).check()

    check()


@pytest.mark.parametrize("kernel_seed", range(KERNELS["vulkan"]))
def test_the_kernel_itself_withstands_hostile_indices(backend, kernel_seed, monkeypatch):
    """As on a GPU, where the host never sees them: NaN for a bad position, no write for a slot."""
    monkeypatch.setattr(tvm_rope.plans.rope, "bounds_check", lambda *_: None)
    for remembered in ("_plans", "_guesses"):
        monkeypatch.setattr(backend.ops._executor, remembered, {})
    for call_seed in range(3):
        Case(backend, kernel_seed, call_seed, hostile=True).check()


@pytest.fixture
def large_backend(backend, monkeypatch):
    """Every call gets the schedule of the largest ones."""

    def kernels(spec, target, arch):
        if spec.operator != "rope":
            return cached_kernel(spec, target, arch)
        hardware = hardware_of(target, arch)
        regimes = rule_for(spec, hardware).defaults(spec, hardware)
        return cached_kernel(spec, target, arch, {0: regimes[max(regimes)]})

    monkeypatch.setattr(backend, "ops", Ops(Executor(backend.target, kernels)))
    return backend


@pytest.mark.parametrize("kernel_seed", range(KERNELS["llvm"]))
def test_the_schedules_for_large_calls_are_right_on_any_call(large_backend, kernel_seed):
    if kernel_seed >= LARGE_KERNELS.get(large_backend.target, 70):
        pytest.skip("only GPUs run them all")
    for call_seed in range(3):
        Case(large_backend, kernel_seed, call_seed).check()


@pytest.mark.parametrize("kernel_seed", range(30))
def test_the_schedules_for_large_calls_are_right_on_ragged_heads(large_backend, kernel_seed):
    """Aligned heads whose runs of pairs are not: a GPU regroups their stores, or tiles tokens."""
    if kernel_seed >= len(RAGGED_WIDTHS) and large_backend.target in LARGE_KERNELS:
        pytest.skip("only GPUs run them all")
    widths = RAGGED_WIDTHS[kernel_seed % len(RAGGED_WIDTHS)]
    for call_seed in range(3):
        case = Case(large_backend, kernel_seed, call_seed, widths=widths)
        case.kinds |= {"norm": False, "cache": False, "memory": ("dense", "padded")[call_seed % 2]}
        case.check()
