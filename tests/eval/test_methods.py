import json

import pytest

from rlmenv import AccountLimitError, ContextWindowError, rescore_trace
from rlmenv.eval import COMPARISON, evaluate
from rlmenv.llm.function import FunctionClient
from rlmenv.tasks import load_tasks
from tests.eval.support import results_in, write_tasks
from tests.support.scripts import is_subcall, repl


def test_the_four_methods_differ_in_what_the_model_may_do(tmp_path, out):
    async def model(messages):
        if is_subcall(messages):
            return "one call" if "Add up" in messages[0]["content"] else "a sub-call"
        if "Add up" not in messages[1]["content"]:
            return repl("FINAL('a child')")
        offered = "llm_query_batched" in messages[0]["content"]
        return repl(f"FINAL(f\"{offered} {{rlm_query('Help.')[:29]}}\")")

    summary = evaluate(write_tasks(tmp_path, 1), model, out=out, methods=COMPARISON)
    assert list(summary.by_method) == ["plain", "repl", "depth1", "depth2"]
    assert {result.method: (result.final_answer, result.usage.calls) for result in results_in(out)} == {
        "plain": ("one call", 1),
        "repl": ("False Error: Sub-calls are switched", 1),
        "depth1": ("True a sub-call", 2),
        "depth2": ("True a child", 2),
    }


@pytest.mark.parametrize(
    ("reply", "reward"),
    [
        ("110", 1),
        ("FINAL(3)? No.\nFINAL(110)", 1),
        ('FINAL("110")', 1),
        ("<think>3</think>110", 1),
        ("3", 0),
        ("", -0.1),
    ],
)
def test_plain_reads_a_marker_or_the_whole_reply(tmp_path, reply, reward):
    assert evaluate(write_tasks(tmp_path, 1), lambda messages: reply, methods="plain").mean_reward == reward


@pytest.mark.parametrize(
    ("options", "refusal", "least", "most"),
    [
        ({}, None, 19_900, 20_000),
        ({"truncate_to": 500}, None, 500, 500),
        ({"context_window": 2000}, None, 5500, 6000),
        ({}, ContextWindowError, 2500, 4000),
        ({}, AccountLimitError, 2500, 4000),
    ],
)
def test_plain_shows_as_much_of_the_start_as_fits(out, options, refusal, least, most):
    prompts = []

    async def model(messages):
        if refusal and len(messages[0]["content"]) > 4000:
            raise refusal("too long")
        prompts.append(messages[0]["content"])
        return "0"

    tasks = load_tasks("needle?size=20KB&count=1")
    evaluate(tasks, model, out=out, methods="plain", **options)
    [result], [prompt], context = results_in(out), prompts, tasks[0].load_context()
    assert least <= result.context_shown <= most
    assert prompt.startswith(context[: result.context_shown] + "\n") and tasks[0].task_prompt in prompt
    assert ("cut off" in prompt) is (result.context_shown < len(context))


def test_plain_shows_a_structured_context_as_json_and_obeys_the_budget(tmp_path):
    path = tmp_path / "tasks.jsonl"
    path.write_text(json.dumps({"id": 1, "task_prompt": "Echo.", "context": {"a": 1}, "expected_answer": '{"a": 1}'}))

    async def echo(messages):
        return messages[0]["content"].splitlines()[0]

    assert evaluate(path, echo, methods="plain").mean_reward == 1
    assert evaluate(path, echo, methods="plain", max_total_tokens=5).stop_reasons == {"budget": 1}


@pytest.mark.parametrize("trait", [{"small": True}, {"small": True, "briefing": "bare"}])
def test_a_small_model_keeps_its_own_prompt_without_subcalls(tmp_path, trait):
    prompts = []
    client = FunctionClient(lambda messages: prompts.append(messages) or "FINAL(110)", "model")
    vars(client).update(trait)
    evaluate(write_tasks(tmp_path, 1), client, methods="repl,depth1")
    assert prompts[0] == prompts[1]


def test_plain_is_watched_traced_and_scored_again_like_any_run(tmp_path, out):
    events = []
    evaluate(write_tasks(tmp_path, 1), lambda messages: "FINAL(110)", out=out, methods="plain", on_event=events.append)
    [result] = results_in(out)
    assert [type(event).__name__ for event in events] == [
        "RunStarted",
        "CallStarted",
        "CallFinished",
        "StepFinished",
        "RunFinished",
    ]
    assert (result.reward, result.iterations, rescore_trace(out / result.trace).reward) == (1, 1, 1)
