"""The fused attention against float64 and against transformers, on each target that has it."""

import gc

import numpy as np
import pytest
import torch
from attention_reference import padding_masks, random_inputs, reference
from hypothesis import given, settings
from hypothesis import strategies as st

import tvm_rope
from benchmarks import attention_peers as peers
from tvm_rope.plans.attention import plan
from tvm_rope.spec.plan import CPU, ArrayInfo

TOLERANCES = {torch.float32: 5e-6, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
NAMES = ("q", "k", "v", "pos_key", "pos_query")


class Fused:
    """Calls the operator beside the reference, by default in the target's most precise type."""

    def __init__(self, backend):
        self.attend, self.device = backend.ops.disentangled_attention, backend.device
        self.dtype = torch.float32 if backend.target == "llvm" else torch.float16

    def inputs(self, length, span=16, batch=7, heads=2, head_dim=64, dtype=None):
        return random_inputs(batch, heads, length, head_dim, span, dtype or self.dtype, self.device)

    def options(self, q, **given):
        batch, _, length, head_dim = q.shape
        mask = padding_masks(length, self.device)[:batch]
        return {"scale": (3 * head_dim) ** -0.5, "max_distance": None, "mask": mask} | given

    def check(self, arrays, **given):
        options = self.options(arrays[0], **given)
        context = self.attend(*arrays, **options)
        assert context.dtype == arrays[0].dtype
        tolerance, expected = TOLERANCES[context.dtype], reference(*arrays, **options)
        torch.testing.assert_close(context.double(), expected, atol=tolerance, rtol=tolerance)
        return context


@pytest.fixture(scope="session")
def fused(backend):
    if backend.target not in ("cuda", "llvm"):
        pytest.skip(f"{backend.target} has no fused attention")
    return Fused(backend)


@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 128, 129, 700])
@pytest.mark.parametrize(("span", "max_distance"), [(1, None), (100, None), (32, 150), (256, 512)])
def test_lengths_distances_and_masks(fused, length, span, max_distance):
    fused.check(fused.inputs(length, span), max_distance=max_distance)


@settings(max_examples=15)
@given(st.integers(1, 600), st.integers(4, 200), st.none() | st.integers(2, 300), st.data())
def test_any_runs_of_padding(fused, length, span, beyond, data):
    edges = torch.tensor(data.draw(st.lists(st.integers(0, length), min_size=1, max_size=6)))
    mask = (torch.arange(length)[:, None] >= edges).sum(1)[None] % 2 == 1
    arrays = fused.inputs(length, span, batch=1)
    fused.check(arrays, max_distance=beyond and span // 2 + beyond, mask=mask.to(fused.device))


@pytest.mark.parametrize(("head_dim", "dtype"), [(32, torch.float16), (128, torch.bfloat16)])
def test_head_sizes_and_types(fused, head_dim, dtype):
    fused.check(fused.inputs(500, head_dim=head_dim, dtype=dtype), max_distance=70)


@pytest.mark.parametrize("absent", [("pos_key",), ("pos_query", "mask"), ("pos_key", "pos_query")])
def test_optional_arguments(fused, absent):
    arrays = [None if name in absent else x for name, x in zip(NAMES, fused.inputs(400))]  # noqa: B905
    fused.check(arrays, **({"mask": None} if "mask" in absent else {}))


def test_slices_of_one_buffer_and_broadcast_heads(fused):
    q, k, v, pos_key, pos_query = fused.inputs(150)
    q, k, v = torch.cat([q, k, v], -1).chunk(3, -1)
    fused.check([q, k[:, :1].expand_as(q), v, pos_key.contiguous(), pos_query])


def test_unaligned_and_strided_views_give_the_same_bits(fused):
    def shifted(x):
        return torch.cat([x[..., :1], x], -1)[..., 1:]

    def spread(x):
        return x.repeat_interleave(2, -1)[..., ::2]

    q, k, v, pos_key, pos_query = arrays = fused.inputs(300)
    mask = spread(padding_masks(300, fused.device).long() << 32)
    views = [shifted(q), spread(k), shifted(v), spread(pos_key), shifted(pos_query)]
    assert torch.equal(fused.check(views, mask=mask), fused.check(arrays))


def test_the_result_keeps_the_order_of_q(fused):
    arrays = fused.inputs(20)
    assert fused.check(arrays).transpose(1, 2).is_contiguous()
    assert fused.check([x.contiguous() for x in arrays]).is_contiguous()


@pytest.mark.parametrize("filler", [torch.nan, torch.inf])
def test_padding_may_hold_anything(fused, filler):
    arrays = fused.inputs(400)
    clean, padding = fused.check(arrays), ~padding_masks(400, fused.device)[:, None, :, None]
    for x in arrays[:3]:
        x.masked_fill_(padding, filler)
    assert torch.equal(fused.check(arrays), clean)
    assert not clean.masked_select(padding).any()


@pytest.mark.parametrize("name", NAMES)
def test_nan_reaches_the_rows_that_read_it_and_no_others(fused, name):
    arrays = fused.inputs(300, batch=1)
    arrays[NAMES.index(name)][..., 1, 0, 5] = torch.nan
    options = fused.options(arrays[0])
    assert torch.equal(
        fused.attend(*arrays, **options).isnan(), reference(*arrays, **options).isnan()
    )


@pytest.mark.parametrize("direction", [1, -1])
def test_scores_that_keep_rising_or_falling(fused, direction):
    # Whole numbers, so that rounding plays no part in the scores.
    q, k, _, pos_key, pos_query = arrays = [x.round() for x in fused.inputs(640, batch=1)]
    q[..., 0], pos_key[..., 0], pos_query[..., 0] = 32, 0, 0
    k[..., 0] = direction * torch.arange(640) / 8
    fused.check(arrays)


def test_more_matrices_than_one_axis_of_a_grid_holds(fused):
    if fused.device == "cpu":
        pytest.skip("a CPU has no grid")
    mask = torch.ones(65537, 2, dtype=torch.bool, device=fused.device)
    fused.check(fused.inputs(2, batch=65537, heads=1), mask=mask)


def test_offsets_past_2_to_the_31(fused):
    arrays = fused.inputs(3, batch=2, heads=1)
    # Only the pages that are touched take memory on a CPU.
    storage = torch.empty(2**31 + 2**12, dtype=fused.dtype, device=fused.device)
    far = storage.as_strided(arrays[1].shape, (64, 0, 2**30 + 64, 1)).copy_(arrays[1])
    assert torch.equal(fused.check([arrays[0], far, *arrays[2:]]), fused.check(arrays))


@pytest.mark.parametrize("empty", ["batch", "heads", "length"])
def test_empty_input(fused, empty):
    arrays = fused.inputs(**{"length": 5, empty: 0})
    assert fused.attend(*arrays, scale=1.0, max_distance=None).shape == arrays[0].shape


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("sharpness", [1, 4])
def test_no_less_accurate_than_transformers(fused, dtype, sharpness):
    if dtype == torch.float32 and fused.device == "cuda":
        pytest.skip("cuda has no float32 kernel")
    torch.manual_seed(0)
    x = peers.Inputs.random(1, 700 if fused.device == "cuda" else 200, dtype, fused.device)
    x.q *= sharpness
    arrays = [getattr(x, name) for name in NAMES]
    exact = reference(*arrays, scale=peers.SCALE, max_distance=peers.MAX_DISTANCE)
    ours, theirs = (make(x)() - exact for make in (peers.tvm_rope, peers.transformers))
    assert ours.norm() <= theirs.norm() <= 4 * TOLERANCES[dtype] * exact.norm()


@pytest.mark.gpu
def test_only_the_result_is_allocated():
    x = peers.Inputs.random(1, 32768, torch.float16, "cuda")
    gc.collect()  # earlier tests' tensors must not be freed during the call
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    context = peers.tvm_rope(x)()
    assert torch.cuda.max_memory_allocated() - before == context.nbytes


def test_numpy_arrays_with_negative_strides():
    arrays = random_inputs(7, 2, 50, 64, 8, torch.float32)
    options = {"scale": 0.1, "max_distance": 20}
    mask = padding_masks(50)
    views = [x.flip(-2).numpy()[..., ::-1, :] for x in arrays]
    context = tvm_rope.disentangled_attention(*views, **options, mask=mask.numpy())
    assert type(context) is np.ndarray
    np.testing.assert_allclose(context, reference(*arrays, **options, mask=mask), atol=5e-6)


ZEROS = torch.zeros
BAD_ARGUMENTS = [
    ({"q": ZEROS(2, 5, 64)}, ValueError, r"q has shape \[2, 5, 64\]; expected \[batch"),
    ({"k": ZEROS(1, 2, 6, 64)}, ValueError, r"k has shape .*; expected \[1, 2, 5, 64\] like q"),
    ({"v": ZEROS(1, 2, 5, 64).half()}, TypeError, "v has dtype float16; expected float32"),
    ({"v": None}, TypeError, "v is a NoneType"),
    ({"pos_key": ZEROS(2, 7, 64)}, ValueError, r"pos_key has shape .*; expected \[2, 2 \* span"),
    ({"pos_query": ZEROS(2, 4, 64)}, ValueError, "pos_query has shape .* like pos_key"),
    ({"pos_key": ZEROS(2, 0, 64), "pos_query": None}, ValueError, "the span .* is 0"),
    ({"mask": ZEROS(1, 5, 5)}, ValueError, r"mask has shape .*; expected \[1, 5\]"),
    ({"mask": ZEROS(1, 5, dtype=torch.cfloat)}, TypeError, "mask has dtype complex64"),
    ({"scale": 0.0}, ValueError, "scale is 0.0; expected a positive number"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": [1.0]}, TypeError, r"scale is \[1.0\]; expected a number"),
    ({"max_distance": 2}, ValueError, "max_distance is 2"),
    ({"dropout": None}, TypeError, "dropout is None"),
]


@pytest.mark.parametrize(("changed", "error", "message"), BAD_ARGUMENTS)
def test_bad_arguments(changed, error, message):
    arrays = dict(zip(NAMES, random_inputs(1, 2, 5, 64, 4, torch.float32), strict=True))
    with pytest.raises(error, match=message):
        tvm_rope.disentangled_attention(**arrays | {"scale": 1.0, "max_distance": None} | changed)


@pytest.mark.parametrize(
    ("target", "dtype", "shape", "error", "message"),
    [
        ("rocm", "float16", (1, 1, 1, 64), ValueError, "no kernel for the rocm target"),
        ("vulkan", "float16", (1, 1, 1, 64), ValueError, "no kernel for the vulkan target"),
        ("cuda", "float32", (1, 1, 1, 64), TypeError, "expected float16 or bfloat16 on cuda"),
        ("llvm", "float64", (1, 1, 1, 64), TypeError, "q has dtype float64"),
        ("llvm", "float32", (1, 1, 1, 48), ValueError, "heads of 48; expected 32, 64 or 128"),
        ("llvm", "float32", (1, 1, 2**31, 64), ValueError, "expected at most"),
        ("llvm", "float32", (2**31, 1, 1, 64), ValueError, "expected at most"),
    ],
)
def test_what_has_no_kernel(target, dtype, shape, error, message):
    arrays = dict.fromkeys("qkv", ArrayInfo(shape, (0, 0, 0, 1), dtype, CPU))
    with pytest.raises(error, match=message):
        plan((1.0, None, 0.0), arrays, target)
