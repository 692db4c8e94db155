import contextlib
import json
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel

from rlmenv import ConfigError
from rlmenv.episode.answer_types import AnswerType
from rlmenv.errors import WrongAnswerTypeError
from tests.support.hostile import NAMED_CASES, fails_on_warning, hostile_text
from tests.support.model_server import ModelServer


class Ship(BaseModel):
    name: str
    masts: int


@pytest.mark.parametrize(
    ("output_type", "text", "value"),
    [
        (list[int], "[1, 2]", [1, 2]),
        (list[str], "['a', 'b']", ["a", "b"]),
        (str, "42", "42"),
        (float, "3", 3.0),
        (bool, "True", True),
        (Ship, '```json\n{"name": "Pequod", "masts": 3}\n```', Ship(name="Pequod", masts=3)),
        ({"type": "integer", "minimum": 1}, " 7 ", 7),
    ],
)
def test_text_is_read_as_json_or_python(output_type, text, value):
    assert AnswerType(output_type).parse(text).value == value


@pytest.mark.parametrize(
    ("output_type", "text", "reason"),
    [
        (list[int], '[1, "two"]', "at 1, Input should be a valid integer"),
        (int, "True", "valid integer"),
        (int, "about 3", "valid integer"),
        (Ship, '{"name": "Pequod"}', "at masts, Field required"),
        ({"type": "number"}, "NaN", "NaN is not a JSON number"),
        ({"type": "array", "items": {"type": "string"}}, "[1]", "at 0, 1 is not of type 'string'"),
    ],
)
def test_a_refusal_gives_the_reason(output_type, text, reason):
    with pytest.raises(WrongAnswerTypeError, match=reason):
        AnswerType(output_type).parse(text)


@pytest.mark.parametrize("output_type", [{"type": "whole"}, {"$schema": []}, type("Opaque", (), {})])
def test_an_unusable_type_is_refused(output_type):
    with pytest.raises(ConfigError):
        AnswerType(output_type)


def test_a_schema_from_the_sandbox_cannot_run_patterns_on_the_host():
    with pytest.raises(ConfigError, match="'pattern'"):
        AnswerType.untrusted({"type": "array", "items": {"pattern": "(a+)+$"}})


def test_a_remote_reference_is_refused_and_never_fetched():
    with ModelServer() as server, pytest.raises(ConfigError, match="only its own"):
        AnswerType({"items": {"$ref": f"{server.base_url}/schema.json"}})
    assert server.listings == []


TYPES = [
    *[
        AnswerType(kind)
        for kind in (str, int, float, complex, Decimal, date, Any, set[int], dict[int, str], list[Ship])
    ],
    AnswerType({}),
    AnswerType({"multipleOf": 0.1, "pattern": "^(a|aa)+$", "uniqueItems": True, "items": {"$ref": "#"}}),
    AnswerType({"type": "object", "patternProperties": {"^(?=a)": {"type": "null"}}, "additionalProperties": False}),
]


def accepts_or_refuses(text):
    for answer_type in TYPES:
        for as_json in (None, text):
            with contextlib.suppress(WrongAnswerTypeError):
                assert isinstance(answer_type.parse(text, as_json).text, str)


@fails_on_warning
@given(hostile_text | st.sampled_from(NAMED_CASES))
def test_any_text_is_accepted_or_refused(text):
    accepts_or_refuses(text)


def test_an_answer_that_makes_a_validator_raise_is_refused():
    with pytest.raises(WrongAnswerTypeError, match="ZeroDivisionError"):
        AnswerType(Annotated[int, AfterValidator(lambda number: 1 // number)]).parse("0")


@pytest.mark.parametrize(
    ("schema", "value", "reason"),
    [
        ({"type": "string", "pattern": "^(a|aa)+$"}, "a" * 80 + "!", "does not match"),
        ({"type": "string", "pattern": "^(?=a)(a|aa)+$"}, "a" * 80 + "!", "too long to check"),
        ({"patternProperties": {"^(a|aa)+$": {}}, "additionalProperties": False}, {"a" * 80 + "!": 1}, "not allowed"),
        (
            {
                "$schema": "http://json-schema.org/draft-07/schema#",
                "anyOf": [{"type": "array", "items": {"$ref": "#"}, "minItems": least} for least in (0, 1)],
            },
            json.loads("[" * 60 + "1" + "]" * 60),
            "too long to check",
        ),
    ],
)
def test_a_check_that_would_never_end_refuses_the_answer(schema, value, reason):
    with pytest.raises(WrongAnswerTypeError, match=reason):
        AnswerType(schema).parse("", json.dumps(value))


small_json = st.recursive(
    st.sampled_from([0, 1, 1.0, 1.5, 2**60, 2.0**60, True, False, None, "1", "a", "ab"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "ab", "b"]), inner, max_size=2),
    max_leaves=5,
)
REPLACED_KEYWORDS = {
    "pattern": "^(?!1)a$",
    "uniqueItems": True,
    "properties": {"ab": {"pattern": "b"}},
    "patternProperties": {"^a$": {"type": "integer"}},
    "additionalProperties": {"type": "string"},
}
LIST_OF_THEM = AnswerType({"items": REPLACED_KEYWORDS})


@given(small_json)
def test_a_schema_accepts_what_jsonschema_does(value):
    try:  # In a list, since a text alone would be read again as a literal.
        is_accepted = bool(LIST_OF_THEM.parse("", json.dumps([value])))
    except WrongAnswerTypeError:
        is_accepted = False
    assert is_accepted == jsonschema.Draft202012Validator(REPLACED_KEYWORDS).is_valid(value)


def test_a_refusal_names_only_the_first_faults():
    class Fleet(BaseModel):
        ships: list[Ship]

    ships = [{"name": "Pequod", "masts": 3}] * 1000
    assert AnswerType(Fleet).parse(json.dumps({"ships": ships})).value == Fleet(ships=ships)
    with pytest.raises(WrongAnswerTypeError, match=r"at ships.0.masts, .* ships.4.masts, Field required\. The"):
        AnswerType(Fleet).parse(json.dumps({"ships": [{"name": "Pequod"}] * 1000}))
