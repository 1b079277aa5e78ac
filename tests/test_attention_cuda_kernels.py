"""Each GPU generation's attention kernel: emulated and compiled here, and run where it can be."""

from functools import partial

import numpy as np
import pytest
import torch
from attention_emulator import Emulator
from attention_reference import padding_masks, random_inputs, reference

from tvm_rope.compiler import compile_kernel
from tvm_rope.ops import Ops
from tvm_rope.plans.attention import plan
from tvm_rope.runtime.arrays import describe
from tvm_rope.runtime.cache import cached_kernel
from tvm_rope.runtime.executor import Executor
from tvm_rope.schedules import hardware_of
from tvm_rope.schedules.gpu import attention as rule

# From the CUDA programming guide: the shared memory that one block may have, in KiB.
SHARED_MEMORY = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227}
# One of each schedule that `defaults` can choose.
SCHEDULES = [(arch, head_dim) for arch in ("sm_90", "sm_80") for head_dim in (32, 64, 128)]
SCHEDULES += [("sm_86", 128), ("sm_100", 32), ("sm_100", 64)]
DTYPES = {32: torch.float16, 64: torch.bfloat16, 128: torch.float16}
OPTIONS = {"scale": 0.07, "max_distance": 40}
WHOLE, HOLES, GAP = 0, 3, 4  # rows of `padding_masks`
SHARED_BYTES = "tirx.use_dyn_shared_memory"


def case(head_dim=64, padding=GAP, length=450, device="cpu"):
    values = random_inputs(1, 1, length, head_dim, 16, DTYPES[head_dim], device)
    arrays = dict(zip(("q", "k", "v", "pos_key", "pos_query"), values, strict=True))
    return arrays | {"mask": padding_masks(length, device)[padding : padding + 1].clone()}


def planned(arrays):
    infos = {
        name: describe(name, x, x.data_ptr(), 16) for name, x in arrays.items() if x is not None
    }
    return plan((*OPTIONS.values(), 0.0), infos, "cuda")


def memory_of(tensor):
    """From the first element to the end of its storage, in the type that the kernel declares."""
    size = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    flat = tensor.as_strided((size,), (1,))
    declared = {torch.bfloat16: torch.uint16, torch.bool: torch.uint8}
    return flat.view(declared.get(tensor.dtype, tensor.dtype)).numpy()


def emulate(arrays, arch):
    """Checks every regime's result. Returns how many tensor-core instructions the last one ran."""
    call, hardware = planned(arrays), hardware_of("cuda", arch)
    for knobs in rule.defaults(call.spec, hardware).values():
        context = torch.full_like(arrays["q"], torch.nan)
        memory = {name: memory_of(x) for name, x in arrays.items() if x is not None}
        arguments = {**call.scalars, **call.constants, **memory, "out": memory_of(context)}
        emulator = Emulator(rule.lower(call.spec, hardware, knobs), arguments)
        emulator()
        assert_matches(context, arrays)
    return emulator.products


def assert_matches(context, arrays):
    tolerance = 2 * torch.finfo(context.dtype).eps
    np.testing.assert_allclose(
        context.double().cpu(), reference(**arrays, **OPTIONS).cpu(), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize(("arch", "head_dim"), SCHEDULES)
def test_emulated(arch, head_dim):
    emulate(case(head_dim, padding=HOLES if head_dim == 64 else GAP), arch)


@pytest.mark.parametrize("absent", ["pos_key", "pos_query"])
def test_emulated_with_one_term_and_unaligned_keys(absent):
    arrays = case(length=200) | {absent: None}
    arrays["k"] = torch.cat([arrays["k"][..., :1], arrays["k"]], -1)[..., 1:]
    arrays["mask"] = arrays["mask"].to(torch.float16 if absent == "pos_key" else torch.float64)
    emulate(arrays, "sm_90")


def test_padded_tiles_are_skipped():
    padded = case(32, padding=WHOLE, length=512)
    padded["mask"][:, :128] = padded["mask"][:, 256:] = False
    assert emulate(padded, "sm_90") == emulate(case(32, padding=WHOLE, length=128), "sm_90")


@pytest.mark.parametrize(
    ("arch", "head_dim"), [("sm_80", 128), ("sm_86", 128), ("sm_90", 64), ("sm_100", 32)]
)
def test_compiles_within_the_shared_memory(arch, head_dim):
    pytest.importorskip("cuda.bindings")
    for regime in compile_kernel(planned(case(head_dim)).spec, "cuda", arch).regimes:
        assert 0 < regime.launches[0].extents[SHARED_BYTES] <= SHARED_MEMORY[arch] << 10


def test_older_gpus_are_refused():
    with pytest.raises(ValueError, match="no kernel for sm_75; expected sm_80 or later"):
        compile_kernel(planned(case()).spec, "cuda", "sm_75")


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "head_dim"), SCHEDULES)
def test_every_schedule_on_this_gpu(arch, head_dim):
    gpu = torch.cuda.get_device_properties()
    if gpu.shared_memory_per_block_optin < SHARED_MEMORY[arch] << 10:
        pytest.skip(f"this GPU has less shared memory than {arch}")
    if arch == "sm_90" and gpu.major != 9:
        pytest.skip("only sm_90 has warpgroup products")

    def kernels(knobs, spec, *machine):
        return cached_kernel(spec, *machine, {0: knobs} if spec.operator == "attention" else None)

    cases = [case(head_dim, padding, device="cuda") for padding in (WHOLE, HOLES, GAP)]
    for knobs in rule.defaults(planned(cases[0]).spec, hardware_of("cuda", arch)).values():
        attend = Ops(Executor("cuda", partial(kernels, knobs))).disentangled_attention
        for arrays in cases:
            assert_matches(attend(**arrays, **OPTIONS), arrays)
