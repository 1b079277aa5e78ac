"""Lets the native entry recognise a call, which takes Python several times as long."""

from array import array
from collections.abc import Mapping, Sequence

import numpy as np

from ..spec.entry import GUARD_ARRAY_WORDS, GUARD_MAX_RANK, GUARD_PAIR_WORDS
from ..spec.plan import ArrayInfo
from .arrays import MAX_ALIGNMENT, dlpack_words
from .overlap import Overlaps


class Guard:
    """The words that `spec.entry` describes, for calls like one that has been checked."""

    def __init__(
        self, infos: Mapping[str, ArrayInfo], addresses: Sequence[int], overlaps: Overlaps
    ) -> None:
        self._pairs = overlaps.pairs
        self.words = array("q", [len(infos), len(self._pairs)])
        for info, address in zip(infos.values(), addresses, strict=True):
            words = [*dlpack_words(info), address % MAX_ALIGNMENT]
            words += [word for axis in zip(info.shape, info.strides, strict=True) for word in axis]
            self.words.extend(words + [0] * (GUARD_ARRAY_WORDS - len(words)))
        self._first_pair = len(self.words)
        for i, j, low, high, _ in self._pairs:
            self.words.extend((i, j, low, high, low))

    def allow(self, addresses: Sequence[int]) -> None:
        """Accepts arrays that interleave like these, which were found not to overlap."""
        for number, (i, j, *_) in enumerate(self._pairs, 1):
            self.words[self._first_pair + number * GUARD_PAIR_WORDS - 1] = (
                addresses[j] - addresses[i]
            )


def can_guard(values: object, info: ArrayInfo) -> bool:
    """Whether DLPack takes this array as it is, and says all that matters about it."""
    if isinstance(values, np.ndarray) and (not info.writable or values.dtype.kind == "V"):
        return False
    # DLPack does not show that a tensor is lazily negated, as conj().imag is. Its strides are even.
    odd_stride = not info.shape or any(stride % 2 for stride in info.strides)
    return len(info.shape) <= GUARD_MAX_RANK and (odd_stride or "float" not in info.dtype)
