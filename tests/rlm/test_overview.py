"""What a model is shown of its input."""

import csv
import io
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.context import ContextShape
from rlmenv.rlm.overview import Overview

PEOPLE = [{"name": f"Roe, no. {n}", "town": ["Cork", "Leeds"][n % 2], "note": "a\nb" * (n % 3)} for n in range(300)]
STORY = "The ship sailed on, and the crew slept.\n\n" * 500
LOG = "".join(f"10:{n % 60:02}:00,5 [{'ab'[n % 2]}] job=j{n} took ({n * 3}).\n" for n in range(2000))


def overview(context, question="q", name=None, listed=30):
    return Overview.of(context, ContextShape.of(context, 500), question, name, listed)


def table(delimiter, line_end="\n"):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(PEOPLE[0]), delimiter=delimiter, lineterminator=line_end)
    writer.writeheader()
    writer.writerows(PEOPLE)
    return text.getvalue()


@pytest.mark.parametrize(
    ("text", "format"),
    [
        *((table(delimiter), "table") for delimiter in ",\t;|"),
        (table(",", "\r\n"), "table"),
        ("".join(json.dumps(person) + "\n" for person in PEOPLE), "json_lines"),
        ("".join(json.dumps(person) + "\r\n\r\n" for person in PEOPLE), "json_lines"),
        (json.dumps(PEOPLE), "json"),
        (json.dumps(PEOPLE, indent=1), "json"),
    ],
    ids=range(9),
)
def test_the_code_that_is_offered_reads_the_records(text, format):
    found = overview(text)
    assert found.format == format and "'town'" in found.text and "'Cork'" in found.text
    assert eval(found.reading, {"context": text, "csv": csv, "io": io, "json": json}) == PEOPLE


@pytest.mark.parametrize(
    ("context", "format"),
    [
        (STORY, "prose"),
        (STORY.replace("\n", "\r\n"), "prose"),
        ("".join(f"CHAPTER {n}.\n" for n in range(200)) + STORY * 5, "prose"),
        (LOG, "lines"),
        ("1,2,3\n4,5,6\n" * 100, "lines"),
        (json.dumps(PEOPLE * 150), "json"),
        ("".join(f"Ann{n},Berlin,sales\n" for n in range(99)), "lines"),
        ("country,2019,2020\n" + "".join(f"c{n},1,2\n" for n in range(99)), "table"),
        ("text,id\n" + f'"{STORY}",1\n' * 9, "table"),
        ((json.dumps({"text": STORY * 6}) + "\n") * 20, "json_lines"),
        ("[1, [2]]\n" * 300_000, "lines"),
        ({"a": STORY}, "files"),
        (PEOPLE, "value"),
    ],
    ids=range(13),
)
def test_formats(context, format):
    assert overview(context).format == format


def test_each_field_of_a_log_comes_with_code_that_reads_it():
    codes = re.findall(r"^- (.*): such as", overview(LOG).text, re.MULTILINE)
    assert [eval(code, {"line": LOG.splitlines()[7]}) for code in codes] == ["10:07:00,5", "b", "j7", 21]


def test_a_line_is_taken_to_hold_the_answer_only_if_it_alone_fits_the_question():
    assert overview(LOG, "How long did J1500 run?").passages == ("10:00:00,5 [a] job=j1500 took (4500).",)
    assert overview(LOG, "How long did the jobs of a take?").passages == ()
    assert overview(LOG + "job=j1500 again\n", "How long did j1500 run?").passages == ()


def test_prose_is_sampled_for_the_question_and_says_how_far_it_was_searched():
    found = overview(f"{STORY}The cook was named\nFleece.\n\n{STORY}", "Who was the cook?", "whale.txt")
    assert "from 'whale.txt'" in found.text and found.quotes("named fleece.") and not found.quotes("Flee")
    assert "of its first 2,000,000 characters" in overview(STORY * 100, "Who slept?").text


def test_a_few_books_are_searched_too_but_no_passage_stands_for_a_count():
    books = {"a.txt": STORY, "b.txt": f"{STORY}The cook was Fleece, aged 90.\n\n{STORY}"}
    assert overview(books, "Who was the cook?").quotes("Fleece") and not overview(books, "Who was the cook?").quotes("")
    assert not overview(books, "How many times is the cook named?").quotes("90")


def test_a_folder_is_summed_up_and_the_files_that_the_question_names_come_first():
    files = {f"src/{part}/m{n}.py": "x = 1\n" for part in ("net", "ui") for n in range(200)}
    files |= {"src/ui/theme.css": "a {}\nbutton { color: teal }\n"}
    text = overview(files, "Which colour has the theme's button?", listed=4).text
    assert ".py 400, .css 1" in text and "src/ui/ 201, src/net/ 200" in text
    assert "lengths: 'src/ui/theme.css' (28)" in text and "'button { color: teal }'" in text


def test_gaps_in_records_are_named():
    text = "".join(json.dumps({"n": n or None, **({"rare": 1} if n == 5 else {})}) + "\n" for n in range(100))
    assert "- 'n': such as 1, 2; sometimes None\n- 'rare': such as 1; often missing" in overview(text).text


def test_a_match_deep_in_one_long_line_is_shown():
    assert "key=zebra" in overview("k=1 " * 100_000 + "key=zebra " + "k=1 " * 1000, "Where is zebra?").text


PIECES = st.sampled_from(
    [*',;\t|"{}[]\n\r =:', "\n\n", "word ", "12", "\u0130", "\ud800", "\0", '{"a": 1}\n', "x" * 300]
)
TEXTS = st.builds(
    lambda pieces, times: "".join(pieces) * times, st.lists(PIECES, max_size=20), st.sampled_from([1, 300])
)


@given(
    st.recursive(
        TEXTS | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=8
    ),
    TEXTS,
)
def test_any_input_gets_a_short_overview(context, question):
    text = overview(context, question).text
    assert text.startswith("`context` is a ") and len(text) < 6000
