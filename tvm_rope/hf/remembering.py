"""Keeps a value that follows from a module's weights alone, for as long as they are unchanged."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from .switching import Patched, is_plain


class Remembering(Patched):
    own_attributes = ("remembered",)
    remembered: tuple[Any, Any, Any] | None

    @classmethod
    def prepare(cls, module: Any) -> dict[str, Any]:
        return {"remembered": None}

    def remember(
        self, compute: Callable[[], Any], source: Tensor, layers: Iterable[Any], kind: type
    ) -> Any:
        """`compute()`, which may read `source` and call `layers`, all expected to be `kind`."""
        if torch.compiler.is_compiling():
            return compute()
        stamp = None if self.training else _stamp(source, layers, kind)
        if stamp is None:
            vars(self)["remembered"] = None
            return compute()
        remembered = self.remembered
        if remembered is None or remembered[0] != stamp:
            # An ordinary tensor has a version for later stamps and is usable in every mode.
            with torch.inference_mode(False), torch.no_grad():
                remembered = (stamp, compute(), source)  # `source` is held so its id stays its own
            vars(self)["remembered"] = remembered
        return remembered[1]

    def train(self, mode: bool = True) -> Any:
        self.remembered = None
        return nn.Module.train(self, mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self.remembered = None
        return nn.Module._apply(self, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return nn.Module.__getstate__(self) | {"remembered": None}


def _stamp(source: Tensor, layers: Iterable[Any], kind: type) -> list[Any] | None:
    """What changes whenever the result could, or None if there is no telling."""
    if torch.is_grad_enabled() or (source.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    tensors = [source]
    for layer in layers:
        if not is_plain(layer, kind):  # an adapter or a hook has state of its own
            return None
        tensors += [tensor for tensor in layer._parameters.values() if tensor is not None]
    if any(type(x) not in (Tensor, nn.Parameter) or x.is_inference() for x in tensors):
        return None
    device = source.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return [autocast, *_optimiser_steps(), *((id(x), x.data_ptr(), x._version) for x in tensors)]


@functools.cache
def _optimiser_steps() -> list[int]:
    """Counts steps, since a fused optimiser changes weights without changing their versions."""
    steps = [0]

    def count(*_: Any) -> None:
        steps[0] += 1

    register_optimizer_step_post_hook(torch.compiler.disable(count))
    return steps
