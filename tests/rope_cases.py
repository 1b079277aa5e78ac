"""Random RoPE calls across the cross product of options, with guard values around every array.

`kernel_seed` decides all that a kernel is specialised on, and `call_seed` the sizes and values.
Run this file to try many more than the test suite does: `python tests/rope_cases.py llvm 500 20`.
"""

import math
import random
import sys

import numpy as np
import torch
from backends import Backend

from tvm_rope import Angles, Frequencies, Grid, KVCache, Positions, RMSNorm, Table
from tvm_rope.reference import assert_rounded, values
from tvm_rope.reference.rope import rope

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
FLOAT8 = torch.float8_e4m3fn
WIDTHS = [
    (2, 2),
    (6, 6),
    (7, 4),
    (16, 8),
    (32, 32),
    (64, 64),
    (64, 16),
    (80, 20),
    (80, 32),
    (96, 96),
]
WIDTHS += [(100, 100), (128, 128), (128, 64), (160, 160), (192, 64), (256, 256), (512, 64)]
GUARD = 64
HOSTILE = (-1, -(2**31), 2**31 - 1, 2**32 + 1, -(2**62), 2**62)


class Case:
    """With `hostile`, index arrays hold values out of range, which the caller must let through."""

    def __init__(self, backend, kernel_seed, call_seed, hostile=False, widths=None):
        self.backend, self.hostile = backend, hostile
        self.fixed = random.Random(kernel_seed)
        self.free = np.random.default_rng([kernel_seed, call_seed])
        self.buffers = []
        pick = self.fixed.choice
        self.floats = [dtype for dtype in FLOATS if backend.supports(dtype)]
        self.dtype = pick(self.floats)
        self.layout = pick(["thd", "thd", "bshd", "bhsd", "sbhd"])
        self.source = pick(
            ["offset", "ids", "ids", "sums", "sequences", "packed", "axes", "grid", "tokens"]
        )
        if self.source == "packed":
            self.layout = "thd"
        drawn = pick(WIDTHS[:-5] if self.source == "grid" else WIDTHS)
        self.head_dim, self.rotary_dim = widths or drawn
        self.batch = 1 if self.layout == "thd" else int(self.free.integers(1, 4))
        self.length = int(self.free.choice([1, 2, 5, 17, 33, 70]))
        if self.source == "grid":
            self.head_dim *= 2
            self.grid = Grid(*map(int, self.free.integers(1, 7, 2)))
            self.length = self.grid.height * self.grid.width
        self.tokens = (self.length,) if self.layout == "thd" else (self.batch, self.length)
        self.rows = self.length + 40
        self.options = {"layout": self.layout, "style": pick(["neox", "gptj"])}
        self.options["nope_first"] = self.chance(0.3)
        self.kinds = {
            "angles": pick(["table", "table", "packed", "radians", "frequencies"]),
            "per_channel": self.chance(0.4),
            "angle_dtype": pick(self.floats),
            "out_of_range": pick(["raise", "raise", "clamp", "wrap"]),
            "result": pick(["fresh", "inplace", "inplace", "out"]),
            "norm": self.chance(0.25),
            "cache": self.chance(0.25),
            "memory": pick(["dense", "dense", "padded", "padded", "odd", "spread"]),
            "heads": pick([(1, 1), (4, 2), (3, 0), (9, 3), (5, 7), (32, 8)]),
        }
        self.options["adjoint"] = self.chance(0.3) and not self.kinds["norm"]

    def __repr__(self):
        sizes = f"{self.tokens} x {self.head_dim}/{self.rotary_dim}"
        return f"{self.dtype} {self.source} {sizes} {self.options} {self.kinds}"

    def chance(self, probability):
        return self.fixed.random() < probability

    def guarded(self, content, dtype):
        """`content` as a view with shuffled and padded axes, in the middle of a random buffer."""
        content, memory = np.asarray(content), self.kinds["memory"]
        unit = {"dense": 0, "padded": 16, "odd": 1, "spread": 1}[memory]
        strides = [2 if memory == "spread" else 1] * content.ndim
        step = strides[-1] * content.shape[-1]
        outer = list(range(content.ndim - 1))
        for axis in reversed(outer) if memory == "dense" else self.free.permutation(outer):
            strides[axis] = step + unit * int(self.free.integers(0, 3))
            step = strides[axis] * content.shape[axis]
        start = GUARD + (memory == "odd")
        noise = self.free.uniform(1, 100, start + step + GUARD)
        buffer = torch.from_numpy(noise).to(dtype)
        buffer.as_strided(content.shape, strides, start).copy_(torch.from_numpy(content.copy()))
        buffer = buffer.to(self.backend.device)
        self.buffers.append(buffer)
        return buffer.as_strided(content.shape, strides, start)

    def normal(self, shape, dtype):
        return self.guarded(self.free.standard_normal(shape), dtype)

    def heads(self, count):
        sizes = {
            "b": self.batch,
            "s": self.length,
            "t": self.length,
            "h": count,
            "d": self.head_dim,
        }
        return self.normal([sizes[axis] for axis in self.layout], self.dtype)

    def indices(self, content, spoil=True):
        dtype, content = self.fixed.choice([torch.int32, torch.int64]), np.array(content)
        if self.hostile and spoil:
            bad = [self.rows, *HOSTILE[: 3 if dtype == torch.int32 else None]]
            spoiled = self.free.random(content.shape) < 0.3
            content = np.where(spoiled, self.free.choice(bad, content.shape), content)
        return self.guarded(content, dtype)

    def angles(self):
        kind, dtype, policy = (self.kinds[it] for it in ("angles", "angle_dtype", "out_of_range"))
        if kind == "frequencies":
            yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
            return Frequencies(self.rotary_dim, 500.0, yarn if self.free.random() < 0.5 else None)
        if self.source == "tokens":
            lead = (int(self.free.choice([1, self.batch])), self.length)
        else:
            lead = (self.rows, 1, 1) if self.free.random() < 0.3 else (self.rows,)
        whole = self.kinds["per_channel"] or kind == "packed"
        shape = (*lead, self.rotary_dim if whole else self.rotary_dim // 2)
        if kind == "radians":
            radians = self.free.standard_normal(shape) * 10 ** self.free.uniform(-3, 4, shape)
            return Angles(self.guarded(radians, dtype), self.rotary_dim, policy)
        cos, sin = (self.guarded(self.free.uniform(-1, 1, shape), dtype) for _ in range(2))
        return (
            Table.packed(cos, policy)
            if kind == "packed"
            else Table(cos, sin, self.rotary_dim, policy)
        )

    def positions(self):
        anywhere = self.kinds["angles"] == "frequencies" or self.kinds["out_of_range"] != "raise"
        # Beyond 2^31 a float64 frequency has too few digits for the reference to define a phase.
        self.hostile &= self.kinds["angles"] != "frequencies"

        def draw(*shape):
            return self.free.integers(-300 if anywhere else 0, 300 if anywhere else 20, shape)

        shared = self.tokens[-1:] if self.free.random() < 0.3 else self.tokens
        if self.source in ("tokens", "grid"):
            return 0 if self.source == "tokens" else self.grid
        if self.source == "offset":
            return int(draw())
        if self.source == "ids":
            return self.indices(draw(*shared))
        if self.source == "sums":
            return Positions(self.indices(draw(*shared)), self.indices(draw(*self.tokens), False))
        if self.source == "sequences":
            return Positions(offsets=self.indices(draw(self.batch)))
        if self.source == "axes":
            axes = [self.fixed.randrange(3) for _ in range(self.rotary_dim // 2)]
            return Positions(self.indices(draw(3, *shared)), int(draw()), axes=axes)
        cuts = np.sort(self.free.integers(0, self.length + 1, self.free.integers(0, 9)))
        end = max([self.length - 2 * self.hostile, *cuts, 0])
        offsets = self.indices(draw(len(cuts) + 1)) if self.chance(0.5) else int(draw())
        return Positions(offsets=offsets, cu_seqlens=self.indices([0, *cuts, end], False))

    def kv_cache(self, count):
        wants_float8 = self.chance(0.4) and self.backend.supports(FLOAT8)
        dtype, tokens = FLOAT8 if wants_float8 else self.dtype, math.prod(self.tokens)
        lead = (tokens // 3 + 2, 3) if self.free.random() < 0.5 else (tokens + 3,)
        caches = [self.normal((*lead, count, self.head_dim), dtype) for _ in "kv"]
        slots = self.free.permutation(math.prod(lead))[:tokens].reshape(self.tokens)
        slots[self.free.random(self.tokens) < 0.2] = -1
        scales, rows = [None, None], self.rows
        if wants_float8:
            scales = [0.25, self.backend.tensor([3.0]) if self.chance(0.5) else 3.0]
        self.rows = math.prod(lead)
        slots = self.indices(slots)
        self.rows = rows
        return [*caches, self.heads(count), slots, *scales]

    def check(self):
        (q_heads, k_heads), result = self.kinds["heads"], self.kinds["result"]
        q, k = self.heads(q_heads), self.heads(k_heads) if k_heads else None
        given = [it for it in (q, k) if it is not None]
        angles = (self.angles(), self.angles()) if self.source == "grid" else self.angles()
        positions, extras, norms = self.positions(), {}, [{}, {}]
        if self.kinds["norm"]:
            dtype = self.fixed.choice(self.floats)
            weights = [self.normal([self.head_dim], dtype) for _ in "qk"]
            extras["norm"] = RMSNorm(*weights, 1e-3)
            norms = [{"weight": weight, "eps": 1e-3} for weight in weights]
        exact = [
            rope(x, angles, positions, **self.options, **norm)
            for x, norm in zip(given, norms, strict=False)
        ]
        expected = []
        if self.kinds["cache"] and k_heads:
            cache = self.kv_cache(k_heads)
            extras["kv_cache"] = KVCache(*cache)
            expected += self._expected_caches(exact[1], *cache)
        if result == "out":
            extras["out"] = (self.heads(q_heads), self.heads(k_heads) if k_heads else None)
        before = [buffer.clone() for buffer in self.buffers]

        results = self.backend.ops.rope(
            q, k, angles, positions, inplace=result == "inplace", **self.options, **extras
        )

        assert (results[1] is None) == (k is None)
        if result != "fresh":
            assert all(a is b for a, b in zip(results, extras.get("out", (q, k)), strict=True))
        expected += zip(results, exact, strict=False)
        for array, wanted in expected:
            assert_rounded(array, wanted, scale=4.0 if self.kinds["norm"] else 1.5)
        self._assert_rest_untouched(before, [array for array, _ in expected])

    def _expected_caches(self, rotated, k_cache, v_cache, v, slots, k_scale, v_scale):
        slots = values(slots).reshape(-1)
        for cache, stored, scale in ((k_cache, rotated, k_scale), (v_cache, values(v), v_scale)):
            if self.layout != "thd":
                stored = np.einsum(f"{self.layout}->bshd", stored)
            if scale is not None:
                stored = np.clip(stored / values(scale), -448, 448)
            wanted = values(cache).reshape(-1, *cache.shape[-2:])
            used = (slots >= 0) & (slots < len(wanted))
            wanted[slots[used]] = stored.reshape(-1, *cache.shape[-2:])[used]
            yield cache, wanted.reshape(cache.shape)

    def _assert_rest_untouched(self, before, written):
        for buffer, old in zip(self.buffers, before, strict=True):
            for array in written:
                if array.untyped_storage().data_ptr() == buffer.untyped_storage().data_ptr():
                    old.as_strided(array.shape, array.stride(), array.storage_offset()).copy_(array)
            assert torch.equal(buffer.view(torch.uint8), old.view(torch.uint8))


def main(target, kernels, calls, first=0):
    backend, failures = Backend(target), 0
    for kernel_seed in range(int(first), int(first) + int(kernels)):
        for call_seed in range(int(calls)):
            case = Case(
                backend, kernel_seed, call_seed, backend.device != "cpu" and call_seed % 2 == 1
            )
            try:
                case.check()
            except Exception as error:
                print(f"{kernel_seed}, {call_seed}: {case}\n{str(error)[-700:]}", flush=True)
                failures += 1
                break
    print(f"{failures} of {kernels} kernels failed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
