"""What self-hosted servers really do. Their words are from vLLM 0.36, SGLang 1.0 and Ollama 0.24."""

import gzip

import pytest

from rlmenv import ContextWindowError, LocalRLMRunner, ModelError, ModelUnavailableError, Reply, load_model
from rlmenv.llm.connections import LARGEST_BODY_BYTES
from tests.support.model_server import ModelServer, Response

HI = [{"role": "user", "content": "hi"}]


def choice(content, ending="stop", body=None, **message):
    return Response(
        body={"choices": [{"message": {"content": content, **message}, "finish_reason": ending}], **(body or {})}
    )


def vllm(request):
    limit = request.body["max_tokens"]
    return Response(f"max_tokens={limit} cannot be greater than max_model_len=4096.", 400) if limit > 4096 else "ok"


def sglang(request):
    limit, sent = request.body["max_tokens"], len(request.prompt) // 2  # Denser text than we estimate.
    if limit > 4096:
        return Response(f"max_completion_tokens is too large: {limit}.This model supports at most 4096 completion", 400)
    words = f"This model's maximum context length is 4096 tokens: {sent} from the input and {limit} for the completion"
    return Response(words, 400) if sent + limit > 4096 else "ok"


@pytest.mark.parametrize("server_kind", [vllm, sglang])
@pytest.mark.parametrize("is_listed", [True, False])
async def test_the_reply_limit_fits_a_small_window(server_kind, is_listed):
    with ModelServer(server_kind, models=[{"id": "m", "max_model_len": 4096}] * is_listed) as server:
        client = load_model("m", base_url=server.base_url)
        await client.prepare()
        assert await client.complete("hi") == "ok"
        if is_listed:
            assert len(server.requests) == 1 and 4000 < server.requests[0].body["max_tokens"] < 4096
        assert await client.complete("x" * 7000) == "ok"


@pytest.mark.parametrize("ending", ["abort", "server_interrupted", "error", "insufficient_system_resource"])
async def test_a_reply_that_the_server_broke_off_is_asked_for_again(ending):
    with ModelServer([choice("It is 1", ending), "It is 12", choice("It is 1", ending)]) as server:
        client = load_model("m", base_url=server.base_url)
        assert await client.complete("hi") == "It is 12"
        with pytest.raises(ModelUnavailableError, match=ending):
            await client.complete("hi")


async def test_a_reply_that_was_stopped_for_looping_is_not_whole():
    with ModelServer(choice("la la la", "repetition")) as server:
        assert (await load_model("m", base_url=server.base_url).chat(HI)).truncated


@pytest.mark.parametrize(
    "rejection",
    [
        Response(status=400, body={"error": {"message": "Bad call", "code": "tool_use_failed"}}),
        Response(
            status=400, body={"error": {"message": "temperature is not supported", "code": "output_parse_failed"}}
        ),
        Response("error parsing tool call: raw='context_length = len(context)'", status=500),
    ],
)
async def test_a_rejected_generation_is_asked_for_again_and_then_is_the_policys(rejection):
    with ModelServer([rejection, "ok", rejection]) as server:
        client = load_model("m", base_url=server.base_url, temperature=0.5)
        assert await client.complete("hi") == "ok"
        with pytest.raises(ModelError, match="could not parse") as caught:
            await client.complete("hi")
    assert type(caught.value) is ModelError
    assert [request.body["temperature"] for request in server.requests] == [0.5] * 5


async def test_a_tool_call_is_written_into_the_text():
    call = {"type": "function", "function": {"name": "python", "arguments": "print(1)"}}
    with ModelServer(choice(None, "tool_calls", tool_calls=[call])) as server:
        text = await load_model("m", base_url=server.base_url).complete("hi")
    assert text == '<tool_call>{"name": "python", "arguments": "print(1)"}</tool_call>'


async def test_a_reply_is_bounded_once_it_is_decompressed(connect):
    bomb = Response(body=gzip.compress(b" " * (2 * LARGEST_BODY_BYTES), 1), headers={"Content-Encoding": "gzip"})
    with ModelServer(bomb) as server, pytest.raises(ModelUnavailableError, match=r"too large a reply.*16 MB"):
        await connect(server).complete("hi")
    assert len(server.requests) == 1


class Ollama(ModelServer):
    """It has one model, whose window it tells once that is loaded. A character is a token."""

    def __init__(self):
        super().__init__(self._reply, models=[{"id": "m:latest", "owned_by": "library"}])
        self.running = []

    def _list(self, request):
        return Response(body={"models": self.running}) if request.path == "/api/ps" else super()._list(request)

    def _reply(self, request):
        window = request.body.get("options", {}).get("num_ctx", 4096)
        self.running = [{"name": "m:latest", "context_length": window}]
        size = sum(len(message["content"]) for message in request.messages)
        if request.path != "/api/chat":
            usage = {"prompt_tokens": min(size, window), "completion_tokens": 1}
            return choice("ok", body={"system_fingerprint": "fp_ollama", "usage": usage})
        if size > window and request.body["truncate"] is False:
            return Response(status=400, body={"error": "the input length exceeds the context length"})
        counts = {"prompt_eval_count": min(size, window), "eval_count": 1}
        return Response(body={"message": {"content": "FINAL(1)"}, "done": True, "done_reason": "stop", **counts})


async def test_ollamas_own_window_is_learned_and_no_prompt_is_cut(caplog):
    with Ollama() as server:
        client = load_model(
            "m", base_url=server.base_url, context_window=32_000, thinking=False, extra_body={"top_k": 7}
        )
        await client.prepare()
        assert await client.chat(HI, max_tokens=9) == Reply("FINAL(1)", 2, 1)
        with pytest.raises(ContextWindowError, match="OLLAMA_CONTEXT_LENGTH"):
            await client.complete("1" * 5000)
    assert (server.requests[1].body["think"], server.requests[1].body["options"]) == (
        False,
        {"top_k": 7, "num_predict": 9},
    )
    assert client.context_window == 4096 and "OLLAMA_CONTEXT_LENGTH" in caplog.text


def test_a_larger_window_can_be_asked_of_ollama(caplog):
    with Ollama() as server:
        client = load_model("m", base_url=server.base_url, extra_body={"options": {"num_ctx": 16_384}})
        assert LocalRLMRunner(client).run("text", "Why?" * 2000).final_answer == "1"
    assert (client.context_window, caplog.messages) == (16_384, [])


async def test_a_cut_prompt_is_noticed_where_only_openais_api_can_be_used():
    with Ollama() as server:
        client = load_model("m", base_url=server.base_url)
        await client.prepare()
        assert await client.complete("hi", response_format={"type": "json_object"}) == "ok"
        with pytest.raises(ContextWindowError, match=r"read only 4,096 tokens.*OLLAMA_CONTEXT_LENGTH"):
            await load_model("m", base_url=server.base_url).complete("1" * 5000)


async def test_a_field_that_ollamas_own_api_lacks_is_named(caplog):
    with Ollama() as server:
        client = load_model("m", base_url=server.base_url, extra_body={"repeat_penalty": 1.1})
        await client.prepare()
        await client.complete("hi")
    assert "has no repeat_penalty" in caplog.text


def test_a_window_that_only_the_runner_knows_bounds_the_reply():
    with ModelServer("FINAL(1)") as server:
        LocalRLMRunner("m", base_url=server.base_url, context_window=4096).run("text", "Why?")
    assert 2000 < server.requests[0].body["max_tokens"] < 4096 - len(server.requests[0].prompt) // 4
