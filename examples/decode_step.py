"""An engine's decode step under a CUDA graph: a matmul, then norm, RoPE and cache write in one."""

import torch

import tvm_rope
from tvm_rope import Frequencies, KVCache, RMSNorm

BATCH, HIDDEN, HEADS, HEAD_DIM, PAGE_SIZE, STEPS = 4, 4096, (32, 8, 8), 128, 16, 8
like = {"device": "cuda", "dtype": torch.bfloat16}

frequencies = Frequencies(HEAD_DIM, base=1e6)
projection = torch.randn(HIDDEN, sum(HEADS) * HEAD_DIM, **like) / HIDDEN**0.5
norm = RMSNorm(*torch.ones(2, HEAD_DIM, **like), eps=1e-6)

# A graph replays fixed addresses, so what changes between steps lives in tensors.
hidden = torch.zeros(BATCH, HIDDEN, **like)
positions = torch.zeros(BATCH, dtype=torch.int64, device="cuda")
slots = torch.full_like(positions, -1)  # -1 is padding: warming up stores nothing


def decode(cache: torch.Tensor) -> torch.Tensor:
    q, k, v = (hidden @ projection).view(BATCH, -1, HEAD_DIM).split(HEADS, dim=1)
    stored = KVCache(cache[0], cache[1], v, slots)
    tvm_rope.rope(q, k, frequencies, positions, inplace=True, norm=norm, kv_cache=stored)
    return q  # attention would read q and the cache from here


cache, eager_cache = torch.zeros(2, 2, BATCH, PAGE_SIZE, HEADS[1], HEAD_DIM, **like)
decode(cache)  # compiles the kernel, or reads it from disk
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    q = decode(cache)

equal = True
for step in range(STEPS):
    hidden.normal_()
    positions.fill_(step)
    slots.copy_(torch.arange(BATCH) * PAGE_SIZE + step)  # one page per sequence
    graph.replay()
    equal &= torch.equal(q, decode(eager_cache)) and torch.equal(cache, eager_cache)
print(f"{STEPS} replays, equal to the eager steps: {equal}")
