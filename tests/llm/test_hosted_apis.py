import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import AnthropicClient, OpenAIClient, Price, Reply
from rlmenv.llm.listings import ModelFacts, read_listing
from tests.support.model_server import ModelServer, Response

HI = [{"role": "user", "content": "hi"}]
TURNS = [*HI, {"role": "assistant", "content": "hello"}, {"role": "user", "content": "more"}]


async def reply_to(client_class, body, **options):
    with ModelServer(Response(body=body)) as server:
        return await client_class(server.base_url, None, "m", **options).chat(HI)


async def test_complete_sends_the_prompt_and_the_options(connect):
    with ModelServer("pong") as server:
        client = connect(server, api_key="secret-key", system_prompt="Be brief.")
        assert await client.complete(" ping ") == "pong"
        await client.complete("ping", temperature=0.7, max_tokens=999, top_p=0.5)
    first, second = server.requests
    assert first.messages == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": " ping "}]
    assert (first.model, first.body["temperature"], first.body["max_tokens"]) == ("test-model", 0.0, 256)
    assert "secret-key" in first.headers.get("x-api-key", "") + first.headers.get("authorization", "")
    assert (second.body["temperature"], second.body["max_tokens"], second.body["top_p"]) == (0.7, 999, 0.5)


async def test_chat_reports_usage_cost_and_truncation(connect):
    with ModelServer(Response("cut", truncated=True, input_tokens=11, output_tokens=7, cost=0.25)) as server:
        assert await connect(server).chat(HI) == Reply("cut", 11, 7, cost_usd=0.25, truncated=True)


async def test_chat_can_lower_the_limit_but_not_raise_it(connect):
    with ModelServer() as server:
        client = connect(server, max_tokens=100)
        await client.chat(HI, max_tokens=10, model="other")
        await client.chat(HI, max_tokens=1000)
    assert [(r.model, r.body["max_tokens"]) for r in server.requests] == [("other", 10), ("test-model", 100)]


async def test_roles_alternate_on_the_wire_and_any_text_can_be_sent(connect):
    with ModelServer() as server:
        assistant = {"role": "assistant", "content": ""}
        await connect(server).chat([*HI, assistant, assistant, {"role": "user", "content": "bad \udcff 😀"}])
    assert [m["content"] for m in server.requests[0].messages] == ["hi", "(empty)", "bad \ufffd 😀"]


@pytest.mark.parametrize(("sent", "text", "reasoning"), [(None, "", ""), ("<think>hm</think>42", "42", "hm")])
async def test_null_content_and_think_tags(connect, sent, text, reasoning):
    with ModelServer(Response(sent)) as server:
        reply = await connect(server).chat(HI)
    assert (reply.text, reply.reasoning) == (text, reasoning)


@pytest.mark.parametrize(
    "message",
    [
        {"content": "42", "reasoning_content": "hm"},
        {"content": "42", "reasoning": "hm"},
        {"content": [{"type": "thinking", "thinking": [{"text": "hm"}]}, {"type": "text", "text": "42"}]},
    ],
)
async def test_openai_reasoning_fields(message):
    reply = await reply_to(OpenAIClient, {"choices": [{"message": message}]})
    assert (reply.text, reply.reasoning) == ("42", "hm")


@pytest.mark.parametrize("usage", [None, {}, "none", {"prompt_tokens": -1, "completion_tokens": None, "cost": "free"}])
async def test_missing_usage_is_estimated(usage):
    reply = await reply_to(OpenAIClient, {"choices": [{"message": {"content": "x" * 40}}], "usage": usage})
    assert (reply.input_tokens, reply.output_tokens, reply.cost_usd) == (1, 10, None)


async def test_openai_cached_input_and_reasoning_counted_only_in_the_total():
    usage = {
        "prompt_tokens": 9,
        "completion_tokens": 1,
        "total_tokens": 50,
        "prompt_tokens_details": {"cached_tokens": 8},
    }
    reply = await reply_to(OpenAIClient, {"choices": [{"message": {"content": "x"}}], "usage": usage})
    assert (reply.input_tokens, reply.cached_input_tokens, reply.output_tokens) == (9, 8, 41)


async def test_a_compressed_reply_is_read():
    body = gzip.compress(json.dumps({"choices": [{"message": {"content": "42"}}]}).encode())
    with ModelServer(Response(body=body, headers={"Content-Encoding": "gzip"})) as server:
        assert await OpenAIClient(server.base_url, None, "m").complete("hi") == "42"


async def test_anthropic_blocks_and_cached_input():
    content = [
        {"type": "thinking", "thinking": "hm"},
        {"type": "redacted_thinking", "data": "x"},
        {"type": "text", "text": "4"},
        {"type": "text", "text": "2"},
    ]
    usage = {
        "input_tokens": 10,
        "cache_creation_input_tokens": 100,
        "cache_read_input_tokens": 1000,
        "output_tokens": 5,
    }
    reply = await reply_to(AnthropicClient, {"content": content, "usage": usage}, price=Price(1e6, 2e6))
    assert reply == Reply("42", 1110, 5, cost_usd=10 + 125 + 100 + 10, reasoning="hm", cached_input_tokens=1000)


async def test_anthropic_marks_only_conversations_for_caching():
    with ModelServer() as server:
        client = AnthropicClient(server.base_url, None, "m")
        await client.chat(HI)
        await client.chat(TURNS)
    lone, conversation = server.requests
    assert "cache_control" not in json.dumps(lone.body)
    assert conversation.body["messages"][-1]["content"][0]["cache_control"] == {"type": "ephemeral"}
    assert conversation.messages == TURNS


def test_the_ceiling_covers_a_token_for_every_byte():
    client = OpenAIClient("http://127.0.0.1", 1, "m", system_prompt="s" * 500)
    assert client.token_ceiling([{"role": "user", "content": "😀" * 1000}]) > 4500


ROUTED = {
    "id": "org/m",
    "providers": [
        {"provider": "a", "context_length": 1000, "pricing": {"input": 1, "output": 4}},
        {"provider": "b", "context_length": 2000, "pricing": {"input": 2, "output": 3}},
    ],
}
OPENROUTER = {"id": "m", "context_length": 9000, "pricing": {"prompt": "0.000003", "completion": "0.000015"}}


@pytest.mark.parametrize(
    ("entry", "model", "facts"),
    [
        ({"id": "m", "owned_by": "vllm", "max_model_len": 4096}, "m", ModelFacts(4096, self_hosted=True)),
        (
            {"id": "x.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 2048, "n_ctx_train": 8192, "n_params": 10**8}},
            "any",
            ModelFacts(2048, small=True, self_hosted=True),
        ),
        (OPENROUTER, "m", ModelFacts(9000, Price(3, 15))),
        (OPENROUTER, "m:free", ModelFacts()),
        ({"id": "m", "pricing": {"prompt": "-1", "completion": "-1"}}, "m", ModelFacts()),
        (ROUTED, "org/m", ModelFacts(2000, Price(2, 4))),
        (ROUTED, "org/m:a", ModelFacts(1000, Price(1, 4))),
        (ROUTED, "org/m:cheapest", ModelFacts(2000, Price(2, 4))),
        ({"id": "m", "providers": [*ROUTED["providers"], {"provider": "unpriced"}]}, "m", ModelFacts(2000)),
    ],
)
def test_each_servers_fields_are_read(entry, model, facts):
    assert read_listing({"data": [entry]}, model) == facts


@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "m", "1e999", "3"]),
        lambda inner: (
            st.lists(inner, max_size=3)
            | st.dictionaries(st.sampled_from(["providers", "pricing", "input", "output", "meta", "n_ctx"]), inner)
        ),
        max_leaves=8,
    )
)
def test_any_listing_can_be_read(value):
    entry = {"id": "m", **value} if isinstance(value, dict) else value
    window = read_listing({"data": [entry]}, "m").context_window
    assert window is None or window > 0


async def test_prepare_learns_once_and_the_users_values_win():
    with ModelServer(models=[OPENROUTER]) as server:
        learning = OpenAIClient(server.base_url, None, "m")
        told = OpenAIClient(server.base_url, None, "m", context_window=50, price=Price(0, 0))
        for client in (learning, learning, told):
            await client.prepare()
    assert (learning.context_window, learning.price, learning.may_report_cost) == (9000, Price(3, 15), True)
    assert (told.context_window, told.price) == (50, Price(0, 0))
    assert len(server.listings) == 2


async def test_anthropic_lists_its_window():
    with ModelServer(models=[{"id": "m", "max_input_tokens": 200_000}]) as server:
        client = AnthropicClient(server.base_url, None, "m")
        await client.prepare()
    assert client.context_window == 200_000


async def test_prepare_does_without_a_listing(connect):
    with ModelServer() as server:
        client = connect(server)
        await client.prepare()
    assert (client.context_window, client.price, len(server.listings)) == (None, None, 1)
