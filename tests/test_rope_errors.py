"""Bad calls raise an error that names the cause, and write nothing."""

import numpy as np
import pytest
import torch

import tvm_rope
from tvm_rope import Angles, Frequencies, Grid, KVCache, Positions, RMSNorm, Table

ROWS = 32
TABLE = Frequencies(16).table(ROWS, like=torch.empty(0))
ones, ids = torch.ones, torch.tensor


def cache(**changes):
    parts = {"k_cache": ones(9, 2, 16), "v_cache": ones(9, 2, 16), "v": ones(5, 2, 16)}
    return KVCache(**parts | {"slots": torch.arange(5)} | changes)


def read_only(array):
    array.flags.writeable = False
    return array


BUFFER = ones(5, 6, 16)
BAD = [
    (TypeError, "q is a list", {"q": [1.0]}),
    (TypeError, "q is a NoneType", {"q": None}),
    (TypeError, "q has dtype int32", {"q": ones(5, 4, 16).int()}),
    (TypeError, "k has dtype float16; expected float32", {"k": ones(5, 2, 16).half()}),
    (TypeError, "q is not a plain strided array", {"q": ones(5, 4, 16).to_sparse()}),
    (TypeError, "q is not a plain strided array", {"q": np.ones((5, 4, 16), ">f4")}),
    (ValueError, "q is a lazily negated view", {"q": ones(5, 4, 16).cfloat().conj().imag}),
    (ValueError, "name its layout", {"q": ones(1, 5, 4, 16)}),
    (ValueError, "layout is 'btd'", {"layout": "btd"}),
    (ValueError, r"style is \['neox'\]", {"style": ["neox"]}),
    (TypeError, "adjoint is 'no'", {"adjoint": "no"}),
    (ValueError, r"k has shape \[4, 2, 16\]; expected \[5, 2, 16\]", {"k": ones(4, 2, 16)}),
    (ValueError, "limits are", {"q": ones(5, 1, 4098), "k": None}),
    (ValueError, "limits are", {"q": ones(16).expand(2**31, 1, 16), "k": None}),
    (TypeError, "angles is a tuple", {"angles": (TABLE.cos, TABLE.sin)}),
    (ValueError, "rotary_dim is 18", {"angles": Frequencies(18)}),
    (ValueError, "expected an even width", {"angles": Table.packed(ones(ROWS, 7))}),
    (ValueError, "cos has rows of 8", {"angles": Table(TABLE.cos, TABLE.sin, 12)}),
    (ValueError, "sin has shape", {"angles": Table(TABLE.cos, TABLE.sin[1:], 16)}),
    (ValueError, r"radians has shape \[8\]", {"angles": Angles(ones(8), 16)}),
    (ValueError, "one row per token", {"angles": Angles(ones(1, 6, 8), 16)}),
    (ValueError, "one row per token", {"angles": Angles(ones(1, 5, 8), 16), "positions": 1}),
    (
        ValueError,
        "at_length",
        {
            "angles": Frequencies(
                16, scaling={"rope_type": "dynamic", "factor": 2, "max_position_embeddings": 8}
            )
        },
    ),
    (TypeError, "positions is a float", {"positions": 1.0}),
    (TypeError, "positions is a bool", {"positions": True}),
    (TypeError, "positions has dtype float32", {"positions": ones(5)}),
    (ValueError, r"positions has shape \[4\]", {"positions": torch.arange(4)}),
    (IndexError, "position -1 is outside", {"positions": -1}),
    (IndexError, "position 32 is outside the table's 32 rows", {"positions": ROWS - 4}),
    (IndexError, "position 32 is outside", {"positions": ids([0, 1, ROWS, 3, 4])}),
    (IndexError, "position 4294967297 is", {"positions": ids([0, 1, 2**32 + 1, 3, 4])}),
    (IndexError, "position -2 is", {"positions": Positions(torch.arange(5), -2)}),
    (IndexError, "position 33 is", {"positions": Positions(torch.arange(5), ids([29] * 5))}),
    (IndexError, "position 32 is", {"positions": Positions(offsets=ids([28]))}),
    (IndexError, "position 32 is", {"positions": Positions(None, ids([0, 30]), ids([0, 2, 5]))}),
    (IndexError, "0 rows", {"angles": Table.packed(ones(0, 16), "wrap")}),
    (ValueError, "limit is 2\\^62", {"angles": Frequencies(16), "positions": 2**70}),
    (IndexError, "cu_seqlens is", {"positions": Positions(cu_seqlens=ids([0, 4]))}),
    (IndexError, "cu_seqlens is", {"positions": Positions(cu_seqlens=ids([0, 4, 2, 5]))}),
    (ValueError, "cu_seqlens has shape", {"positions": Positions(cu_seqlens=ids([0]))}),
    (ValueError, "offsets has shape", {"positions": Positions(offsets=ids([1, 2]))}),
    (ValueError, "axes has 3 entries", {"positions": Positions(ones(3, 5).int(), axes=[0, 1, 2])}),
    (
        ValueError,
        "leading dimension of 4",
        {"positions": Positions(ones(3, 5).int(), axes=[3] * 8)},
    ),
    (ValueError, "go together", {"positions": Grid(1, 5)}),
    (ValueError, "5 tokens", {"angles": [Frequencies(8)] * 2, "positions": Grid(2, 2)}),
    (ValueError, "each half", {"angles": (TABLE, TABLE), "positions": Grid(1, 5)}),
    (IndexError, "position 4 is", {"angles": [Angles(ones(4, 4), 8)] * 2, "positions": Grid(1, 5)}),
    (ValueError, "q is written, but overlaps k", {"q": BUFFER[:, :4], "k": BUFFER[:, 3:5]}),
    (ValueError, "q has elements that share memory", {"q": ones(5, 1, 16).expand(5, 4, 16)}),
    (ValueError, "k is read-only", {"k": read_only(np.ones((5, 2, 16), np.float32))}),
    (
        ValueError,
        "overlaps the packed",
        {"q": BUFFER[:, :4], "angles": Table.packed(BUFFER[:, 0]), "positions": 0},
    ),
    (ValueError, "give only one", {"out": (ones(5, 4, 16), ones(5, 2, 16))}),
    (TypeError, "out is a Tensor", {"inplace": False, "out": ones(5, 4, 16)}),
    (
        ValueError,
        r"out\[1\] has shape",
        {"inplace": False, "out": (ones(5, 4, 16), ones(5, 4, 16))},
    ),
    (
        ValueError,
        r"out\[0\] is written, but overlaps q",
        {"q": BUFFER[:, :4], "k": None, "inplace": False, "out": (BUFFER[:, 1:5], None)},
    ),
    (ValueError, "no k_weight", {"norm": RMSNorm(ones(16), None, 1e-6)}),
    (ValueError, "q_weight has shape", {"norm": RMSNorm(ones(64), ones(16), 1e-6)}),
    (ValueError, "not linear", {"norm": RMSNorm(ones(16), ones(16), 1e-6), "adjoint": True}),
    (ValueError, "k is None", {"kv_cache": cache(), "k": None}),
    (ValueError, "v has shape", {"kv_cache": cache(v=ones(5, 4, 16))}),
    (ValueError, "k_cache has shape", {"kv_cache": cache(k_cache=ones(9, 4, 16))}),
    (ValueError, "k_scale applies to", {"kv_cache": cache(k_scale=2.0)}),
    (IndexError, "slot 9 is outside", {"kv_cache": cache(slots=ids([0, 1, 9, 2, 3]))}),
    (
        ValueError,
        "overlaps v_cache",
        {"kv_cache": cache(k_cache=BUFFER[:, :2], v_cache=BUFFER[:, 1:3])},
    ),
]


@pytest.mark.parametrize(("error", "message", "changes"), BAD, ids=[it[1] for it in BAD])
def test_bad_call(error, message, changes):
    q, k = ones(5, 4, 16), ones(5, 2, 16)
    good = {"q": q, "k": k, "angles": TABLE, "positions": 1, "inplace": True}
    for _ in range(3):  # so that the native entry's guess is in play
        tvm_rope.rope(**good)
    before = [array.clone() for array in (q, k, BUFFER)]
    with pytest.raises(error, match=message):
        tvm_rope.rope(**good | changes)
    assert all(map(torch.equal, before, (q, k, BUFFER)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Table(TABLE.cos, TABLE.sin, 7), "rotary_dim must be even"),
        (lambda: Table.packed(TABLE.cos, "zero"), "out_of_range is 'zero'"),
        (lambda: Positions(axes=[0]), "ids is None"),
        (lambda: Grid(-1, 2), "height"),
        (lambda: RMSNorm(ones(2), None, -1.0), "eps"),
        (lambda: tvm_rope.build("metal"), "target is 'metal'"),
        (lambda: tvm_rope.build({"kind": "llvm", "mattr": []}), "mattr"),
    ],
)
def test_bad_value(make, message):
    with pytest.raises(ValueError, match=message):
        make()
