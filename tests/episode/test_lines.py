import io
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.episode.guest import lines


@given(st.text("a\n\r\u2028"), st.integers(0, 5))
def test_lines_are_those_of_a_file_wherever_a_slice_ends(text, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_SLICE_CHARS", size)
        assert list(lines.iter_lines(text, keepends=True)) == list(io.StringIO(text))
        assert list(lines.iter_lines(text)) == [line.removesuffix("\n") for line in io.StringIO(text)]


def test_a_collection_is_refused():
    with pytest.raises(TypeError, match="each text in turn"):
        lines.iter_lines({"a.txt": "one"})


def test_no_python_code_runs_between_lines_so_a_timeout_cannot_end_them():
    calls, iterator = [], lines.iter_lines("line\n" * 100_000)
    sys.setprofile(lambda frame, event, argument: calls.append(event))
    try:
        count = len(list(iterator))
    finally:
        sys.setprofile(None)
    assert count == 100_000 and "call" not in calls
