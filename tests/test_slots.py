"""The table from distances to slots."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

from tvm_rope.reference.scores import slot
from tvm_rope.slots import slots_for


def look_up(slots, distances):
    return slots.table[np.clip(distances, -slots.reach, slots.reach) + slots.reach]


def test_deberta_v3_landmarks():
    distances = [-9999, -512, -511, -129, -128, 0, 128, 129, 255, 505, 506, 9999]
    expected = [0, 0, 1, 127, 128, 256, 384, 385, 448, 510, 511, 511]
    assert look_up(slots_for(256, 512), distances).tolist() == expected


@pytest.mark.parametrize(("span", "max_distance"), [(256, 512), (256, 1024), (32, 128), (8, 16)])
def test_matches_transformers(span, max_distance):
    distances = torch.arange(-3 * max_distance, 3 * max_distance)
    buckets = make_log_bucket_position(distances, span, max_distance).long()
    expected = (buckets + span).clamp(0, 2 * span - 1)
    assert look_up(slots_for(span, max_distance), distances.numpy()).tolist() == expected.tolist()


@settings(max_examples=40)
@given(st.integers(4, 40), st.none() | st.integers(2, 200))
def test_table_and_starts_follow_exact_arithmetic(span, beyond):
    max_distance = beyond and span // 2 + beyond
    slots = slots_for(span, max_distance)
    reach = min(slots.reach + 3, 400)
    distances = np.arange(-reach, reach + 1)
    expected = [slot(int(distance), span, max_distance) for distance in distances]
    assert look_up(slots, distances).tolist() == expected
    assert (np.searchsorted(slots.starts, distances, side="right") - 1).tolist() == expected
    assert slots.gradual == (len(set(slots.table)) == 2 * span)
