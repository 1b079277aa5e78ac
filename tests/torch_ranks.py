"""What each of two gloo ranks runs for `test_distributed`: `python torch_ranks.py RANK FOLDER`."""

import json
import sys
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.debug import CommDebugMode
from torch_forms import (
    BATCH,
    FREQUENCIES,
    LENGTH,
    NAMES,
    assert_same,
    forms,
    heads,
    randn,
    rotate,
)

import tvm_rope
from tvm_rope import KVCache
from tvm_rope.distributed import zigzag_positions


def spread(mesh, tensor, *placements):
    result = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
    return result.requires_grad_(tensor.requires_grad)


def whole(tensors):
    return [it.full_tensor() for it in tensors]


def every_sharding(name, mesh, compiled=False):
    """k has one head, so that with sharded heads one rank holds none."""
    form = forms("cpu")[name]
    inputs = form.inputs("cpu")
    expected = form.run(*inputs)
    upstream = [randn(*it.shape, seed=7) for it in expected]
    run = torch.compile(form.run, fullgraph=True, backend="aot_eager") if compiled else form.run
    for axis, letter in enumerate(form.layout[:-1]):
        if name == "grid" and letter == "s":
            continue
        sharded = [spread(mesh, it, Shard(axis) if it.ndim > 1 else Replicate()) for it in inputs]
        sharded_upstream = [spread(mesh, it, Shard(axis)) for it in upstream]
        with CommDebugMode() as communication:
            torch.autograd.grad(form.run(*sharded), sharded, sharded_upstream)
        assert communication.get_total_counts() == 0
        results = run(*sharded)
        found = torch.autograd.grad(results, sharded, sharded_upstream)
        assert [it.placements for it in results] == [(Shard(axis),)] * 2
        torch.testing.assert_close(whole(results), expected, rtol=0, atol=1e-14)
        wanted = torch.autograd.grad(expected, inputs, upstream, retain_graph=True)
        torch.testing.assert_close(whole(found), wanted, rtol=0, atol=1e-13)


def uneven_and_empty_shards(mesh):
    for length in (5, 1):
        q, k = heads("cpu", length=length)
        found = rotate(spread(mesh, q, Shard(0)), spread(mesh, k, Shard(0)))
        assert_same(whole(found), rotate(q, k))


def sharded_positions_on_two_mesh_dimensions(_):
    q, ids = heads("cpu", "bshd")[0], torch.arange(BATCH * LENGTH).view(BATCH, LENGTH)
    expected, _ = rotate(q, None, ids, layout="bshd")
    for shape in ((1, 2), (2, 1)):
        mesh = init_device_mesh("cpu", shape)
        sharded = spread(mesh, q, Shard(0), Shard(1))
        for placements in ((Shard(0), Shard(1)), (Shard(0), Replicate()), (Replicate(),) * 2):
            found, _ = rotate(sharded, None, spread(mesh, ids, *placements), layout="bshd")
            assert_same(found.full_tensor(), expected)


def plain_weights_get_the_whole_gradient(mesh):
    form = forms("cpu")["norm"]
    q, k, *weights = form.inputs("cpu")
    results = form.run(spread(mesh, q, Shard(1)), spread(mesh, k, Replicate()), *weights)
    found, wanted = (
        torch.autograd.grad(sum(it.pow(3).sum() for it in each), weights)
        for each in (whole(results), form.run(q, k, *weights))
    )
    torch.testing.assert_close(found, wanted)


def in_place(mesh):
    sharded = [spread(mesh, it, Shard(0)) for it in heads("cpu")]
    assert rotate(*sharded, inplace=True)[0] is sharded[0]
    assert_same(whole(sharded), rotate(*heads("cpu")))


def refusals(mesh):
    q, k = heads("cpu")
    by_token, ids = spread(mesh, q, Shard(0)), torch.arange(LENGTH)
    with pytest.raises(ValueError, match=r"q has placement Shard\(dim=2\)"):
        rotate(spread(mesh, q, Shard(2)), None)
    with pytest.raises(ValueError, match="q has placement Partial"):
        rotate(DTensor.from_local(q, mesh, [Partial()]), None)
    with pytest.raises(ValueError, match="expected the tokens of q"):
        rotate(by_token, spread(mesh, k, Replicate()))
    with pytest.raises(TypeError, match="k must be a DTensor"):
        rotate(by_token, k)
    with pytest.raises(TypeError, match="q must be a DTensor"):
        rotate(q, None, spread(mesh, ids, Replicate()))
    with pytest.raises(ValueError, match=r"positions has shape \[3\]; expected 6"):
        rotate(by_token, None, ids[:3])
    with pytest.raises(ValueError, match="positions has placements"):
        rotate(spread(mesh, q, Shard(1)), None, spread(mesh, ids, Shard(0)))
    with pytest.raises(TypeError, match="kv_cache= takes each rank's own tensors"):
        rotate(by_token, by_token, kv_cache=KVCache(q, q, q, ids))
    with pytest.raises(ValueError, match="a Grid cannot be"):
        forms("cpu")["grid"].run(*(spread(mesh, it, Shard(1)) for it in heads("cpu", "bshd")))


def zigzag_shards_make_the_whole(mesh):
    q = heads("cpu", length=12)[0]
    ids = zigzag_positions(12, mesh.get_local_rank(), mesh.size(), like=q)
    found = torch.zeros_like(q).index_copy(0, ids, tvm_rope.rope(q[ids], None, FREQUENCIES, ids)[0])
    dist.all_reduce(found)
    torch.testing.assert_close(found, rotate(q, None, 0)[0], rtol=0, atol=1e-14)


CHECKS = {name: partial(every_sharding, name) for name in NAMES}
CHECKS |= {
    f"compiled_{name}": partial(every_sharding, name, compiled=True) for name in ("offset", "norm")
}
CHECKS |= {
    check.__name__: check
    for check in (
        uneven_and_empty_shards,
        sharded_positions_on_two_mesh_dimensions,
        plain_weights_get_the_whole_gradient,
        in_place,
        refusals,
        zigzag_shards_make_the_whole,
    )
}


def main(rank, folder):
    store = f"file://{folder / 'store'}"
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=rank)
    mesh, failures = init_device_mesh("cpu", (2,)), {}
    for name, check in CHECKS.items():
        try:
            check(mesh)
            failures[name] = None
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
