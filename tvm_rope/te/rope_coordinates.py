"""The coordinates that RoPE's stages share: token, head, section, member of a pair, pair."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from ..spec.rope import RopeSpec
from .builder import Definition, Expr
from .numbers import compute_type


class Coordinates:
    def __init__(self, spec: RopeSpec, kernel: Definition) -> None:
        self.spec = spec
        self.kernel = kernel
        self.compute = compute_type(spec.dtype)
        self.tokens = kernel.scalar("tokens")
        self.half = spec.rotary_dim // 2
        # The leading axes of every array that has an entry per token.
        self.token_shape = (
            [kernel.scalar("batch"), kernel.scalar("length")] if spec.batched else [self.tokens]
        )

    def token(self, t: Expr) -> list[Expr]:
        """A token's index along `token_shape`."""
        if not self.spec.batched:
            return [t]
        length = self.token_shape[1]
        # Tokens number under 2^31, and a 32-bit division is several times faster.
        sequence = self.kernel.index(tirx.truncdiv(t.astype("uint32"), length.astype("uint32")))
        return [sequence, t - sequence * length]

    def order(self, first: Any, second: Any) -> Sequence[Any]:
        """(member, pair) to the order in which they lie in memory, and back."""
        return (first, second) if self.spec.style == "neox" else (second, first)

    def rotates(self, pair: Expr) -> Expr:
        return pair < self.half if self.spec.rest else True

    def rotary_channel(self, member: Expr, pair: Expr) -> Expr:
        return member * self.half + pair if self.spec.style == "neox" else 2 * pair + member

    def channel(self, section: Expr, member: Expr, pair: Expr) -> Expr:
        """Where a member lies in its head. Pairs past `half` are the unrotated channels."""
        spec, index = self.spec, self.kernel.index
        start = index(spec.section_dim - spec.rotary_dim if spec.nope_first else 0)
        if spec.rest:
            rest_start = index(0 if spec.nope_first else spec.rotary_dim)
            # Written as a shift of the rotated pattern, so that a run of pairs stays a vector.
            if spec.style == "neox":
                rest_start += member * (spec.pairs - 2 * self.half) - self.half
            else:
                rest_start -= spec.rotary_dim
            # A product, because TVM sees no alignment in a choice between two constants.
            start = rest_start + index(pair < self.half) * (start - rest_start)
        return section * spec.section_dim + start + self.rotary_channel(member, pair)

    def exists(self, member: Expr, pair: Expr) -> Expr:
        """An odd number of unrotated channels leaves the last pair without a second member."""
        return tirx.any(member == 0, pair < self.spec.pairs - 1) if self.spec.rest % 2 else True
