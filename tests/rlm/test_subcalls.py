"""Sub-calls and children."""

import asyncio
import json
import threading

import pytest

import rlmenv
from rlmenv import LocalRLMRunner, ModelAccessError
from rlmenv.rlm.models import locate_sub_model
from rlmenv.trace.events import CallFinished, CallStarted, RunFinished, SubcallFailed
from tests.support.model_server import ModelServer
from tests.support.scripts import Script, by_task, is_subcall, repl, task_of


def final_json(expression):
    return repl(f"import json\nFINAL(json.dumps({expression}))")


def test_a_prompt_is_sent_verbatim_and_its_reply_is_cut_exactly():
    script = Script(repl("FINAL(llm_query(' {a}\\n'))"))
    assert LocalRLMRunner(script, result_truncation_limit=8).run("", "q").final_answer == "echo: {a"
    assert script.subcalls == [" {a}\n"]


def test_a_child_gets_its_task_and_its_own_variable():
    chat = by_task(
        root=repl("x = 1\nFINAL(rlm_query('kid', context={'n': 4}))"), kid=repl("FINAL((context, 'x' in dir()))")
    )
    seen = []
    runner = LocalRLMRunner(
        chat, on_subcall_start=lambda *args: seen.append(args), on_subcall_complete=lambda *args: seen.append(args)
    )
    result = runner.run("", "root")
    assert result.final_answer == "({'n': 4}, False)"
    assert [(t.depth, t.prompt_preview, t.result_preview, t.error) for t in result.child_traces] == [
        (1, "kid", "({'n': 4}, False)", None)
    ]
    assert seen == [(1, "default", "kid"), (1, "default", result.child_traces[0].duration_s, None)]


def test_with_no_context_the_prompt_is_the_variable_and_only_an_excerpt_is_sent():
    sent = []

    def chat(messages):
        sent.append(messages)
        return repl(
            "FINAL(rlm_query('kid\\n' + 'z' * 500_000))" if task_of(messages) == "root" else "FINAL(len(context))"
        )

    assert LocalRLMRunner(chat).run("", "root").final_answer == "500004"
    assert len(str(sent[1])) < 10_000 and "also your `context`" in sent[1][-1]["content"]


def test_at_the_depth_limit_a_recursive_call_is_a_plain_one():
    runner = LocalRLMRunner(
        Script(repl("FINAL(rlm_query('a', context='b'))")), max_depth=1, on_subcall_start=pytest.fail
    )
    result = runner.run("", "q")
    assert (result.final_answer, result.child_traces) == ("echo:a\n\nb", [])


def test_depth_three_with_two_workers_finishes_within_the_bound():
    replies = by_task(
        root=repl("FINAL(sum(map(int, rlm_query_batched(['kid'] * 3))))"),
        kid=repl("FINAL(sum(map(int, rlm_query_batched(['leaf'] * 3))))"),
        leaf=repl("FINAL(len(rlm_query_batched(['a', 'b'])))"),
    )
    flying = peak = 0

    async def chat(messages):
        nonlocal flying, peak
        flying += 1
        peak = max(peak, flying)
        await asyncio.sleep(0.01)
        flying -= 1
        return replies(messages)

    events = []
    result = LocalRLMRunner(chat, max_depth=3, max_batch_workers=2, on_event=events.append).run("", "root")
    assert (result.final_answer, peak, result.usage.calls) == ("18", 2, 1 + 3 + 9 + 18)
    assert sorted(trace.depth for trace in result.child_traces) == [1] * 3 + [2] * 9
    for run in (event for event in events if isinstance(event, RunFinished)):
        below = [e.usage for e in events if isinstance(e, CallFinished) and e.id.startswith(run.id + ".")]
        assert run.usage == sum(below, rlmenv.Usage())


def test_max_children_total_is_exact_across_the_tree():
    chat = by_task(
        root=repl("FINAL(rlm_query_batched(['kid'] * 4))"),
        kid=repl("FINAL(rlm_query_batched(['leaf'] * 6))"),
        leaf="FINAL(1)",
    )
    started, events = [], []
    runner = LocalRLMRunner(
        chat, max_depth=3, max_children_total=9, on_subcall_start=lambda *a: started.append(a), on_event=events.append
    )
    assert len(runner.run("", "root").child_traces) == len(started) == 9
    refusals = [event.error for event in events if isinstance(event, SubcallFailed)]
    assert len(refusals) == 4 + 24 - 9 and all("max_children_total exceeded" in error for error in refusals)


def test_prompts_past_the_batch_limit_each_get_an_error():
    chat = by_task(root=final_json("rlm_query_batched(['kid'] * 4, contexts=list('abcd'))"), kid=repl("FINAL(context)"))
    replies = json.loads(LocalRLMRunner(chat, max_children_per_batch=2).run("", "root").final_answer)
    assert [reply[:29] for reply in replies] == ["a", "b"] + ["Error: max_children_per_batch"] * 2


def test_a_child_that_hangs_or_gives_up_is_an_error_not_an_answer():
    chat = by_task(root=final_json("rlm_query_batched(['spin', 'mute'])"), spin=repl("while True: pass"), mute="Hm.")
    result = LocalRLMRunner(chat, per_child_timeout_s=1.5, max_iterations=1).run("", "root")
    spin, mute = json.loads(result.final_answer)
    assert spin.startswith("Error: child timeout") and mute.startswith("Error: max_iterations")
    assert all(trace.error and trace.result_preview is None for trace in result.child_traces)


def test_a_failed_call_keeps_its_place_and_is_reported():
    script = Script(repl("print(llm_batch(['1', '0', '2']))"), "FINAL(x)", subcall=lambda p: str(2 // int(p)))
    assert LocalRLMRunner(script).run("", "q").usage.calls == 5
    assert "['2', 'Error: ZeroDivisionError" in script.heard(1) and "1 of 3 sub-calls failed" in script.heard(1)


def test_a_sub_model_that_never_worked_ends_the_run():
    def rejected(messages):
        raise ModelAccessError("The key was rejected.")

    with pytest.raises(ModelAccessError):
        LocalRLMRunner(Script(repl("llm_query('x')"), "FINAL(a guess)"), sub_model=rejected).run("", "q")


def test_sub_model_and_model_names_reach_the_function():
    def chat(messages, model=None):
        return model if is_subcall(messages) else repl(f"FINAL(({model!r}, llm_query('a'), llm_query('a', 'third')))")

    result = LocalRLMRunner(chat, sub_model="small").run("", "q", model="big")
    assert result.final_answer == "('big', 'small', 'third')"


def test_ids_are_the_same_on_a_rerun():
    chat = by_task(
        root=repl("1") + "\n" + repl("llm_batch(['a', 'b']); FINAL(rlm_query('kid'))"),
        kid=repl("FINAL(llm_query('c'))"),
    )
    for _ in range(2):
        events = []
        LocalRLMRunner(chat, on_event=events.append).run("", "root")
        assert sorted((e.id, e.parent) for e in events if isinstance(e, CallStarted)) == [
            ("q1.t1", "q1"),
            ("q1.t1.c2.s1", "q1.t1.c2"),
            ("q1.t1.c2.s2", "q1.t1.c2"),
            ("q1.t1.c2.s3.t1", "q1.t1.c2.s3"),
            ("q1.t1.c2.s3.t1.c1.s1", "q1.t1.c2.s3.t1.c1"),
        ]


def test_a_child_returns_a_typed_value():
    def chat(messages):
        if task_of(messages) == "root":
            return repl("FINAL(sum(rlm_query('kid', output_type=list[int])))")
        return repl("FINAL([1, 2])" if "refused" in messages[-1]["content"] else "FINAL('one, two')")

    assert LocalRLMRunner(chat).run("", "root").final_answer == "3"


def test_a_typed_call_at_the_depth_limit_is_retried_then_refused():
    replies = iter(["four", "4"] + ["no"] * 3)
    script = Script(final_json("[rlm_query('n?', output_type=int) for _ in 'ab']"), subcall=lambda p: next(replies))
    good, bad = json.loads(LocalRLMRunner(script, max_depth=1).run("", "q").final_answer)
    assert good == 4 and bad.startswith("Error: The answer was refused")


def test_a_watcher_that_raises_or_hangs_does_not_stop_the_run(caplog):
    release = threading.Event()
    chat = by_task(root=repl("FINAL(rlm_query('kid'))"), kid="FINAL(ok)")
    runner = LocalRLMRunner(chat, on_subcall_start=lambda *a: 1 / 0, on_subcall_complete=lambda *a: release.wait())
    assert runner.run("", "root").final_answer == "ok"
    release.set()
    assert "ZeroDivisionError" in caplog.text


def test_a_reply_cut_by_the_token_limit_is_reported_and_replays(tmp_path):
    script = Script(
        repl("print(llm_batch(['a', 'b']))"), "FINAL(1)", subcall=lambda p: rlmenv.Reply(p, 1, 1, None, p == "a")
    )
    LocalRLMRunner(script).run("", "q", trace=tmp_path / "run.jsonl")
    assert "['a', 'b']\n1 of 2 replies were cut off" in script.heard(1)
    assert rlmenv.replay_trace(tmp_path / "run.jsonl").divergence is None


def test_facts_about_the_sub_model_do_not_drop_the_runs_model():
    def chat(messages, model=None):
        return model if is_subcall(messages) else repl("FINAL(llm_query('a'))")

    assert LocalRLMRunner(chat, sub_context_window=9000).run("", "q", model="big").final_answer == "big"


def test_another_providers_sub_model_keeps_its_own_address(monkeypatch):
    with ModelServer(repl("FINAL(llm_query('a'))")) as root, ModelServer("from the other") as other:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", f"{other.endpoint}:{other.port}")
        monkeypatch.setenv("ANTHROPIC_API_KEY", "the-other-key")
        result = LocalRLMRunner("m", base_url=root.base_url, sub_model="anthropic:c").run("", "q")
    assert result.final_answer == "from the other" and "the-other-key" not in repr(root.requests + root.listings)


@pytest.mark.parametrize(
    ("sub", "root", "base_url", "located"),
    [
        ("small", "big", "URL", ("small", "URL")),
        ("small", "hf:big", None, ("hf:small", None)),
        ("small", "local:big", None, ("local:small", None)),
        ("small", "local:big", "URL", ("small", "URL")),
        ("openai:small", "big", "URL", ("openai:small", None)),
        ("openai:small", "openai:big", "URL", ("openai:small", "URL")),
        ("anthropic:small", "big", "URL", ("anthropic:small", None)),
        ("anthropic:small", "local:big", "URL", ("anthropic:small", "URL")),
    ],
)
def test_where_a_sub_model_runs(sub, root, base_url, located):
    assert locate_sub_model(sub, root, base_url) == located


def test_a_preview_has_only_what_the_cell_asked():
    seen = []
    script = Script(repl("FINAL(rlm_query('Add 2 and 2.'))"), "FINAL(4)")
    result = LocalRLMRunner(script, on_subcall_start=lambda *args: seen.append(args[2])).run("", "q")
    assert seen == [child.prompt_preview for child in result.child_traces] == ["Add 2 and 2."]


@pytest.mark.parametrize("call", ["llm_query('a')", "rlm_query('a')"])
def test_a_sub_model_with_no_text_takes_the_reward_but_not_the_answer(call, tmp_path):
    runner = LocalRLMRunner(Script(repl(call), "FINAL(1)"), sub_model=lambda messages: None)
    result = runner.run("", "q", expected_answer=2, trace=tmp_path)
    assert (result.final_answer, result.reward, result.failure) == ("1", None, "no_reply")
    assert rlmenv.rescore_trace(result.trace_path).reward is None


def test_a_root_with_no_text_is_scored():
    assert LocalRLMRunner(lambda messages: None, max_iterations=1).run("", "q", expected_answer=2).reward == -0.1
