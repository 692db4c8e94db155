import asyncio

import pytest

from rlmenv import (
    ConfigError,
    ContextWindowError,
    DirectLMBackend,
    InputError,
    LocalRLMRunner,
    ModelUnavailableError,
    Reply,
    read_trace,
    replay_trace,
)
from rlmenv.trace import events as ev
from tests.support.scripts import Script, repl
from tests.support.traces import TREE, TREE_ANSWER, TREE_CALLS, TREE_CONTEXT, Plan, of_kind, read_whole


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def run_into_outage(plan, path, context="", **options):
    with pytest.raises(ModelUnavailableError):
        LocalRLMRunner(plan, **options).run(context, "root", trace=path)
    plan.down.clear()


def finished_calls(path):
    return sum(call.error is None for call in of_kind(read_trace(path), ev.CallFinished))


def cut(path, share):
    data = path.read_bytes()
    start = data.index(b"\n", data.index(b"run_started")) + 1
    path.write_bytes(data[: start + int((len(data) - start) * share)])


@pytest.mark.parametrize("share", [0, 0.22, 0.3, 0.55, 0.7, 0.8, 0.99])
def test_a_run_cut_off_twice_pays_only_for_what_the_file_lacks(path, share):
    LocalRLMRunner(Plan(**TREE), price=(1, 3)).run(TREE_CONTEXT, "root", expected_answer=TREE_ANSWER, trace=path)
    for kept in (share, 0.8):
        cut(path, kept)
        plan, held = Plan(**TREE), finished_calls(path)
        result = LocalRLMRunner(plan, price=(1, 3), max_children_total=2).resume(path)
        assert (result.final_answer, result.reward, len(result.child_traces)) == (TREE_ANSWER, 1.0, 2)
        assert held + len(plan.answered) == result.usage.calls == len(TREE_CALLS)
        assert read_whole(path).usage == result.usage
    assert replay_trace(path).final_answer == TREE_ANSWER


def test_the_failures_of_an_outage_are_tried_again(path):
    plan = Plan(down=["y", "kid two:2", "root:3"], **TREE)
    run_into_outage(plan, path, TREE_CONTEXT)
    assert replay_trace(path).matches
    result = LocalRLMRunner(plan).resume(path)
    assert (result.final_answer, sorted(plan.answered)) == (TREE_ANSWER, TREE_CALLS)
    assert result.usage.calls == len(TREE_CALLS) + 3 and not of_kind(read_whole(path), ev.SubcallFailed)
    assert replay_trace(path).matches


def test_a_failure_that_the_model_has_worked_around_stands(path):
    cells = ["r = llm_query_batched(['a', 'b'])", "s = llm_query('again ' + r[1][:5])", "FINAL(s)"]
    plan = Plan(down=["b", "root:3"], root=cells)
    run_into_outage(plan, path)
    plan.answered.clear()
    assert (LocalRLMRunner(plan).resume(path).final_answer, plan.answered) == ("AGAIN ERROR", ["root:3"])


def test_a_larger_budget_counts_what_was_spent_and_replaces_a_guess(path):
    def model(messages):
        if messages[0]["role"] == "user":
            bought.append(messages[0]["content"])
            return "ok"
        if len(messages) == 2:
            return repl("r = llm_query_batched(list('abcdef'))")
        return "FINAL(a guess)" if "failed" in messages[-1]["content"] else repl("FINAL(r.count('ok'))")

    bought = []
    assert LocalRLMRunner(model, max_llm_calls=4).run("", "q", trace=path).final_answer == "a guess"
    assert replay_trace(path).final_answer == "a guess"
    same = LocalRLMRunner(model, max_llm_calls=4).resume(path)
    assert (same.final_answer, same.usage.calls) == ("a guess", 4)
    more = LocalRLMRunner(model, max_llm_calls=7).resume(path)
    assert (more.final_answer, more.usage.calls, len(bought)) == ("a guess", 7, 4)
    enough = LocalRLMRunner(model, max_llm_calls=10).resume(path)
    assert (enough.final_answer, enough.usage.calls, sorted(bought)) == ("6", 10, list("abcdef"))
    assert read_whole(path).usage == enough.usage and replay_trace(path).final_answer == "6"
    assert LocalRLMRunner(pytest.fail).resume(path).final_answer == "6"


def test_more_turns_replace_a_forced_guess(path):
    LocalRLMRunner(Script(repl("x = 42"), "FINAL(a guess)"), max_iterations=1).run("", "q", trace=path)
    assert LocalRLMRunner(pytest.fail, max_iterations=1).resume(path).stop_reason == "forced"
    result = LocalRLMRunner(Script(repl("FINAL(x)")), max_iterations=2).resume(path)
    assert (result.final_answer, result.stop_reason, result.usage.calls) == ("42", "final", 3)
    assert read_whole(path).usage == result.usage and replay_trace(path).final_answer == "42"


BLANK = Reply("", 10, 10, truncated=True)


@pytest.mark.parametrize("killed", [False, True])
def test_a_subcall_that_spent_its_tokens_on_nothing_is_tried_again(path, killed):
    turns = repl("r = llm_query('a')"), repl("FINAL(r)")
    assert (
        "token limit" in LocalRLMRunner(Script(*turns, subcall=lambda _: BLANK)).run("", "q", trace=path).final_answer
    )
    if killed:
        path.write_text(path.read_text().partition('{"event":"subcall_failed"')[0])
    script = Script(turns[1], subcall=str.upper)
    assert LocalRLMRunner(script).resume(path).final_answer == "A" and "cut off" not in script.heard(0)
    assert replay_trace(path).final_answer == "A"


def test_a_subcall_whose_replies_had_the_wrong_type_is_tried_again(path):
    code = repl("FINAL(rlm_query('a', output_type=int))")
    first = LocalRLMRunner(Script(code, subcall=lambda _: "many"), max_depth=1).run("", "q", trace=path)
    result = LocalRLMRunner(Script(subcall=lambda _: "3"), max_depth=1).resume(path)
    assert first.final_answer.startswith("Error: ") and (result.final_answer, result.usage.calls) == ("3", 5)
    assert read_whole(path).usage == result.usage and replay_trace(path).final_answer == "3"


def test_last_turns_that_spent_their_tokens_on_nothing_are_taken_again(path):
    first = LocalRLMRunner(Script(BLANK, repl("x = 42"), BLANK), max_iterations=4).run("", "q", trace=path)
    assert (first.stop_reason, first.usage.calls) == ("max_iterations", 5)
    result = LocalRLMRunner(Script(repl("FINAL(x)")), max_iterations=4).resume(path)
    assert (result.final_answer, result.iterations, result.usage.calls) == ("42", 3, 6)
    assert read_whole(path).usage == result.usage and replay_trace(path).final_answer == "42"
    with LocalRLMRunner(Script(repl("FINAL(x + 1)"))).reopen(path) as conversation:
        messages = conversation.ask("And one more?").messages
    replies = [message["content"] for message in messages[2::2]]
    assert replies == ["(empty reply)", repl("x = 42"), repl("FINAL(x)"), repl("FINAL(x + 1)")]


def test_a_cell_that_was_stopped_in_an_earlier_question_stays_undone(path):
    script = Script(repl("x = 1"), repl("x = 2\nwait()"), repl("FINAL(x)"))

    async def scenario():
        async def wait():
            question.cancel()
            await asyncio.Event().wait()

        runner = LocalRLMRunner(script, tools=[wait])
        with runner.conversation("", trace=path) as conversation:
            question = asyncio.create_task(conversation.ask_async("First?"))
            await asyncio.wait([question])
            second = await conversation.ask_async("Second?")
        return second.final_answer, (await runner.resume_async(path)).final_answer

    assert asyncio.run(scenario()) == ("1", "1") and replay_trace(path).matches


def test_a_resume_does_not_get_around_the_limit_on_a_batch(path):
    plan = Plan(root=["FINAL(rlm_query_batched(['kid a', 'kid b'], contexts=[1, 2])[1])"], kid=["FINAL(1)"])
    LocalRLMRunner(plan, max_children_per_batch=1).run("", "root", trace=path)
    assert "max_children_per_batch" in LocalRLMRunner(pytest.fail, max_children_per_batch=1).resume(path).final_answer


def test_output_that_changes_and_another_prompt_cost_no_finished_turn(path):
    plan = Plan(down=["root:3"], root=["import time\nprint(time.time_ns(), object())", "x = 6", "FINAL(x * 7)"])
    run_into_outage(plan, path)
    assert LocalRLMRunner(plan, system_prompt="New wording.").resume(path).final_answer == "42"
    assert plan.answered == ["root:1", "root:2", "root:3"]
    assert of_kind(read_whole(path), ev.CallStarted)[-1].new_messages == plan.prompts["root:3"]


def test_subcalls_in_another_order_get_their_own_replies(path):
    code = (
        "import random\nfrom concurrent.futures import ThreadPoolExecutor\n"
        "words = random.SystemRandom().sample('abcdefghij', 10)\n"
        "replies = dict(zip(words, ThreadPoolExecutor(4).map(llm_query, words)))"
    )
    plan = Plan(down=["root:2"], root=[code, "FINAL(''.join(replies[word] for word in sorted(words)))"])
    run_into_outage(plan, path)
    assert LocalRLMRunner(plan).resume(path).final_answer == "ABCDEFGHIJ"
    assert len(plan.answered) == 12 and replay_trace(path).matches


def test_a_tool_is_not_run_again(path):
    def send(text):
        sent.append(text)
        return len(sent)

    sent, plan = [], Plan(down=["root:2"], root=["ids = [send('a'), send('a')]", "FINAL(ids + [send('a')])"])
    run_into_outage(plan, path, tools=[send])
    with pytest.raises(ConfigError, match="tools that this one lacks: send"):
        LocalRLMRunner(plan).resume(path)
    assert LocalRLMRunner(plan, tools=[send]).resume(path).final_answer == "[1, 2, 3]"
    assert replay_trace(path).final_answer == "[1, 2, 3]" and len(sent) == 3


def test_a_custom_backend_is_not_asked_again(path):
    options = {"backend_factory": lambda chat, **_: DirectLMBackend(chat)}
    plan = Plan(down=["b", "root:2"], root=["r = llm_query_batched(['a', 'b'])", "FINAL(''.join(r))"])
    run_into_outage(plan, path, **options)
    assert LocalRLMRunner(plan, **options).resume(path).final_answer == "AB"
    assert sorted(plan.answered) == ["a", "b", "root:1", "root:2"] and replay_trace(path).matches


def test_a_conversation_comes_back_with_its_variables_and_history(path):
    script = Script(repl("x = llm_query('a')\nFINAL(1)"), repl("x += '!'"), repl("y = 2"))
    with LocalRLMRunner(script, max_llm_calls=3, max_iterations=9).conversation({1: (2,)}, trace=path) as conversation:
        conversation.ask("First?")
        assert conversation.ask("Second?").stop_reason == "budget"
        before = conversation.ask("Third?", output_type=list[str])
    script = Script(repl("FINAL([x, str(context)])"), repl("FINAL(y)"))
    with LocalRLMRunner(script).reopen(path) as conversation:
        third, fourth = conversation.resume(), conversation.ask("Fourth?")
    assert (third.output, third.usage.calls, fourth.final_answer) == (["echo:a!", "{1: (2,)}"], 4, "2")
    assert script.turns[0][:9] == before.messages[:9] and len(script.turns[0]) == len(before.messages)
    assert [run.id for run in read_whole(path).questions] == ["q1", "q2", "q3", "q4"] and not script.subcalls
    assert replay_trace(path).matches


@pytest.mark.parametrize("window", [3000, None], ids=["known", "found by a refusal"])
def test_a_compacted_history_is_rebuilt_for_nothing(path, window):
    def model(messages):
        if sum(len(message["content"]) for message in messages) > 12_000:
            raise ContextWindowError("Too long.")
        if "Write brief notes" in messages[-1]["content"]:
            return "Notes."
        return repl("print('x' * 2500)\nif 'chat_history' in dir():\n    FINAL(len(chat_history))")

    first = LocalRLMRunner(model, context_window=window).run("", "q", trace=path)
    again = LocalRLMRunner(pytest.fail, context_window=window).resume(path)
    assert first.stop_reason == "final" and (again.final_answer, again.usage) == (first.final_answer, first.usage)
    assert replay_trace(path).final_answer == first.final_answer


def test_a_cancelled_run_resumes_but_not_while_it_is_being_written(path):
    async def scenario():
        plan, waiting = Plan(root=["FINAL(llm_query_batched(['a', 'b']))"]), asyncio.Event()

        async def hangs(messages):
            if messages[-1]["content"] == "b":
                waiting.set()
                await asyncio.Event().wait()
            return await plan(messages)

        run = asyncio.create_task(LocalRLMRunner(hangs).run_async("", "root", trace=path))
        await waiting.wait()
        with pytest.raises(ConfigError, match="still writing"):
            await LocalRLMRunner(plan).resume_async(path)
        run.cancel()
        await asyncio.wait([run])
        assert read_whole(path).ending("q1").stop_reason == "cancelled"
        return (await LocalRLMRunner(plan).resume_async(path)).final_answer, plan.answered

    assert asyncio.run(scenario()) == ("['A', 'B']", ["root:1", "a", "b"])
    read_whole(path)


def test_another_input_is_refused(path):
    LocalRLMRunner(Plan(root=["FINAL(1)"])).run("one", "root", trace=path)
    before = path.read_bytes()
    with pytest.raises(InputError, match="The input has changed"):
        LocalRLMRunner(pytest.fail).resume(path, context="two")
    assert path.read_bytes() == before


def test_a_guess_is_replaced_even_if_the_first_resume_died_in_its_retry(path):
    plan = Plan(down=["b"], root=["r = llm_query_batched(['a', 'b'])", "FINAL('a guess')"])
    LocalRLMRunner(plan).run("", "root", trace=path)
    plan = Plan(root=["", "FINAL(''.join(r))"])
    LocalRLMRunner(plan).resume(path)
    data = path.read_bytes()
    path.write_bytes(data[: data.index(b'{"event":"turn_set_aside"')])
    assert (LocalRLMRunner(plan).resume(path).final_answer, plan.answered.count("b")) == ("AB", 1)


@pytest.mark.parametrize(
    ("cells", "answer"),
    [
        (["s = llm_query('join ' + llm_query('b')[0])", "FINAL(s)"], "JOIN B"),
        (["r = llm_query('b')\nassert r == 'B'\nFINAL(r)", "print(r)"], "B"),
    ],
    ids=["its cell now sends another prompt", "its cell now answers"],
)
def test_a_run_replays_after_a_retry_changed_its_course(path, cells, answer):
    plan = Plan(down=["b", "root:2" if "join" in cells[0] else "root:3"], root=cells)
    run_into_outage(plan, path)
    for _ in range(2):
        assert LocalRLMRunner(plan).resume(path).final_answer == answer
        replay = replay_trace(path)
        assert (replay.divergence, replay.final_answer) == (None, answer)


@pytest.mark.parametrize("questions", [1, 2])
def test_a_cell_that_the_sandbox_now_refuses_stops_the_resume(path, tmp_path, questions):
    (folder := tmp_path / "data").mkdir()
    (folder / "count").write_text("42")
    cells = [f"total = 0\ntotal += int(open({str(folder / 'count')!r}).read())", *["FINAL(total)"] * questions]
    runner = LocalRLMRunner(Script(*map(repl, cells)), readable_paths=[folder])
    with runner.conversation("", trace=path) as conversation:
        assert [conversation.ask("q").final_answer for _ in range(questions)] == ["42"] * questions
    with pytest.raises(ConfigError, match=r"q1\.t1\.c1 .*PermissionError"):
        LocalRLMRunner(pytest.fail).resume(path)
    assert LocalRLMRunner(pytest.fail, readable_paths=[folder]).resume(path).final_answer == "42"


def test_a_turn_that_is_taken_again_records_its_own_tool_calls(path):
    tools = {"count": lambda: 7}
    script = Script(repl("x = 1"), repl("FINAL(count())"))
    assert LocalRLMRunner(script, tools=tools, max_iterations=1).run("", "q", trace=path).stop_reason == "forced"
    assert LocalRLMRunner(Script(repl("FINAL(count())")), tools=tools).resume(path).stop_reason == "final"
    assert replay_trace(path).final_answer == "7"


@pytest.mark.parametrize("dies", [False, True], ids=["at once", "after a resume that died"])
def test_a_child_that_guessed_in_an_outage_is_taken_up_again(path, dies):
    root = ["r = rlm_query('kid', context='x')", "FINAL('a guess')"]
    plan = Plan(down=["x"], root=root, kid=["loud = llm_query(context)", "FINAL('no idea')"])
    LocalRLMRunner(plan).run("", "root", trace=path)
    assert LocalRLMRunner(plan).resume(path).final_answer == "a guess" and len(plan.answered) == 4
    plan = Plan(root=["", "FINAL(r)"], kid=["", "FINAL(loud)"])
    if dies:
        LocalRLMRunner(plan).resume(path)
        path.write_bytes(path.read_bytes().partition(b'{"event":"turn_set_aside"')[0])
        del plan.answered[1:]
    assert (LocalRLMRunner(plan).resume(path).final_answer, plan.answered) == ("X", ["x", "kid:2", "root:2"])
    assert read_whole(path).usage.calls == 9 and replay_trace(path).final_answer == "X"


def test_what_a_lost_cell_paid_for_reaches_its_retry_after_a_resume(path):
    plan = Plan(down=["root:2"], root=["llm_query('a')\nimport os; os._exit(1)", "FINAL(llm_query('a'))"])
    run_into_outage(plan, path)
    assert (LocalRLMRunner(plan).resume(path).final_answer, plan.answered) == ("A", ["root:1", "a", "root:2"])
    assert replay_trace(path).final_answer == "A"
