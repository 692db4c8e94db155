"""What a server's rubric is told of a task, and what a client is not."""

import datetime
import json
import warnings

import pytest

from rlmenv import ConfigError, EpisodeError, REPLEnv, REPLEnvironment, REPLRubric, create_app, create_repl_app
from rlmenv.rubrics import Rubric, TaskInfo, failed, skipped
from rlmenv.types import REPLAction, REPLObservation
from tests.server.support import ask, http, socket_to
from tests.support.serving import serve_command

METADATA = {"criteria": ["gold-one", "gold-two"], "notes": "gold " * 5000}


@pytest.fixture
def tasks(tmp_path):
    row = {"id": "t", "task_prompt": "Which?", "context": "text", "expected_answer": "gold-city", **METADATA}
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps(row | {"family": ["gold"]}))
    return path


def reward_of_task(url, answer):
    with REPLEnv(url).sync() as env:
        env.reset(task_id="t")
        return env.submit_final_answer(answer).reward


def test_a_rubric_scores_the_tasks_only_when_asked_to_and_silence_is_warned_of(serve, tasks):
    options = {"tasks": tasks, "rubric": lambda action, observation: 0.25}
    with pytest.warns(UserWarning, match="rubric_for_tasks=True"):
        assert reward_of_task(serve(**options), "gold-city") == 1.0
    with warnings.catch_warnings(action="error", category=UserWarning):
        apps = [create_repl_app(**options, rubric_for_tasks=choice) for choice in (False, True)]
    assert [reward_of_task(serve(app), "gold-city") for app in apps] == [1.0, 0.25]


def test_the_commands_rubric_scores_every_episode(tasks, tmp_path):
    source = "def score(action, observation, task): return len(task.metadata.get('criteria', 'abc'))"
    (tmp_path / "mine.py").write_text(source)
    with serve_command("--tasks", tasks, "--rubric", f"{tmp_path}/mine.py:score") as server:
        assert reward_of_task(server.url, "x") == 2
        with REPLEnv(server.url).sync() as env:
            env.reset("text")
            assert env.submit_final_answer("x").reward == 3
        assert "Warning" not in server.log()


def test_the_rubric_gets_the_whole_task_and_the_client_none_of_it(serve, tasks):
    seen = []
    url = serve(tasks=tasks, rubric=lambda action, observation, task: seen.append(task) or 1, rubric_for_tasks=True)
    with REPLEnv(url).sync() as env:
        replies = [env.reset(task_id="t"), env.execute("print(globals())"), env.state(), env.submit_final_answer("x")]
        for own in ({"task_metadata": {"criteria": []}}, {"task_info": TaskInfo(metric="fuzzy")}):
            with pytest.raises(ConfigError, match="brings its own"):
                env.reset(task_id="t", **own)
        assert (seen[-1].id, seen[-1].metric, seen[-1].expected_answer) == ("t", "exact", "gold-city")
        assert METADATA.items() <= seen[-1].metadata.items()
        assert "gold" not in repr(replies) + http("POST", f"{url}/repl_env/tasks", json={"split": "test"}).text

        env.reset("text", task_metadata={"pair": (1, 2), "day": datetime.date(2020, 1, 2)})
        env.submit_final_answer("x")
        assert seen[-1] == TaskInfo(metadata={"pair": (1, 2), "day": "2020-01-02"})
        env.reset("text", task_info=(mine := TaskInfo("Why?", (1, 2), {"a": [1]}, "mine", "set_f1")))
        env.submit_final_answer("x")
        assert seen[-1] == mine


def raises_on_one_answer(action, observation, task):
    if observation.metadata["final_answer"] == "hostile":
        raise ValueError(repr(task))
    return 0.0


def raises(action, observation, task):
    raise KeyError(repr(task))


@pytest.mark.parametrize(
    ("outcome", "flag"),
    [
        (raises_on_one_answer, "forfeit"),
        (lambda action, observation, task: failed(repr(task)), "outage"),
        (lambda action, observation, task: skipped(repr(task)), "unscored"),
        (raises, None),
    ],
)
def test_a_rubrics_reasons_go_to_the_log_and_not_to_the_client(serve, tasks, caplog, outcome, flag):
    def last_reply(env):
        try:
            return env.submit_final_answer("hostile").metadata
        except KeyError as error:
            return {None: (error, getattr(error, "__notes__", ()))}

    url = serve(tasks=tasks, rubric=REPLRubric(outcome), rubric_for_tasks=True)
    with REPLEnv(url).sync() as env:
        env.reset(task_id="t")
        with pytest.raises(ConfigError, match="max_iterations must be"):
            env.reset(task_id="t", max_iterations=0)
        with pytest.raises(ConfigError):
            env.reset("text", max_iterations=0)
        with env.fork() as branch:
            replies = [last_reply(branch), last_reply(env)]
        assert all(flag in reply for reply in replies) and "gold" not in repr(replies)
        assert "gold-city" in caplog.text
        with pytest.raises(EpisodeError, match="has ended"):
            env.execute("1")
        env.reset("text", expected_answer="my-own")
        assert "my-own" in repr(last_reply(env))


def test_a_rubric_that_refuses_a_task_at_reset_does_not_quote_it(serve, tasks):
    class Picky(Rubric):
        def set_expected(self, expected):
            if expected is not None:
                raise ConfigError(f"{expected} is no number.")

        def forward(self, action, observation):
            return 0.0

    reply = http("POST", f"{serve(tasks=tasks, rubric=Picky(), rubric_for_tasks=True)}/reset", json={"task_id": "t"})
    assert reply.status_code == 422 and "ConfigError" in reply.json()["types"] and "gold" not in reply.text


def test_a_lost_sandbox_is_a_scored_ending_on_a_socket_and_over_http(repl_url):
    start, kill = {"context": "x", "expected_answer": "1"}, {"code": "import os; os.kill(0, 9)"}
    with socket_to(repl_url) as socket:
        ask(socket, "reset", **start)
        replies = [ask(socket, "step", **kill)]
    session = {"session_id": http("POST", f"{repl_url}/sessions").json()["session_id"]}
    http("POST", f"{repl_url}/reset", params=session, json=start)
    replies.append(http("POST", f"{repl_url}/step", params=session, json={"action": kill}).json())
    assert http("POST", f"{repl_url}/reset", params=session, json=start).is_success
    http("DELETE", f"{repl_url}/sessions/{session['session_id']}")
    for reply in replies:
        assert reply["done"] and reply["reward"] <= 0 and "outage" not in reply["metadata"]
        assert reply["metadata"]["stop_reason"] == "sandbox_lost"


class OwnStep(REPLEnvironment):
    async def step_async(self, action, timeout_s=None, **kwargs):
        return await super().step_async(action, timeout_s)


@pytest.mark.parametrize(("kind", "process_calls"), [(REPLEnvironment, 0), (OwnStep, 2)])
def test_giving_up_is_one_message_unless_the_environment_has_its_own_step(serve, kind, process_calls):
    calls = []
    rubric = REPLRubric(process=lambda action, observation: calls.append(action) or 0.0, failure_reward=-2)
    with REPLEnv(serve(create_app(lambda: kind(rubric=rubric), REPLAction, REPLObservation))).sync() as env:
        env.reset("text", max_iterations=3)
        last = env.give_up()
        assert (last.reward, last.observation.iteration, last.metadata["stop_reason"]) == (-2, 3, "max_iterations")
        assert len(calls) == process_calls
        with pytest.raises(EpisodeError, match="has ended"):
            env.give_up()
