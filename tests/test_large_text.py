import multiprocessing
import os
import sys
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import LocalREPLEnv, large_text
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


@pytest.fixture(scope="module")
def in_new_process():
    """Run a function where `malloc` has little freed memory to reuse, so that a large text gets pages of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


def large(last):
    return "0123456" * (large_text.MIN_SHARED // 6) + last


def move_and_compare(last):
    text, fd = large(last), anonymous_file()
    shareable = large_text.can_share(text), large_text.can_share(text[:1000])
    mapped = large_text.from_file(fd, len(text), large_text.move_to_file(text, fd))
    os.close(fd)
    is_equal = mapped == text == large(last) and sys.getsizeof(mapped) == sys.getsizeof(text)
    text += "more"  # CPython grows a text in place if nothing else refers to it.
    return shareable, is_equal, text.startswith(mapped) and text.endswith(f"{last}more")


@pytest.mark.parametrize("last", KINDS, ids=ascii)
def test_a_moved_text_stays_as_it_was_and_comes_back_equal(in_new_process, last):
    assert in_new_process(move_and_compare, last) == ((True, False), True, True)


def overwrite_in_a_cell(last):
    context = large(last)
    zeros = "print(context.count(chr(0)) > 0, ascii(context[-1]))"
    printed = []
    for cell in (f"import ctypes; ctypes.memset(id(context) + {len(context) // 2}, 0, 8); {zeros}", zeros):
        with LocalREPLEnv() as env:
            env.reset(context=context, task_prompt="Write to it.")
            printed.append(env.execute(cell).observation.result.stdout.strip())
    return printed, context == large(last), "memfd:rlmenv" in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("last", ["z", "\U0001f525"], ids=ascii)
def test_a_cell_that_writes_to_a_shared_text_changes_only_its_own(in_new_process, last):
    assert in_new_process(overwrite_in_a_cell, last) == ([f"True {last!a}", f"False {last!a}"], True, True)
