"""The cache of sub-calls' replies, in real runs."""

import argparse
import functools
import itertools
import re
import shutil

import pytest

from rlmenv import (
    ConfigError,
    LLMClient,
    LocalRLMRunner,
    ModelError,
    OpenAIClient,
    Usage,
    evaluate,
    load_model,
    replay_trace,
)
from rlmenv.llm.base import Reply
from rlmenv.llm.function import FunctionClient
from rlmenv.rlm.identity import identity_of
from rlmenv.trace.events import CallFinished
from tests.support.model_server import ModelServer
from tests.support.scripts import Script, repl
from tests.support.traces import TREE, TREE_ANSWER, TREE_CONTEXT, Plan, of_kind, read_whole


@pytest.fixture
def ask(tmp_path):
    """Run one cell with a cache, and give its answer."""

    def run(code, sub_model, context="", **options):
        runner = LocalRLMRunner(Script(repl(code)), sub_model=sub_model, cache=tmp_path / "cache", **options)
        return runner.run(context, "q").final_answer

    return run


def test_a_grown_input_pays_only_for_what_is_new_and_hits_need_no_budget_or_server(ask):
    code = "FINAL(llm_query_batched(context.split()))"
    with ModelServer(lambda request: request.prompt.upper()) as server:
        models = [load_model("m", base_url=server.base_url, api_key=f"key-{number}") for number in range(3)]
        ask(code, models[0], "a b")
        assert ask(code, models[1], "a b c") == "['A', 'B', 'C']"
    assert sorted(request.prompt for request in server.requests) == ["a", "b", "c"]
    assert ask(code, models[2], "c a", max_llm_calls=1) == "['C', 'A']"


def test_equal_prompts_stay_separate_samples(ask):
    numbers = itertools.count()

    async def model(messages):
        return str(next(numbers))

    first = ask("FINAL(' '.join(llm_query_batched(['a', 'a'])))", model)
    assert sorted(first.split()) == ["0", "1"]
    assert ask("FINAL(' '.join(llm_query('a') for _ in range(3)))", model) == f"{first} 2"


def test_no_failure_is_kept_and_a_retry_that_succeeds_is(ask):
    bad = {"error": None, "blank": " ", "cut": Reply("so", 1, 1, truncated=True), "thought": "<think>x</think>"}
    asked = []

    async def model(messages):
        asked.append(name := messages[0]["content"].split()[0])
        if name == "error" or (name == "flaky" and asked.count(name) == 1):
            raise ModelError("Declined.")
        return bad.get(name, "7" if name == "mended" and len(messages) > 1 else "seven")

    code = f"""
llm_query_batched({list(bad)})
if llm_query('flaky').startswith('Error'):
    llm_query('flaky')
FINAL(llm_query_batched(['wrong', 'mended'], output_type=int)[1])"""
    assert ask(code, model) == "7"
    paid = len(asked)
    assert ask(code, model) == "7"
    assert sorted(asked[paid:]) == sorted([*bad, "wrong", "wrong", "wrong"])


def test_classify_pays_again_only_for_its_last_group_and_for_replies_that_it_could_not_use(ask):
    asked = []

    async def model(messages):
        asked.append(prompt := messages[0]["content"])
        if re.search(r"row [01]\b", prompt):
            return '"yes"' if "JSON" in prompt else "It depends."
        return "\n".join(f"{number}. yes" for number in re.findall(r"^(\d+)\. ", prompt, re.MULTILINE)) or "yes"

    code = "FINAL(classify([f'row {n}' for n in range(int(context))], ['yes', 'no']).count('yes'))"
    assert ask(code, model, "391") == "391"
    paid = len(asked)
    assert ask(code, model, "395") == "395"
    rows = sorted(int(row) for row in re.findall(r"row (\d+)", " ".join(asked[paid:])))
    assert rows == [0, 1, *range(390, 395)]


def test_childrens_turns_are_cached_but_their_cells_run_and_the_trace_needs_no_cache(tmp_path):
    marks, cache, trace = [], tmp_path / "cache", tmp_path / "run.jsonl"
    plan = Plan(root=TREE["root"], kid=["mark()\nloud = llm_query(context)", "FINAL(loud + '!')"])
    tools = {"mark": lambda: marks.append(1)}
    LocalRLMRunner(plan, cache=cache, tools=tools).run(TREE_CONTEXT, "root")
    paid = len(plan.answered)
    result = LocalRLMRunner(plan, cache=cache, tools=tools).run(TREE_CONTEXT, "root", trace=trace)
    assert (result.final_answer, result.usage.calls, len(marks)) == (TREE_ANSWER, 3, 4)
    assert plan.answered[paid:] == ["root:1", "root:2", "root:3"]
    assert [call.usage for call in of_kind(read_whole(trace), CallFinished) if call.cached] == [Usage()] * 10

    shutil.rmtree(cache)
    assert replay_trace(trace).matches
    lines = trace.read_text().splitlines(keepends=True)
    trace.write_text("".join(lines[: next(n for n, line in enumerate(lines) if '"q1.t3"' in line)]))
    paid = len(plan.answered)
    assert LocalRLMRunner(plan, tools=tools).resume(trace).final_answer == TREE_ANSWER
    assert plan.answered[paid:] == ["root:3"] and not cache.exists()


def test_a_child_with_no_answer_keeps_its_sub_calls_but_not_its_turns(ask):
    plan = Plan(kid=["llm_query('x')", "pass"])
    for _ in range(2):
        assert "no answer" in ask("FINAL(rlm_query('kid', context='c'))", plan, max_iterations=1)
    assert plan.answered == ["kid:1", "x", "kid:2", "kid:1", "kid:2"]


def test_another_name_at_the_same_endpoint_is_another_model(ask):
    async def model(messages, model="own"):
        return model

    assert ask("FINAL(llm_query('a'))", model) == "own"
    assert ask("FINAL(llm_query('a', 'other'))", model) == "other"


def test_each_setting_of_a_hosted_model_counts_and_no_credential_does():
    def identity(url="http://localhost:1/v1", name="m", **settings):
        return identity_of(OpenAIClient(url, None, name, **settings))

    changes = {
        "url": "http://localhost:2/v1",
        "name": "n",
        "system_prompt": "Be brief.",
        "temperature": 1.0,
        "max_tokens": 9,
        "reasoning_effort": "low",
        "thinking": True,
        "top_p": 0.5,
        "extra_body": {"seed": 1},
        "headers": {"X-Route": "b"},
    }
    assert len({identity(), *(identity(**{name: value}) for name, value in changes.items())}) == 1 + len(changes)
    assert identity("http://localhost:1/v1?key=a", api_key="b", headers={"X-Token": "c"}, timeout_s=1) == identity()


def test_new_weights_in_a_folder_are_another_model(tmp_path, monkeypatch):
    monkeypatch.setattr("rlmenv.llm.local.require_local_extra", lambda: None)  # No weights are loaded.
    (tmp_path / "config.json").write_text("{}")
    before = identity_of(load_model(f"local:{tmp_path}"))
    assert identity_of(load_model(f"local:{tmp_path}")) == before
    (tmp_path / "model.safetensors").write_bytes(b"new")
    assert identity_of(load_model(f"local:{tmp_path}")) != before


def test_a_users_model_is_known_by_its_code_and_all_that_it_holds():
    class Own(LLMClient):
        def __init__(self, voice):
            self.voice = voice

    def holding(value):
        return lambda messages: value

    def at(base_url):
        return lambda messages: base_url

    def models():
        held = ["a", "b", {"model": "a"}, {"model": "b"}, *(OpenAIClient("http://localhost", n, "m") for n in (1, 2))]
        functions = [*map(holding, held), at("a"), at("b"), lambda messages: "a", lambda messages: "b"]
        functions += [functools.partial(max, "a"), functools.partial(max, "b")]
        return [identity_of(each) for each in (Own("a"), Own("b"), *(FunctionClient(f, "model") for f in functions))]

    assert models() == models() and len(set(models())) == 14


def test_an_evaluation_refuses_a_cache(tmp_path):
    with pytest.raises(ConfigError, match="take no cache"):
        evaluate("needle?count=1&size=1000", Script("FINAL(1)"), cache=tmp_path)


@pytest.mark.parametrize("cache", [True, ""])
def test_a_cache_is_a_path(cache):
    with pytest.raises(ConfigError, match="path of a folder"):
        LocalRLMRunner(Script(), cache=cache)


def test_a_resumed_run_does_not_take_one_cached_sample_twice(tmp_path):
    def runner(**options):
        return LocalRLMRunner(
            root, sub_model=load_model("m", base_url=server.base_url), cache=tmp_path / "c", **options
        )

    def root(messages):
        return repl("first = llm_query('x')" if len(messages) == 2 else "FINAL(first + llm_query('x'))")

    with ModelServer(["0", "1"]) as server:
        trace = runner().run("", "q", trace=tmp_path / "run.jsonl").trace_path
        lines = trace.read_text().splitlines(keepends=True)
        trace.write_text("".join(itertools.takewhile(lambda line: '"q1.t2' not in line, lines)))
        assert runner().resume(trace).final_answer == "01"


def test_a_function_that_reads_its_model_from_parsed_arguments_is_another_model_under_others():
    def model_for(arguments):
        return FunctionClient(lambda messages: arguments.model, "sub_model")

    small, again, large = (identity_of(model_for(argparse.Namespace(model=name))) for name in ("s", "s", "l"))
    assert small == again != large
