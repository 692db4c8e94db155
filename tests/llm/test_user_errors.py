"""A failure in a user's own SDK has the owner that it would have in our clients."""

import contextlib
import json
import socket
import subprocess
import urllib.request

import anthropic
import httpx
import huggingface_hub
import openai
import pytest
import requests

from rlmenv import (
    ContextWindowError,
    LLMClient,
    LocalREPLEnv,
    LocalRLMRunner,
    ModelError,
    OpenAIClient,
    load_model,
    rescore_trace,
)
from rlmenv.failures import Failure
from rlmenv.llm.user_errors import diagnose, diagnosing
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, repl


def error(status, message, **fields):
    return Response(status=status, body={"error": {"message": message, **fields}})


TOO_LONG = error(400, "This model's maximum context length is 8192 tokens.", code="context_length_exceeded")
BAIT = "insufficient_quota, invalid api key, model x not found, rate limit, flagged, maximum context length"
FAILURES = {
    "too long": (TOO_LONG, "context_window"),
    "too large": (Response(status=413, body=b"<html>Request Entity Too Large</html>"), "context_window"),
    "filtered": (error(400, "No.", code="content_filter"), "refused"),
    "moderated": (error(403, "No.", metadata={"reasons": ["x"], "flagged_input": BAIT}), "refused"),
    "echo in a 400": (error(400, f"Cannot take: {BAIT}"), "refused"),
    "echo in a 500": (error(500, f"Failed on: {BAIT}"), "unexpected"),
    "key": (error(401, "Who are you?"), "unexpected"),
    "forbidden": (error(403, "Forbidden"), "unexpected"),
    "no model": (error(404, "Not here"), "unexpected"),
    "rate": (error(429, "Slow down"), "unexpected"),
    "quota": (error(429, "Pay", code="insufficient_quota"), "unexpected"),
    "credit": (error(400, "Your credit balance is too low to access the API."), "unexpected"),
    "option": (error(400, "Not with this model.", code="unsupported_parameter"), "unexpected"),
    "hang up": (Response(hang_up=True), "unexpected"),
}


def body(prompt, model="m"):
    return {"model": model, "max_tokens": 9, "messages": [{"role": "user", "content": prompt}]}


@pytest.fixture(scope="module")
def server():
    with ModelServer() as running:
        yield running


@pytest.fixture(scope="module")
def sdks(server):
    url, root = f"{server.base_url}/chat/completions", f"{server.endpoint}:{server.port}"

    def through_urllib(prompt):
        with urllib.request.urlopen(url, json.dumps(body(prompt)).encode()) as response:
            return response.read()

    with contextlib.ExitStack() as stack:
        gpt = stack.enter_context(openai.OpenAI(base_url=server.base_url, api_key="x", max_retries=0))
        claude = stack.enter_context(anthropic.Anthropic(base_url=root, api_key="x", max_retries=0))
        hub = stack.enter_context(huggingface_hub.InferenceClient(base_url=server.base_url, api_key="x"))
        http = stack.enter_context(httpx.Client())
        yield {
            "openai": lambda p, model="m": gpt.chat.completions.create(**body(p, model)).choices[0].message.content,
            "parse": lambda p: gpt.chat.completions.parse(**body(p)),
            "anthropic": lambda p: claude.messages.create(**body(p)),
            "huggingface_hub": lambda p: hub.chat_completion(**body(p)),
            "httpx": lambda p: http.post(url, json=body(p)).raise_for_status(),
            "requests": lambda p: requests.post(url, json=body(p)).raise_for_status(),
            "urllib": through_urllib,
        }


async def kind(function, prompt, model=None):
    with pytest.raises(Exception) as caught:
        async with diagnosing([prompt], model):
            function(prompt)
    return Failure.of(caught.value, cell_named_model=model is not None).kind


def raises(exception):
    def function(*_):
        raise exception

    return function


def wrapped(function):
    def wrapper(prompt):
        try:
            return function(prompt)
        except Exception as cause:
            raise RuntimeError("The call failed.") from cause

    return wrapper


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "huggingface_hub", "httpx", "requests", "urllib"])
async def test_every_sdk_gives_a_failure_the_same_owner(server, sdks, sdk):
    for function in (sdks[sdk], wrapped(sdks[sdk])):
        found = {}
        server.requests.clear()
        for name, (server.replies, _) in FAILURES.items():
            found[name] = await kind(function, BAIT)
        assert found == {name: expected for name, (_, expected) in FAILURES.items()}
        assert len(server.requests) == len(FAILURES)


@pytest.mark.parametrize("sdk", ["openai", "anthropic", "huggingface_hub", "httpx", "requests", "urllib"])
async def test_a_named_model_is_the_cells_risk_unless_the_service_failed(server, sdks, sdk):
    found = {}
    for name in ("no model", "forbidden", "key", "rate", "quota", "echo in a 500", "hang up"):
        server.replies = FAILURES[name][0]
        found[name] = await kind(sdks[sdk], BAIT, "invented")
    assert [name for name in found if not found[name].is_outage] == ["no model", "forbidden"]


@pytest.mark.parametrize("ending", ["length", "content_filter"])
async def test_a_reply_that_the_sdk_will_not_parse_is_refused(server, sdks, ending):
    server.replies = Response(body={"choices": [{"message": {"content": None}, "finish_reason": ending}]})
    assert await kind(sdks["parse"], "hi") == "refused"


async def test_a_prompt_that_cannot_be_sent_is_the_policys(sdks):
    assert await kind(sdks["httpx"], "a\udcff") == "refused"
    assert await kind(lambda prompt: subprocess.run(["echo", prompt]), "a\0") == "refused"
    assert await kind(lambda prompt: prompt.encode("ascii"), "é") == "refused"
    assert await kind(lambda prompt: prompt.split()[0], " ") == "refused"
    assert await kind(lambda prompt: "a kéy".encode("ascii"), "hi") == "unexpected"


@pytest.mark.parametrize("prompt", ["", "a\0"])
async def test_an_odd_prompt_does_not_excuse_a_server_that_is_down(prompt):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        for post in (httpx.post, requests.post, urllib.request.urlopen):
            assert await kind(lambda _, post=post: post(url), prompt) == "unexpected"


VLLM = "The decoder prompt (length 9001) is longer than the maximum model length of 8192."


@pytest.mark.parametrize(
    ("exception", "prompt", "expected"),
    [
        (ValueError(VLLM), "x", "context_window"),
        (ValueError(VLLM), VLLM + " x" * 9000, "context_window"),
        (ValueError("Requested tokens (4097) exceed context window of 2048"), "x", "context_window"),
        (ValueError("Encountered text corresponding to disallowed special token '<|a|>'."), "<|a|>", "refused"),
        (ValueError(f"No luck with {BAIT!r}"), BAIT, "unexpected"),
        (ValueError("A bug."), "x", "unexpected"),
        (MemoryError(), "x" * 9000, "context_window"),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), "x" * 9000, "context_window"),
        (MemoryError(), "x", "unexpected"),
        (RuntimeError("A bug."), "x" * 9000, "unexpected"),
        (ExceptionGroup("", [ContextWindowError(), ModelError()]), "x", "context_window"),
        (ExceptionGroup("", [ContextWindowError(), ConnectionError()]), "x", "unexpected"),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_an_engine_in_the_users_process(exception, prompt, expected):
    assert await kind(raises(exception), prompt) == expected


async def test_the_last_thing_that_went_wrong_decides():
    down = ConnectionError("The fallback is down.")
    down.__context__ = ContextWindowError()
    await diagnose(down, ["x"], None)
    assert Failure.of(down).kind.is_outage
    try:
        raise ContextWindowError
    except ContextWindowError:  # The loop retries here, with a shorter history.
        assert await kind(raises(RuntimeError("A bug.")), "x") == "unexpected"


def ways_in(ask):
    """Each place where an environment takes a user's function."""

    class Client(LLMClient):
        async def complete(self, prompt, **kwargs):
            return ask(prompt)

    def returning_errors(prompts):
        try:
            return [ask(prompt) for prompt in prompts]
        except openai.APIError as failure:
            return [failure for _ in prompts]

    return [
        {"llm_query_fn": ask},
        {"llm_batch_fn": lambda prompts: map(ask, prompts)},
        {"llm_batch_fn": returning_errors},
        {"subcall_fn": ask},
        {"sub_model": Client()},
        {"sub_model": lambda messages: ask(messages[-1]["content"]), "rlm_max_depth": 2},
    ]


@pytest.mark.parametrize("way", range(6))
def test_every_callback_of_an_environment(server, sdks, way):
    with LocalREPLEnv(**ways_in(lambda prompt: sdks["openai"](prompt))[way]) as env:
        env.reset(context="x")
        for name, is_outage in [("too long", False), ("echo in a 400", False), ("echo in a 500", True)]:
            server.replies = FAILURES[name][0]
            observation = env.execute(f"rlm_query({BAIT!r})").observation
            assert "1 of 1 sub-calls failed" in observation.result.stderr
            assert ("outage" in observation.metadata) == is_outage


def test_a_backend_catches_its_own_sdks_exception_and_the_run_is_scored(server, sdks, tmp_path):
    class Backend:
        def __init__(self, chat, **_):
            self.chat = chat

        def query(self, prompt, model=None):
            try:
                return self.chat([{"role": "user", "content": prompt}])
            except openai.BadRequestError:
                return "caught"

        query_batched = recursive_query = recursive_query_batched = query

    server.replies = TOO_LONG
    options = {"sub_model": lambda messages: sdks["openai"](messages[-1]["content"]), "backend_factory": Backend}
    runner = LocalRLMRunner(Script(repl("FINAL(llm_query('a'))")), **options)
    result = runner.run("", "q", expected_answer="caught", trace=tmp_path)
    assert result.reward == rescore_trace(result.trace_path).reward == 1


def test_a_root_that_overflows_its_own_sdk_ends_scored(server, sdks):
    server.replies = [repl("print(1)"), TOO_LONG]
    server.requests.clear()
    result = LocalRLMRunner(lambda messages: sdks["openai"](messages[-1]["content"])).run("", "q", expected_answer=1)
    assert (result.stop_reason, result.reward, result.outage) == ("context_window", -0.1, None)


@pytest.mark.parametrize("own_sdk", [False, True])
def test_a_refusal_of_the_roots_history_is_scored_but_not_one_of_its_first_prompt(server, sdks, own_sdk):
    model = load_model("m", base_url=server.base_url)
    runner = LocalRLMRunner((lambda messages: sdks["openai"](messages[-1]["content"])) if own_sdk else model)

    def run(*replies, **options):
        server.replies = [*replies, FAILURES["filtered"][0]]
        server.requests.clear()
        return runner.run("", "q", **options)

    result = run("Words that a filter stops.", expected_answer=1)
    assert (result.stop_reason, result.reward, result.outage) == ("refused", -0.1, None)
    with pytest.raises((ModelError, openai.BadRequestError)):
        run(expected_answer=1)
    with pytest.raises((ModelError, openai.BadRequestError)):  # A caller who wants only the answer is told.
        run("Words that a filter stops.")


TOOL_CALL = {"choices": [{"message": {"content": None, "tool_calls": [{"id": "1"}]}, "finish_reason": "tool_calls"}]}


@pytest.mark.parametrize(
    ("response", "outage"),
    [
        (FAILURES["echo in a 400"][0], None),
        (Response(body={"error": {"code": 400, "message": f"Cannot take: {BAIT}"}}), None),
        (FAILURES["echo in a 500"][0], "model_unavailable"),
        (Response(None), "no_reply"),
        (Response(None, truncated=True), None),
        (Response(""), None),
        (Response(body=TOOL_CALL), None),
    ],
)
def test_our_own_client_gives_a_failure_its_owner(server, response, outage):
    server.replies = response
    with LocalREPLEnv(sub_model=OpenAIClient(server.base_url, None, "m", max_retries=0)) as env:
        env.reset()
        assert env.execute(f"llm_query({BAIT!r})").observation.metadata.get("outage_kind") == outage
