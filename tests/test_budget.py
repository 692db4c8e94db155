"""One ledger for the tree, against a real SDK on a loopback server where usage matters."""

import asyncio
import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import BudgetExceededError, ConfigError, LocalRLMRunner, Price, Usage
from rlmenv.budget import Budget, Claim, Ledger
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, is_subcall, repl

FAN_OUT = repl("rs = llm_query_batched(['word ' * 200] * 60)\nprint(sum(r.startswith('Error: ') for r in rs))")


def spender(cost=None):
    """Fans out, then answers. Each sub-call writes as much as it is allowed."""

    def reply(request):
        if is_subcall(request.messages):
            allowed = request.body.get("max_tokens") or request.body["max_completion_tokens"]
            return Response("ok", input_tokens=250, output_tokens=allowed, cost=cost and cost * allowed, delay_s=0.01)
        text = FAN_OUT if len(request.messages) == 2 else "FINAL(done)"
        return Response(text, input_tokens=800, output_tokens=50, cost=cost and cost * 50)

    return reply


def test_calls_never_overshoot_and_the_root_keeps_the_last():
    script = Script(FAN_OUT, "FINAL(done)")
    result = LocalRLMRunner(script, max_llm_calls=10).run("", "q")
    assert (result.final_answer, result.usage.calls, len(script.subcalls)) == ("done", 10, 8)
    assert "52 x Error: max_llm_calls exceeded" in script.heard(1)


def test_a_spent_budget_is_a_result():
    result = LocalRLMRunner(Script(repl("1")), max_llm_calls=3).run("", "q", expected_answer="1")
    assert (result.final_answer, result.stop_reason, result.usage.calls, result.reward) == (None, "budget", 3, -0.1)
    assert "max_llm_calls" in result.error


def test_the_defaults_bound_a_runaway_model():
    async def runaway(messages):
        return "x" if is_subcall(messages) else repl("llm_batch(['x'] * 1500)")

    result = LocalRLMRunner(runaway).run("", "q")
    assert (result.stop_reason, result.usage.calls) == ("budget", 2000)


def test_parallel_calls_cannot_overshoot_the_tokens():
    with ModelServer(spender()) as server:
        result = LocalRLMRunner("m", base_url=server.base_url, max_total_tokens=40_000, max_batch_workers=30).run(
            "", "q"
        )
    assert result.final_answer == "done" and 30_000 < result.usage.total_tokens <= 40_000


@pytest.mark.parametrize(("price", "cost"), [((1.0, 10.0), None), (None, 1e-5)], ids=["stated", "reported"])
def test_parallel_calls_cannot_overshoot_the_cost(price, cost):
    with ModelServer(spender(cost)) as server:
        runner = LocalRLMRunner("m", base_url=server.base_url, price=price, max_cost_usd=0.5, max_batch_workers=30)
        result = runner.run("", "q")
    assert result.final_answer == "done" and 0.4 < result.usage.cost_usd <= 0.5


def test_a_cost_cap_with_no_price_is_an_error():
    with pytest.raises(ConfigError, match="needs a price"):
        LocalRLMRunner(pytest.fail, max_cost_usd=1).run("", "q")
    with ModelServer(spender()) as server, pytest.raises(ConfigError, match="needs a price"):
        LocalRLMRunner("m", base_url=server.base_url, max_cost_usd=1).run("", "q")
    assert len(server.requests) == 1


def test_code_cannot_escape_the_cap_by_naming_an_unpriced_model():
    script = Script(repl("FINAL(llm_query('x', model='dear'))"))
    result = LocalRLMRunner(script, price=(1, 1), max_cost_usd=1).run("", "q")
    assert result.final_answer.startswith("Error: max_cost_usd needs a price") and script.subcalls == []


def test_a_prompt_past_the_window_is_refused_unsent_with_both_sizes():
    script = Script(repl("FINAL(llm_query('x' * 8000))"))
    result = LocalRLMRunner(script, sub_context_window=1000).run("", "q")
    assert "2,000 tokens" in result.final_answer and "holds 1,000" in result.final_answer
    assert (script.subcalls, result.usage.calls) == ([], 1)


@given(
    st.lists(st.tuples(st.integers(0, 300), st.integers(1, 300), st.floats(0, 1)), max_size=30), st.integers(0, 2000)
)
def test_no_interleaving_of_calls_passes_a_bound(calls, limit):
    price = Price(2.0, 7.0)
    ledger = Ledger(Budget(max_llm_calls=12, max_total_tokens=limit, max_cost_usd=0.005))

    async def spend(prompt, longest, share):
        with contextlib.suppress(BudgetExceededError):
            reserved = await ledger.reserve(Claim(prompt, longest, 1, price))
            for _ in range(prompt % 4):
                await asyncio.sleep(0)
            written = int(reserved.output_tokens * share)
            ledger.charge(Usage(1, prompt, written, price.cost(prompt, written)), ())
            ledger.release(reserved)

    async def spend_all():
        await asyncio.gather(*(spend(*call) for call in calls))

    asyncio.run(spend_all())
    assert ledger.spent.calls <= 12 and ledger.spent.total_tokens <= limit and ledger.spent.cost_usd <= 0.005 + 1e-12


def test_a_long_output_cannot_cost_the_root_its_last_turn():
    script = Script(repl("print(llm_batch(['é' * 400] * 1000))"), "FINAL(done)")
    result = LocalRLMRunner(script, max_total_tokens=20_000).run("", "q")
    assert result.final_answer == "done" and result.usage.total_tokens <= 20_000


def test_a_name_from_a_cell_gets_no_unpriced_first_call():
    with ModelServer(repl("FINAL(llm_query('x', model='dear'))")) as server:
        result = LocalRLMRunner("m", base_url=server.base_url, price=(1, 1), max_cost_usd=1).run("", "q")
    assert result.final_answer.startswith("Error: max_cost_usd needs a price") and len(server.requests) == 1


def test_a_withheld_reply_is_charged_for_its_prompt():
    filtered = Response(body={"choices": [{"message": {"content": None}, "finish_reason": "content_filter"}]})
    first = Response(repl("FINAL(llm_query('x' * 4000)[:6])"), input_tokens=10, output_tokens=10)
    with ModelServer([first, filtered]) as server:
        result = LocalRLMRunner("m", base_url=server.base_url).run("", "q")
    assert (result.final_answer, result.usage.input_tokens) == ("Error:", 1010)
