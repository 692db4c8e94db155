import asyncio
from collections import Counter

import pytest

from rlmenv import ContextWindowError, ModelAccessError, ModelError, ModelUnavailableError, Sandbox, SandboxError
from rlmenv.eval import EvalStoppedError, Status, evaluate, formatting, read_summary
from rlmenv.rubrics import CustomMetricRubric, REPLRubric
from rlmenv.rubrics.score import failed
from rlmenv.tasks import load_tasks
from tests.eval.support import SOLUTION, number_of, results_in, solver, write_tasks
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import is_subcall, repl


def test_an_outage_is_retried_and_what_it_wasted_is_counted(tmp_path, out):
    calls = 0

    async def model(messages):
        nonlocal calls
        calls += 1
        if calls == 2:
            raise ModelUnavailableError("busy")
        return repl("x = 1") if calls == 1 else SOLUTION

    summary = evaluate(write_tasks(tmp_path, 1), model, out=out)
    [result] = results_in(out)
    assert (summary.mean_reward, summary.errors, summary.failed_attempts, summary.usage.calls) == (1, 0, 1, 3)
    assert (result.usage.calls, result.wasted.calls) == (1, 2)


@pytest.mark.parametrize("method", ["rlm", "plain"])
def test_a_lasting_outage_is_shown_apart_and_a_resume_makes_it_good(tmp_path, out, method):
    down, calls = True, Counter()

    async def model(messages):
        calls[number := number_of(messages)] += 1
        if down and number == 1:
            raise ConnectionError("reset by peer")
        return f"FINAL({number + 110})"

    tasks = write_tasks(tmp_path, 2)
    summary = evaluate(tasks, model, out=out, methods=method)
    assert (summary.mean_reward, summary.scored, summary.errors, calls) == (1, 1, 1, {0: 1, 1: 3})
    assert "1 x ConnectionError: reset by peer" in formatting.warnings(summary)
    assert results_in(out)[1].reward is None

    down = False
    summary = evaluate(tasks, model, out=out, methods=method)
    assert (summary.episodes, summary.scored, summary.errors, calls) == (2, 2, 0, {0: 1, 1: 4})
    assert (summary.failed_attempts, summary.error_messages) == (3, {})


@pytest.mark.parametrize("helper", ["llm_query", "rlm_query"])
def test_an_outage_in_a_subcall_is_not_marked_wrong(tmp_path, helper):
    failures = 1

    async def model(messages):
        nonlocal failures
        if is_subcall(messages) or "Add up, number" not in messages[1]["content"]:
            if failures:
                failures -= 1
                raise ModelUnavailableError("busy")
            return "110" if is_subcall(messages) else "FINAL(110)"
        return repl(f"FINAL({helper}('What is the sum?'))")

    summary = evaluate(write_tasks(tmp_path, 1), model)
    assert (summary.mean_reward, summary.failed_attempts) == (1, 1)


def test_a_childs_sandbox_that_fails_is_not_marked_wrong(tmp_path, monkeypatch):
    open_sandbox = Sandbox.open

    async def only_for_the_root(options, *, context, **settings):
        if context == "Sum?":
            raise SandboxError("out of processes")
        return await open_sandbox(options, context=context, **settings)

    monkeypatch.setattr(Sandbox, "open", only_for_the_root)
    summary = evaluate(write_tasks(tmp_path, 1), lambda messages: repl("FINAL(rlm_query('Sum?'))"), retries=0)
    assert (summary.mean_reward, summary.error_messages) == (None, {"out of processes": 1})


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (ContextWindowError("too long"), "llm_query('x')"),
        (ModelError("refused"), "llm_query('x')"),
        (ModelAccessError("no such model"), "llm_query('x', model='invented')"),
    ],
)
def test_a_subcall_that_fails_by_the_models_own_doing_is_scored(tmp_path, error, call):
    async def model(messages, model=None):
        if is_subcall(messages):
            raise error
        return repl(f"FINAL({call})")

    summary = evaluate(write_tasks(tmp_path, 1), model)
    assert (summary.mean_reward, summary.failed_attempts) == (0, 0)


@pytest.mark.parametrize("method", ["rlm", "plain"])
def test_a_time_out_has_no_reward_and_is_not_tried_again(tmp_path, out, method):
    async def hangs(messages):
        await asyncio.Event().wait()

    summary = evaluate(write_tasks(tmp_path, 1), hangs, out=out, timeout_s=0.05, methods=method)
    assert (summary.mean_reward, summary.interval, summary.unscored, summary.failed_attempts) == (None, None, 1, 0)
    assert summary.stop_reasons == {"timeout": 1} and "timed out" in formatting.warnings(summary)[0]


def test_a_rubrics_fallback_is_an_error_and_not_a_score(tmp_path):
    summary = evaluate(write_tasks(tmp_path, 1), solver, rubric=lambda *_: failed("the judge is down"), retries=0)
    assert (summary.mean_reward, summary.errors) == (None, 1)
    assert "the judge is down" in next(iter(summary.error_messages))


def test_a_rejected_key_stops_everything_at_once(tmp_path, out):
    with ModelServer(Response("Incorrect API key", status=401)) as server, pytest.raises(ModelAccessError):
        evaluate(write_tasks(tmp_path, 200), "m", base_url=server.base_url, out=out, concurrency=2)
    assert len(server.requests) <= 2
    assert (read_summary(out).episodes, read_summary(out).missing) == (0, 200)


def test_errors_in_a_row_stop_it_and_do_not_bar_the_way_of_a_resume(tmp_path, out):
    async def model(messages):
        if number_of(messages) < 12:
            raise ModelUnavailableError("down")
        return "FINAL(0)"

    options = {"out": out, "methods": "plain", "concurrency": 1, "retries": 0, "traces": False}
    tasks = write_tasks(tmp_path, 15)
    with pytest.raises(EvalStoppedError, match=r"10 errors in a row\. The last: down"):
        evaluate(tasks, model, **options)
    assert (read_summary(out).errors, read_summary(out).missing) == (10, 5)
    summary = evaluate(tasks, model, **options)
    assert (summary.errors, summary.scored, summary.missing) == (12, 3, 0)


def test_a_context_that_has_gone_is_an_error_of_its_task(tmp_path, out):
    path = write_tasks(tmp_path, 1)
    tasks = load_tasks(path)
    path.unlink()
    evaluate(tasks, solver, out=out)
    [result] = results_in(out)
    assert (result.status, result.failed_attempts, result.trace) == (Status.ERROR, 1, None)


@pytest.mark.parametrize(
    ("code", "stop_reason"),
    [
        ("import os; os.kill(0, 9)", "sandbox_lost"),
        ("import time; time.sleep(60)", "timeout"),
        ("FINAL('breaks the rubric')", "final"),
    ],
)
def test_an_ending_that_the_policy_brings_about_is_a_failure_and_is_not_tried_again(tmp_path, code, stop_reason):
    calls = []
    rubric = REPLRubric(outcome=CustomMetricRubric(lambda expected, answer: int(answer) == int(expected)))
    timeout_s = 0.5 if stop_reason == "timeout" else None
    summary = evaluate(
        write_tasks(tmp_path, 1), lambda messages: calls.append(1) or repl(code), rubric=rubric, timeout_s=timeout_s
    )
    assert (summary.mean_reward, summary.strict_mean_reward, summary.stop_reasons) == (-0.1, -0.1, {stop_reason: 1})
    assert (summary.failed_attempts, len(calls), summary.forfeits) == (0, 1, stop_reason == "final")
    assert any("invalid literal" in line for line in formatting.warnings(summary)) == (stop_reason == "final")


@pytest.mark.parametrize(
    ("rubric", "failure_reward"),
    [
        (None, -0.1),
        (REPLRubric(failure_reward=-3), -3),
        (REPLRubric(failure_reward=0.5), 0),
        (lambda action, observation: -7, -7),
    ],
)
def test_dropping_out_never_beats_a_real_failure(tmp_path, rubric, failure_reward):
    async def model(messages):
        if number_of(messages):
            raise ModelUnavailableError("down")
        return "110"

    summary = evaluate(write_tasks(tmp_path, 2), model, methods="plain", samples=2, retries=0, rubric=rubric)
    strict = (summary.mean_reward + failure_reward) / 2
    assert (summary.failure_reward, summary.to_dict()["strict_mean_reward"]) == (failure_reward, strict)
    assert ["Mean, unscored as failures", f"{strict:.3f}"] in formatting.table_by_method(summary)
    assert f"at {failure_reward:g}, the mean is {strict:.3f}" in formatting.warnings(summary)[-1]
