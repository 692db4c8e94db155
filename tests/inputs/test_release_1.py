"""What the first release stored holds only hashes of contexts, so its contexts must still be within reach."""

import json
from pathlib import Path

import pytest

from rlmenv.inputs import load_as_release_1
from rlmenv.tasks import load_tasks
from rlmenv.tasks.taskset import first_release_fingerprint
from tests.inputs.release_1_files import FILES, LOADS, TASKS

STORED = json.loads(Path(__file__).with_name("release_1.json").read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", LOADS)
def test_the_context_is_the_one_that_the_first_release_gave(write, name):
    write(FILES)
    sources, options = LOADS[name]
    assert json.dumps(load_as_release_1(sources, **options)) == json.dumps(STORED["contexts"][name])


def test_a_task_knows_the_key_that_its_files_had(write):
    write(FILES | {"tasks.jsonl": TASKS, "new.jsonl": TASKS.replace("d/page.html", "d/a.zip")})
    tasks, new = load_tasks("tasks.jsonl"), load_tasks("new.jsonl")[1]
    assert [task.context_source.first_release_key for task in tasks] == STORED["task_keys"]
    assert first_release_fingerprint(tasks) == STORED["task_fingerprint"] != tasks.fingerprint
    assert tasks[0].load_context()["a.zip/b.txt"] == "b"
    assert new.context_source.first_release_key == new.context_key
