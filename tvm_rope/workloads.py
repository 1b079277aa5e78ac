"""Calls that a model makes, as descriptions from which inputs of any size can be made."""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from .angles import Table
from .config import DisentangledShape, RopeShape
from .frequencies import Frequencies
from .fused import KVCache, RMSNorm
from .ops import Ops
from .positions import Positions
from .reference import rope as rope_reference
from .reference import scores as scores_reference
from .spec.plan import Array

Size = tuple[int, int]
"""A batch size and a length."""

_SPARE = 1024  # elements behind each array, where a stray write shows
_FIRST_POSITION = 7
_EPS = 1e-6


def _same(array: Array) -> Array:
    return array


class Inputs:
    """Makes a call's arrays on a device, and remembers the memory behind them.

    `place` copies an array to where PyTorch cannot put it. With `learns`, they take gradients.
    """

    def __init__(
        self,
        device: str = "cpu",
        place: Callable[[Array], Array] = _same,
        learns: bool = False,
    ) -> None:
        self.device, self.learns, self._place = device, learns, place
        self.buffers: list[torch.Tensor] = []

    def random(
        self, shape: Iterable[int], dtype: str, view: Callable[[Array], Array] = _same
    ) -> Array:
        shape = tuple(shape)
        size = math.prod(shape)
        buffer = torch.empty(size + _SPARE, dtype=getattr(torch, dtype), device=self.device)
        self.buffers.append(self.fill(buffer))
        return self._place(view(buffer[:size].view(shape)).requires_grad_(self.learns))

    def fill(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.normal_()

    def copy(self, values: torch.Tensor) -> Array:
        return self._place(values.to(self.device))


class Prepared(NamedTuple):
    run: Callable[[Ops], Any]
    outputs: list[Array]
    """What `run` writes, unless it returns new arrays."""
    expected: Callable[[], list[np.ndarray]]
    """The float64 reference for the inputs as they are now."""


@dataclass(frozen=True)
class RopeCall:
    """A `shape` with latent attention rotates the slice of each query head, or without keys all."""

    LADDER: ClassVar[tuple[Size, ...]] = tuple(
        (1, tokens) for tokens in (1, 4, *(1 << power for power in range(4, 15)))
    )
    CHECKED: ClassVar[tuple[Size, ...]] = ((1, 1), (3, 23))

    shape: RopeShape
    dtype: str
    layout: str
    angles: str
    """"frequencies", a float32 "table", vLLM's "cache" in `dtype`, or with a row per token
    "cos and sin" or "cos and sin per pair"."""
    positions: str
    """"offset", "cu_seqlens", or the type of the ids."""
    inplace: bool = False
    axes: tuple[int, ...] | None = None
    norm: str | None = None
    """The type of its weights."""
    kv_cache: bool = False

    def __str__(self) -> str:
        shape = self.shape
        width = shape.key_head_dim if shape.kv_heads else shape.head_dim
        heads = f"{shape.heads}+{shape.kv_heads} x {width}"
        heads += f" ({shape.rotary_dim} rotate)" * (shape.rotary_dim < width)
        flags = {"gptj": shape.style == "gptj", "norm": self.norm, "in place": self.inplace}
        parts = [f"rope {heads} {self.dtype}", self.layout, self.angles]
        return ", ".join([*parts, *(name for name, is_set in flags.items() if is_set)])

    def spell(self, size: Size) -> str:
        return f"{math.prod(size):,} tokens" if size != (1, 1) else "1 token"

    def prepare(self, size: Size, inputs: Inputs, out: str | None = None) -> Prepared:
        """`out` is None for new results, "apart" for given ones, or "inputs" to overwrite."""
        shape, tokens = self.shape, (math.prod(size),) if self.layout == "thd" else size

        width = shape.key_head_dim if shape.kv_heads else shape.head_dim

        def view(array: Array) -> Array:
            return (array.transpose(1, 2) if self.layout == "bhsd" else array)[..., -width:]

        def heads(count: int, stored_width: int = width) -> Array:
            return inputs.random((*tokens, count, stored_width), self.dtype, view)

        q = heads(shape.heads, shape.head_dim)
        k = heads(shape.kv_heads) if shape.kv_heads else None
        rotated = [q] if k is None else [q, k]
        angles, positions = self._angles(size, inputs), self._positions(tokens, inputs)
        meaning: dict[str, Any] = {
            "layout": self.layout,
            "style": shape.style,
            "nope_first": shape.nope_first,
        }
        options: dict[str, Any] = {**meaning, "inplace": self.inplace}
        weights = [self.norm and inputs.random([width], self.norm) for _ in range(2)]
        if self.norm:
            options["norm"] = RMSNorm(weights[0], weights[1], _EPS)
        if self.kv_cache:
            count = math.prod(tokens)
            caches = [inputs.random((count, shape.kv_heads, width), self.dtype) for _ in range(2)]
            slots = inputs.copy(torch.arange(count).view(tokens))
            options["kv_cache"] = KVCache(caches[0], caches[1], heads(shape.kv_heads), slots)
        outputs = rotated
        if out and not self.inplace:
            if out == "apart":
                outputs = [heads(count) for count in (shape.heads, shape.kv_heads) if count]
            options["out"] = (*outputs, None)[:2]

        def expected() -> list[np.ndarray]:
            return [
                rope_reference.rope(x, angles, positions, weight=weight, eps=_EPS, **meaning)
                for x, weight in zip(rotated, weights, strict=False)
            ]

        return Prepared(lambda ops: ops.rope(q, k, angles, positions, **options), outputs, expected)

    def _angles(self, size: Size, inputs: Inputs) -> Frequencies | Table:
        rotary_dim, dtype = self.shape.rotary_dim, getattr(torch, self.dtype)
        if self.angles == "frequencies":
            return Frequencies(rotary_dim)
        if self.angles.startswith("cos and sin"):
            width = rotary_dim // 2 if self.angles.endswith("per pair") else rotary_dim
            cos, sin = (inputs.copy(torch.ones(*size, width, dtype=dtype)) for _ in range(2))
            return Table(cos, sin, rotary_dim)
        stored = dtype if self.angles == "cache" else torch.float32
        return _table(inputs, rotary_dim, math.prod(size) + 2 * _FIRST_POSITION, stored)

    def _positions(self, tokens: tuple[int, ...], inputs: Inputs) -> Any:
        if self.positions == "offset":
            return 0
        if self.positions == "cu_seqlens":
            return Positions(cu_seqlens=inputs.copy(torch.tensor([0, *tokens], dtype=torch.int32)))
        ids = torch.arange(math.prod(tokens), dtype=getattr(torch, self.positions)).view(tokens)
        ids += _FIRST_POSITION
        if self.axes:
            stacked = torch.stack([ids + axis for axis in range(max(self.axes) + 1)])
            return Positions(inputs.copy(stacked), axes=self.axes)
        return inputs.copy(ids)


@functools.lru_cache(maxsize=1)
def _table(inputs: Inputs, rotary_dim: int, rows: int, dtype: torch.dtype) -> Table:
    """Calls that share their `inputs` share a table, as a model's layers do."""
    table = Frequencies(rotary_dim).table(rows)
    return Table.packed(inputs.copy(torch.from_numpy(np.hstack([table.cos, table.sin])).to(dtype)))


@dataclass(frozen=True)
class ScoresCall:
    LADDER: ClassVar[tuple[Size, ...]] = (
        *((1, length) for length in (64, 128, 192, 256, 384, 512)),
        *((batch, 512) for batch in (2, 4, 8, 16)),
        (2, 2048),
    )
    CHECKED: ClassVar[tuple[Size, ...]] = ((1, 8), (1, 200))

    shape: DisentangledShape
    dtype: str

    def __str__(self) -> str:
        return f"scores, {self.shape.heads} heads, span {self.shape.span}, {self.dtype}"

    def spell(self, size: Size) -> str:
        return f"{size[0]} x {size[1]:,} tokens"

    def prepare(self, size: Size, inputs: Inputs, out: str | None = None) -> Prepared:
        shape, rows = self.shape, (size[0], self.shape.heads, size[1])
        c2c = inputs.random((*rows, size[1]), self.dtype)
        c2p, p2c = (
            inputs.random((*rows, 2 * shape.span), self.dtype) if is_used else None
            for is_used in (shape.c2p, shape.p2c)
        )
        output = inputs.random(c2c.shape, self.dtype) if out == "apart" else c2c if out else None
        options: dict[str, Any] = {"scale": 0.125, "max_distance": shape.max_distance}
        return Prepared(
            lambda ops: ops.disentangled_scores(c2c, c2p, p2c, out=output, **options),
            [output],
            lambda: [scores_reference.scores(c2c, c2p, p2c, **options)],
        )


Workload = RopeCall | ScoresCall
