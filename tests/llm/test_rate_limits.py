import asyncio
import re

import pytest

from rlmenv import AccountLimitError, LocalRLMRunner, ModelAccessError, ModelUnavailableError, load_model
from rlmenv.concurrency import Limiter
from rlmenv.failures import kind_of
from rlmenv.llm.rate_limits import MOST_PAUSES, MOST_REFUSALS
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import repl

LIMITED = Response("Rate limit reached on input token count per min. Please retry.", status=429)


def pauses(caplog):
    return [
        (float(wait), int(calls)) for wait, calls in re.findall(r"Waiting (\S+) s, then sending (\d+)", caplog.text)
    ]


async def test_a_limit_is_waited_out_with_progress_and_leaves_the_retries_whole(connect, caplog):
    with ModelServer([*[LIMITED] * MOST_PAUSES, *[Response(status=503)] * 4, "ok"]) as server:
        assert await connect(server).complete("hi") == "ok"
    assert len(pauses(caplog)) == MOST_PAUSES


async def test_the_pauses_outlast_two_minutes(monkeypatch):
    waits = []
    monkeypatch.setattr("rlmenv.llm.hosted.FIRST_BACKOFF_S", 0.5)
    monkeypatch.setattr("rlmenv.llm.rate_limits._log.warning", lambda _, model, wait_s, calls: waits.append(wait_s))
    monkeypatch.setattr("rlmenv.llm.rate_limits.time", type("Clock", (), {"monotonic": lambda: -1e6 + 2 * sum(waits)}))
    monkeypatch.setattr("rlmenv.llm.rate_limits.Throttle.__aenter__", lambda self: self._slots.__aenter__())
    with ModelServer(LIMITED) as server, pytest.raises(ModelUnavailableError, match="rate limit"):
        await load_model("m", base_url=server.base_url).complete("hi")
    assert 120 < sum(waits) < 135


async def test_fewer_calls_are_sent_at_once_until_all_get_through(caplog):
    with ModelServer(lambda _: LIMITED if server.in_flight > 3 else Response("ok", delay_s=0.02)) as server:
        client = load_model("m", base_url=server.base_url)
        assert await asyncio.gather(*(client.complete("hi") for _ in range(40))) == ["ok"] * 40
    assert min(calls for _, calls in pauses(caplog)) <= 3
    assert len(server.requests) < 40 * 4


async def test_once_waiting_has_failed_calls_fail_at_once_until_one_succeeds():
    with ModelServer(LIMITED) as server:
        client = load_model("m", base_url=server.base_url)
        results = await asyncio.gather(*(client.complete("hi") for _ in range(20)), return_exceptions=True)
        assert all(isinstance(result, ModelUnavailableError) for result in results)
        server.requests.clear()
        server.replies = [LIMITED, "ok", LIMITED, "ok"]
        with pytest.raises(ModelUnavailableError):
            await client.complete("hi")
        assert [await client.complete("hi"), await client.complete("hi")] == ["ok", "ok"]


def google(quota):
    details = [{"violations": [{"quotaId": quota}]}, {"retryDelay": "1s"}]
    return Response(status=429, body=[{"error": {"message": "You exceeded your current quota.", "details": details}}])


@pytest.mark.parametrize(
    "refusal",
    [
        Response("Rate limit reached on tokens per day (TPD): Limit 9", status=429, headers={"Retry-After": "900"}),
        Response("Too many tokens per day, please wait before trying again.", status=429),
        google("GenerateRequestsPerDayPerProjectPerModel-FreeTier"),
    ],
)
async def test_a_limit_by_the_day_is_not_waited_for(refusal):
    with ModelServer(refusal) as server, pytest.raises(ModelAccessError, match="quota is spent"):
        await load_model("m", base_url=server.base_url).complete("hi")
    assert len(server.requests) == 1


async def test_googles_limit_by_the_minute_is_waited_for():
    with ModelServer([google("GenerateRequestsPerMinutePerProjectPerModel-FreeTier"), "ok"]) as server:
        assert await load_model("m", base_url=server.base_url).complete("hi") == "ok"


@pytest.mark.parametrize(("status", "opening"), [(429, "m in"), (413, "model `m` in")])
async def test_a_call_above_the_accounts_minute_is_shortened_or_named_for_what_it_is(status, opening, caplog):
    def script(request):
        asked = len(request.prompt) // 4 + request.body["max_tokens"]
        words = f"Request too large for {opening} organization o on tokens per min (TPM): Limit 8000, Requested {asked}"
        return Response(words, status=status) if asked > 8000 else "ok"

    with ModelServer(script) as server:
        client = load_model("m", base_url=server.base_url)
        assert await client.complete("x" * 20_000) == "ok"
        with pytest.raises(AccountLimitError, match="account's tokens per minute") as caught:
            await client.complete("x" * 40_000)
    assert [request.body["max_tokens"] for request in server.requests] == [8192, 3000, 8192]
    assert "too long" not in str(caught.value) and not kind_of(caught.value).is_outage
    assert "shortened to fit the account's rate limit" in caplog.text


async def test_a_limiter_that_is_resized_admits_by_its_new_limit():
    limiter = Limiter(3)
    for _ in range(3):
        await limiter.__aenter__()
    limiter.resize(1)
    waiters = [asyncio.create_task(limiter.__aenter__()) for _ in range(2)]
    for _ in range(2):
        await limiter.__aexit__()
    await asyncio.sleep(0.01)
    assert not any(waiter.done() for waiter in waiters)
    limiter.resize(3)
    await asyncio.gather(*waiters)
    assert limiter.in_use == 3


@pytest.mark.parametrize(("size", "outage"), [(200_000, False), (2000, True)])
def test_a_prompt_above_the_limit_that_anthropic_names_is_the_policys(size, outage):
    words = "This request would exceed the rate limit for your organization of 30,000 input tokens per minute."
    with ModelServer([repl(f"llm_query('z' * {size}); FINAL(0)"), Response(words, status=429)]) as server:
        result = LocalRLMRunner(load_model("anthropic:c", base_url=server.base_url)).run("", "q", expected_answer="1")
    assert result.reward == (None if outage else 0)


async def test_a_call_that_never_passes_stops_holding_back_the_others():
    with ModelServer(lambda request: LIMITED if request.prompt == "big" else "ok") as server:
        client = load_model("m", base_url=server.base_url)
        big = asyncio.create_task(client.complete("big"))
        while not big.done():
            assert await client.complete("hi") == "ok"
    assert isinstance(big.exception(), ModelUnavailableError)
    assert sum(request.prompt == "big" for request in server.requests) <= MOST_REFUSALS


async def test_a_quiet_minute_lifts_the_bound_on_calls_in_flight(monkeypatch):
    monkeypatch.setattr("rlmenv.llm.rate_limits._FORGOTTEN_AFTER_S", 0)
    seen = []

    def slow(_):
        seen.append(server.in_flight)
        return Response("ok", delay_s=0.3)

    with ModelServer([LIMITED, "ok"]) as server:
        client = load_model("m", base_url=server.base_url)
        await client.complete("hi")
        server.replies = slow
        await asyncio.gather(*(client.complete("hi") for _ in range(12)))
    assert max(seen) > 6


def test_a_call_that_is_cancelled_while_it_waits_costs_nothing():
    with ModelServer(Response("Slow down.", status=429, headers={"Retry-After": "60"})) as server:
        client = load_model("m", base_url=server.base_url, price=(1, 1))
        asyncio.run(client.prepare())  # The SDK's import must not use up the run's time.
        result = LocalRLMRunner(client).run("", "q", timeout_s=1)
    assert (result.stop_reason, result.usage.input_tokens, len(server.requests)) == ("timeout", 0, 1)
