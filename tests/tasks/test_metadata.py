import datetime
import json
import pickle

import pyarrow
import pyarrow.parquet
import pytest

from rlmenv import InputError, REPLRubric
from rlmenv.eval import evaluate
from rlmenv.server.served_tasks import ServedTasks
from rlmenv.tasks import load_tasks

ROW = {"question": "Who?", "answer": "Ada", "context": "It was Ada."}
CRITERIA = ["Names Ada", {"criterion": "Invents a date", "points": -2}]


def save(tmp_path, *rows):
    path = tmp_path / "tasks.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_values_of_every_kind_are_kept_and_none_is_served(tmp_path):
    extra = {"notes": "n" * 5000, "tags": ["a", 1], "none": [], "flag": False, "tests": {"in": [1], "out": None}}
    path = save(tmp_path, ROW | extra | {"blank": None, "size": "XL", "level": 1, "metadata": {"level": [2]}})
    assert load_tasks(path)[0].metadata == extra | {"size": 11, "row_size": "XL", "level": [2], "row_level": 1}
    served = {"task_id": "1", "task_prompt": "Who?", "metric": "exact", "size": 11}
    assert ServedTasks(path).list_tasks("test") == [served]


def test_a_very_long_value_stays_on_disk_until_it_is_asked_for(tmp_path):
    source, pages = "s" * 200_000, ["p" * 50] * 5000
    path = save(tmp_path, ROW | {"source": source, "metadata": {"pages": pages, "year": 1843}})
    packed = pickle.dumps(load_tasks(path))
    [task] = pickle.loads(packed)
    assert len(packed) < 3000
    assert task.metadata == task.as_task("").metadata == {"size": 11, "source": source, "pages": pages, "year": 1843}
    save(tmp_path, ROW | {"source": "changed"})
    with pytest.raises(InputError, match="has changed"):
        task.metadata["source"]


def test_parquet_values_become_json(tmp_path):
    rows = [ROW | {"days": [datetime.date(2024, 3, 1)]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert load_tasks(tmp_path / "t.parquet")[0].metadata["days"] == ["2024-03-01"]


def test_criteria_stand_in_for_an_answer_in_csv_too(tmp_path):
    path = tmp_path / "t.csv"
    cell = json.dumps(CRITERIA).replace('"', '""')
    path.write_text(f'question,answer,context,Criteria\nWho?,,It was Ada.,"{cell}"\nWho?,Ada,It was Ada.,\n')
    first, second = load_tasks(path)
    assert (first.expected_answer, first.metadata["criteria"]) == (None, CRITERIA)
    assert (second.expected_answer, "criteria" in second.metadata) == ("Ada", False)


def test_a_task_with_no_answer_is_unscored_until_a_rubric_is_given(tmp_path, caplog):
    tasks = load_tasks(save(tmp_path, {"question": "Who?", "context": "It was Ada.", "criteria": CRITERIA}))
    assert "only a rubric of your own" in caplog.text
    assert evaluate(tasks, lambda messages: "FINAL(Ada)").mean_reward is None
    rubric = REPLRubric(outcome=lambda action, observation, task: float(task.metadata["criteria"] == CRITERIA))
    assert evaluate(tasks, lambda messages: "FINAL(Ada)", rubric=rubric).mean_reward == 1


def test_rows_with_no_answer_column_are_for_the_users_own_rubric(tmp_path, caplog):
    [task] = load_tasks(save(tmp_path, {"question": "Who?", "context": "It was Ada.", "reference": "Ada"}))
    assert (task.expected_answer, task.metadata["reference"]) == (None, "Ada")
    assert "columns.expected_answer=NAME" in caplog.text
