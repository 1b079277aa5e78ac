"""`RMSNorm` and `KVCache`: stages that run in the same launch as the rotation."""

from .positions import is_array
from .scaling import positive_number
from .spec.plan import Array, Arrays


class RMSNorm:
    """Before rotating, each head becomes `x / sqrt(mean(x^2) + eps) * weight`.

    The weights have shape `[D]`. `k_weight` may be None if k is.
    """

    __slots__ = ("_arrays", "_options")

    def __init__(self, q_weight: Array, k_weight: Array | None, eps: float) -> None:
        self._arrays: Arrays = {"q_weight": q_weight}
        if k_weight is not None:
            self._arrays["k_weight"] = k_weight
        usual = type(eps) is float and 0 <= eps < 1
        self._options = eps if usual else 0.0 if eps == 0 else positive_number("eps", eps)


class KVCache:
    """Stores the rotated k, and `v`, at `slots`; slot -1 marks padding.

    The caches are `[slots, H, D]` or `[pages, page_size, H, D]`, with any strides. A float8 cache
    holds each value divided by its scale: a number, or a float32 array of one element.
    """

    __slots__ = ("_arrays", "_options")

    def __init__(
        self,
        k_cache: Array,
        v_cache: Array,
        v: Array,
        slots: Array,
        k_scale: float | Array | None = None,
        v_scale: float | Array | None = None,
    ) -> None:
        self._arrays: Arrays = {"k_cache": k_cache, "v_cache": v_cache, "v": v, "slots": slots}
        self._options = (
            None if k_scale is None else self._add_scale("k_scale", k_scale),
            None if v_scale is None else self._add_scale("v_scale", v_scale),
        )

    def _add_scale(self, name: str, scale: float | Array) -> float | None:
        if is_array(scale):
            self._arrays[name] = scale
            return None
        return positive_number(name, scale)
