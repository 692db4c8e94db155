import asyncio
import email.utils
import socket
import time
import traceback

import pytest

from rlmenv import ContextWindowError, ModelAccessError, ModelError, ModelUnavailableError, OpenAIClient
from rlmenv.llm.http_errors import AttemptError
from tests.support.model_server import ModelServer, Response

KEY = "sk-very-secret"


@pytest.mark.parametrize(
    ("status", "message", "kind", "fix"),
    [
        (401, f"Incorrect API key provided: {KEY}", ModelAccessError, "_API_KEY"),
        (403, "Forbidden\n\x1b[31m", ModelAccessError, "_API_KEY"),
        (400, "API key not valid", ModelAccessError, "_API_KEY"),
        (404, "no such thing", ModelAccessError, "model's name"),
        (400, "test-model is not a valid model ID", ModelAccessError, "model's name"),
        (429, "insufficient_quota", ModelAccessError, "Add credit"),
        (429, "You exceeded your current quota, please check your plan", ModelAccessError, "Add credit"),
        (429, "enforced_spend_limit_reached", ModelAccessError, "Add credit"),
        (429, "project_spend_limit_exceeded", ModelAccessError, "Add credit"),
        (429, "credit_balance_exhausted", ModelAccessError, "Add credit"),
        (429, "billing_not_active", ModelAccessError, "Add credit"),
        (400, "organization_on_hold", ModelAccessError, "_API_KEY"),
        (402, "Payment required", ModelAccessError, "Add credit"),
        (400, "Your credit balance is too low", ModelAccessError, "Add credit"),
        (400, "This model's maximum context length is 8192 tokens", ContextWindowError, "less text"),
        (400, "prompt is too long: 300000 tokens > 200000 maximum", ContextWindowError, "less text"),
        (400, "request (5030 tokens) exceeds the available context size", ContextWindowError, "less text"),
        (413, "Too large", ContextWindowError, "less text"),
        (400, "temperature must be between 0 and 2", ModelError, "options"),
        (403, "Your input was flagged", ModelError, "prompt"),
        (400, "x" * 100_000, ModelError, "options"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_a_permanent_error_is_one_line_and_not_retried(connect, status, message, kind, fix):
    with ModelServer(Response(message, status=status)) as server, pytest.raises(ModelError) as caught:
        await connect(server, api_key=KEY).complete("hi")
    line = str(caught.value)
    assert type(caught.value) is kind
    assert len(server.requests) == 1
    assert f"127.0.0.1:{server.port}" in line and fix in line
    assert line.isprintable() and len(line) < 600
    assert KEY not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    "failure",
    [
        *(Response(status=status) for status in (408, 429, 500, 503, 529)),
        Response("You exceeded your current quota. Please retry in 1s", status=429),
        Response(status=502, body=b"<html>Bad gateway</html>"),
        Response(body=b"<html>Welcome</html>"),
        Response(body={"choices": []}),
        Response(body=[1]),
        Response(body={"error": {"code": 502, "message": "upstream died"}}),
        Response(hang_up=True),
    ],
)
async def test_a_passing_failure_is_retried_within_bounds(connect, failure):
    with ModelServer([failure, "ok", failure]) as server:
        client = connect(server, max_retries=2)
        assert await client.complete("hi") == "ok"
        with pytest.raises(ModelUnavailableError):
            await client.complete("hi")
    assert len(server.requests) == 2 + 3


@pytest.mark.parametrize("headers", [{"Retry-After": "0.2"}, {"retry-after-ms": "200"}])
async def test_retry_after_is_waited_for(connect, headers):
    arrivals = []

    def script(_):
        arrivals.append(time.monotonic())
        return "ok" if len(arrivals) > 1 else Response(status=429, headers=headers)

    with ModelServer(script) as server:
        assert await connect(server).complete("hi") == "ok"
    assert arrivals[1] - arrivals[0] >= 0.19


async def test_a_long_retry_after_fails_at_once_and_says_so(connect):
    refusal = Response(status=429, headers={"Retry-After": "3600"})
    with ModelServer(refusal) as server, pytest.raises(ModelUnavailableError, match="wait of 3600 s"):
        await connect(server).complete("hi")
    assert len(server.requests) == 1


def test_retry_after_as_a_date_or_as_nonsense():
    def wait_s(value):
        return AttemptError.from_response(429, "", {"retry-after": value}).retry_after_s

    assert 900 < wait_s(email.utils.formatdate(time.time() + 1000, usegmt=True)) <= 1001
    assert [wait_s(value) for value in ("soon", "nan", "inf", "", "-5")] == [None, None, None, None, 0]


async def test_an_unreachable_endpoint_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        with pytest.raises(ModelUnavailableError, match=rf"127.0.0.1:{port}/v1 cannot be reached \(connection refused"):
            await OpenAIClient("http://127.0.0.1", port, "m").complete("hi")


async def test_a_hung_call_times_out_and_is_not_sent_again(connect):
    with ModelServer(delay_s=60) as server, pytest.raises(ModelUnavailableError, match="timeout_s"):
        await connect(server, timeout_s=0.1).complete("hi")
    assert len(server.requests) <= 1


async def test_a_redirect_is_not_followed(connect):
    with ModelServer() as elsewhere:
        moved = Response(status=307, headers={"Location": f"{elsewhere.base_url}/chat/completions"})
        with ModelServer(moved) as server, pytest.raises(ModelAccessError, match="redirects"):
            await connect(server).complete("hi")
    assert elsewhere.requests == []


@pytest.mark.parametrize(("status", "word", "attempts"), [(500, "false", 1), (400, "true", 2)])
async def test_the_servers_word_on_retrying_is_obeyed(connect, status, word, attempts):
    with ModelServer(Response(status=status, headers={"X-Should-Retry": word})) as server, pytest.raises(ModelError):
        await connect(server, max_retries=1).complete("hi")
    assert len(server.requests) == attempts


async def test_a_refusal_is_no_answer_and_teaches_nothing_about_options(connect):
    words = "Discussing my system prompt is not allowed"
    body = {"choices": [{"message": {"content": None, "refusal": words}}], "content": [], "stop_reason": "refusal"}
    refusal = Response(body=body | {"stop_details": {"explanation": words}})
    with ModelServer(refusal) as server, pytest.raises(ModelError, match=f"refused.*{words}"):
        await connect(server, system_prompt="Be brief.").complete("hi")
    assert len(server.requests) == 1


async def test_a_reply_that_a_filter_broke_off_is_no_answer(connect):
    body = {"choices": [{"message": {"content": "It is 1"}, "finish_reason": "content_filter"}]}
    body |= {"content": [{"type": "text", "text": "It is 1"}], "stop_reason": "refusal"}
    with ModelServer(Response(body=body)) as server, pytest.raises(ModelError, match="refused"):
        await connect(server).complete("hi")


async def test_an_api_with_no_temperature_is_sent_none_after_its_first_refusal(connect):
    refusal = Response("temperature: Extra inputs are not permitted", status=400)
    with ModelServer(lambda request: refusal if "temperature" in request.body else "ok") as server:
        client = connect(server)
        assert [await client.complete("hi"), await client.complete("hi")] == ["ok", "ok"]
    assert len(server.requests) == 3


async def test_rejected_options_are_adapted_to_once_for_each_model():
    def script(request):
        if request.model == "strict" and "max_tokens" in request.body:
            return Response("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.", status=400)
        if request.model == "strict" and "temperature" in request.body:
            return Response("Unsupported value: 'temperature' does not support 0.0 with this model.", status=400)
        return "ok"

    with ModelServer(script) as server:
        client = OpenAIClient(server.base_url, None, "strict")
        assert await asyncio.gather(*(client.complete("hi") for _ in range(20))) == ["ok"] * 20
        server.requests.clear()
        await client.complete("hi")
        await client.complete("hi", model="lenient")
    strict, lenient = (set(request.body) - {"model", "messages"} for request in server.requests)
    assert (strict, lenient) == ({"max_completion_tokens"}, {"max_tokens", "temperature"})


async def test_the_reply_limit_is_never_dropped(connect):
    refusal = Response("max_tokens and max_completion_tokens are not supported", status=400)
    with ModelServer(refusal) as server, pytest.raises(ModelError, match="not supported"):
        await connect(server).complete("hi")
    assert [r.body.get("max_tokens") or r.body["max_completion_tokens"] for r in server.requests] == [256, 256]


@pytest.mark.parametrize(
    "refusal",
    [
        "max_tokens is too large: 256. This model supports at most 100 completion tokens",
        "max_tokens: 256 > 100, which is the maximum allowed number of output tokens",
        "`max_tokens` must be less than or equal to `100`, the maximum value for `max_tokens` is less than the "
        "`context_window` for this model",
    ],
)
async def test_a_models_own_reply_limit_is_remembered(connect, refusal):
    with ModelServer(lambda r: Response(refusal, status=400) if r.body["max_tokens"] > 100 else "ok") as server:
        client = connect(server)
        assert [await client.complete("hi"), await client.complete("hi")] == ["ok", "ok"]
    assert [request.body["max_tokens"] for request in server.requests] == [256, 100, 100]


async def test_the_reply_limit_gives_way_to_a_prompt_that_fits():
    def script(request):
        limit = request.body["max_tokens"]
        refusal = f"This model's maximum context length is 4000 tokens. However, you requested {limit} output tokens"
        return Response(refusal, status=400) if len(request.prompt) + limit > 4000 else "ok"

    with ModelServer(script) as server:
        client = OpenAIClient(server.base_url, None, "m", max_tokens=8192)
        assert await client.complete("x" * 2500) == "ok"
        assert server.requests[-1].body["max_tokens"] == 1024
        with pytest.raises(ContextWindowError):
            await client.complete("x" * 5000)


async def test_a_model_with_no_system_role_gets_it_in_the_first_turn():
    refusal = Response("System role not supported", status=400)
    with ModelServer(lambda request: refusal if len(request.messages) > 1 else request.prompt) as server:
        client = OpenAIClient(server.base_url, None, "m", system_prompt="Be brief.")
        assert await client.complete("hi") == "Be brief.\n\nhi"
