"""An id names the task that it named in the first release, and a set keeps the fingerprint that folders store."""

import json
from pathlib import Path

import pytest

from tests.release_1.task_sets import FAMILIES, FILE_SETS, GENERATED_SETS, IDS, describe_id, describe_set, write_files

STORED = json.loads(Path(__file__).with_name("tasks.json").read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    write_files(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_id_gives_the_same_prompt_answer_and_context(family):
    ids = [task_id for task_id in IDS if task_id.startswith(family)]
    assert {task_id: describe_id(task_id) for task_id in ids} == {task_id: STORED[task_id] for task_id in ids}


@pytest.mark.parametrize("source", [*GENERATED_SETS, *FILE_SETS])
def test_a_set_has_the_same_fingerprint(source):
    assert describe_set(source) == STORED[source]
