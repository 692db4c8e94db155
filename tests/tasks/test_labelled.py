import re

import pytest

from rlmenv import ConfigError, InputError
from rlmenv.tasks import load_tasks

ROWS = [f"{label} text {number},{label}" for label in ("good", "bad") for number in range(6)]


def write(path, rows, header="text,label"):
    path.write_text("\n".join([header, *rows]), encoding="utf-8")
    return path


def texts_in(path):
    sets = (load_tasks("labels?size=5KB&count=1", split=split, csv=path) for split in ("train", "test"))
    return {text for tasks in sets for text in re.findall(r"Text: (.+)", tasks[0].load_context())}


def test_the_order_of_rows_and_the_names_of_columns_play_no_part(tmp_path):
    plain = load_tasks("labels?size=1KB", csv=write(tmp_path / "a.csv", ROWS))
    path = write(tmp_path / "b.csv", [*reversed(ROWS), ROWS[0]], header="Body,Mood")
    mapped = load_tasks(f"labels?size=1KB&csv={path}&columns.text=body&columns.label=mood")
    assert (mapped.fingerprint, mapped[0].load_context()) == (plain.fingerprint, plain[0].load_context())


def test_other_texts_change_the_fingerprint_and_the_context_keys(tmp_path):
    before = load_tasks("labels", csv=write(tmp_path / "a.csv", ROWS))
    after = load_tasks("labels", csv=write(tmp_path / "a.csv", [*ROWS, "fine,good"]))
    assert before.fingerprint != after.fingerprint
    assert before[0].context_key != after[0].context_key


def test_a_text_with_two_labels_is_left_out_and_a_text_is_one_line(tmp_path, caplog):
    path = write(tmp_path / "a.csv", [*ROWS, "so so,good", "So  so,bad", '"two\nlines\u2028here",good '])
    assert texts_in(path) == {row.split(",")[0] for row in ROWS} | {"two lines here"}
    assert "two labels: 1" in caplog.text


def test_labels_that_differ_in_case_are_one(tmp_path):
    path = write(tmp_path / "a.csv", [*ROWS, "one,Good", "two,Good"])
    assert load_tasks("labels", csv=path)[0].metadata["terms"]["labels"] == '"Good", "bad"'


def test_labels_that_differ_only_by_punctuation_get_a_warning(tmp_path, caplog):
    load_tasks("labels", csv=write(tmp_path / "a.csv", ROWS))
    assert not caplog.text
    extra = ["a,good.", "b,good.", "c,so-so", "d,so-so", "e,so so", "f,so_so"]
    load_tasks("labels,pairs", csv=write(tmp_path / "a.csv", [*ROWS, *extra]))
    assert len(caplog.messages) == 2
    assert "'good' and 'good.' differ only by punctuation" in caplog.text
    assert "'so so' and 'so-so' and 'so_so' differ only by punctuation" in caplog.text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*ROWS, "unlabelled,"], "line 14: 'label' must hold"),
        (["a,0", "b,0", "c,1", "d,1"], "labels such as '0'"),
        (ROWS[:7], "at least two labels"),
        ([], "at least two labels"),
    ],
)
def test_unusable_texts(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        load_tasks("pairs", csv=write(tmp_path / "a.csv", rows))


def test_long_texts_need_a_larger_context(tmp_path):
    path = write(tmp_path / "a.csv", ["word " * 150 + row for row in ROWS])
    with pytest.raises(ConfigError, match="at least 5KB"):
        load_tasks("labels?size=1KB,1MB", csv=path)
    assert len(list(load_tasks("labels,pairs?size=5KB&count=24", csv=path))) == 24
