"""Every failure has a kind, and whoever plays a task agrees on whether its reward counts."""

import asyncio
import json

import pytest

from rlmenv import (
    ContextWindowError,
    FailureKind,
    LocalREPLEnv,
    LocalRLMRunner,
    ModelAccessError,
    ModelError,
    ModelUnavailableError,
    REPLRubric,
    SubcallError,
    evaluate,
    load_tasks,
    read_trace,
    rescore_trace,
)
from rlmenv.eval import read_results
from rlmenv.rubrics import failed
from rlmenv.trace import events as ev
from rlmenv.train import REPLToolsFactory, roll_out
from tests.support.scripts import Script, is_subcall, repl
from tests.support.traces import Plan, of_kind
from tests.train.fakes import TOKENIZER, ScriptedSampler

TASKS = load_tasks("count", count=1, sizes="1KB")
TASK = TASKS[0]
CELL = f"llm_query('fine'); llm_query('bad'); FINAL({TASK.expected_answer!r})"


def fails_with(error):
    def sub_model(messages):
        if messages[-1]["content"] == "bad" and error is not None:
            raise error
        return "ok"

    return sub_model


@pytest.mark.parametrize(
    ("error", "rubric", "reward", "kind"),
    [
        (None, None, 1.0, None),
        (ContextWindowError("too long"), None, 1.0, None),
        (ModelError("refused"), None, 1.0, None),
        (ModelUnavailableError("down"), None, None, "model_unavailable"),
        (ConnectionError("down"), None, None, "unexpected"),
        (None, REPLRubric(lambda action, observation: failed("down", 0.5)), None, "rubric"),
    ],
)
def test_every_way_to_play_a_task_gives_the_same_reward(tmp_path, error, rubric, reward, kind):
    options = {"sub_model": fails_with(error), "rubric": rubric}
    question = {"task_prompt": TASK.task_prompt, "expected_answer": TASK.expected_answer}

    run = LocalRLMRunner(Script(repl(CELL)), **options).run("", **question, trace=tmp_path / "run")
    assert (run.reward, run.failure, run.final_answer) == (reward, kind, str(TASK.expected_answer))
    assert (run.outage is None) if kind is None else ("down" in run.outage)
    ending = read_trace(run.trace_path).ending("q1")
    assert (ending.reward, ending.outage, ending.failure) == (reward, run.outage, kind)
    assert rescore_trace(run.trace_path, rubric).reward == reward

    evaluate(TASKS, Script(repl(CELL)), out=tmp_path / "out", retries=0, **options)
    assert [(result.reward, result.failure) for result in read_results(tmp_path / "out")] == [(reward, kind)]

    with REPLToolsFactory(TASKS, **options) as factory:
        tools = factory()
        tools.reset(task_id=TASK.id)
        tools.run_python(CELL)
        assert tools.get_reward() == reward

    rollout = asyncio.run(roll_out(TASK, ScriptedSampler(lambda _: repl(CELL), batch_size=1), TOKENIZER, **options))
    assert rollout.reward == reward and ("down" in str(rollout.error)) == (reward is None)


def test_an_environment_names_the_kind_of_its_outage_and_so_does_its_fork():
    with LocalREPLEnv(sub_model=fails_with(ModelUnavailableError("down"))) as env:
        env.reset()
        with env.fork() as before:
            assert env.execute("llm_query('bad')").observation.metadata["outage_kind"] == "model_unavailable"
            assert "outage" not in before.execute("1").observation.metadata
        with env.fork() as after:
            assert after.execute("1").observation.metadata["outage"] == "down"


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("1", None),
        ("1 / 0", "exception"),
        ("raise RuntimeError('TimeoutError: the step timed out')", "exception"),
        ("open('/no/such/file')", "resource"),
        ("while True: pass", "step_timeout"),
        ("import os; os._exit(1)", "crash"),
        ("FINAL('one')", "wrong_type"),
    ],
)
def test_a_cells_events_carry_the_kind_of_its_failure(tmp_path, code, kind):
    limit = {"step_timeout_s": 0.2} if kind == "step_timeout" else {}
    result = LocalRLMRunner(Script(repl(code), "FINAL(1)"), **limit).run("", "q", output_type=int, trace=tmp_path)
    trace = read_trace(result.trace_path)
    assert [of_kind(trace, event)[0].failure for event in (ev.CellFinished, ev.StepFinished)] == [kind, kind]


@pytest.mark.parametrize(
    ("call", "options", "kind"),
    [
        ("llm_query('x')", {"max_llm_calls": 2}, "budget"),
        ("rlm_query_batched(['x'])", {"max_children_per_batch": 0}, "batch_limit"),
        ("rlm_query('x')", {"max_children_total": 0}, "budget"),
        ("rlm_query('x', context='')", {"per_child_timeout_s": 1e-9}, "timeout"),
        ("rlm_query('x', output_type=int)", {"max_depth": 1}, "wrong_type"),
        ("llm_query('x' * 900)", {"sub_context_window": 100}, "context_window"),
        ("llm_query('x', 'invented')", {"sub_model": lambda messages, model: {}[model]}, "unknown_model"),
        ("llm_query('x')", {"sub_model": lambda messages: SubcallError("max_children_per_batch exceeded")}, "refused"),
        ("rlm_query('x')", {"sub_model": lambda messages: "Hm.", "max_iterations": 2}, "no_answer"),
    ],
)
def test_a_subcall_that_fails_by_the_policys_doing_has_its_kind_and_is_scored(tmp_path, call, options, kind):
    result = LocalRLMRunner(Script(repl(call), "FINAL(1)"), **options).run("", "q", expected_answer=1, trace=tmp_path)
    assert [event.failure for event in of_kind(read_trace(result.trace_path), ev.SubcallFailed)] == [kind]
    assert (result.reward, result.outage, FailureKind(kind).is_outage) == (1.0, None, False)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"max_iterations": 1}, "no_answer"), ({"max_llm_calls": 1}, "budget"), ({"context_window": 9}, "context_window")],
)
def test_a_run_with_no_answer_says_which_limit_it_met(options, kind):
    result = LocalRLMRunner(Script("Hm."), **options).run("", "q", expected_answer=1)
    assert (result.failure, result.outage, result.reward) == (kind, None, -0.1)


def test_a_steps_judge_that_overflows_is_the_rubrics_failure(tmp_path):
    def judge(action, observation):
        raise ContextWindowError("The judge's window.")

    with pytest.raises(ContextWindowError, match="judge's window"):
        LocalRLMRunner(Script(repl("1")), rubric=REPLRubric(process=judge)).run("", "q", trace=tmp_path / "run")
    assert read_trace(tmp_path / "run").ending("q1").failure == "rubric"


class Quiet:
    def __init__(self, chat, **_):
        self.chat = chat

    def query(self, prompt, model=None):
        try:
            return self.chat([{"role": "user", "content": prompt}])
        except (ConnectionError, ModelAccessError):
            return "no idea"

    query_batched = recursive_query = recursive_query_batched = query


def test_an_outage_that_a_backend_hides_still_takes_the_reward(tmp_path):
    runner = LocalRLMRunner(Script(repl(CELL)), sub_model=fails_with(ConnectionError("down")), backend_factory=Quiet)
    result = runner.run("", "q", expected_answer=TASK.expected_answer, trace=tmp_path)
    assert (result.reward, result.outage) == (None, "ConnectionError: down")
    assert rescore_trace(result.trace_path).reward is runner.resume(result.trace_path).reward is None


@pytest.mark.parametrize("call", ["llm_query('b')", "rlm_query('kid', context='')"], ids=["in a cell", "in a child"])
@pytest.mark.parametrize(("later", "reward"), [("pass", 1.0), ("llm_query('c')", None)], ids=["retried", "standing"])
def test_a_resumed_run_has_a_reward_only_if_its_outage_was_made_good(tmp_path, call, later, reward):
    plan = Plan(down=["b"], root=[call, later, "FINAL(1)"], kid=["llm_query('b')", "FINAL(0)"])
    assert LocalRLMRunner(plan).run("", "root", expected_answer=1, trace=tmp_path / "run").reward is None
    plan.down.clear()
    assert LocalRLMRunner(plan).resume(tmp_path / "run").reward == reward
    assert rescore_trace(tmp_path / "run").reward == reward


def test_a_kind_from_a_later_release_reads_as_unknown(tmp_path):
    LocalRLMRunner(Script(repl("1 / 0"), "FINAL(1)")).run("", "q", trace=(path := tmp_path / "run"))
    path.write_text(path.read_text().replace('"failure":"exception"', '"failure":"solar_flare"'))
    assert of_kind(read_trace(path), ev.CellFinished)[0].failure is FailureKind.UNKNOWN


def test_an_outages_cause_is_stored_without_its_credential(tmp_path):
    def model(messages):
        if is_subcall(messages):
            raise ConnectionError("no route to https://user:hunter2hunter2@example.test")
        return repl("llm_query('x'); FINAL(1)")

    LocalRLMRunner(model).run("", "q", trace=(path := tmp_path / "run"))
    assert "hunter2" not in path.read_text() and "no route" in json.loads(path.read_text().splitlines()[-1])["outage"]


def test_a_resume_whose_first_retry_succeeds_is_scored_again_as_it_was(tmp_path):
    script = Script(repl("FINAL(next((r for r in map(llm_query, ['bad'] * 3) if r == 'ok'), 0))"))
    LocalRLMRunner(script, sub_model=fails_with(ConnectionError())).run(
        "", "q", expected_answer="ok", trace=tmp_path / "r"
    )
    assert LocalRLMRunner(script, sub_model=fails_with(None)).resume(tmp_path / "r").reward == 1.0
    assert rescore_trace(tmp_path / "r").reward == 1.0


def test_a_rejected_key_that_a_backend_hides_stops_an_evaluation():
    with pytest.raises(ModelAccessError):
        evaluate(TASKS, Script(repl(CELL)), sub_model=fails_with(ModelAccessError("no key")), backend_factory=Quiet)


def test_a_cell_cannot_cause_an_outage_by_naming_the_placeholder_model():
    with LocalREPLEnv(llm_batch_fn=lambda prompts, model: {}[model]) as env:
        env.reset()
        observation = env.execute("llm_query_batched(['p'], model='default')").observation
    assert "KeyError" in observation.result.stdout and "outage" not in observation.metadata
