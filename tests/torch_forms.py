"""One small call of each form of RoPE, for the tests of autograd, compilers and sharding."""

from typing import NamedTuple

import torch

import tvm_rope
from tvm_rope import Angles, Frequencies, Grid, Positions, RMSNorm, Table, reference
from tvm_rope.reference.rope import rope as reference_rope

BATCH, LENGTH, HEADS, WIDTH, ROWS, EPS = 2, 6, (2, 1), 8, 16, 1e-3
FREQUENCIES = Frequencies(WIDTH, base=50.0)


def randn(*shape, device="cpu", dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(device, dtype)


def rotate(q, k, positions=3, **options):
    return tvm_rope.rope(q, k, FREQUENCIES, positions, **options)


def heads(device, layout="thd", length=LENGTH, grad=False):
    sizes = {"b": BATCH, "s": length, "t": length, "d": WIDTH}
    shapes = [[(sizes | {"h": count})[axis] for axis in layout] for count in HEADS]
    return [randn(*it, device=device, seed=i).requires_grad_(grad) for i, it in enumerate(shapes)]


class Form(NamedTuple):
    angles: object
    positions: object = 0
    options: dict = {}  # noqa: RUF012
    normed: bool = False

    @property
    def layout(self):
        return self.options.get("layout", "thd")

    def inputs(self, device):
        weights = [randn(WIDTH, device=device, seed=seed) for seed in (2, 3) if self.normed]
        return [it.requires_grad_() for it in (*heads(device, self.layout), *weights)]

    def run(self, q, k, *weights):
        norm = RMSNorm(*weights, EPS) if weights else None
        return tvm_rope.rope(q, k, self.angles, self.positions, norm=norm, **self.options)

    def check(self, results, q, k, *weights):
        for result, x, weight in zip(results, (q, k), weights or (None, None), strict=True):
            exact = reference_rope(
                x, self.angles, self.positions, weight=weight, eps=EPS, **self.options
            )
            reference.assert_rounded(result, exact, scale=16)


def forms(device):
    """The tables are random, so that a transpose is not an inverse."""

    def table(*shape, rotary_dim=WIDTH):
        return Table(*randn(2, *shape, device=device, seed=4), rotary_dim)

    def indices(*shape):
        return torch.randint(ROWS // 2, shape, generator=torch.Generator().manual_seed(5)).to(
            device
        )

    packed = Table.packed(randn(ROWS, WIDTH, device=device, seed=6))
    starts = torch.tensor([0, 2, 2, LENGTH], dtype=torch.int32, device=device)
    bshd, bhsd, sbhd = ({"layout": layout} for layout in ("bshd", "bhsd", "sbhd"))
    return {
        "offset": Form(FREQUENCIES, 3),
        "per_channel": Form(table(ROWS, WIDTH), indices(BATCH, LENGTH), bhsd | {"style": "gptj"}),
        "partial": Form(table(ROWS, 2, rotary_dim=4), 2, sbhd | {"nope_first": True}),
        "adjoint": Form(table(ROWS, WIDTH), 1, {"adjoint": True}),
        "packed_sequences": Form(packed, Positions(offsets=indices(3), cu_seqlens=starts)),
        "sequence_offsets": Form(packed, Positions(offsets=indices(BATCH)), bshd),
        "per_token": Form(Angles(randn(BATCH, LENGTH, WIDTH, device=device), WIDTH), 0, bshd),
        "mrope": Form(FREQUENCIES, Positions(indices(3, 1, LENGTH), 2, axes=(0, 1, 2, 1)), bshd),
        "grid": Form((Frequencies(4), Frequencies(4, base=7.0)), Grid(2, 3), bshd),
        "norm": Form(FREQUENCIES, 3, normed=True),
    }


NAMES = list(forms("cpu"))


def gradients(results, inputs):
    upstream = [randn(*it.shape, device=it.device, dtype=it.dtype, seed=7) for it in results]
    return torch.autograd.grad(results, inputs, upstream)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)
