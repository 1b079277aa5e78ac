"""`build` and `load`, and the operators that they return."""

from collections.abc import Mapping, Sequence
from typing import Any

from .angles import Angles, Table
from .frequencies import Frequencies
from .fused import KVCache, RMSNorm
from .plans import one_of, rope_call
from .positions import Grid, Positions
from .runtime.bundle import Bundle
from .runtime.executor import Executor
from .runtime.launcher import TARGETS, launcher_for
from .runtime.logs import Folder
from .runtime.origins import new_executor
from .runtime.tuned import Schedule, TunedKernels
from .spec.plan import Array, Arrays

AngleSource = Frequencies | Table | Angles
# These keys of a TVM target describe the device, which is asked directly.
_DESCRIPTIVE_KEYS = {"tag", "keys", "host", "mtriple", "num-cores", "thread_warp_size"}
_DESCRIPTIVE_KEYS |= {"max_num_threads", "max_threads_per_block", "max_shared_memory_per_block"}
_DESCRIPTIVE_KEYS |= {"registers_per_block", "l2_cache_size_bytes"}


class Ops:
    """The operators for one target. Each kernel is compiled, or read from disk, on first use."""

    def __init__(self, executor: Executor, used: Sequence[Schedule] = ()) -> None:
        self._executor, self._used = executor, used

    @property
    def target(self) -> str | None:
        return self._executor.target

    def schedules(self) -> list[Schedule]:
        """For each kernel used so far, its knobs and where they came from."""
        return list(self._used)

    def rope(
        self,
        q: Array,
        k: Array | None,
        angles: AngleSource | tuple[AngleSource, AngleSource],
        positions: int | Array | Positions | Grid = 0,
        *,
        layout: str = "thd",
        style: str = "neox",
        nope_first: bool = False,
        adjoint: bool = False,
        inplace: bool = False,
        out: tuple[Array, Array | None] | None = None,
        norm: RMSNorm | None = None,
        kv_cache: KVCache | None = None,
    ) -> tuple[Array, Array]:
        """Rotates `q` and `k` in one launch, and returns the pair. `k` may be None.

        Args:
            angles: where the rotations come from; a pair `(for_rows, for_columns)` with a `Grid`.
            positions: an offset to each token's index in its sequence, an int32 or int64 array
                with each token's position, `Positions` or a `Grid`.
            layout: "thd", "bshd", "bhsd" or "sbhd": tokens, batch, sequence, heads and channels.
            style: "neox" pairs channel j with j + R/2; "gptj" pairs 2j with 2j + 1.
            nope_first: rotate the last R channels of each head instead of the first R.
            adjoint: apply the transpose, which is the backward pass.
            inplace: overwrite `q` and `k`.
            out: arrays that receive the results.
            norm: normalise each head first.
            kv_cache: also store the rotated `k`, and v, in a cache.
        """
        options, arrays, offset = rope_call.flatten(
            q,
            k,
            angles,
            positions,
            layout,
            style,
            nope_first,
            adjoint,
            inplace,
            out,
            norm,
            kv_cache,
        )
        return self._executor.call("rope", options, arrays, offset)

    def disentangled_scores(
        self,
        c2c: Array,
        c2p: Array | None,
        p2c: Array | None,
        *,
        scale: float,
        max_distance: int | None,
        int8_scales: Sequence[float | None] | None = None,
        out: Array | None = None,
    ) -> Array:
        """`scale * (c2c[i, j] + c2p[i, slot(i - j)] + p2c[j, slot(i - j)])` in one launch.

        Args:
            c2c: `[..., S, S]`. `c2p` and `p2c` are `[..., S, 2 * span]`, or None.
            max_distance: None for clamped distances (DeBERTa v1), else where log buckets end.
            int8_scales: for int8 arrays, what one unit is worth in (c2c, c2p, p2c, out).
            out: the array that receives the result; it may be `c2c`.
        """
        arrays = {"c2c": c2c, **_present(c2p=c2p, p2c=p2c, out=out)}
        units = tuple(int8_scales) if isinstance(int8_scales, list) else int8_scales
        return self._executor.call("scores", (scale, max_distance, units), arrays)[0]

    def disentangled_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        pos_key: Array | None,
        pos_query: Array | None,
        *,
        scale: float,
        max_distance: int | None,
        mask: Array | None = None,
        dropout: float = 0.0,
    ) -> Array:
        """DeBERTa's attention, without ever storing an S x S matrix.

        With gradients or dropout it composes `disentangled_scores` with PyTorch's operators.

        Args:
            q: `[B, H, S, D]`, like `k` and `v`.
            pos_key: `[H, 2 * span, D]` like `pos_query`; either may be None.
            max_distance: None for clamped distances (DeBERTa v1), else where log buckets end.
            mask: `[B, S]`, zero at padding.
        """
        arrays = {
            "q": q,
            "k": k,
            "v": v,
            **_present(pos_key=pos_key, pos_query=pos_query, mask=mask),
        }
        options = (scale, max_distance, dropout)
        call = self._executor.through_torch if dropout else self._executor.call
        return call("attention", options, arrays, 0)[0]

    def array(self, values: Array) -> Array:
        """A copy of `values` that stays on the vulkan target's device between calls."""
        if self.target != "vulkan":
            raise ValueError(
                f"array() is for the vulkan target; {self.target} uses arrays in place"
            )
        device: Any = launcher_for(self.target)
        return device.array(values)


def _present(**arrays: Array | None) -> Arrays:
    return {name: array for name, array in arrays.items() if array is not None}


def build(target: str | Mapping[str, Any], *, log_dir: Folder | None = None) -> Ops:
    """The operators for "cuda", "rocm", "vulkan" or "llvm", or for a TVM target dict.

    Kernels follow the tuning logs in `log_dir` (by default `TVM_ROPE_LOGS`, else the user's data
    folder), then the shipped logs, else the hand schedules.
    Raises RuntimeError, saying what to install, if the target cannot run on this machine.
    """
    kind, arch = parse_target(target)
    launcher = launcher_for(kind)
    if kind == "llvm":
        launcher.arch((launcher.device_types[0], 0), arch)
    kernels = TunedKernels(log_dir)
    return Ops(new_executor(kind, arch, kernels), kernels.used)


def load(path: Folder) -> Ops:
    """The operators in a bundle that `export` wrote. They never compile.

    Raises RuntimeError, saying what to export, if the bundle is for other hardware.
    """
    bundle = Bundle(path).runnable()
    return Ops(new_executor(bundle.target, bundle.arch, bundle), bundle.used)


def parse_target(target: str | Mapping[str, Any]) -> tuple[str, str | None]:
    """The kind of target, and any architecture that it names."""
    if not isinstance(target, str | Mapping):
        raise TypeError(
            f"target is a {type(target).__name__}; expected a name or a TVM target dict"
        )
    fields = {"kind": target} if isinstance(target, str) else dict(target)
    kind = fields.pop("kind", None)
    if kind not in TARGETS:
        raise ValueError(f"target is {target!r}; expected {one_of(map(repr, TARGETS))}")
    arch_key = "arch" if kind == "cuda" else "mcpu"
    arch = fields.pop(arch_key, None)
    if unknown := sorted(fields.keys() - _DESCRIPTIVE_KEYS):
        raise ValueError(f"target has {unknown}; only 'kind' and {arch_key!r} choose the code")
    return kind, arch


by_device: Ops = Ops(new_executor(None, None))
