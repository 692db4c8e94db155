import csv
import gzip
import io
import json
import os
import pickle
import sys

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rlmenv import ConfigError, InputError
from rlmenv.tasks import load_tasks
from tests.tasks.scoring import score

HEADER = ["id", "task_prompt", "expected_answer", "context"]
TABLE = [
    ["t1", "Who runs the café?", "Zoë", 'Zoë runs it.\n\nIt opens at 9, says the "menu"; daily.'],
    ["t2", "How many cups?", "007", "There are 007 cups."],
]
ROWS = [dict(zip(HEADER, row, strict=True)) for row in TABLE]


def as_csv(rows=(HEADER, *TABLE), **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def row(**changes):
    return {name: value for name, value in (ROWS[1] | changes).items() if value is not ...}


def contents(tasks):
    return [[task.id, task.task_prompt, task.expected_answer, task.load_context()] for task in tasks]


@pytest.fixture
def save(tmp_path):
    def save(content, name="tasks"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


SAVINGS = {
    "plain": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "UTF-16 unmarked": lambda text: text.encode("utf-16-le"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "Ctrl-Z": lambda text: f"{text}\x1a".encode(),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize(
    "text", [as_csv(), as_jsonl(), json.dumps(ROWS, indent=1, ensure_ascii=False)], ids=["csv", "jsonl", "array"]
)
def test_a_file_reads_the_same_however_it_was_saved(save, text, saving):
    tasks = load_tasks(save(SAVINGS[saving](text)))
    assert contents(tasks) == TABLE
    assert tasks.fingerprint == load_tasks(save(as_jsonl(), "clean.jsonl")).fingerprint


def test_windows_1252_is_announced_even_if_its_first_accent_comes_late(save, caplog):
    table = [["long", "q", "a", "plain words " * 200_000], *TABLE]
    assert contents(load_tasks(save(as_csv([HEADER, *table]).encode("cp1252")))) == table
    assert "read as Windows-1252" in caplog.text


@pytest.mark.parametrize(
    "text",
    [
        as_csv(delimiter=";"),
        as_csv(delimiter="\t"),
        as_csv(delimiter="|", quoting=csv.QUOTE_ALL),
        "sep=;\n" + as_csv(delimiter=";"),
        "My tasks,,,\nExported on Monday\n,,,\n" + as_csv(),
        as_csv([[*cells, "", ""] for cells in (HEADER, *TABLE, [""] * 4)]),
        as_csv([[index, *cells] for index, cells in zip(["", 0, 1], (HEADER, *TABLE), strict=True)]),
        as_csv([[" ID", "Task Prompt ", "Expected-Answer", "CONTEXT"], *TABLE]),
        as_csv([["id", "question", "answer", "context"], *TABLE]),
        as_csv([HEADER, TABLE[0], HEADER, TABLE[1]]),
        as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    ],
)
def test_csv_as_spreadsheets_and_people_write_it(save, text):
    assert contents(load_tasks(save(text))) == TABLE


@settings(max_examples=30)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n",;\t')), min_size=1))
def test_any_context_is_read_back_exactly(tmp_path_factory, texts):
    table = [[str(number), "q", "a", f"{text}."] for number, text in enumerate(texts)]
    path = tmp_path_factory.mktemp("any") / "tasks"
    for text in (as_csv([HEADER, *table]), as_jsonl(dict(zip(HEADER, cells, strict=True)) for cells in table)):
        path.write_bytes(text.encode())
        assert contents(load_tasks(path)) == table


@pytest.mark.parametrize("form", ["csv", "jsonl"])
def test_a_context_of_many_megabytes_stays_on_disk(save, form):
    table = [["big", "q", "a", 'é, "x"' * 500_000 + "\nend"], *TABLE]
    rows = [dict(zip(HEADER, cells, strict=True)) for cells in table]
    packed = pickle.dumps(load_tasks(save(as_csv([HEADER, *table]) if form == "csv" else as_jsonl(rows))))
    assert len(packed) < 3000
    assert contents(pickle.loads(packed)) == table


@pytest.mark.parametrize("saving", ["plain", "UTF-16", "gzip"])
def test_a_json_array_is_read_an_object_at_a_time(save, saving):
    lengths = [1, 9000, 9000, 100_000, 1, 1, 30_000, 2]
    table = [[str(number), "q", "a", 'é"},]\n' * length] for number, length in enumerate(lengths)]
    text = json.dumps([dict(zip(HEADER, cells, strict=True)) for cells in table], indent=2, ensure_ascii=False)
    packed = pickle.dumps(load_tasks(save(SAVINGS[saving](text))))
    assert len(packed) < 3000
    assert contents(pickle.loads(packed)) == table


def test_columns_are_mapped_by_keyword_or_in_the_source(save):
    path = save(as_csv([["Nr", "Frage", "Antwort", "Der Text", "context"], *([*cells, "no"] for cells in TABLE)]))
    columns = {"id": "Nr", "task_prompt": "Frage", "expected_answer": "Antwort"}
    assert contents(load_tasks(f"{path}?columns.context=Der%20Text", columns=columns)) == TABLE
    with pytest.raises(InputError, match=r"line 1: there is no column task_prompt, only 'Nr', .*columns\.task_prompt="):
        load_tasks(path)
    with pytest.raises(InputError, match="no column 'Nummer'"):
        load_tasks(path, columns=columns | {"id": "Nummer"})
    with pytest.raises(ConfigError, match="'Frage' is not a field"):
        load_tasks(path, columns={"Frage": "task_prompt"})


def test_context_files_are_relative_to_the_task_file(save, tmp_path, monkeypatch):
    save("one\r\n", "set [1]/texts/a.txt")
    save("two", "set [1]/texts/b.txt")
    names = ["texts/a.txt", "texts\\a.txt", "texts", "texts/*.txt", ["texts/a.txt", "texts/b.txt"]]
    save(as_jsonl(row(id=..., context=None, context_file=name) for name in names), "set [1]/tasks.jsonl")
    monkeypatch.chdir(tmp_path)
    tasks = load_tasks("set [1]/tasks.jsonl")
    monkeypatch.chdir("/")
    assert [task.load_context() for task in tasks] == ["one\n"] * 2 + [{"a.txt": "one\n", "b.txt": "two"}] * 3
    assert [task.id for task in tasks] == ["1", "2", "3", "4", "5"]
    assert len({task.context_key for task in tasks}) == 2


def test_json_values_metrics_and_metadata(save):
    rows = [
        row(id=7, context={"a": [1, None]}, expected_answer=0, topic="maths", notes="x" * 999, metadata={"level": 2}),
        row(id=8.0, expected_answer=42.0),
        row(id=9, expected_answer=["a", "b"], metric="Set F1"),
    ]
    path = save(as_jsonl(rows))
    first, second, third = tasks = load_tasks(path)
    assert first.load_context() == {"a": [1, None]}
    assert first.metadata == {"topic": "maths", "notes": "x" * 999, "level": 2, "size": 16}
    assert (score(first, "0"), score(second, "42"), score(third, "b, a")) == (1, 1, 1)
    assert tasks.get("8") == second
    assert {task.metric for task in load_tasks(path, metric="token_f1")} == {"token_f1"}


def test_rows_are_picked_across_several_files(save, tmp_path):
    for part in (1, 2):
        save(as_jsonl(row(id=f"{part}{n}", level=n % 2) for n in range(4)), f"part{part}.jsonl")
    tasks = load_tasks(f"{tmp_path}/part*.jsonl?where.level=1&count=3")
    assert [task.id for task in tasks] == ["11", "13", "21"]
    with pytest.raises(InputError, match="no row where level is '2'"):
        load_tasks(tmp_path / "part1.jsonl", where={"level": 2})
    with pytest.raises(InputError, match="line 1: there is no column 'lvl'"):
        load_tasks(tmp_path / "part1.jsonl", where={"lvl": 1})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ('{"id": "t2", "task_prompt": "cut o', "not valid JSON"),
        ('{"id": "a", "id": "b"}', "'id' comes twice"),
        ("[1, 2]", "JSON array"),
        ('"text"', "not a JSON object"),
        ('{"a":' * 100_000, "cannot be used"),
        (row(id="t1"), "the id 't1' is taken by .*line 1"),
        (row(id=[1]), "id must be text"),
        (row(task_prompt=...), "no column task_prompt"),
        (row(task_prompt=[{"role": "user"}]), "must be text"),
        (row(expected_answer=None), "'expected_answer' is empty"),
        (row(expected_answer=float("nan")), "'expected_answer' is empty"),
        (row(expected_answer="few", metric="numeric"), "not one number"),
        (row(metric="bleu\x1b"), r"metric must be one of .*'bleu\\x1b'"),
        (row(context=" "), "no context"),
        (row(context_file="a.txt"), "both a context and a context_file"),
        (row(context=..., context_file="gone.txt"), r".*gone\.txt does not exist"),
        (row(context=..., context_file="-"), "does not exist"),
        (row(context=..., context_file="pipe"), "is a pipe"),
        (row(context=..., context_file=3), "must be a path"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_json_row_is_refused_with_its_line(save, tmp_path, bad, message):
    os.mkfifo(tmp_path / "pipe")
    path = save(f"{as_jsonl(ROWS[:1])}\n{bad if isinstance(bad, str) else json.dumps(bad)}", "tasks.jsonl")
    with pytest.raises(InputError, match=rf"tasks\.jsonl, line 3: .*{message}"):
        load_tasks(path)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("t3,q,a,one, two", "5 fields, and the header has 4"),
        ('t3,q,a,"never closed\nt4,q,a,c', "quotes of this row"),
        ("t3,q", "'expected_answer' is empty"),
        (",q,a,c", "'id' is empty"),
        ("t2,q,a,c", "taken by .*line 6"),
    ],
)
def test_a_bad_csv_row_is_refused_with_the_line_where_it_starts(save, bad, message):
    with pytest.raises(InputError, match=f"tasks, line 7: .*{message}"):
        load_tasks(save(f"Title\n{as_csv()}{bad}\n"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (",".join(HEADER), "has no tasks"),
        (",".join([*HEADER, "Context"]), "'Context' comes twice"),
        (b"PK\x03\x04xlsx", "export it as text, CSV"),
        (b"PAR1 cut off", "cannot be read"),
        (gzip.compress(as_jsonl().encode(), mtime=0)[:-9], "truncated or corrupt"),
        (as_jsonl().encode() + b"\xff\n", "line 3: this is not valid UTF-8"),
        (b'{"a": "\x92"}\n' + as_jsonl([row(context="x" * 99_000 + "Zürich")]).encode(), "line 1: this is not valid"),
        (as_jsonl().encode("utf-8-sig") + b"\xff\n", "line 3: this is not valid UTF-8"),
        (as_jsonl().encode("utf-16")[:-1], "line 2: this is not valid UTF-16"),
        (
            as_jsonl([row(context="Привет, мир")]).encode("cp1251"),
            "line 1: this is not valid UTF-8",
        ),
        (json.dumps(ROWS, indent=1)[:-9], "item 2: this is not valid JSON"),
        (json.dumps(ROWS)[:-1], "item 3: this is not valid JSON"),
        (json.dumps([ROWS[0], 7]), "item 2: '7' is not a JSON object"),
        (json.dumps(ROWS) * 2, "goes on after its JSON array"),
        ('[{"id": 1, "id": 2}]', "item 1: .*'id' comes twice"),
        ("question,answer,Documents\nq,a,c", "no column context. If 'Documents' holds it"),
        ("question,anwser,context\nq,a,c", "columns.expected_answer=anwser"),
        (as_jsonl([ROWS[0], row(context=...)]), "line 2: there is no column context, though .*line 1 has"),
        (as_jsonl([row(expected_answer=...), ROWS[0]]), "line 1: there is no column expected_answer, though .*line 2"),
    ],
    ids=range(20),
)
def test_an_unusable_file(save, content, message):
    with pytest.raises(InputError, match=message):
        load_tasks(save(content))


def test_what_is_not_a_task_file(save, tmp_path):
    path = save(as_jsonl(), "tasks.jsonl")
    with pytest.raises(InputError, match=r"Did you mean .*tasks\.jsonl"):
        load_tasks(tmp_path / "task.jsonl")
    with pytest.raises(InputError, match="a folder or a pipe"):
        load_tasks(tmp_path)
    with pytest.raises(ConfigError, match="settings of a family"):
        load_tasks(path, sizes="1MB")
    with pytest.raises(ConfigError, match=r"where\.split=test"):
        load_tasks(f"{path}?split=test")


@pytest.mark.parametrize("name", ["tasks", "a.txt"])
def test_a_change_on_disk_is_noticed(save, name):
    save("There are 007 cups.", "a.txt")
    path = save(as_jsonl([row(), row(id="t3", context=..., context_file="a.txt")]))
    before = load_tasks(path)
    assert before[0].context_key == before[1].context_key
    save(path.with_name(name).read_text().replace("007 cups", "008 cups"), name)
    assert load_tasks(path).fingerprint != before.fingerprint
    with pytest.raises(InputError, match="has changed"):
        contents(before)


def test_parquet(tmp_path, monkeypatch):
    rows = [row(id=str(number), context=f"text {number}") for number in range(25)]
    path = tmp_path / "tasks.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=11)
    assert contents(load_tasks(path)) == [list(values.values()) for values in rows]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([*rows, rows[0]]), path)
    with pytest.raises(InputError, match="row 26: the id '0' is taken"):
        load_tasks(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ConfigError, match=r'pip install "\.\[parquet\]"'):
        load_tasks(path)
