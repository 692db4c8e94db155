import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.episode.guest.markers import find_markers

plain = st.text(st.characters(exclude_characters="()\"'F"), max_size=12)
balanced = st.recursive(plain, lambda inner: st.builds("{}({}){}".format, inner, inner, inner), max_leaves=6)


def values(text):
    return [marker.value for marker in find_markers(text)]


@given(balanced, balanced, balanced)
def test_a_balanced_value_is_read_back_whatever_surrounds_it(before, value, after):
    assert values(f"{before}\nFINAL({value})\n{after}") == [value]


@given(st.text("ab )", max_size=12) | st.text("ab (", max_size=12))
def test_a_value_with_stray_brackets_is_read_back_from_a_line_of_its_own(value):
    assert values(f"FINAL({value})\nchecked (twice)") == [value]


@given(st.text())
def test_a_quoted_value_is_read_back(value):
    assert values(f"FINAL({value!r}) (sure)") == [repr(value)]


@given(st.lists(st.sampled_from(["FINAL(", "FINAL_VAR(", "(", ")", "\n", '"', "x"])).map("".join))
def test_markers_are_in_order_and_match_their_spans(text):
    position = 0
    for marker in find_markers(text):
        assert marker.start >= position
        assert text[marker.start : marker.end] == f"FINAL{'_VAR' * marker.names_variable}({marker.value})"
        position = marker.end


@pytest.mark.parametrize(
    ("text", "expected"),
    [("SEMIFINAL(1)", []), ("final(1)", []), ("FINAL(1) FINAL(2)", ["1", "2"]), ("FINAL(FINAL(1))", ["FINAL(1)"])],
)
def test_what_is_a_marker(text, expected):
    assert values(text) == expected
