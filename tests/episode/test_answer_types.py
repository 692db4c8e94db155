import pytest
from pydantic import BaseModel

from rlmenv import ConfigError
from rlmenv.episode.answer_types import AnswerType
from rlmenv.errors import WrongAnswerTypeError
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
