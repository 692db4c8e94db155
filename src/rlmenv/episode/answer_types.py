"""Typed answers: say what shape is wanted, and check what the model gives."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic_core import to_json

from rlmenv.episode.guest.values import texts_in
from rlmenv.errors import ConfigError, WrongAnswerTypeError
from rlmenv.text import one_line

# A schema written in the sandbox is checked on the host, so it may use nothing that can run long or reach out.
_PLAIN_KEYWORDS = {"type", "enum", "const", "required", "description", "title", "default"}
_BOUND_KEYWORDS = {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"}
_MAX_UNTRUSTED_CHARACTERS = 20_000
_MAX_LITERAL_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class Answer:
    """An accepted answer. Rubrics and the command line see `text`. `value` is the parsed form, or the text again."""

    text: str
    value: Any
    is_text: bool = True


class AnswerType:
    """A Python type that pydantic understands, or a JSON Schema given as a dict."""

    def __init__(self, output_type: Any) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(output_type, dict):
            self.json_schema: dict[str, Any] = output_type
            self._validator = _validator_for(output_type)
            return
        try:
            self._adapter = pydantic.TypeAdapter(output_type)
            self.json_schema = self._adapter.json_schema()
        except (pydantic.PydanticUserError, NameError, TypeError) as error:
            raise ConfigError(
                f"output_type {output_type!r} has no JSON form. Use a type such as list[int], a pydantic model, "
                "or a JSON Schema."
            ) from error

    @classmethod
    def untrusted(cls, schema: dict[str, Any]) -> "AnswerType":
        """Make the type of a schema that came from the sandbox or from a client."""
        if len(json.dumps(schema)) > _MAX_UNTRUSTED_CHARACTERS:
            raise ConfigError(f"output_type may take {_MAX_UNTRUSTED_CHARACTERS:,} characters as a JSON Schema.")
        _require_plain(schema)
        return cls(schema)

    def instruction(self) -> str:
        """Give the sentence that tells a model the type."""
        return f"The answer must be a value that fits this JSON Schema: {json.dumps(self.json_schema)}"

    def parse(self, text: str, as_json: str | None = None) -> Answer:
        """Check a value's JSON form. Text is also read as JSON or as a Python literal."""
        problem = ""
        for candidate in _readings(as_json or json.dumps(text)):
            try:
                return self._validate(candidate)
            except WrongAnswerTypeError as error:
                problem = str(error)
        raise WrongAnswerTypeError(f"The answer was refused: {problem}. {self.instruction()}")

    def as_expected(self, expected: Any) -> Any:
        """Put `expected` in the JSON form that a right answer takes, if it has one, so that `3` meets `3.0`."""
        try:
            answer = self.parse("", to_json(expected).decode())
        except ValueError:
            return expected
        return answer.text if answer.is_text else json.loads(answer.text)

    def _validate(self, candidate: str) -> Answer:
        try:
            if self._adapter is not None:
                value = self._adapter.validate_json(candidate, strict=True)
                plain = self._adapter.dump_python(value, mode="json", by_alias=True)
            else:
                value = plain = json.loads(candidate, parse_float=_number, parse_constant=_refuse_constant)
                self._check_schema(value)
        except pydantic.ValidationError as error:
            problems = [_problem(item["loc"], item["msg"]) for item in error.errors()[:5]]
            raise WrongAnswerTypeError("; ".join(problems)) from None
        except (ValueError, RecursionError) as error:
            raise WrongAnswerTypeError(str(error)) from None
        if isinstance(plain, str):
            return Answer(plain, value)
        return Answer(json.dumps(plain, ensure_ascii=False), value, is_text=False)

    def _check_schema(self, value: Any) -> None:
        error = next(self._validator.iter_errors(value), None)
        if error is not None:
            raise WrongAnswerTypeError(_problem(error.absolute_path, error.message))


def _validator_for(schema: dict[str, Any]) -> Any:
    import jsonschema
    import referencing.exceptions
    import referencing.jsonschema

    dialect = {"$schema": str(schema.get("$schema"))}
    kind = jsonschema.validators.validator_for(dialect, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"That is not a valid JSON Schema: {_problem(error.absolute_path, error.message)}.") from None
    registry: referencing.Registry[Any] = referencing.Registry()  # An empty registry fetches nothing.
    resolver = registry.resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
    for path, reference in texts_in(schema):
        try:
            if path.rpartition("/")[2] == "$ref":
                resolver.lookup(reference)
        except referencing.exceptions.Unresolvable:
            raise ConfigError(f"The schema refers to {reference!r}, but only its own $defs can be used.") from None
    return kind(schema, registry=registry)


def _require_plain(schema: Any) -> None:
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        if keyword == "properties" and isinstance(value, dict):
            inner = list(value.values())
        elif keyword in ("items", "additionalProperties", "anyOf"):
            inner = value if isinstance(value, list) else [value]
        elif keyword in _PLAIN_KEYWORDS | _BOUND_KEYWORDS:
            inner = []
        else:
            raise ConfigError(
                f"output_type cannot use the JSON Schema keyword {keyword!r} when it comes from a cell or a client. "
                "Leave it out, and check the answer afterwards."
            )
        for part in inner:
            _require_plain(part)


def _readings(as_json: str) -> Iterator[str]:
    yield as_json
    if not as_json.startswith('"'):
        return
    try:
        text = re.sub(r"\A```\w*\n|\n```\Z", "", json.loads(as_json).strip())
    except ValueError:
        return
    for read in (json.loads, ast.literal_eval) if len(text) <= _MAX_LITERAL_CHARACTERS else (json.loads,):
        try:
            reading = json.dumps(read(text))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        yield reading
        return


def _number(text: str) -> float:
    """JSON Schema makes no difference between 3.0 and 3, so neither does the answer."""
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")


def _problem(path: Any, message: str) -> str:
    place = ".".join(map(str, path))
    return (f"at {place}, " if place else "") + one_line(message, 300)
