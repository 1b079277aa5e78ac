"""Plans `compat.rotary_embedding`. Splitting the heads here spares each call two views."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..spec.plan import ArrayInfo, Options, Plan
from . import rope

LABELS = {"q": "query", "k": "key", "ids": "positions", "cos_sin": "cos_sin_cache"}


def plan(options: Options, arrays: Mapping[str, ArrayInfo], target: str) -> Plan:
    """`options` are `(head_size, is_neox)`."""
    rotation, shapes = unflatten(options, {name: info.shape for name, info in arrays.items()})
    split = dict(arrays)
    for name, shape in shapes.items():
        *outer, last = arrays[name].strides
        split[name] = arrays[name]._replace(shape=shape, strides=(*outer, last * shape[-1], last))
    return replace(rope.plan(rotation, split, target), labels=LABELS)


def unflatten(
    options: Options, shapes: Mapping[str, Sequence[int]]
) -> tuple[Options, dict[str, tuple[int, ...]]]:
    """The options of the same call to `rope`, and new shapes for arrays with flat heads."""
    head_size: Any = options[0]
    is_neox, tokens = options[1], tuple(shapes["ids"])
    if isinstance(head_size, bool) or not isinstance(head_size, Integral) or head_size < 1:
        raise ValueError(f"head_size is {head_size!r}; expected a positive integer")
    if is_neox not in (False, True):
        raise TypeError(f"is_neox is {is_neox!r}; expected True or False")
    if len(tokens) not in (1, 2):
        raise ValueError(f"positions has shape {list(tokens)}; expected [T] or [B, S]")
    if len(shapes["cos_sin"]) != 2:
        raise ValueError(f"cos_sin_cache has shape {list(shapes['cos_sin'])}; expected [rows, R]")
    split: dict[str, Any] = {}
    for name in ("q", "k") if "k" in shapes else ("q",):
        lead, rest = tuple(shapes[name][: len(tokens)]), shapes[name][len(tokens) :]
        if lead == tokens and len(rest) == 1 and rest[0] % head_size == 0:
            split[name] = (*tokens, rest[0] // head_size, int(head_size))
        elif lead != tokens or len(rest) != 2 or rest[1] != head_size:
            raise ValueError(
                f"{LABELS[name]} has shape {list(shapes[name])}; expected the shape of positions, "
                f"{list(tokens)}, then H * {head_size} or H, {head_size}"
            )
    layout, style = "thd" if len(tokens) == 1 else "bshd", "neox" if is_neox else "gptj"
    packed = (("packed", None, "raise"),)
    return (layout, style, False, False, True, packed, None, None, None, None), split
