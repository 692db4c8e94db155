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
