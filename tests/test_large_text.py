import os
import sys
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import large_text
from rlmenv.sandbox.launcher import anonymous_file

KINDS = ["a", "\xe9", "\u6771", "\ud800", "\U0001f525"]


@given(st.lists(st.text(st.sampled_from(KINDS))), st.integers(1, 50))
def test_a_join_is_the_text_that_python_makes(pieces, expected):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(large_text, "MIN_BUILT_IN_PLACE", 0)
        joined, plain = large_text.join(lambda: pieces, expected, 10**6), "".join(pieces)
    # Texts that are stored in different widths are never equal.
    assert (joined, hash(joined), joined.isascii()) == (plain, hash(plain), plain.isascii())


def test_a_wide_character_at_the_end_costs_no_second_copy_and_the_text_is_freed(monkeypatch):
    monkeypatch.setattr(large_text, "MIN_BUILT_IN_PLACE", 0)
    pieces = ["a" * 1000] * 1000 + ["\U0001f525"]
    tracemalloc.start()
    try:
        assert len(large_text.join(lambda: pieces, 10**6 + 4, 10**7)) == 10**6 + 1
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert left < 100_000 and 4_000_000 < peak < 4_200_000


@pytest.mark.parametrize(("first", "most"), [("a", 1000), ("\u6771", 500), ("\U0001f525", 250)])
def test_the_limit_counts_bytes_in_memory(monkeypatch, first, most):
    monkeypatch.setattr(large_text, "MIN_BUILT_IN_PLACE", 0)
    assert len(large_text.join(lambda: [first, *"a" * (most - 1)], 5000, 1000)) == most
    with pytest.raises(MemoryError):
        large_text.join(lambda: [first, *"a" * most], 5000, 1000)


@pytest.mark.parametrize("last", KINDS, ids=ascii)
def test_a_moved_text_stays_as_it_was_and_comes_back_equal(last):
    def make():
        return "0123456" * (large_text.MIN_SHARED // 6) + last

    text, fd = make(), anonymous_file()
    assert large_text.can_share(text) and not large_text.can_share(text[:1000])
    mapped = large_text.from_file(fd, len(text), large_text.move_to_file(text, fd))
    os.close(fd)
    assert mapped == text == make() and sys.getsizeof(mapped) == sys.getsizeof(text)
    text += "more"  # CPython grows a text in place if nothing else refers to it.
    assert text.startswith(mapped) and text.endswith(f"{last}more")
