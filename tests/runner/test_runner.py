import asyncio

import pytest

from rlmenv import InputError, LLMClient, LocalRLMRunner
from tests.support.scripts import Script, repl


async def test_every_kind_of_model_works_blocking_or_async():
    class Plain(LLMClient):
        async def complete(self, prompt, **kwargs):
            return "FINAL(client)"

    async def coroutine(messages, model=None):
        return f"FINAL({model})"

    assert LocalRLMRunner(Plain("http://localhost", 1)).run("", "q").final_answer == "client"
    assert (await LocalRLMRunner(coroutine).run_async("", "q", model="big")).final_answer == "big"
    assert LocalRLMRunner(lambda messages, name: f"FINAL({name})").run("", "q").final_answer == "None"


async def test_one_runner_serves_concurrent_runs():
    runner = LocalRLMRunner(lambda messages: repl("FINAL(context)"))
    results = await asyncio.gather(*(runner.run_async(str(n), "q", expected_answer="3") for n in range(6)))
    assert [(r.final_answer, r.reward, r.usage.calls) for r in results] == [(str(n), n == 3, 1) for n in range(6)]


def test_an_empty_question_is_refused():
    with pytest.raises(InputError, match="question is empty"):
        LocalRLMRunner(pytest.fail).run("abc", " ")


def test_verbose_prints_defused_lines(capsys):
    LocalRLMRunner(Script(repl("print(context); FINAL(1)")), verbose=True).run("\x1b[2Jhi", "q")
    assert "[q1.t1.c1] code\n    print(context)" in (shown := capsys.readouterr().err)
    assert "\\x1b[2Jhi" in shown and "\x1b" not in shown


def test_the_model_can_be_replaced():
    runner = LocalRLMRunner(Script("FINAL(old)"))
    runner.llm_chat_fn = Script("FINAL(new)")
    assert runner.run("", "q").final_answer == "new"
