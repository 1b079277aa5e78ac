"""Disentangled attention written out from its definition, and inputs for it."""

import math

import torch


def slots_of(length, span, max_distance, device):
    """[query, key] -> row of the position tables."""
    index = torch.arange(length, device=device)
    distance = index[:, None] - index
    if max_distance is not None:
        middle, size = span // 2, distance.abs().double()
        steps = (middle - 1) * torch.log(size / middle) / math.log((max_distance - 1) / middle)
        bucket = distance.sign() * (middle + torch.ceil(steps.clamp(min=0) - 1e-9).long())
        distance = torch.where(size <= middle, distance, bucket)
    return (distance + span).clamp(0, 2 * span - 1)


def reference(q, k, v, pos_key, pos_query, *, scale, max_distance, mask=None):
    """In float64. Rows of padded queries are zero."""
    batch, heads, length, _ = q.shape
    live = torch.ones(batch, length, device=q.device) if mask is None else mask
    live = (live != 0)[:, None, :, None]
    q, k, v = (torch.where(live, x.double(), 0.0) for x in (q, k, v))
    scores = q @ k.mT
    for rows, table, flip in ((q, pos_key, False), (k, pos_query, True)):
        if table is not None:
            slots = slots_of(length, table.shape[1] // 2, max_distance, q.device)
            slots = (slots.T if flip else slots).expand(batch, heads, -1, -1)
            term = (rows @ table.double().mT).gather(-1, slots)
            scores = scores + (term.mT if flip else term)
    weights = torch.softmax((scores * scale).masked_fill(~live.mT, -1e300), -1)
    return torch.where(live, weights @ v, 0.0)


def random_inputs(batch, heads, length, head_dim, span, dtype, device="cpu", seed=0):
    """q, k, v, pos_key and pos_query, laid out as a model's projections leave them."""
    generator = torch.Generator().manual_seed(seed)

    def projected(*rows):
        values = torch.randn(*rows, heads, head_dim, generator=generator)
        return values.to(device, dtype).transpose(-2, -3)

    return [projected(batch, length) for _ in range(3)] + [projected(2 * span) for _ in range(2)]


def padding_masks(length, device="cpu"):
    """One sample each: whole, padded right, padded left, holes, a long gap, one token, none."""
    index = torch.arange(length)
    rows = [
        index >= 0,
        index < length * 2 // 5 + 1,
        index >= length * 3 // 5,
        index % 3 != 1,
        (index < length // 8) | (index >= length * 7 // 8),
        index == length // 2,
        index < 0,
    ]
    return torch.stack(rows).to(device)
