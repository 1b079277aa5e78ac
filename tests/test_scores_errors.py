"""Bad calls of the disentangled scores are named, and write nothing."""

import pytest
import torch
from torch import zeros

import tvm_rope

INT8 = {name: zeros(2, 8, 8, dtype=torch.int8) for name in ("c2c", "c2p", "p2c", "out")}
HUGE = zeros(()).expand(2**25, 2**25)
CASES = [
    ({"c2c": zeros(8)}, ValueError, r"c2c has shape \[8\]; expected \[..., S, S\]"),
    ({"c2c": zeros(2, 8, 9)}, ValueError, r"c2c has shape \[2, 8, 9\]"),
    ({"c2c": HUGE}, ValueError, "the limits are a length of 16777216"),
    ({"c2c": None}, TypeError, "c2c is a NoneType"),
    ({"c2c": zeros(2, 8, 8).long()}, TypeError, "c2c has dtype int64; expected float16"),
    ({"c2p": zeros(2, 7, 8)}, ValueError, r"c2p has shape \[2, 7, 8\]; expected \[2, 8, 2 \* span"),
    ({"p2c": zeros(8, 8)}, ValueError, r"p2c has shape \[8, 8\]"),
    ({"p2c": zeros(2, 8, 10)}, ValueError, r"p2c has shape .* expected \[2, 8, 8\] like c2p"),
    ({"c2p": zeros(2, 8, 9)}, ValueError, "c2p has width 9; expected an even one"),
    ({"c2p": None, "p2c": zeros(2, 8, 0)}, ValueError, r"span .* is 0; expected 1 to"),
    ({"p2c": zeros(2, 8, 8).half()}, TypeError, "p2c has dtype float16; expected float32"),
    ({"c2p": zeros(2, 8, 6), "p2c": None}, ValueError, "is 3, too small for log buckets"),
    ({"max_distance": 3}, ValueError, "max_distance is 3; expected None .* or 4 to"),
    ({"max_distance": -1}, ValueError, "max_distance is -1"),
    ({"max_distance": 2**40}, ValueError, "max_distance is 1099511627776"),
    ({"max_distance": 16.5}, TypeError, "max_distance is 16.5; expected an integer or None"),
    ({"max_distance": [16]}, TypeError, r"max_distance is \[16\]"),
    ({"scale": None}, TypeError, "scale is None; expected a number"),
    ({"scale": torch.tensor(0.5)}, TypeError, "scale is tensor"),
    ({"scale": float("nan")}, ValueError, "scale is nan; expected a finite number"),
    ({"out": zeros(2, 8, 16)}, ValueError, r"out has shape \[2, 8, 16\]; expected \[2, 8, 8\]"),
    ({"out": zeros(2, 8, 8).double()}, TypeError, "out has dtype float64; expected float32"),
    ({"out": zeros(8, 8).expand(2, 8, 8)}, ValueError, "out has elements that share memory"),
    ({"int8_scales": (1, 1, 1, 1)}, ValueError, "int8_scales is given, but c2c has dtype float32"),
    (INT8, ValueError, "int8_scales is None; int8 arrays need four numbers"),
    (INT8 | {"int8_scales": (1, 1, 1)}, ValueError, "need four numbers"),
    (INT8 | {"int8_scales": (1, None, 1, 1)}, TypeError, "scale of c2p in int8_scales is None"),
    (INT8 | {"int8_scales": (1, 1, 1, 0)}, ValueError, "scale of out in int8_scales is 0"),
]


@pytest.mark.parametrize(("changes", "error", "message"), CASES)
def test_bad_arguments(changes, error, message):
    arguments = {name: torch.ones(2, 8, 8) for name in ("c2c", "c2p", "p2c")}
    arguments |= {"scale": 0.5, "max_distance": 16, "out": zeros(2, 8, 8)} | changes
    with pytest.raises(error, match=message):
        tvm_rope.disentangled_scores(**arguments)
    assert not arguments["out"].any()


@pytest.mark.parametrize(
    ("pick", "other"),
    [(lambda it: it[1:3], "c2c"), (lambda it: it[:2].mT, "c2c"), (lambda it: it[4:], "p2c")],
)
def test_out_may_overlap_nothing_but_c2c_itself(backend, pick, other):
    buffer = backend.randn(6, 8, 8)
    before, terms = buffer.clone(), (buffer[:2], None, buffer[4:])
    with pytest.raises(ValueError, match=f"out is written, but overlaps {other}"):
        backend.ops.disentangled_scores(*terms, scale=0.5, max_distance=None, out=pick(buffer))
    assert torch.equal(buffer, before)
