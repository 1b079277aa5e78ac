"""DTensors on two gloo ranks, and the positions for zigzag context parallelism."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch_ranks

from tvm_rope.distributed import zigzag_positions


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    """One pair of processes runs every check, since starting them takes most of the time."""
    folder, search = tmp_path_factory.mktemp("ranks"), os.pathsep.join(sys.path)
    settings = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "PYTHONPATH": search}
    commands = ([sys.executable, torch_ranks.__file__, rank, folder] for rank in "01")
    ranks = [subprocess.Popen(command, env=os.environ | settings) for command in commands]
    assert [rank.wait() for rank in ranks] == [0, 0]
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in "01"]


@pytest.mark.parametrize("check", torch_ranks.CHECKS)
def test_on_two_ranks(check, failures):
    for rank in failures:
        assert rank[check] is None, rank[check]


def test_zigzag_pairs_early_chunks_with_late_ones():
    found = [zigzag_positions(8, rank, 2).tolist() for rank in range(2)]
    assert found == [[0, 1, 6, 7], [2, 3, 4, 5]]
    packed = zigzag_positions([4, 0, 8], 1, 2, like=torch.empty(0))
    torch.testing.assert_close(packed, torch.tensor([1, 2, 2, 3, 4, 5]))


@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_zigzag_covers_the_sequence_with_equal_causal_work(world_size):
    parts = [zigzag_positions(96, rank, world_size) for rank in range(world_size)]
    assert sorted(np.concatenate(parts)) == list(range(96))
    assert len({part.sum() for part in parts}) == 1


def test_zigzag_refuses_what_it_cannot_cut():
    with pytest.raises(ValueError, match=r"length is 6; expected a multiple of 2 \* world_size, 4"):
        zigzag_positions(6, 0, 2)
    with pytest.raises(ValueError, match="rank is 2"):
        zigzag_positions(8, 2, 2)
    with pytest.raises(TypeError, match="length must be an integer"):
        zigzag_positions(8.0, 0, 2)
