"""The reward that each adapter gives a trainer, whatever the policy does."""

import contextlib
import datetime
import json
import threading
import warnings

import pytest

from rlmenv import (
    ConfigError,
    ContextWindowError,
    LocalREPLEnv,
    ModelAccessError,
    REPLRubric,
    create_repl_app,
)
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS
from rlmenv.rubrics import CodeExecutionRubric, ExactMatchRubric, WeightedSum
from rlmenv.tasks import load_tasks
from rlmenv.train import Outcome, REPLToolsFactory, RLMRollouts
from rlmenv.train.outcomes import UnscoredShare
from tests.support.serving import serving
from tests.train.fakes import COUNT, TASKS, Metrics, block, scripted_policy

RIGHT = f"FINAL({COUNT.expected_answer})"


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("rlmenv.train.batching.QUIET_S", 0.005)


@contextlib.contextmanager
def factory_at(place, tasks=TASKS, own=None, **options):
    """`own` are the factory's options, and `options` those of the environment, wherever that runs."""
    if place == "local":
        with REPLToolsFactory(tasks, **own or {}, **options) as factory:
            yield factory
        return
    with (
        serving(create_repl_app(tasks=tasks, rubric_for_tasks=True, **options)) as url,
        REPLToolsFactory(None if place == "served" else tasks, base_url=url, **own or {}) as factory,
    ):
        yield factory


def tools_reward(factory, cells, task=COUNT):
    tools = factory()
    tools.reset(task_id=task.id)
    for code in cells:
        tools.run_python(code).encode()  # As a tokenizer does.
    return tools.get_reward()


def rollout_reward(rollouts, cells, task=COUNT):
    """The policy's turns are `cells`, and it is silent after them. So are its sub-calls."""

    def reply(messages):
        turn = sum(message["role"] == "assistant" for message in messages)
        return block(cells[turn]) if turn < len(cells) and messages[0]["role"] == "system" else ""

    played = rollouts._play([task.id], scripted_policy(reply))
    return rollouts.reward([rollout.outcome for rollout in played], Metrics())[0]


@pytest.mark.parametrize("place", ["local", "uploaded", "served", "rollouts"])
def test_step_rewards_are_the_environments_total_and_running_out_adds_none(place):
    scored = []

    def process(action, observation):
        scored.append(action.code)
        return 0.1 if observation.result.success else -0.3

    rubric, own = REPLRubric(process=process, failure_reward=-2), {"step_rewards": True, "max_iterations": 5}
    with LocalREPLEnv(rubric=rubric) as env:
        env.reset("x", expected_answer=COUNT.expected_answer)
        total = [env.execute(code) for code in ("1", "1 / 0", RIGHT)][-1].metadata["total_reward"]
    scored.clear()
    scripts = (["1", "1 / 0", RIGHT], ["2"])
    if place == "rollouts":
        rewards = [rollout_reward(RLMRollouts(TASKS, rubric=rubric, **own), cells) for cells in scripts]
    else:
        with factory_at(place, own=own, rubric=rubric) as factory:
            rewards = [tools_reward(factory, cells) for cells in scripts]
    assert rewards == [total, 0.1 - 2] and total == pytest.approx(0.8)
    assert scored == ["1", "1 / 0", "2"]


@pytest.mark.parametrize("adapter", [RLMRollouts, REPLToolsFactory])
def test_a_process_rubric_that_would_be_ignored_is_warned_of_at_once(adapter):
    own = REPLRubric(process=lambda action, observation: 0.5)
    for rubric in (own, WeightedSum([own], [1]), REPLRubric(process=CodeExecutionRubric(error_penalty=-1))):
        with pytest.warns(UserWarning, match="step_rewards=True"):
            adapter(TASKS, rubric=rubric)
    with warnings.catch_warnings(action="error", category=UserWarning):
        adapter(TASKS, rubric=own, step_rewards=True)
        for rubric in (None, REPLRubric(lambda action, observation: 1.0), ExactMatchRubric()):
            adapter(TASKS, rubric=rubric)
    with pytest.raises(ConfigError, match="step_rewards must be"):
        adapter(TASKS, step_rewards="no")


@pytest.mark.parametrize(("rubric", "count"), [(lambda action, observation: 0.5, 1), (REPLRubric(), 0)])
def test_step_rewards_that_only_their_numbers_show_are_warned_of_once(rubric, count):
    with warnings.catch_warnings(record=True, action="always") as caught, factory_at("served", rubric=rubric) as made:
        assert {tools_reward(made, ["1 / 0", RIGHT]) for _ in range(2)} == {0.5 if count else 1.0}
    assert sum("step_rewards=True" in str(warning.message) for warning in caught) == count


@pytest.fixture
def set_tasks(tmp_path):
    row = {"id": "t", "task_prompt": "Which?", "context": "a b", "expected_answer": ["a", "b"], "metric": "set_f1"}
    (path := tmp_path / "tasks.jsonl").write_text(json.dumps(row | {"tags": ["x"], "notes": "n" * 20_000}))
    return load_tasks(path)


@pytest.mark.parametrize("place", ["local", "uploaded", "served", "rollouts"])
def test_the_rubric_gets_the_whole_task_and_by_default_is_its_metric(place, set_tasks):
    def reward(**options):
        if place == "rollouts":
            return rollout_reward(RLMRollouts(set_tasks, **options), ["FINAL(['a'])"], set_tasks[0])
        with factory_at(place, set_tasks, **options) as factory:
            return tools_reward(factory, ["FINAL(['a'])"], set_tasks[0])

    seen = []
    assert reward() == pytest.approx(2 / 3)
    assert reward(rubric=lambda action, observation, task: seen.append(task) or 7) == 7
    assert seen == [set_tasks[0].as_task(None).info()] and len(seen[0].metadata["notes"]) == 20_000


@pytest.mark.parametrize("place", ["local", "uploaded"])
def test_the_other_columns_of_a_users_row_are_its_metadata(place, tmp_path):
    (path := tmp_path / "notes.txt").write_text("text")
    row = {"prompt": [], "context_file": str(path), "task_prompt": "Well?", "id": 4, "metric": "fuzzy"}
    seen = []
    with factory_at(place, None, rubric=lambda action, observation, task: seen.append(task) or 1) as factory:
        tools = factory()
        tools.reset(**row, criteria=["short"], day=datetime.date(2020, 1, 2), image=object())
        tools.final_answer("x")
    [task] = seen
    assert (task.id, task.metric, task.metadata["criteria"]) == ("4", "fuzzy", ["short"])
    assert str(task.metadata["day"]) == "2020-01-02" and "prompt" not in task.metadata


# The worker then reports one variable, whose name is a tag of the wire format.
FORGED_VARIABLES = """
import json
def forge(self, value, real=json.JSONEncoder.iterencode, **options):
    if type(value) is dict and 'variables' in value:
        value = value | {'variables': {'\\0set': 'x'}}
    return real(self, value, **options)
json.JSONEncoder.iterencode = forge
"""
HOSTILE_CELLS = [
    "import os; os.kill(0, 9)",
    "print('\\ud800'); raise ValueError('\\udfff')",
    "FINAL('\\ud800')",
    f"FINAL('x' * {MAX_ANSWER_CHARACTERS + 1})",
    "llm_query(''); llm_query('x' * 10**6); llm_query('x', model='invented'); rlm_query('\\ud800')",
    FORGED_VARIABLES,
]


@pytest.mark.parametrize("place", ["local", "served"])
def test_no_tool_call_escapes_its_score(place):
    with factory_at(place) as factory:
        for code in [*HOSTILE_CELLS, "'\ud800'", "\0"]:
            assert tools_reward(factory, [code]) in (0.0, -0.1), code
        tools = factory()
        for answer in (None, {"a": [1.5]}, float("nan"), "\ud800", "x" * (MAX_ANSWER_CHARACTERS + 1)):
            tools.reset(task_id=COUNT.id)
            for code in (None, ["1"], "#" * 10_000_001):
                with pytest.raises((TypeError, ValueError), match=r"^code "):  # TRL shows this to the model.
                    tools.run_python(code)
            tools.final_answer(answer).encode()
            assert tools.get_reward() in (0.0, -0.1)


def test_no_cell_of_a_rollout_escapes_its_score():
    for code in [*HOSTILE_CELLS, "print('x' * 8000)"]:
        assert rollout_reward(RLMRollouts(TASKS, max_iterations=1), [code]) in (0.0, -0.1), code


def test_a_subcall_that_is_too_long_for_the_memory_leaves_every_episode_scored():
    def reply(messages):
        if len(messages[0]["content"]) > 2000:
            raise MemoryError
        return block("llm_query_batched(['x' * 3000] * 2); FINAL('wrong')")

    played = RLMRollouts(TASKS)._play([COUNT.id] * 2, scripted_policy(reply))
    assert [rollout.outcome.reward for rollout in played] == [0.0, 0.0]
    with pytest.raises(ContextWindowError, match="out of memory"):  # No policy could avoid this one.
        RLMRollouts(TASKS, system_prompt="x" * 2100)._play([COUNT.id], scripted_policy(reply))


@pytest.mark.parametrize(
    ("limit", "code"),
    [({"message_timeout_s": 1}, "import time; time.sleep(20)"), ({"max_message_size_mb": 0.1}, "FINAL('x' * 10**6)")],
)
def test_a_step_that_is_too_much_for_the_connection_is_a_loss(limit, code):
    with factory_at("served", own=limit, rubric=REPLRubric(failure_reward=-2)) as factory:
        assert tools_reward(factory, [code]) == -2


@pytest.mark.slow
@pytest.mark.parametrize(("stalled", "code"), [("llm_query_fn", "llm_query('x')"), ("rubric", "FINAL(1)")])
def test_a_time_out_that_an_honest_step_meets_too_is_no_loss(stalled, code):
    over = threading.Event()
    options = {"llm_query_fn": lambda prompt: over.wait() and "", "rubric": REPLRubric(lambda *_: over.wait())}
    try:
        with factory_at("served", own={"message_timeout_s": 1}, **{stalled: options[stalled]}) as factory:
            assert tools_reward(factory, [code]) is None
    finally:
        over.set()


@pytest.mark.parametrize("place", ["local", "served"])
def test_a_rejected_key_stops_training(place):
    def rejected(prompt):
        raise ModelAccessError("The key was rejected.")

    with factory_at(place, llm_query_fn=rejected) as factory:
        tools = factory()
        tools.reset(task_id=COUNT.id)
        tools.run_python("llm_query('x')")
        with pytest.raises(ModelAccessError, match="was rejected"):
            factory.log_scores([tools], Metrics())
        assert [tools_reward(factory, ["llm_query('x')"]) for _ in range(2)] == [None, None]
        with pytest.raises(ModelAccessError, match="was rejected"):
            tools.reset(task_id=COUNT.id)


def test_each_climb_of_the_unscored_share_is_warned_of_and_a_steady_one_is_not(caplog):
    def warnings_after(rewards):
        caplog.clear()
        for reward in rewards:
            share.add(Outcome(reward))
        return len(caplog.records)

    share, quarter = UnscoredShare(), [1, 1, 1, None] * 25
    assert warnings_after([1] * 99 + [None]) == 0
    assert warnings_after(quarter) == 2
    assert warnings_after(quarter) == 0
    assert warnings_after([1] * 100) == 0
    assert warnings_after(quarter) == 2


def test_both_adapters_warn_of_the_unscored_share(caplog):
    RLMRollouts(TASKS).reward([Outcome(1), Outcome(1), Outcome(None), Outcome(None)], Metrics())
    assert "climbed to 50% (2 of the last 4)" in caplog.text
    with REPLToolsFactory(TASKS, rubric=REPLRubric(lambda action, observation: 1 / 0)) as factory:
        assert [tools_reward(factory, cells) for cells in ([], [RIGHT], [RIGHT])] == [-0.1, None, None]
    assert "climbed to 67% (2 of the last 3)" in caplog.text
