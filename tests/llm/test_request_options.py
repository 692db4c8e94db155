import asyncio
import pickle
import traceback

import pytest

from rlmenv import ConfigError, LocalRLMRunner, ModelAccessError, ModelError, load_model
from tests.support.model_server import ModelServer, Response

HI = [{"role": "user", "content": "hi"}]
ALWAYS_SENT = {"model", "messages", "input", "store", "max_tokens", "max_completion_tokens", "max_output_tokens"}
ANY_REPLY = Response(body={"choices": [{"message": {"content": "ok"}}], "content": [], "output": []})
OFF, ON = ({"chat_template_kwargs": {"enable_thinking": value}} for value in (False, True))


@pytest.mark.parametrize(
    ("spec", "options", "fields"),
    [
        ("m", {}, {}),
        ("m", {"thinking": False}, OFF),
        ("openai:own-model", {"thinking": True, "reasoning_effort": "low"}, ON | {"reasoning_effort": "low"}),
        ("m", {"temperature": 0, "top_p": 0.9}, {"temperature": 0, "top_p": 0.9}),
        (
            "m",
            {"thinking": False, "extra_body": {"top_k": 7, "chat_template_kwargs": {"tone": "dry"}}},
            {"top_k": 7, "chat_template_kwargs": {"enable_thinking": False, "tone": "dry"}},
        ),
        ("openai:gpt-6.1-terra", {"thinking": False, "reasoning_effort": "high"}, {"reasoning_effort": "none"}),
        ("azure:d", {"thinking": True}, {"reasoning_effort": "medium"}),
        ("gemini:g", {"thinking": True, "reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        ("responses:gpt-6.1-terra", {"thinking": False, "top_p": 1}, {"reasoning": {"effort": "none"}, "top_p": 1}),
        ("responses:own-model", {"thinking": False}, OFF),
        ("anthropic:c", {"thinking": False}, {"thinking": {"type": "disabled"}}),
        (
            "anthropic:c",
            {"thinking": True, "reasoning_effort": "max"},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
        ),
    ],
)
async def test_each_api_gets_the_options_in_its_own_fields(spec, options, fields):
    with ModelServer(ANY_REPLY) as server:
        await load_model(spec, base_url=server.base_url, **options).chat(HI)
    assert {name: value for name, value in server.requests[0].body.items() if name not in ALWAYS_SENT} == fields


def test_the_options_reach_turns_subcalls_and_listings_and_survive_a_pickle():
    with ModelServer(["```repl\nllm_query('a')\n```", "b", "FINAL(1)"]) as server:
        client = load_model("m", base_url=server.base_url, top_p=0.9, extra_body={"top_k": 7}, headers={"X-A": "b"})
        LocalRLMRunner(pickle.loads(pickle.dumps(client))).run("text", "Why?")
    assert [(r.body["top_p"], r.body["top_k"], r.headers["x-a"]) for r in server.requests] == [(0.9, 7, "b")] * 3
    assert server.listings[0].headers["x-a"] == "b"


async def test_a_schema_and_an_effort_share_anthropics_one_field():
    with ModelServer() as server:
        await load_model("anthropic:c", base_url=server.base_url, reasoning_effort="low").chat_as_json(HI, {"a": 1})
    assert set(server.requests[0].body["output_config"]) == {"effort", "format"}


async def test_a_header_replaces_the_key_and_stays_out_of_errors(connect):
    with ModelServer(Response("Bad token s3cret-value", status=401)) as server:
        client = connect(server, headers={"authorization": "Token s3cret-value"})
        with pytest.raises(ModelAccessError) as caught:
            await client.complete("hi")
    assert server.requests[0].headers["authorization"] == "Token s3cret-value"
    shown = [*traceback.format_exception(caught.value), repr(client), repr(client.request_options)]
    assert "s3cret" not in str([shown, client.request_options.recorded()])


@pytest.mark.parametrize(
    ("options", "refusal", "named"),
    [
        ({"top_p": 0.5}, "Unsupported parameter: 'top_p' is not supported with this model.", "--top-p"),
        ({"reasoning_effort": "max"}, "Unsupported value: 'reasoning_effort' does not support", "--reasoning-effort"),
        ({"thinking": False}, "Unknown parameter: 'chat_template_kwargs'.", "--no-thinking"),
        ({"extra_body": {"top_k": 1}}, "top_k: Extra inputs are not permitted", "'top_k' in extra_body"),
    ],
)
def test_a_rejected_option_is_named_and_is_not_the_policys_fault(options, refusal, named):
    with ModelServer(Response(refusal, status=400)) as server:
        sub_model = load_model("m", base_url=server.base_url, **options)
        runner = LocalRLMRunner(lambda _: "```repl\nFINAL(llm_query('a'))\n```", sub_model=sub_model)
        with pytest.raises(ModelAccessError, match=named):
            runner.run("text", "Why?", expected_answer="1")
    assert len(server.requests) == 1


@pytest.mark.parametrize(("earlier", "prompt"), [([], "about top_p"), (["ok"], "hi")])
async def test_a_prompt_cannot_pass_its_refusal_off_as_an_options(earlier, prompt):
    with ModelServer([*earlier, Response("No: about top_p", status=400)]) as server:
        client = load_model("m", base_url=server.base_url, top_p=0.5)
        for _ in earlier:
            await client.complete("hi")
        with pytest.raises(ModelError) as caught:
            await client.complete(prompt)
    assert type(caught.value) is ModelError


async def test_a_temperature_that_has_to_go_is_reported_once(caplog):
    refusal = Response("temperature: Extra inputs are not permitted", status=400)
    with ModelServer(lambda request: refusal if "temperature" in request.body else "ok") as server:
        client = load_model("m", base_url=server.base_url, temperature=0.3)
        await asyncio.gather(*(client.complete("hi") for _ in range(5)))
    assert caplog.messages == ["'m' refuses a temperature, so it samples at its own."]


async def test_a_server_that_ignores_the_thinking_switch_is_reported(caplog):
    with ModelServer("<think>hm</think>4") as server:
        assert await load_model("m", base_url=server.base_url, thinking=False).complete("hi") == "4"
    assert "thinks although thinking is off" in caplog.text


@pytest.mark.parametrize(
    "option",
    [
        *({"top_p": value} for value in (0, 1.5, "0.9", True)),
        *({"reasoning_effort": value} for value in ("", 3, "very high")),
        {"thinking": "no"},
        *({"extra_body": value} for value in ("{}", {"a": object()}, {"n": 4}, {"max_tokens": 9}, {"model": "x"})),
        *({"headers": value} for value in (["s3cret"], {"A: s3cret": ""}, {"Content-Length": "1"})),
        {"max_retries": -1},
        {"timeout_s": 0},
    ],
)
def test_a_bad_option_is_named_at_once(option):
    with pytest.raises(ConfigError, match=next(iter(option))) as caught:
        load_model("m", base_url="http://127.0.0.1:1", **option)
    assert "s3cret" not in str(caught.value)


def test_a_header_cannot_hold_a_second_one():
    with pytest.raises(ConfigError, match="X-A must be one line"):
        load_model("m", base_url="http://127.0.0.1:1", headers={"X-A": "b\r\nX-C: d"})


async def test_thinking_and_an_effort_that_contradict_each_other_are_reported(caplog):
    with ModelServer() as server:
        await load_model("azure:d", base_url=server.base_url, thinking=False, reasoning_effort="high").chat(HI)
    assert "contradict each other" in caplog.text


async def test_a_header_that_a_server_quotes_as_json_stays_out_of_errors():
    with ModelServer(Response(r'Got {"x-a": "{\"key\":\"s3cret\"}"}', status=401)) as server:
        client = load_model("m", base_url=server.base_url, headers={"X-A": '{"key":"s3cret"}'})
        with pytest.raises(ModelAccessError, match="hidden") as caught:
            await client.complete("hi")
    assert "s3cret" not in str(caught.value)
