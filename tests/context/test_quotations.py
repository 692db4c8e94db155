import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.context import quotations
from rlmenv.context.quotations import MAX_QUOTE_CHARACTERS, locate
from rlmenv.episode.guest.passages import find_passages
from rlmenv.types import Evidence

FILLER = "The ship sailed on and the crew slept.\n" * 50


@pytest.mark.parametrize(
    ("written", "quoted"),
    [
        ("The cook\r\n   is Fleece.", "The cook is Fleece."),
        ("The cook is Fleece.", " The  cook\nis Fleece.\n"),
        ("“I can’t,” he said", '"I can\'t," he said'),
        ('"I can\'t"', "“I can’t”"),
        ("ago—never mind", "ago -- never mind"),
        ("ago--never mind", "ago—never mind"),
        ("in 1914–18 at −5", "in 1914-18 at -5"),
        ("a well-\nknown\u00a0fact", "a well-known fact"),
        ("首都\n是北京", "首都是北京"),
        ("(a+)+ [x] \\d \ud800", "(a+)+  [x] \\d \ud800"),
    ],
)
def test_a_true_quotation_passes_in_the_inputs_own_wording(written, quoted):
    assert locate(f"\ufeffTitle\nSo: {written}; and on", quoted) == Evidence(None, 2, written)


@pytest.mark.parametrize(
    ("written", "quoted", "advice"),
    [
        ("Pip owes 400 now", "Pip owes 500 now", "word for word"),
        ("Pip owes 400 now", "pip owes 400", "word for word"),
        ("Pip owes 400 now", "Pip ... now", "word for word"),
        ("Pip owes 4 00 now", "Pip owes 400", "word for word"),
        ("Pip is now here", "Pip is nowhere", "word for word"),
        ("1, 200 men", "1,200 men", "word for word"),
        ("[INFO] disk full", "[ERROR] disk full", "word for word"),
        ("Pip owes 400", "owes  40", "word for word"),
        ("Pip owes 400", "owes 40", "inside a word"),
        ("Pip owes 40,000", "owes 40", "inside a word"),
        ("Pip owes 40.5", "owes 40.", "inside a word"),
        ("a gain of -40 euros", "40 euros", "inside a word"),
        ("only .5 left", "5 left", "inside a word"),
        ("It is unsafe now", "safe now", "inside a word"),
        ("We can’t pay", "We can", "inside a word"),
        ("वह किताब है", "वह कि", "inside a word"),
        (f"{FILLER}Pip owes 400 now", f"{FILLER}Pip owes 40", "inside a word"),
        ("x", " \n\u200b", "empty"),
        ("x " * 2000, "x " * MAX_QUOTE_CHARACTERS, "2,000 characters"),
    ],
    ids=lambda text: ascii(text[-20:]),
)
def test_anything_else_is_refused_with_advice(written, quoted, advice):
    with pytest.raises(ValueError, match=advice):
        locate(written, quoted)


def test_an_exact_whole_match_wins():
    assert locate({"a": "owes  40", "b": "owes 400\nowes\n40\nowes 40"}, "owes 40") == Evidence("b", 4, "owes 40")


def test_a_source_is_a_path_of_keys_or_the_name_of_a_lone_text():
    context = {"raw": b"cook", "n": [1, None, object()], "doc": "cook", "docs": [{"body": "\ncook"}]}
    assert locate(context, "cook").source == "doc"
    assert (
        locate(context, "cook", "docs") == locate(context, "cook", "docs/0/body") == Evidence("docs/0/body", 2, "cook")
    )
    assert (
        locate("cook", "cook", "a.txt", "a.txt") == locate("cook", "cook", name="a.txt") == Evidence("a.txt", 1, "cook")
    )
    with pytest.raises(ValueError, match="no text called 'do'"):
        locate(context, "cook", "do")
    with pytest.raises(ValueError, match="not in 'a'"):
        locate({"a": "mate", "b": "cook"}, "cook", "a")


@pytest.mark.parametrize(
    ("text", "place"),
    [
        ("cook\n[page 2]\n", "f, line 1"),
        ("[page 1]\n\n[page 12]\r\ncook\n[page 13]", "f, page 12, line 4"),
        ("[slide 3]\nsee [page 9]\n[page 8] too\ncook", "f, page 3, line 4"),
        ("[sheet A]\n[sheet Q1 sales]\ncook", "f, sheet Q1 sales, line 3"),
    ],
)
def test_the_page_comes_from_the_last_marker_line(text, place):
    assert locate({"f": text}, "cook").place == place


def test_a_place_is_one_line():
    assert Evidence("a\nb.txt", 2, "x").place == "a b.txt, line 2"


TEXT = f"{FILLER}[page 2]\n[INFO] The anchor weighs a ton.\n{FILLER}"
COMPACT = json.dumps([{"item": "anchor" if n == 50 else "rope", "id": n**5} for n in range(99)], separators=(",", ":"))


@pytest.mark.parametrize("context", [TEXT, {"copy": TEXT.upper(), "a [1] b.txt": TEXT}, [[TEXT]], COMPACT], ids=type)
def test_a_found_passage_is_citable_as_it_is_and_as_it_prints(context):
    found = find_passages(context, "anchor", 2, 200, name="n", located=True)
    assert found
    for passage in found:
        for quote in (passage, f"[{passage.place}] {passage.text}"):
            evidence = locate(context, quote, name="n")
            assert evidence.place == passage.place and passage.text in evidence.quote


def test_a_label_picks_among_copies_and_may_come_from_a_piece_of_the_input():
    context = {"a": "cook", "docs": {"b": "cook"}}
    labels = ["[docs/b]", "[b]", "[docs/b, line 1]", "[7]", "[line 9]"]
    assert [locate(context, f"{label} cook").source for label in labels] == ["docs/b"] * 3 + ["a"] * 2


@given(st.integers(0, 150), st.sampled_from([" ", "  "]))
def test_slices_neither_hide_a_match_nor_make_one(position, space):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quotations, "SLICE_CHARACTERS", 32)
        patch.setattr(quotations, "_LONGEST_MATCH", 16)
        assert locate("\n" * position + "1,200 men" + " x" * 40, f"1,200{space}men").line == position + 1
        with pytest.raises(ValueError):
            locate("\n" * position + "1,200 men, 200 menials" + " x" * 40, f"200{space}men")


def test_the_input_is_not_copied():
    text = FILLER * 4000 + "The cook\nis Fleece."
    tracemalloc.start()
    try:
        assert locate(text, "The cook is Fleece.").line == 200_001
        assert tracemalloc.get_traced_memory()[1] < len(text) / 4
    finally:
        tracemalloc.stop()
