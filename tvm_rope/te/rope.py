"""RoPE as one pipeline: position, fetch, angle, load, (norm), rotate, round, store.

The heads of q, k and v form one axis, so that one launch serves them all. Both members of a pair
are loaded before either is stored, which is what makes working in place right.
"""

from collections.abc import Callable, Iterator

from tvm import tirx
from tvm.tirx.script import builder as T

from ..spec.rope import HeadsSpec, RopeSpec
from .builder import Buffer, Definition, Expr, Machine, let, store, when
from .numbers import narrow, widen
from .rope_angles import define_angles
from .rope_coordinates import Coordinates
from .rope_positions import define_positions


def define(
    spec: RopeSpec, machine: Machine, regrouped: bool = False, slot_per_head: bool = False
) -> tirx.PrimFunc:
    """`regrouped` lines each head up in channel order, so that stores can be wider than a run.

    `slot_per_head` is for heads in threads of their own: those of q then skip the slot's division.
    """
    kernel = Definition("rope", machine)
    at = Coordinates(spec, kernel)
    cos, sin = define_angles(at, define_positions(at))
    heads = _Heads(at, slot_per_head)
    loaded = heads.load()
    value = heads.normalise(loaded) if spec.normed else lambda *here: heads.widen(loaded[here])
    rotated = kernel.scratch("rotated", heads.shape, at.compute)

    def rotate(t: Expr, head: Expr, section: Expr, *inner: Expr) -> None:
        member, pair = at.order(*inner)
        own, other = (value(t, head, section, *at.order(m, pair)) for m in (member, 1 - member))

        def angle(part: Buffer, of: Expr) -> Expr:
            return part[(t, section, *at.order(of if spec.angles[0].per_channel else 0, pair))]

        # The adjoint swaps the off-diagonal entries of the 2 x 2 matrix.
        sine_of = 1 - member if spec.adjoint else member
        sine = tirx.Select(sine_of == 0, -angle(sin, sine_of), angle(sin, sine_of))
        result = own * angle(cos, member) + other * sine
        if heads.writes_rest:  # named, or each head would read the angles again inside the choice
            result = tirx.Select(at.rotates(pair), let(result), own)
        with when(heads.is_q_or_k(head)), when(heads.changes(*inner)):
            store(rotated, [t, head, section, *inner], result)

    kernel.stage("rotate", heads.shape, rotate)
    heads.store(loaded, rotated, regrouped)
    return kernel.finish()


class _Heads:
    """The stages that move q, k and v, over (token, head, section, member, pair)."""

    def __init__(self, at: Coordinates, slot_per_head: bool) -> None:
        self.at, self.spec, self.kernel = at, at.spec, at.kernel
        spec = self.spec
        self.shape = [at.tokens, spec.head_count, spec.sections, *at.order(2, spec.pairs)]
        self.slot_shape = self.shape[: 1 + slot_per_head]
        # In place and without a norm, unrotated channels travel to the cache alone.
        self.writes_rest = bool(spec.rest) and (spec.normed or not spec.inplace)
        self.sources = {
            group: self.kernel.array(group.name, group.source, self._array_shape(group))
            for group in spec.heads
        }
        # Computed once per token, not once per access.
        self.token = [
            self.kernel.scratch(f"token{axis}", [at.tokens], self.kernel.machine.index)
            for axis in range(2 * spec.batched)
        ]
        if spec.batched:
            self.kernel.stage("locate", [at.tokens], self._locate)

    def widen(self, stored: Expr, dtype: str | None = None) -> Expr:
        return widen(stored, dtype or self.spec.dtype, self.kernel.machine, self.at.compute)

    def is_q_or_k(self, head: Expr) -> Expr:
        """The heads of v go from the load straight to the cache."""
        spec = self.spec
        return head < spec.head_count - spec.heads[-1].count if spec.slots else True

    def changes(self, *inner: Expr) -> Expr:
        """Whether q and k get a result at this member of a pair."""
        return self.writes_rest or self.at.rotates(self.at.order(*inner)[1])

    def load(self) -> Buffer:
        loaded = self.kernel.scratch("loaded", self.shape, self.spec.dtype)

        def load(t: Expr, head: Expr, section: Expr, *inner: Expr) -> None:
            if self.spec.rest % 2:  # the norm also sums the member that does not exist
                store(loaded, [t, head, section, *inner], tirx.const(0, str(loaded.dtype)))
            for group, own, channel in self._members(head, section, *inner):
                value = self.sources[group][(*self._token(t), own, channel)]
                with when(bool(group.cache) or self.changes(*inner)):
                    store(loaded, [t, head, section, *inner], value)

        self.kernel.stage("load", self.shape, load)
        return loaded

    def normalise(self, loaded: Buffer) -> Callable[..., Expr]:
        """RMS norm over each whole head of q and k."""
        at, spec, kernel = self.at, self.spec, self.kernel
        squares, scale = (
            kernel.scratch(name, self.shape[:2], at.compute) for name in ("squares", "scale")
        )
        arrays = {
            group: kernel.array(f"{group.name}_weight", group.weight, [spec.head_dim])
            for group in spec.heads
            if group.weight
        }
        weight_type = next(group.weight.dtype for group in spec.heads if group.weight)
        weights = kernel.scratch("weights", self.shape[1:], weight_type)
        eps = kernel.scalar("eps", at.compute)

        def norm_sum(t: Expr, head: Expr, *inner: Expr) -> None:
            with T.init():
                store(squares, [t, head], tirx.const(0, at.compute))
            value = self.widen(loaded[(t, head, *inner)])
            store(squares, [t, head], squares[t, head] + value * value)

        def norm_scale(t: Expr, head: Expr) -> None:
            mean = squares[t, head] * tirx.const(1 / spec.head_dim, at.compute)
            store(scale, [t, head], tirx.rsqrt(mean + eps))

        def norm_weight(head: Expr, section: Expr, *inner: Expr) -> None:
            for group, _, channel in self._members(head, section, *inner):
                if group.weight:
                    store(weights, [head, section, *inner], arrays[group][channel])

        kernel.stage("norm_sum", self.shape, norm_sum, "SSRRR")
        kernel.stage("norm_scale", self.shape[:2], norm_scale)
        kernel.stage("norm_weight", self.shape[1:], norm_weight)

        def value(t: Expr, head: Expr, *inner: Expr) -> Expr:
            plain = self.widen(loaded[(t, head, *inner)])
            return plain * scale[t, head] * self.widen(weights[(head, *inner)], weight_type)

        return value

    def store(self, loaded: Buffer, rotated: Buffer, regrouped: bool) -> None:
        at, spec, kernel = self.at, self.spec, self.kernel
        rounded = kernel.scratch("rounded", self.shape, spec.dtype)
        results = {
            group: kernel.array(f"{group.name}_out", group.result, self._array_shape(group))
            for group in spec.heads
            if group.result
        }

        def round_once(*here: Expr) -> None:
            value = narrow(rotated[here], spec.dtype, kernel.machine)
            if self.writes_rest and not spec.normed:  # bit for bit, NaN payloads too
                value = tirx.Select(at.rotates(at.order(*here[3:])[1]), value, loaded[here])
            with when(self.is_q_or_k(here[1])), when(self.changes(*here[3:])):
                store(rounded, here, value)

        kernel.stage("round", self.shape, round_once)
        if regrouped:
            self._store_whole_heads(rounded, results)
            return
        write_cache = self._cache(loaded, rotated, rounded) if spec.slots else None

        def write(t: Expr, head: Expr, section: Expr, *inner: Expr) -> None:
            here = (t, head, section, *inner)
            for group, own, channel in self._members(head, section, *inner):
                if group.result:
                    with when(self.changes(*inner)):
                        store(results[group], [*self._token(t), own, channel], rounded[here])
                if write_cache and group.cache:
                    write_cache(group, own, channel, here)

        kernel.stage("store", self.shape, write)

    def _store_whole_heads(self, rounded: Buffer, results: dict[HeadsSpec, Buffer]) -> None:
        at, spec, kernel = self.at, self.spec, self.kernel
        shape = [at.tokens, spec.head_count, spec.head_dim]
        lined_up = kernel.scratch("lined_up", shape, spec.dtype)

        def line_up(t: Expr, head: Expr, section: Expr, *inner: Expr) -> None:
            T.writes(lined_up[t, head, 0 : spec.head_dim])
            channel = at.channel(section, *at.order(*inner))
            store(lined_up, [t, head, channel], rounded[(t, head, section, *inner)])

        def write(t: Expr, head: Expr, channel: Expr) -> None:
            for group, own in self._groups(head):
                store(results[group], [*at.token(t), own, channel], lined_up[t, head, channel])

        kernel.stage("store", self.shape, line_up)
        kernel.stage("write", shape, write)

    def _cache(self, loaded: Buffer, rotated: Buffer, rounded: Buffer) -> Callable[..., None]:
        """Declares the slot and encode stages, and returns the write into the KV cache."""
        at, spec, kernel = self.at, self.spec, self.kernel
        assert spec.slots
        slots = kernel.array("slots", spec.slots, at.token_shape)
        pages, page_size = kernel.scalar("pages"), kernel.scalar("page_size")
        page, entry = (
            kernel.scratch(name, self.slot_shape, kernel.machine.index)
            for name in ("page", "entry")
        )
        caches = {
            group: kernel.array(
                f"{group.name}_cache", group.cache, [pages, page_size, group.count, spec.head_dim]
            )
            for group in spec.heads
            if group.cache
        }
        uncached = sum(group.count for group in spec.heads if not group.cache)

        def find_slot(t: Expr, *head: Expr) -> None:
            slot = slots[tuple(at.token(t))].astype("int64")
            with when(head[0] >= uncached if head else True):
                inside = tirx.all(slot >= 0, slot < (pages * page_size).astype("int64"))
                short, size = slot.astype("uint32"), page_size.astype("uint32")
                number = let(tirx.truncdiv(short, size))
                store(page, [t, *head], tirx.Select(inside, kernel.index(number), kernel.index(-1)))
                store(entry, [t, *head], kernel.index(short - number * size))

        kernel.stage("slot", self.slot_shape, find_slot)
        encoded = self._encode(loaded, rotated, rounded)

        def write(group: HeadsSpec, own: Expr, channel: Expr, here: tuple[Expr, ...]) -> None:
            slot = here[: len(self.slot_shape)]
            with when(page[slot] >= 0):
                store(caches[group], [page[slot], entry[slot], own, channel], encoded[here])

        return write

    def _encode(self, loaded: Buffer, rotated: Buffer, rounded: Buffer) -> Buffer:
        """k and v as the cache holds them."""
        spec, kernel, compute = self.spec, self.kernel, self.at.compute
        dtype = next(group.cache.dtype for group in spec.heads if group.cache)
        encoded, quantised = kernel.scratch("encoded", self.shape, dtype), dtype != spec.dtype
        scales = {
            group: kernel.array(f"{group.name}_scale", group.cache_scale, [1])[0].astype(compute)
            if group.cache_scale
            else kernel.scalar(f"{group.name}_scale", compute)
            for group in spec.heads
            if group.cache and quantised
        }

        def encode(*here: Expr) -> None:
            for group, _ in self._groups(here[1]):
                if not group.cache:
                    continue
                value = self.widen(loaded[here]) if quantised else loaded[here]
                if group.result:
                    new = rotated[here] if quantised else rounded[here]
                    changes = self.changes(*here[3:])
                    value = new if changes is True else tirx.Select(changes, new, value)
                if quantised:
                    value = value * (tirx.const(1, compute) / scales[group])
                    value = narrow(value, dtype, kernel.machine)
                store(encoded, here, value)

        kernel.stage("encode", self.shape, encode)
        return encoded

    def _array_shape(self, group: HeadsSpec) -> list[Expr]:
        return [*self.at.token_shape, group.count, self.spec.head_dim]

    def _locate(self, t: Expr) -> None:
        for buffer, index in zip(self.token, self.at.token(t), strict=True):
            store(buffer, [t], index)

    def _token(self, t: Expr) -> list[Expr]:
        return [buffer[t] for buffer in self.token] or [t]

    def _groups(self, head: Expr) -> Iterator[tuple[HeadsSpec, Expr]]:
        """Each of q, k and v with the head's index in it, inside the branch that owns `head`."""

        def branches(groups: tuple[HeadsSpec, ...], first: int) -> Iterator[tuple[HeadsSpec, Expr]]:
            if len(groups) == 1:
                yield groups[0], head - first
                return
            end = first + groups[0].count
            with T.If(head < end):
                with T.Then():
                    yield groups[0], head - first
                with T.Else():
                    yield from branches(groups[1:], end)

        return branches(self.spec.heads, 0)

    def _members(
        self, head: Expr, section: Expr, *inner: Expr
    ) -> Iterator[tuple[HeadsSpec, Expr, Expr]]:
        member, pair = self.at.order(*inner)
        with when(self.at.exists(member, pair)):
            for group, own in self._groups(head):
                yield group, own, self.at.channel(section, member, pair)
