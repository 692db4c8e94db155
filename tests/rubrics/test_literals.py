import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.rubrics import literals
from rlmenv.rubrics.literals import read_literal, too_complex
from tests.support.hostile import fails_on_warning

pytestmark = fails_on_warning

scalars = st.none() | st.booleans() | st.integers() | st.text("ab,[](){}#'\"\\\né")
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.sets(scalars) | st.dictionaries(scalars, inner),
    max_leaves=12,
)


@given(values)
def test_a_literal_is_read_back_however_it_is_cut(value):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(literals, "_PIECE_CHARACTERS", 1)
        assert read_literal(repr(value)) == value


def test_a_long_python_list_is_read_whole():
    pairs = [(number, number + 1) for number in range(10_000)]
    assert read_literal(repr(pairs)) == pairs


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("['\\d']", ["\\d"]),
        ("(1, 2), (3, 4)", ((1, 2), (3, 4))),
        ("[1,  # It's one [\n 2]", [1, 2]),
        ("'''a'b'''", "a'b"),
    ],
)
def test_python_spellings(text, value):
    assert read_literal(text) == value


@pytest.mark.parametrize(
    "text", ["[x]", "[f'{1}']", "[1if 1else 1]", "{[1]}", "[0x" + "f" * 5000 + "]", "[1,,2]", "[\0]"]
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"literal|node|digits"):
        read_literal(text)


def test_what_would_take_long_to_build_is_refused(monkeypatch):
    assert "nested" in too_complex("[" * 101)
    assert "one hash" in too_complex(json.dumps([n * sys.hash_info.modulus for n in range(1, 50)]))
    assert too_complex(json.dumps([10**30 + n for n in range(50)] + [10**30] * 50)) is None
    assert too_complex(json.dumps(["[" * 200, '"' + "{" * 200])) is None
    monkeypatch.setattr(literals, "MAX_VALUES", 10)
    monkeypatch.setattr(literals, "MAX_COLLECTIONS", 3)
    assert too_complex(json.dumps([0] * 10)) is None
    assert "10 values" in too_complex(json.dumps([0] * 11))
    assert "3 lists" in too_complex("[[], [], {}]")
