"""Check a model's value against a JSON Schema in bounded time.

jsonschema takes exponential time on some patterns and recursive schemas, and quadratic time on `uniqueItems`. Here the
keywords for patterns and for unique items are replaced, and a whole check has a limit on its processor time.
"""

import datetime as dt
import functools
import json
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any
from uuid import UUID

import jsonschema
import referencing.exceptions
import referencing.jsonschema
import regex  # type: ignore[import-untyped]
from jsonschema import ValidationError
from pydantic import TypeAdapter
from pydantic_core import SchemaError, SchemaValidator, core_schema

from rlmenv.errors import ConfigError
from rlmenv.places import texts_in
from rlmenv.text import one_line, problem_at

_BASE_SECONDS = 0.5
_SECONDS_A_CHARACTER = 1e-4
_MOST_SECONDS = 30.0
_SECONDS_A_MATCH = 0.5
_FORMATS = {"date": dt.date, "date-time": dt.datetime, "time": dt.time, "duration": dt.timedelta, "uuid": UUID}

_deadline: ContextVar[float] = ContextVar("deadline")

Errors = Iterator[ValidationError]


class JsonSchema:
    """A valid JSON Schema that refers to nothing outside itself."""

    def __init__(self, schema: dict[str, Any], *, checks_formats: bool = False) -> None:
        dialect = {"$schema": str(schema.get("$schema"))}
        kind = jsonschema.validators.validator_for(dialect, default=jsonschema.Draft202012Validator)
        try:
            kind.check_schema(schema)
        except jsonschema.SchemaError as error:
            raise ConfigError(f"That is not a valid JSON Schema: {problem_at(error.path, error.message)}.") from None
        registry: referencing.Registry[Any] = referencing.Registry()  # An empty registry fetches nothing.
        resolver = registry.resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
        for path, reference in texts_in(schema):
            try:
                if path.rpartition("/")[2] == "$ref":
                    resolver.lookup(reference)
            except (referencing.exceptions.Unresolvable, TypeError, ValueError):  # A pointer may lead into a number.
                raise ConfigError(f"The schema refers to {reference!r}, but only its own $defs can be used.") from None
        # On reaching a `$schema`, as through {"$ref": "#"}, jsonschema would go back to its own keywords.
        bare = {key: schema[key] for key in schema if key != "$schema"}
        self._validator = _bounded(kind)(bare, registry=registry, format_checker=_formats() if checks_formats else None)

    def first_problem(self, value: Any, characters: int) -> str | None:
        """Say why `value` does not fit, if it does not. `characters` is the length of its JSON."""
        _deadline.set(time.thread_time() + min(_BASE_SECONDS + _SECONDS_A_CHARACTER * characters, _MOST_SECONDS))
        try:
            error = next(self._validator.iter_errors(value), None)
        except TimeoutError:
            return "it takes too long to check"
        return None if error is None else problem_at(error.absolute_path, error.message)


def require_linear_patterns(schema: dict[str, Any]) -> None:
    """Refuse a stranger's patterns that need `regex`, which may take any amount of memory to compile one."""
    if '"patternProperties":' in json.dumps(schema):
        raise ConfigError("The schema cannot use patternProperties here. Use additionalProperties.")
    for path, pattern in texts_in(schema):
        if path.rpartition("/")[2] == "pattern" and _linear_searcher(pattern) is None:
            raise ConfigError(
                f"The pattern {one_line(pattern)!r} cannot be used here. Write it with no look-around, back-reference "
                "or huge repetition, or leave it out."
            )


@functools.cache
def _formats() -> jsonschema.FormatChecker:
    """Check the formats that SDKs turn into objects. jsonschema's own checks depend on what else is installed."""

    def fits(adapter: TypeAdapter[Any], value: Any) -> bool:
        return not isinstance(value, str) or adapter.validate_json(json.dumps(value), strict=True) is not None

    checker = jsonschema.FormatChecker(())
    for name, kind in _FORMATS.items():
        checker.checks(name, raises=ValueError)(functools.partial(fits, TypeAdapter(kind)))
    return checker


@functools.cache
def _bounded(kind: Any) -> Any:
    keywords = kind.VALIDATORS | {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": functools.partial(_additional_properties, kind.VALIDATORS["additionalProperties"]),
        "uniqueItems": _unique_items,
    }
    timed = {name: functools.partial(_if_in_time, keyword) for name, keyword in keywords.items()}
    return jsonschema.validators.extend(kind, timed)  # type: ignore[no-untyped-call]


def _if_in_time(work: Callable[..., Any], *arguments: Any) -> Any:
    if time.thread_time() > _deadline.get():
        raise TimeoutError
    return work(*arguments)


def _matches(pattern: str, text: str) -> bool:
    return bool(_if_in_time(_searcher(pattern), text.encode(errors="replace").decode()))  # Rust takes no surrogates.


@functools.lru_cache(maxsize=256)
def _searcher(pattern: str) -> Callable[[str], Any]:
    """`regex` has look-arounds and back-references, and can be timed out."""
    return _linear_searcher(pattern) or functools.partial(
        regex.compile(pattern).search, timeout=_SECONDS_A_MATCH, concurrent=True
    )


def _linear_searcher(pattern: str) -> Callable[[str], Any] | None:
    """pydantic's engine takes linear time, but not every pattern."""
    try:
        return SchemaValidator(core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")).isinstance_python
    except SchemaError:
        return None


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{one_line(value)!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: dict[str, Any], value: Any, schema: Any) -> Errors:
    for key in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if _matches(pattern, key):
                yield from validator.descend(value[key], inner, path=key, schema_path=pattern)


def _additional_properties(original: Any, validator: Any, inner: Any, value: Any, schema: Any) -> Errors:
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {key: item for key, item in value.items() if not any(_matches(pattern, key) for pattern in patterns)}
    yield from original(validator, inner, value, {"properties": schema.get("properties", {})})


def _unique_items(validator: Any, is_wanted: bool, value: Any, schema: Any) -> Errors:
    if is_wanted and isinstance(value, list) and len({_identity(item) for item in value}) < len(value):
        yield ValidationError("the list has non-unique elements")


def _identity(value: Any) -> str:
    """Give a text that two values share only if JSON Schema calls them equal."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key!r}:{_identity(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_identity, value)) + "]"
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
