"""Prices are read from genai-prices here too, so that a new release of its data fails nothing."""

import datetime

import genai_prices
import pytest

from rlmenv import ConfigError, LLMJudge, LocalRLMRunner, Price, load_model
from tests.rubrics.parts import ending
from tests.support.model_server import ModelServer, Response

GPT, CLAUDE = "gpt-6.1-terra", "claude-sonnet-5-6"


def listed(model, context=None, **tokens):
    usage = genai_prices.Usage(**tokens)
    return pytest.approx(float(genai_prices.calc_price(usage, model, price_context=context).total_price))


def run(spec, usage, client_options=None, **options):
    body = {"choices": [{"message": {"content": "FINAL(1)"}}], "content": [{"type": "text", "text": "FINAL(1)"}]}
    with ModelServer(Response(body=body | {"usage": usage})) as server:
        client = load_model(spec, base_url=server.base_url, **client_options or {})
        return LocalRLMRunner(client, max_cost_usd=5, **options).run("text", "Why?").usage.cost_usd


def openai_usage(sent, read=0, stored=0):
    details = {"cached_tokens": read, "cache_write_tokens": stored}
    return {"prompt_tokens": sent, "completion_tokens": 10, "prompt_tokens_details": details}


@pytest.mark.parametrize(("sent", "read", "stored"), [(100_000, 90_000, 0), (100_000, 0, 100_000), (400_000, 0, 0)])
def test_cache_reads_cache_writes_and_long_prompts_have_their_own_rates(sent, read, stored):
    tokens = {"input_tokens": sent, "output_tokens": 10, "cache_read_tokens": read, "cache_write_tokens": stored}
    anthropic = {"cache_read_input_tokens": read, "cache_creation_input_tokens": stored, "output_tokens": 10}
    assert run(f"openai:{GPT}", openai_usage(sent, read, stored)) == listed(GPT, **tokens)
    assert run(f"anthropic:{CLAUDE}", anthropic | {"input_tokens": sent - read - stored}) == listed(CLAUDE, **tokens)
    assert listed(GPT, **tokens) != listed(GPT, input_tokens=1000).expected * sent / 1000


def test_a_dearer_service_tier_is_charged():
    tier, tokens = {"service_tier": "priority"}, {"input_tokens": 1000, "output_tokens": 10}
    cost = run(f"openai:{GPT}", openai_usage(1000), {"extra_body": tier})
    assert cost == listed(GPT, tier, **tokens) and cost > listed(GPT, **tokens).expected


def test_a_stated_price_and_a_reported_cost_come_before_the_catalog():
    usage = openai_usage(1_000_000, read=500_000)
    assert run(f"openai:{GPT}", usage, {"price": (3, 0)}) == run(f"openai:{GPT}", usage, price=(3, 0)) == 3
    assert run(f"openai:{GPT}", usage | {"cost": 0.5}) == 0.5


def test_counts_that_contradict_each_other_still_have_a_cost():
    assert run(f"openai:{GPT}", openai_usage(10, 50, 50)) > 0


@pytest.mark.parametrize("spec", ["openai:no-such-model", GPT])
def test_an_unknown_model_or_a_bare_name_on_ones_own_server_asks_for_a_price(spec):
    with pytest.raises(ConfigError, match="--price"):
        run(spec, openai_usage(10))


async def test_a_self_hosted_model_is_not_charged_for_its_name():
    with ModelServer(models=[{"id": GPT, "owned_by": "vllm", "max_model_len": 4096}]) as server:
        client = load_model(f"openai:{GPT}", base_url=server.base_url)
        await client.prepare()
    assert (client.price, client.context_window) == (None, 4096)


@pytest.mark.parametrize(
    ("spec", "url"),
    [
        (f"openai:{GPT}", None),
        (f"responses:{GPT}", None),
        (f"anthropic:{CLAUDE}", None),
        ("gemini:gemini-3.8-flash", None),
        (f"azure:{GPT}", "https://mine.openai.azure.com"),
        (f"bedrock:global.anthropic.{CLAUDE}", "http://127.0.0.1:1"),
        (f"vertex:{CLAUDE}", "http://127.0.0.1:1"),
        ("openai/gpt-oss-120b", "https://api.groq.com/openai/v1"),
    ],
)
def test_each_provider_finds_its_models(spec, url):
    client = load_model(spec, base_url=url, api_key="k")  # Nothing is sent.
    facts = client.catalog_facts(client.model)
    assert isinstance(facts.price, Price) and 0 < facts.price.input < facts.price.output
    assert facts.context_window > 100_000


def test_the_cap_holds_when_every_prompt_is_long_and_written_to_the_cache():
    def script(request):
        if len(request.messages) > 1:
            return "```repl\nllm_query_batched(['x' * 300_000] * 8)\nFINAL(1)\n```"
        return Response(body={"choices": [{"message": {"content": "ok"}}], "usage": openai_usage(300_000, 0, 300_000)})

    one = listed(GPT, input_tokens=300_000, cache_write_tokens=300_000).expected
    with ModelServer(script) as server:
        runner = LocalRLMRunner(f"openai:{GPT}", base_url=server.base_url, max_cost_usd=2.9 * one)
        assert 2 * one < runner.run("text", "Why?").usage.cost_usd < 2.9 * one


def test_another_known_model_at_the_same_endpoint_has_its_own_price():
    replies = ["```repl\nFINAL(llm_query('a', model='gpt-6-luna'))\n```", "b"]
    with ModelServer([Response(text, input_tokens=100, output_tokens=10) for text in replies]) as server:
        result = LocalRLMRunner(f"openai:{GPT}", base_url=server.base_url, max_cost_usd=1).run("text", "Why?")
    costs = [listed(model, input_tokens=100, output_tokens=10).expected for model in (GPT, "gpt-6-luna")]
    assert (result.final_answer, result.usage.cost_usd) == ("b", pytest.approx(sum(costs)))


@pytest.mark.parametrize(("days", "warns"), [(-18, True), (30, True), (200, False)])
@pytest.mark.parametrize(
    ("spec", "field", "time"), [("openai:m", "shutdown_date", ""), ("anthropic:m", "retires_at", "T00:00:00Z")]
)
async def test_a_shutdown_that_is_near_is_announced(spec, field, time, days, warns, caplog):
    date = datetime.date.today() + datetime.timedelta(days)
    with ModelServer(models=[{"id": "m", field: f"{date}{time}"}]) as server:
        await load_model(spec, base_url=server.base_url).prepare()
    assert caplog.messages == [f"m has a shutdown date of {date}. Choose a newer model."] * warns


async def test_a_judge_on_a_known_model_reports_its_cost():
    body = {"choices": [{"message": {"content": "Score: 1"}}], "usage": openai_usage(100_000, read=90_000)}
    with ModelServer(Response(body=body)) as server:
        judge = LLMJudge("{answer}", load_model(f"openai:{GPT}", base_url=server.base_url), structured=False)
        score = await judge.evaluate(None, ending("a"))
    assert score.usage.cost_usd == listed(GPT, input_tokens=100_000, output_tokens=10, cache_read_tokens=90_000)


@pytest.mark.parametrize(
    ("spec", "body"),
    [
        (f"anthropic:{CLAUDE}", {"content": [], "stop_reason": "refusal"}),
        (f"openai:{GPT}", {"choices": [{"message": {"content": "So"}, "finish_reason": "content_filter"}]}),
        (f"responses:{GPT}", {"output": [], "incomplete_details": {"reason": "content_filter"}}),
    ],
)
def test_withheld_replies_are_paid_for_within_the_cap(spec, body):
    written = []

    def withhold(request):
        written.append(size := request.body.get("max_tokens") or request.body["max_output_tokens"])
        usage = {"input_tokens": 10, "output_tokens": size, "prompt_tokens": 10, "completion_tokens": size}
        return Response(body=body | {"usage": usage})

    with ModelServer(withhold) as server:
        sub_model = load_model(spec, base_url=server.base_url)
        cell = "```repl\nFINAL(len([llm_query('a') for _ in range(40)]))\n```"
        result = LocalRLMRunner(lambda _: cell, sub_model=sub_model, price=(0, 0), max_cost_usd=0.2).run("", "q")
    tokens = {"input_tokens": 10 * len(written), "output_tokens": sum(written)}
    assert result.usage.cost_usd == listed(spec.partition(":")[2], **tokens) and 0.19 < result.usage.cost_usd <= 0.2


def test_a_users_own_price_class_is_used():
    class Flat(Price):
        def cost(self, input_tokens, output_tokens):
            return 0.25

    assert run("m", openai_usage(100, read=50), price=Flat(1, 1)) == 0.25
