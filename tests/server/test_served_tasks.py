"""The operator's tasks."""

import json

import pytest

from rlmenv import ConfigError, InputError, REPLEnv, create_repl_app
from rlmenv.tasks import load_tasks
from tests.server.support import http


@pytest.fixture
def url(serve, tmp_path):
    rows = [
        {"id": "city", "expected_answer": "gold-city", "why": "It is gold-city."},
        {"id": "set", "expected_answer": ["gold-a", "gold-b"], "metric": "set_f1"},
    ]
    path = tmp_path / "tasks.jsonl"
    path.write_text("".join(json.dumps({"task_prompt": "Which?", "context": row["id"], **row}) + "\n" for row in rows))
    return serve(tasks=path)


def test_the_routes_list_questions_and_no_answers(url):
    def post(route, **body):
        return http("POST", f"{url}/repl_env/{route}", json={"split": "test", **body})

    assert http("GET", f"{url}/repl_env/splits").json() == [{"name": "test", "type": "test"}]
    tasks = post("tasks").json()["tasks"]
    assert [task["task_id"] for task in tasks] == ["city", "set"] and "gold" not in json.dumps(tasks)
    assert (post("num_tasks").json(), post("task", index=1).json()) == ({"num_tasks": 2}, {"task": tasks[1]})
    assert post("task_range", start=1).json() == {"tasks": tasks[1:]}
    assert [post("task", index=2).status_code, post("tasks", split="other").status_code] == [400, 400]
    assert http("GET", f"{url}/other/splits").status_code == 404
    for body in ('{"split": NaN}', '["\\ud800"]', "{"):
        refused = http("POST", f"{url}/repl_env/tasks", content=body, headers={"Content-Type": "application/json"})
        assert (refused.status_code, refused.json()["code"]) == (422, "VALIDATION_ERROR")


def test_a_task_file_that_cells_or_agents_could_read_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tasks.jsonl").write_text('{"id": "a", "task_prompt": "?", "context": "c", "expected_answer": "gold"}')
    (tmp_path / "open").mkdir()
    (tmp_path / "open" / "notes.txt").write_text("notes")
    for tasks in ("tasks.jsonl", "tasks.jsonl?count=1", "t*.jsonl", tmp_path / "tasks.jsonl"):
        for shown in ({"readable_paths": [tmp_path]}, {"files": ["."]}, {"files": ["open", "*.jsonl"]}):
            with pytest.raises(ConfigError, match=r"read the answers in .*tasks\.jsonl"):
                create_repl_app(tasks=tasks, **shown)
    create_repl_app(tasks="tasks.jsonl", readable_paths=[tmp_path / "open"], files=["open"])


def test_each_task_is_scored_by_its_own_rubric(url):
    with REPLEnv(url).sync() as env:
        first = env.reset(task_id="set")
        assert (first.observation.context_preview, first.metadata["task_id"]) == ("set", "set")
        assert "gold" not in repr((first, env.state()))
        with env.fork() as branch:
            assert branch.execute("FINAL(['gold-a'])").reward == pytest.approx(2 / 3)
            branch.reset(expected_answer="gold-a, gold-b")
            assert branch.submit_final_answer("gold-a").reward == 0.0
        env.reset(index=0)
        assert env.submit_final_answer("gold-city").reward == 1.0


def test_a_task_cannot_be_altered_and_must_exist(url, repl_url):
    with REPLEnv(url).sync() as env, REPLEnv(repl_url).sync() as without_tasks:
        with pytest.raises(ConfigError, match="its own expected_answer"):
            env.reset(task_id="city", expected_answer="mine")
        with pytest.raises(InputError, match="no task with the id 'town'"):
            env.reset(task_id="town")
        with pytest.raises(ConfigError, match="--tasks"):
            without_tasks.reset(task_id="city")


def test_a_family_offers_every_split_unless_one_is_named(serve):
    def splits(url):
        return [split["name"] for split in http("GET", f"{url}/repl_env/splits").json()]

    url, task = serve(tasks="needle?size=2KB"), load_tasks("needle?size=2KB&split=train")[3]
    assert (splits(url), splits(serve(tasks="needle?split=train"))) == (["train", "test", "unseen"], ["train"])
    with REPLEnv(url).sync() as env:
        for choice in ({"task_id": task.id}, {"split": "train", "index": 3}):
            env.reset(**choice)
            assert env.state().context == task.load_context()
            assert env.submit_final_answer(task.expected_answer).reward == 1.0
