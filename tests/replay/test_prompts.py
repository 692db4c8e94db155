"""Whole prompts, rebuilt by running a trace's cells again."""

import pytest

from rlmenv import InputError, LocalRLMRunner, TraceFile, load_model
from rlmenv.replay import replay_prompts
from tests.support.model_server import ModelServer
from tests.support.scripts import Script, is_subcall, repl, task_of

CONTEXT = "\n".join(f"Line {number} of the log." for number in range(20_000))


def record(path, *cells, context=CONTEXT, **options):
    """Gives every prompt that the model got from a cell."""
    sent = []

    def model(messages):
        if is_subcall(messages):
            sent.append(messages[0]["content"])
            return "7" if len(messages) > 1 else "seven"
        if task_of(messages) == "kid":
            return repl("FINAL(llm_query(str(context)[5:]))")
        return repl([*cells, "FINAL(1)"][sum(message["role"] == "assistant" for message in messages)])

    LocalRLMRunner(model, **options).run(context, "root", trace=path)
    return sent


def test_every_prompt_comes_back_as_it_was_sent_and_the_trace_has_the_input_once(tmp_path):
    sent = record(
        path := tmp_path / "run.jsonl",
        "import random, time\nprint(time.time())\nnotes = llm_query_batched(['short', context, context.upper()])",
        "llm_query(f'{notes} {random.random()} {context}', output_type=int)",
        "rlm_query('kid', context={'log': context})",
    )
    prompts = replay_prompts(path)
    assert prompts.pop("q1.t3.c1.s1") == '{"log": "' + CONTEXT.replace("\n", "\\n") + '"}'
    assert sorted(prompts.values()) == sorted(prompt for prompt in sent if prompt != "short")
    assert list(prompts)[2:] == ["q1.t2.c1.s1", "q1.t2.c1.s1.a2", "q1.t3.c1.s1.t1.c1.s1"]
    assert path.stat().st_size < 1.2 * len(CONTEXT)


def test_a_prompt_that_comes_out_differently_is_left_out_even_if_its_ends_are_the_same(tmp_path):
    unrepeatable = "import uuid\nllm_query(context + uuid.uuid4().hex + context)"
    record(path := tmp_path / "run", unrepeatable, "llm_query(context)")
    assert replay_prompts(path) == {"q1.t2.c1.s1": CONTEXT}


def test_a_resumed_run_has_its_prompts(tmp_path):
    record(path := tmp_path / "run", "llm_query_batched([context, context[1:]])", max_llm_calls=2, max_batch_workers=1)
    LocalRLMRunner(Script(repl("FINAL(1)"), subcall=lambda _: "no")).resume(path)
    assert replay_prompts(path) == {"q1.t1.c1.s1": CONTEXT, "q1.t1.c1.s2": CONTEXT[1:]}


def test_another_input_is_refused(tmp_path):
    record(TraceFile(path := tmp_path / "run", source="log"), "llm_query(context)")
    with pytest.raises(InputError, match="The input has changed"):
        replay_prompts(path, context=CONTEXT + ".")


@pytest.mark.parametrize("secret", ["env-8c9d0e1f2a3b4c5d", "8c9d0e1f"], ids=["long", "as long as its stand-in"])
def test_a_credential_stays_hidden_whether_or_not_the_environment_still_has_it(tmp_path, monkeypatch, secret):
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    context, path = CONTEXT + secret + CONTEXT, tmp_path / "run"
    record(TraceFile(path, source="log"), "llm_query_batched([context, context[:5000]])", context=context)
    start = {"q1.t1.c1.s2": CONTEXT[:5000]}
    assert replay_prompts(path, context=context) == {"q1.t1.c1.s1": f"{CONTEXT}[hidden]{CONTEXT}"} | start
    monkeypatch.delenv("SERVICE_TOKEN")
    assert replay_prompts(path, context=context) == start


def test_a_key_that_only_the_runs_client_knew_stays_hidden(tmp_path):
    context = CONTEXT + (key := "key-0a1b2c3d") + CONTEXT
    with ModelServer([repl("FINAL(llm_query(context))"), "no"]) as server:
        model = load_model("m", base_url=server.base_url, api_key=key, context_window=10**6)
        result = LocalRLMRunner(model).run(context, "q", trace=TraceFile(tmp_path / "run", source="log"))
    assert result.final_answer == "no" and replay_prompts(result.trace_path, context=context) == {}
