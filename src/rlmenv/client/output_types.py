"""A Python `output_type` as the JSON Schema that a server checks answers against."""

from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema

from rlmenv.episode.schema import AnswerType
from rlmenv.errors import ConfigError


class _ExactSchema(GenerateJsonSchema):
    def field_is_required(self, field: Any, total: bool) -> bool:
        return super().field_is_required(field, total) or bool(field["schema"]["type"] == "default")

    def dict_schema(self, schema: Any) -> dict[str, Any]:
        if schema.get("keys_schema", {}).get("type", "any") not in ("any", "str"):
            raise TypeError("A JSON Schema neither checks nor converts keys that are not text.")
        return super().dict_schema(schema)


def schema_of(output_type: Any) -> dict[str, Any]:
    """The schema, with its definitions written in place, since a server follows no references.

    A schema neither fills in defaults nor drops stray keys, as the type would. So it asks for exactly the type's
    fields: otherwise a right answer could be accepted, and then scored as wrong. For the same reason, a type whose
    values need converting is refused here, also for a server that would take its schema.
    """
    try:
        schema = pydantic.TypeAdapter(output_type).json_schema(schema_generator=_ExactSchema)
        definitions = schema.pop("$defs", {})
        return AnswerType.untrusted(_inlined(schema, definitions)).json_schema
    except (ConfigError, pydantic.PydanticUserError, NameError, TypeError, RecursionError) as error:
        raise ConfigError(
            f"A server cannot check output_type {output_type!r}. Build it from str, int, float, bool, Literal, enums, "
            "list[...], dict[str, ...] and models that do not contain themselves: a list for a set or a tuple, and "
            "str for a date or a key."
        ) from error


def _inlined(part: Any, definitions: dict[str, Any]) -> Any:
    if isinstance(part, list):
        return [_inlined(item, definitions) for item in part]
    if not isinstance(part, dict):
        return part
    if isinstance(reference := part.get("$ref"), str):
        beside = {key: value for key, value in part.items() if key != "$ref"}
        return _inlined(definitions[reference.rpartition("/")[2]] | beside, definitions)
    if part.get("type") == "object" and "properties" in part:
        part = part | {"additionalProperties": part.get("additionalProperties", False)}
    return {key: _inlined(value, definitions) for key, value in part.items()}
