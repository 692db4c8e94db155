"""Typed answers: say what shape is wanted, and check what the model gives."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pydantic
from pydantic_core import to_json

from rlmenv.errors import ConfigError, WrongAnswerTypeError, describe
from rlmenv.rubrics.literals import read_literal, too_complex
from rlmenv.text import one_line, problem_at

# A schema written in the sandbox is checked on the host, so it may use nothing that can run long or reach out.
_PLAIN_KEYWORDS = {"type", "enum", "const", "required", "description", "title", "default"}
_BOUND_KEYWORDS = {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"}
_MAX_UNTRUSTED_CHARACTERS = 20_000
_MAX_LISTED_ERRORS = 50_000


@dataclass(frozen=True)
class Answer:
    """An accepted answer. Rubrics and the command line see `text`. `value` is the parsed form, or the text again."""

    text: str
    value: Any
    is_text: bool = True


class AnswerType:
    """A Python type that pydantic understands, or a JSON Schema given as a dict."""

    def __init__(self, output_type: Any, *, checks_formats: bool = False) -> None:
        self._adapter: pydantic.TypeAdapter[Any] | None = None
        if isinstance(output_type, dict):
            from rlmenv.episode.json_schemas import JsonSchema  # jsonschema is slow to import.

            self.json_schema: dict[str, Any] = output_type
            self._schema = JsonSchema(output_type, checks_formats=checks_formats)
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
        _require_short(schema, "output_type")
        _require_plain(schema)
        return cls(schema)

    @classmethod
    def of_response_format(cls, schema: dict[str, Any]) -> "AnswerType":
        """Make the type of a chat client's schema. SDKs write these, with references, formats and patterns."""
        from rlmenv.episode.json_schemas import require_linear_patterns

        _require_short(schema, "response_format")
        require_linear_patterns(schema)
        return cls(schema, checks_formats=True)  # The SDK will parse each date, and cannot ask for a correction.

    def instruction(self) -> str:
        """Give the sentence that tells a model the type."""
        return f"The answer must be a value that fits this JSON Schema: {json.dumps(self.json_schema)}"

    def parse(self, text: str, as_json: str | None = None) -> Answer:
        """Check a value's JSON form. Text is also read as JSON or as a Python literal."""
        problem = ""
        for candidate in _readings(as_json or json.dumps(text, ensure_ascii=False)):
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
            if not candidate.startswith('"') and (problem := too_complex(candidate)):
                raise ValueError(problem)
            if self._adapter is not None:
                value = self._adapter.validate_json(candidate, strict=True)
                plain = self._adapter.dump_python(value, mode="json", by_alias=True)
            else:
                value = plain = json.loads(candidate, parse_float=_number, parse_constant=_refuse_constant)
                if problem := self._schema.first_problem(value, len(candidate)):
                    raise ValueError(problem)
            if isinstance(plain, str):
                return Answer(plain, value)
            return Answer(_to_text(plain), value, is_text=False)
        except pydantic.ValidationError as error:
            raise WrongAnswerTypeError(_first_problems(error)) from None
        except ValueError as error:
            raise WrongAnswerTypeError(one_line(str(error), 700)) from None
        except Exception as error:  # The answer made a validator raise, as a huge number does in `multipleOf`.
            raise WrongAnswerTypeError(one_line(describe(error), 700)) from error


def _first_problems(error: pydantic.ValidationError) -> str:
    if error.error_count() > _MAX_LISTED_ERRORS:  # pydantic can list only all of them.
        return f"{error.error_count():,} of its parts do not fit"
    return "; ".join(problem_at(item["loc"], item["msg"]) for item in error.errors(include_url=False)[:5])


def _to_text(plain: Any) -> str:
    """Give what `json.dumps` does, in steps between which other threads can run."""
    return "".join(json.JSONEncoder(ensure_ascii=False).iterencode(plain))


def _require_short(schema: dict[str, Any], name: str) -> None:
    if len(json.dumps(schema)) > _MAX_UNTRUSTED_CHARACTERS:
        raise ConfigError(f"{name} may take {_MAX_UNTRUSTED_CHARACTERS:,} characters as a JSON Schema.")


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
        text = re.sub(r"\A```\w*+\n", "", json.loads(as_json).strip()).removesuffix("\n```")
        reading = _to_text(read_literal(text.lstrip(" \t")))
    except (ValueError, TypeError):
        return
    yield reading


def _number(text: str) -> float:
    """JSON Schema makes no difference between 3.0 and 3, so neither does the answer."""
    if math.isinf(number := float(text)):
        raise ValueError(f"{one_line(text)} is too large a number")
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON number")
