"""Whatever a policy can bring about is scored, and no better than a wrong answer. Nothing else is its loss."""

import functools
import json
import threading
import time

import pytest

from rlmenv import (
    ConfigError,
    CustomMetricRubric,
    ExactMatchRubric,
    ExponentialDiscountingTrajectoryRubric,
    Gate,
    LLMJudge,
    LocalREPLEnv,
    LocalRLMRunner,
    REPLRubric,
    Rubric,
    Sequential,
    replay_trace,
    rescore_trace,
)
from rlmenv.episode.guest.answers import MAX_ANSWER_CHARACTERS
from rlmenv.errors import ContextWindowError, ModelUnavailableError
from rlmenv.rubrics import TaskInfo, failed
from tests.support.scripts import Script, repl

KILL = "import os; os.kill(0, 9)"


def last_step(rubric, *cells, expected="2", **options):
    with LocalREPLEnv(rubric=rubric, **options) as env:
        env.reset(context="x", expected_answer=expected)
        return [env.execute(cell) for cell in cells][-1]


def close_to(expected, answer):
    return float(abs(float(expected) - float(answer)) < 1)


def marks_words(action, observation):
    return 1.0 if observation.metadata["final_answer"].isdigit() else failed("That is no number.", -2.0)


class LastAnswer(ExponentialDiscountingTrajectoryRubric):
    def score_trajectory(self, trajectory):
        return sum(float(observation.metadata["final_answer"] or 0) for _, observation in trajectory)


@pytest.mark.parametrize(
    ("rubric", "reward"),
    [
        (REPLRubric(CustomMetricRubric(close_to)), -0.1),
        (REPLRubric(CustomMetricRubric(close_to), failure_reward=-1), -1),
        (REPLRubric(CustomMetricRubric(close_to), failure_reward=0.5), 0),
        (REPLRubric(marks_words), -2),
        (CustomMetricRubric(close_to), 0),
        (LastAnswer(), 0),
        (lambda action, observation: float(observation.metadata["final_answer"]), -0.1),
    ],
)
@pytest.mark.parametrize("answer", ["two", "nan?"])
def test_an_answer_that_the_rubric_cannot_score_is_a_loss(tmp_path, caplog, rubric, reward, answer):
    step = last_step(rubric, f"FINAL({answer!r})")
    assert (step.reward, step.metadata["final_answer"]) == (reward, answer)
    assert step.metadata["forfeit"] in caplog.text and not {"outage", "failed_scores"} & step.metadata.keys()

    runner = LocalRLMRunner(Script(f"FINAL({answer})"), rubric=rubric)
    run = runner.run("", "q", expected_answer="2", trace=tmp_path)
    assert (run.reward, run.outage, run.score.reason) == (reward, None, step.metadata["forfeit"])
    assert rescore_trace(run.trace_path, rubric).reward == reward


@pytest.mark.parametrize(("expected", "field"), [({"n": 1}, "n"), ([1], 0)])
def test_a_rubric_that_reads_json_is_tried_on_json(expected, field):
    def rubric(action, observation):
        return json.loads(observation.metadata["final_answer"])[field]

    assert last_step(rubric, "FINAL('{')", expected=expected).reward == -0.1


def test_a_cell_that_a_steps_rubric_cannot_score_is_a_failed_step():
    rubric = REPLRubric(process=lambda action, observation: 0.01 * int(observation.result.stdout or -5))
    step = last_step(rubric, "print('words')", "FINAL(2)")
    assert (step.reward, step.metadata["total_reward"], "outage" in step.metadata) == (1, 0.95, False)


def test_a_rubric_that_fails_on_any_answer_raises():
    with pytest.raises(ZeroDivisionError):
        last_step(lambda action, observation: 1 / 0, "FINAL(1)")


def test_a_rubric_that_fails_on_the_stand_in_answer_says_so():
    with pytest.raises(json.JSONDecodeError) as caught:
        last_step(
            CustomMetricRubric(lambda city, answer: json.loads(answer)["city"] == city), "FINAL('?')", expected="Oslo"
        )
    assert any("stand-in answer 'Oslo'" in note for note in caught.value.__notes__)


def test_a_forfeit_keeps_the_penalties_of_earlier_steps():
    class Hurried(ExponentialDiscountingTrajectoryRubric):
        def score_trajectory(self, trajectory):
            return (int(trajectory[-1][1].metadata["final_answer"] or 0) == 2) - len(trajectory)

    assert [last_step(Hurried(), "1", "1", f"FINAL({answer!r})").reward for answer in ("3", "two")] == [-3, -3]


class Down:
    def complete(self, prompt):
        raise ModelUnavailableError("It is down.")


class Narrow:
    def complete(self, prompt):
        if len(prompt) > 10:
            raise ContextWindowError("It is too long.")
        return "Score: 1"


def own_judge(client):
    return lambda action, observation: bool(client.complete(observation.metadata["final_answer"]))


@pytest.mark.parametrize(
    "judge",
    [
        lambda client: LLMJudge("{answer}", client),
        lambda client: LLMJudge("{answer}", client, on_error="default"),
        own_judge,
    ],
)
@pytest.mark.parametrize(("client", "reward"), [(Down(), None), (Narrow(), -0.1)])
def test_a_gate_does_not_hide_why_a_judge_failed(judge, client, reward):
    is_sentence = Gate(lambda action, observation: " " in observation.metadata["final_answer"])
    rubric = REPLRubric(Sequential(is_sentence, judge(client)))
    try:
        got = LocalRLMRunner(Script("FINAL(The disk was full.)"), rubric=rubric).run("", "q", expected_answer=2).reward
    except ModelUnavailableError:
        got = None
    assert got == reward


def test_a_rubric_that_fails_only_once_is_an_outage():
    results = iter([failed("A blip."), 1.0, 1.0])
    assert "A blip." in last_step(lambda action, observation: next(results), "FINAL(2)").metadata["outage"]


def test_a_wrong_setting_always_raises():
    def picky(expected, answer):
        if answer != expected:
            raise ConfigError("Set it up.")
        return 1

    with pytest.raises(ConfigError):
        last_step(CustomMetricRubric(picky), "FINAL(1)")


def test_a_steps_judge_that_is_down_takes_the_reward_away():
    rubric = REPLRubric(process=lambda action, observation: failed("It is down."))
    run = LocalRLMRunner(Script(repl("1"), "FINAL(2)"), rubric=rubric).run("", "q", expected_answer=2)
    assert (run.reward, run.total_reward, run.failure, run.score.value) == (None, None, "rubric", 1)


def test_a_lost_sandbox_ends_the_episode_as_a_loss(tmp_path):
    step = last_step(None, "1 / 0", KILL)
    assert (step.done, step.reward, step.metadata["stop_reason"]) == (True, -0.1, "sandbox_lost")

    run = LocalRLMRunner(Script(repl(KILL), "FINAL(2)")).run("", "q", expected_answer=2, trace=tmp_path)
    assert (run.reward, run.failure, run.final_answer, run.outage) == (-0.1, "sandbox_lost", None, None)
    assert rescore_trace(run.trace_path).reward == -0.1 and replay_trace(run.trace_path).matches


def test_a_child_that_loses_its_sandbox_is_no_outage():
    runner = LocalRLMRunner(Script(repl("FINAL(rlm_query('x'))")), sub_model=lambda messages: repl(KILL))
    run = runner.run("", "q", expected_answer=2)
    assert (run.reward, run.outage) == (0, None) and "its own sandbox" in run.final_answer


@pytest.mark.parametrize("code", ["import time; time.sleep(60)", "while True: llm_query('x')"])
def test_time_that_cells_used_up_is_a_loss(tmp_path, code):
    runner = LocalRLMRunner(Script(repl("1 / 0"), repl(code), subcall=lambda _: time.sleep(0.01) or "x"))
    run = runner.run("", "q", expected_answer=2, timeout_s=1, trace=tmp_path)
    assert (run.stop_reason, run.reward, round(run.total_reward, 6)) == ("timeout", -0.1, -0.15)
    rescored = rescore_trace(run.trace_path)
    assert (rescored.reward, rescored.total_reward) == (run.reward, run.total_reward)

    runner.llm_chat_fn = Script("FINAL(2)")
    assert runner.resume(run.trace_path, timeout_s=0.5).reward == rescore_trace(run.trace_path).reward == -0.1


@pytest.mark.parametrize(("sleep_s", "reward"), [(0.6, -0.1), (0, None)])
def test_a_deadline_in_the_rubric_belongs_to_whoever_used_the_time(tmp_path, sleep_s, reward):
    release = threading.Event()
    rubric = REPLRubric(lambda action, observation: release.wait())
    script = Script(repl(f"import time; time.sleep({sleep_s}); FINAL(2)"))
    run = LocalRLMRunner(script, rubric=rubric).run("", "q", expected_answer=2, timeout_s=1, trace=tmp_path)
    release.set()
    assert (run.stop_reason, run.final_answer, run.reward) == ("timeout", None, reward)
    assert rescore_trace(run.trace_path).total_reward == (reward or 1)


def test_the_answer_limit_binds_a_submitted_answer():
    with LocalREPLEnv() as env:
        env.reset(expected_answer="2")
        step = env.submit_final_answer("x" * (MAX_ANSWER_CHARACTERS + 1))
        assert (step.done, step.reward) == (False, -0.05) and "10,000,000 characters" in step.observation.result.stderr
        assert env.submit_final_answer(2).reward == 1


def test_a_rubric_gets_its_task_and_the_policy_does_not():
    class Listed(Rubric):
        def forward(self, action, observation):
            return observation.metadata["final_answer"] in self.task_info.metadata["accepted"]

    def by_function(action, observation, task):
        return task == TaskInfo("q", "2", {"accepted": ["hush", "two"]})

    for rubric in (REPLRubric(Listed()), by_function):
        with LocalREPLEnv(rubric=rubric) as env:
            first = env.reset("x", "q", expected_answer="2", task_metadata={"accepted": ["hush", "two"]})
            with env.fork() as branch:
                step = branch.execute("FINAL('two')")
                assert step.reward == 1 and "hush" not in repr((first, step, branch.state()))


def test_a_rubrics_own_task_is_left_alone():
    class Own(Rubric):
        def __init__(self):
            self.task_info = {"points": 3}

        def forward(self, action, observation):
            return self.task_info["points"]

    def points(action, observation, task):
        return task["points"]

    wrapper = functools.wraps(points)(lambda action, observation: points(action, observation, {"points": 3}))
    assert [last_step(rubric, "FINAL(1)").reward for rubric in (Own(), wrapper)] == [3, 3]


def test_a_functions_own_default_for_task_is_kept():
    assert last_step(lambda action, observation, task="mine": task == "mine", "FINAL(1)").reward == 1


def test_a_rubric_sees_the_usage_of_the_whole_tree():
    seen = []
    rubric = REPLRubric(ExactMatchRubric())
    rubric.register_forward_pre_hook(lambda _, action, observation: seen.append(observation.metadata["usage"]))
    script = Script(repl("rlm_query('x')"), "FINAL(2)")
    options = {"sub_model": lambda messages: "FINAL(0)", "sub_price": (1, 2), "rubric": rubric}
    run = LocalRLMRunner(script, price=(1, 2), **options).run("", "q")
    assert [usage["calls"] for usage in seen] == [2, 3] and seen[-1] == run.usage.to_dict()
    assert list(seen[-1]) == ["calls", "input_tokens", "output_tokens", "cost_usd"]

    with LocalREPLEnv(**options) as env:
        env.reset()
        env.execute("llm_query_batched(['a', 'b'])")
        with env.fork() as branch:
            branch.execute("llm_query('c')")
        env.execute("1")
    assert [usage["calls"] for usage in seen[2:]] == [2, 3, 2] and seen[2]["cost_usd"] > 0


def test_usage_has_no_cost_where_a_price_is_unknown():
    step = last_step(None, "llm_query_batched(['a', 'b'])", llm_batch_fn=lambda prompts: prompts)
    assert step.metadata["usage"] == {"calls": 2, "input_tokens": 0, "output_tokens": 0, "cost_usd": None}
