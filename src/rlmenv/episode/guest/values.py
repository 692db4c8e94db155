"""This module converts values to JSON and types to JSON Schemas, the only forms that can leave the sandbox.

pydantic could do both, but every worker would pay for importing it.
"""

import types
import typing
from collections.abc import ItemsView, KeysView, Mapping, ValuesView
from typing import Any

from rlmenv.episode.guest.arrays import is_array, without_arrays

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def to_json(value: Any) -> Any:
    """Convert `value` to lists, dicts and scalars. It may hold sets, dataclasses, dates, arrays or pydantic values."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(to_json(key)): to_json(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(to_json, value), key=lambda item: (0, item) if type(item) in (int, float) else (1, str(item)))
    if isinstance(value, list | tuple | range | KeysView | ValuesView | ItemsView):
        return [to_json(item) for item in value]
    if hasattr(value, "__dataclass_fields__"):
        return {name: to_json(getattr(value, name)) for name in value.__dataclass_fields__}
    if is_array(value):
        # A series leaves as its values alone, so that it fits a list type.
        is_series = hasattr(type(value), "iloc") and value.ndim == 1
        if (plain := value.tolist() if is_series else without_arrays(value)) is not value:
            return to_json(plain)
    for method in ("model_dump", "tolist", "isoformat"):
        if hasattr(value, method):
            return to_json(getattr(value, method)())
    raise TypeError(f"A {type(value).__name__} cannot leave the REPL. Use text, numbers, lists and dicts.")


def to_schema(annotation: Any) -> dict[str, Any]:
    """Return the JSON Schema of a simple type. A dict is a schema already."""
    if isinstance(annotation, dict):
        return annotation
    if annotation is Any:
        return {}
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if isinstance(kind, type) and kind in _SCALARS:
        return {"type": _SCALARS[kind]}
    if kind is list:
        return {"type": "array", "items": to_schema(arguments[0] if arguments else Any)}
    if kind is dict:
        return {"type": "object", "additionalProperties": to_schema(arguments[1] if arguments else Any)}
    if kind is typing.Literal:
        return {"enum": list(arguments)}
    if kind in (typing.Union, types.UnionType):
        return {"anyOf": [to_schema(argument) for argument in arguments]}
    if typing.is_typeddict(kind):
        properties = {name: to_schema(field) for name, field in typing.get_type_hints(kind).items()}
        return {"type": "object", "properties": properties, "required": sorted(kind.__required_keys__)}
    raise TypeError(
        f"output_type cannot be {annotation!r}. Use str, int, float, bool, list[...], dict[str, ...], Literal, "
        "a union, a TypedDict or a JSON Schema."
    )
