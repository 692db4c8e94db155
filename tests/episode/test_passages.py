import copy
import json
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.episode.guest import passages
from rlmenv.episode.guest.passages import find_passages

FILLER = "The ship sailed on and the crew slept. " * 200


def test_rare_words_outrank_common_ones():
    text = f"{FILLER}The ship's cook was named Fleece. {FILLER}"
    assert "Fleece" in find_passages(text, "What was the ship's cook named?", 1, 100)[0]


@pytest.mark.parametrize(("written", "query"), [("Harpoons", "harpoon"), ("carried", "carries"), ("user_id", "id")])
def test_case_endings_and_underscores_do_not_matter(written, query):
    assert written in find_passages(f"{FILLER}{written} {FILLER}", query, 1, 60)[0]


def test_a_number_matches_only_as_a_whole():
    lines = "".join(f"order {number} shipped\n" for number in range(3000))
    assert "order 142 shipped" in find_passages(lines, "order 142", 1, 40)[0]


def test_text_without_spaces():
    assert (
        "首都是北京"
        in find_passages("今天天气很好。" * 300 + "中国的首都是北京。" + "他在看书。" * 300, "首都在哪", 1, 40)[0]
    )


def test_a_collection_names_the_origin_and_no_match_gives_nothing():
    files = {"a.txt": FILLER, "docs/b.txt": "The anchor weighs a ton."}
    assert find_passages(files, "anchor", 3, 100) == ["[docs/b.txt] The anchor weighs a ton."]
    assert find_passages(files, "zeppelin", 3, 100) == []


@given(st.integers(0, 400))
def test_a_word_is_found_at_any_position_across_slices(position):
    text = "\u0130 " * position + "needle" + " y" * 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "SLICE_CHARS", 64)
        assert ["needle" in passage for passage in find_passages(text, "needle", 3, 40)] == [True]


GAP = " " * 200
REPORT = f"[page 1]\n{FILLER}\n\n[page 2]\n{FILLER}\n{GAP}\nThe anchor weighs a ton.\n"


def test_passages_know_their_places_in_whatever_order_they_rank():
    text = f"[slide 1]\nOne anchor.\n{FILLER}\n[sheet Q 1]\n{FILLER}\n\n  The anchor chain.\n"
    found = find_passages({"a": {"b": text}, "c": "\n\n anchor"}, "anchor chain", 3, 40)
    assert [(each.source, each.page, each.sheet) for each in found] == [
        ("a/b", None, "Q 1"),
        ("a/b", 1, None),
        ("c", None, None),
    ]
    assert [each.line for each in found] == [5, 1, 3]


@pytest.mark.parametrize(("source", "origin"), [({"r.pdf": REPORT}, "[r.pdf] "), (REPORT, "")])
def test_only_a_located_list_prints_places(source, origin):
    plain, located = (find_passages(source, "anchor", 1, 80, name="r.pdf", located=each) for each in (False, True))
    assert plain == located == [f"{origin}The anchor weighs a ton."]
    assert str(plain) == plain[0]
    located.append("mine")
    assert str(located) == "[r.pdf, page 2, line 7] The anchor weighs a ton.\n\nmine"


def test_passages_survive_copying_pickling_and_json():
    found = find_passages({"r.pdf": REPORT}, "anchor", 1, 80, located=True)
    for again in (copy.copy(found), copy.deepcopy(found), pickle.loads(pickle.dumps(found))):
        assert (again, str(again), again[0].page) == (found, str(found), 2)
    assert json.dumps(found) == '["[r.pdf] The anchor weighs a ton."]'


@pytest.fixture
def huge(monkeypatch):
    """Make every input count as huge."""
    monkeypatch.setattr(passages, "MOST_SCORED_WHOLE", 0)


@given(st.integers(0, 300), st.sampled_from(["needle", "\u0130stanbul", "\xc9cole", "\u9996\u90fd"]))
def test_a_shortlist_finds_a_word_at_any_position(position, word):
    text = "\u0130 " * position + word + " y" * 100
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "SLICE_CHARS", 64)
        patch.setattr(passages, "MOST_SCORED_WHOLE", 0)
        assert [word in passage for passage in find_passages(text, word, 3, 40)] == [True]


@pytest.mark.parametrize("query", ["ship crew cook", "the zeppelin's cook, ship and crew", "Fleece ship"])
def test_common_words_that_meet_only_at_the_end_are_found(huge, query):
    apart = f"The ship sailed. {GAP * 3} The crew slept. {GAP * 3} The cook sang. {GAP * 3}" * 500
    text = f"{apart}\nFleece, the SHIP's cook, fed the crew.\n"
    for source in (text, {"first": apart, "second": text}):
        assert "Fleece" in find_passages(source, query, 3, 300)[0]


def test_a_shortlist_agrees_with_scoring_every_window_where_matches_are_few(huge):
    text = FILLER.join(f"The {words} lay there. " for words in ("anchor", "rusty anchor chain", "chain", "rusty chain"))
    found, whole = (find_passages(text, "rusty anchor chain", 4, 100, whole=each) for each in (False, True))
    assert found[0] == whole[0] and sorted(found) == sorted(whole)
    assert find_passages(text, "zeppelin", 3, 100) == find_passages(text, "", 3, 100) == []


def test_a_phrase_is_found_after_many_windows_that_hold_its_words_apart(huge):
    log = f"connection pool ok; 0 requests refused\n{GAP * 2}" * 2000 + "connection refused by db7\n"
    assert "db7" in find_passages(log, "connection refused", 1, 300)[0]


def test_a_word_that_only_starts_others_does_not_crowd_out_the_word_itself(huge):
    text = "Buna kar\u015f\u0131 bir \u015fey yok.\n" * 5000 + "Da\u011fda kar var.\n"
    assert ["kar var" in passage for passage in find_passages(text, "kar", 3, 300)] == [True]
