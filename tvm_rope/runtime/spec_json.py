"""A spec as JSON, which is how logs and bundles name a kernel.

Fields at their defaults are left out, so a release that adds a field keeps the old names valid.
"""

import dataclasses
import json
import pkgutil
import typing
from importlib import import_module
from types import NoneType, UnionType
from typing import Any

from .. import spec as specs
from ..spec import Spec


def encode(spec: Spec) -> dict[str, Any]:
    return {"operator": spec.operator, **_plain(spec)}


def spell(value: Any) -> str:
    """One line of JSON that is the same for equal values."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def decode(encoded: dict[str, Any]) -> Spec:
    for module in pkgutil.iter_modules(specs.__path__):
        import_module(f"{specs.__name__}.{module.name}")
    kinds = {kind.operator: kind for kind in Spec.__subclasses__()}
    fields = dict(encoded)
    spec: Spec = _typed(kinds[fields.pop("operator")], fields)
    return spec


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        return {field.name: _plain(it) for field, it in fields if it != field.default}
    return [_plain(it) for it in value] if isinstance(value, tuple) else value


def _typed(kind: Any, value: Any) -> Any:
    options = typing.get_args(kind)
    if isinstance(kind, UnionType):
        return _typed(NoneType if value is None and NoneType in options else options[0], value)
    if typing.get_origin(kind) is tuple:
        kinds = options[:1] * len(value) if options[-1] is ... else options
        return tuple(_typed(*pair) for pair in zip(kinds, value, strict=True))
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        return kind(**{name: _typed(hints[name], it) for name, it in value.items()})
    if type(value) is not kind:
        raise TypeError(value)
    return value
