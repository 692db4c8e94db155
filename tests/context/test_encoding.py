"""Tagged JSON loses nothing, and keeps the spellings of the first release."""

import json
import math

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import InputError
from rlmenv.context import TRACE_JSON, WIRE_JSON, same_text, text_pieces

VALUE = {"a": [1, 2.5, None, True, ("x",)], 3: {"$tuple": [1]}, "n": [math.inf, {"\0set": 1}]}
TAGS = st.sampled_from(["$tuple", "$pairs", "\0tuple", "\0dict", "\0float"])
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | TAGS
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner) | st.dictionaries(SCALARS, inner, max_size=2),
    max_leaves=8,
)


def test_a_trace_is_spelt_as_released():
    assert json.dumps(TRACE_JSON.tag(VALUE)) == (
        r'{"$pairs": [["a", [1, 2.5, null, true, {"$tuple": ["x"]}]], [3, {"$pairs": [["$tuple", [1]]]}], '
        r'["n", [Infinity, {"\u0000set": 1}]]]}'
    )


def test_the_wire_is_spelt_as_released():
    assert json.dumps(WIRE_JSON.tag(VALUE)) == (
        r'{"\u0000dict": [["a", [1, 2.5, null, true, {"\u0000tuple": ["x"]}]], [3, {"$tuple": [1]}], '
        r'["n", [{"\u0000float": "inf"}, {"\u0000dict": [["\u0000set", 1]]}]]]}'
    )


@given(VALUES.filter(lambda value: "nan" not in repr(value)))
def test_a_stored_value_comes_back_exactly(value):
    assert repr(TRACE_JSON.loads(json.dumps(TRACE_JSON.tag(value)))) == repr(value)


@given(VALUES)
def test_a_sent_value_comes_back_exactly_from_strict_json(value):
    assert repr(WIRE_JSON.loads(json.dumps(WIRE_JSON.tag(value), allow_nan=False))) == repr(value)


def test_sets_and_arrays_can_be_sent():
    sent = json.dumps(WIRE_JSON.tag([{1}, frozenset("a"), numpy.arange(2), numpy.float32(0.1)]))
    assert repr(WIRE_JSON.loads(sent)) == repr([{1}, frozenset("a"), [0, 1], 0.1])


@pytest.mark.parametrize("codec", [TRACE_JSON, WIRE_JSON])
def test_a_value_with_no_json_form_is_refused(codec):
    endless = []
    endless.append(endless)
    with pytest.raises(InputError, match="contains itself"):
        codec.tag(endless)
    with pytest.raises(InputError, match="type object"):
        codec.tag({"key": object()})


@pytest.mark.parametrize("text", ["{", "[" * 100_000, r'{"\u0000tuple": 1}', r'{"\u0000dict": [[[], 1]]}', b"\xff"])
def test_bad_json_is_always_a_value_error(text):
    with pytest.raises(ValueError):
        WIRE_JSON.loads(text)


def test_long_text_is_encoded_and_compared_in_pieces():
    text = "é\ud800\U0001f600" * 400_000
    pieces = list(text_pieces(text))
    assert len(pieces) > 1 and b"".join(pieces).decode("utf-8", "surrogatepass") == text
    assert same_text(text, text[:1] + text[1:])
    assert not same_text(text, text[:-1] + "x") and not same_text(text, text[:-1])
