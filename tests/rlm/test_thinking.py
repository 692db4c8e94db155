"""Whole runs of models that think, or that write code in forms which are not run."""

import json

import pytest

from rlmenv import LocalREPLEnv, LocalRLMRunner, ModelError, load_model, replay_trace
from rlmenv.llm.base import Reply
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT_BARE
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, repl

DRAFT, GOOD = f"Maybe\n{repl('FINAL(0)')}\nNo.", repl("FINAL(context[2:])")
CUT = Reply(f"<think>{DRAFT}", 1, 1, truncated=True)
ONLY_REASONING = Reply("", 1, 1, reasoning=DRAFT)


def run(model, trace=None, **options):
    return LocalRLMRunner(model, **options).run("k=91", "What is k?", expected_answer="91", trace=trace)


def test_a_cut_thought_that_the_template_opened_is_neither_run_nor_returned():
    cut = Response(DRAFT, truncated=True)
    replies = ["Hm.</think>" + repl("print(llm_query('a'))"), cut, cut, f"Hm.</think>{GOOD}"]
    with ModelServer(replies) as server:
        result = run(load_model("m", base_url=server.base_url))
    assert result.final_answer == "91" and "Maybe" not in str(result.messages)
    assert "Error: m reached its token limit" in server.requests[2].prompt


@pytest.mark.parametrize(
    ("reply", "told", "names"),
    [
        (CUT, "cut off", ["max_tokens", "--max-tokens", "--reasoning-effort", "--no-thinking"]),
        (ONLY_REASONING, "all thinking", ["reasoning field", "reasoning parser"]),
    ],
)
def test_three_turns_with_no_reply_end_the_run_and_are_scored(reply, told, names):
    script = Script(reply)
    result = run(script)
    assert (result.stop_reason, result.reward, result.outage, len(script.turns)) == ("refused", -0.1, None, 3)
    assert all(name in result.error for name in names) and told in script.heard(1)
    with pytest.raises(ModelError, match=names[0]):
        LocalRLMRunner(script).run("", "q")
    assert names[0] in run(script, max_iterations=1).error


def test_turns_with_no_reply_count_only_in_a_row():
    assert run(Script(CUT, CUT, repl("1"), CUT, ONLY_REASONING, GOOD)).final_answer == "91"


def test_a_run_that_thinking_stopped_is_resumed(tmp_path):
    run(Script(repl("k = 91"), CUT), path := tmp_path / "trace.jsonl")
    result = LocalRLMRunner(Script(repl("FINAL(k)"))).resume(path)
    assert (result.final_answer, result.iterations, replay_trace(path).final_answer) == ("91", 2, "91")


def test_a_trace_that_went_on_after_many_blank_turns_is_resumed(tmp_path):
    run(Script("", "", "", "", GOOD), path := tmp_path / "trace.jsonl")
    events = [json.loads(line) for line in path.read_text().splitlines()]
    cut = [event for event in events if event.get("event") == "call_finished" and not event.get("text")]
    for event in cut:
        event["truncated"] = True
    path.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert (len(cut), LocalRLMRunner(pytest.fail).resume(path).final_answer) == (4, "91")


@pytest.mark.parametrize(("reply", "reason"), [(CUT, "thinking filled max_tokens"), (ONLY_REASONING, "only reasoning")])
def test_a_subcall_with_only_thinking_is_an_error_and_no_outage(reply, reason):
    result = run(Script(repl("FINAL(llm_query('a'))"), subcall=lambda _: reply))
    assert result.final_answer.startswith("Error: ") and reason in result.final_answer
    assert (result.outage, result.reward) == (None, 0)


def test_a_users_function_returns_no_thinking_to_a_cell():
    replies = {"a": "[THINK]Maybe 1.[/THINK]2", "b": "<think>Maybe 1."}
    with LocalREPLEnv(llm_batch_fn=lambda prompts: [replies[prompt] for prompt in prompts]) as env:
        env.reset()
        printed = env.execute("print(*llm_batch(['a', 'b']))").observation.result.stdout
    assert printed == "2 Error: llm_batch_fn wrote only reasoning, and no reply.\n"


def test_the_model_is_told_why_its_code_did_not_run_unless_it_was_trained_on_other_words():
    replies = "<code>\nprint(context)\n</code>\nOutput: k=12\nFINAL(12)", GOOD
    full, bare = Script(*replies), Script(*replies)
    assert run(full).final_answer == run(bare, system_prompt=RLM_SYSTEM_PROMPT_BARE).final_answer == "91"
    assert "code did not run" in full.heard(1)
    assert (
        bare.heard(1) == "Your reply had no code to run. Write a ```repl block, or give your answer with FINAL(value)."
    )


def test_a_missing_variable_lists_the_known_ones():
    script = Script(repl("import re\nnotes = total = 1"), "FINAL_VAR(digest)", GOOD)
    run(script)
    assert "Your variables: notes, total." in script.heard(2)


def test_a_first_turn_that_may_be_a_cut_thought_is_not_run_then_or_on_a_resume(tmp_path):
    result = run(Script(Reply(DRAFT, 1, 1, truncated=True), GOOD), path := tmp_path / "trace.jsonl")
    resumed = LocalRLMRunner(pytest.fail).resume(path)
    assert result.final_answer == resumed.final_answer == replay_trace(path).final_answer == "91"
    assert resumed.messages[2::2] == result.messages[2::2]


def test_a_resume_remembers_that_the_template_opens_the_thought(tmp_path):
    turns = "Hm.</think>" + repl("r = llm_query('a')"), "Hm.</think>" + repl("FINAL(r)")
    script = Script(*turns, subcall=lambda _: Reply(DRAFT, 1, 1, truncated=True))
    first = run(script, path := tmp_path / "trace.jsonl")
    assert "token limit" in first.final_answer
    assert (LocalRLMRunner(script).resume(path).final_answer, len(script.subcalls)) == (first.final_answer, 2)


@pytest.mark.parametrize(
    ("spec", "options"), [("anthropic:claude-sonnet-5-6", {}), ("openai:gpt-6-luna", {}), ("m", {"thinking": False})]
)
def test_a_cut_turn_is_run_where_no_template_can_have_opened_a_thought(spec, options):
    with ModelServer(Response(f"Let me look.\n{GOOD}\nAnd so on", truncated=True)) as server:
        assert run(load_model(spec, base_url=server.base_url, **options)).final_answer == "91"
    assert len(server.requests) == 1
