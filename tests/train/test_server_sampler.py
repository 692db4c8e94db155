"""`ServerSampler` on loopback servers that answer as the sources of vLLM 0.36 and SGLang 1.0 do.

llama.cpp's real server is tested in `tests/real_model/test_llama_cpp.py`.
"""

import asyncio
import math
import pickle

import pytest

from rlmenv.errors import ConfigError, ContextWindowError, ModelAccessError, ModelError, ModelUnavailableError
from rlmenv.failures import kind_of
from rlmenv.llm import hosted
from rlmenv.train import ServerSampler
from rlmenv.train.types import Sample
from tests.support.model_server import ModelServer, Response

PROMPT = [1, 2, 3]
SAMPLE = Sample([7, 8, 2], [-0.5, -1.25, 0.0])
NEUTRAL = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(hosted, "FIRST_BACKOFF_S", 0.001)


def listing(engine, window=100):
    return [
        {"id": "base", "owned_by": engine, "max_model_len": window, "parent": None},
        {"id": "adapter", "owned_by": engine, "max_model_len": None, "parent": "base"},
    ]


def vllm(reason="stop", ids=SAMPLE.ids, logprobs=SAMPLE.logprobs):
    choice = {"text": "", "token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
    return Response(body={"object": "text_completion", "choices": [choice]})


def sglang(reason="stop", ids=SAMPLE.ids, logprobs=SAMPLE.logprobs, prompt_tokens=3):
    rows = [[logprob, token, None] for logprob, token in zip(logprobs, SAMPLE.ids, strict=False)]
    facts = {"finish_reason": {"type": reason}, "prompt_tokens": prompt_tokens, "output_token_logprobs": rows}
    return Response(body={"text": "", "output_ids": ids, "meta_info": facts})


def refusal(message, status=400):
    return Response(status=status, body={"error": {"message": message}})


both_engines = pytest.mark.parametrize("engine", [vllm, sglang])


async def ask(server, prompt=PROMPT, max_tokens=10, **options):
    return await ServerSampler(server.base_url, **options).sample(prompt, max_tokens=max_tokens, stop=["</code>"])


async def outage(server, message, error=ModelError, **options):
    with pytest.raises(error, match=message) as raised:
        await ask(server, **options)
    assert kind_of(raised.value).is_outage
    return raised.value


async def test_vllm_is_sent_ids_and_every_setting():
    with ModelServer(vllm(), models=listing("vllm")) as server:
        assert await ask(server) == SAMPLE
    [request] = server.requests
    assert request.path == "/v1/completions"
    assert request.body == NEUTRAL | NO_PENALTIES | {
        "model": "base",
        "prompt": PROMPT,
        "max_tokens": 10,
        "stop": ["</code>"],
        "top_k": 0,
        "logprobs": 0,
        "return_token_ids": True,
        "skip_special_tokens": False,
    }


async def test_sglang_is_sent_ids_and_every_setting():
    with ModelServer(sglang(), models=listing("sglang")) as server:
        assert await ask(server) == SAMPLE
    [request] = server.requests
    settings = {"top_k": -1, "max_new_tokens": 10, "stop": ["</code>"], "skip_special_tokens": False}
    assert request.path == "/generate"
    assert request.body == {
        "input_ids": PROMPT,
        "return_logprob": True,
        "sampling_params": NEUTRAL | NO_PENALTIES | settings,
    }


async def test_settings_and_extra_fields_reach_the_server():
    settings = {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "repetition_penalty": 1.1}
    with ModelServer(sglang(), models=listing("sglang")) as server:
        await ask(server, extra_body={"sampling_params": {"sampling_seed": 3}}, **settings)
    assert server.requests[0].body["sampling_params"].items() >= (settings | {"sampling_seed": 3}).items()


@pytest.mark.parametrize(("engine", "field"), [(vllm, "model"), (sglang, "lora_path")])
async def test_an_adapter_is_named_and_has_the_window_of_its_base(engine, field):
    with ModelServer(engine(), models=listing(engine.__name__)) as server:
        sampler = ServerSampler(server.base_url, "adapter")
        await sampler.sample(PROMPT, max_tokens=10, stop=[])
    assert (server.requests[0].body[field], sampler.window) == ("adapter", 100)


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
async def test_a_server_with_no_listing_is_taken_for_vllm(suffix):
    with ModelServer(vllm()) as server:
        sampler = ServerSampler(f"{server.endpoint}:{server.port}{suffix}")
        assert await sampler.sample(PROMPT, max_tokens=10, stop=[]) == SAMPLE
    assert (sampler.engine, sampler.window, server.requests[0].path) == ("vllm", None, "/v1/completions")
    assert "model" not in server.requests[0].body


async def test_a_named_engine_wins_over_the_listing():
    with ModelServer(sglang(), models=listing("vllm")) as server:
        assert await ask(server, engine="sglang") == SAMPLE


@both_engines
async def test_the_token_limit_truncates(engine):
    with ModelServer(engine("length"), models=listing(engine.__name__)) as server:
        assert (await ask(server)).truncated


async def test_the_window_shortens_a_reply_and_refuses_a_prompt():
    with ModelServer(vllm("length"), models=listing("vllm")) as server:
        await ask(server, [1] * 97)
        with pytest.raises(ContextWindowError, match="100 tokens leaves no room"):
            await ask(server, [1] * 100)
    assert [request.body["max_tokens"] for request in server.requests] == [3]


async def test_a_reply_is_shortened_for_a_server_with_less_room_than_it_lists():
    def reply(request):
        wanted = request.body["sampling_params"]["max_new_tokens"]
        message = f"Requested token count exceeds the model's maximum context length: {wanted} for the completion."
        return refusal(message) if wanted > 30 else sglang("length")

    with ModelServer(reply, models=listing("sglang")) as server:
        assert (await ask(server, max_tokens=90)).ids == SAMPLE.ids
    assert [request.body["sampling_params"]["max_new_tokens"] for request in server.requests] == [90, 45, 22]


@pytest.mark.parametrize(
    ("engine", "reply"),
    [
        ("vllm", refusal("This model's maximum context length is 2 tokens. However, your prompt contains 3")),
        ("vllm", refusal("max_tokens must be at least 1, got 0. (parameter=max_tokens, value=0)")),
        ("sglang", refusal("Input length (3 tokens) is too much. This model's maximum context length is 2 tokens")),
        ("sglang", sglang(prompt_tokens=2)),
    ],
)
async def test_a_prompt_that_the_server_finds_too_long_is_the_policys_doing(engine, reply):
    with ModelServer(reply) as server, pytest.raises(ContextWindowError) as raised:
        await ask(server, engine=engine)
    assert not kind_of(raised.value).is_outage


async def test_a_full_shared_cache_is_an_outage():
    models = [{"id": "model.gguf", "owned_by": "llamacpp", "meta": {"n_ctx": 100}}]
    with ModelServer(refusal("Context size has been exceeded.", 500), models=models) as server:
        await outage(server, "larger cache", ModelUnavailableError)


@both_engines
async def test_passing_failures_are_tried_again(engine):
    replies = [engine("abort"), refusal("Queue is full", 429), refusal("Down", 503), engine()]
    with ModelServer(replies, models=listing(engine.__name__)) as server:
        assert await ask(server) == SAMPLE


@both_engines
async def test_an_aborted_request_is_an_outage(engine):
    with ModelServer(engine("abort"), models=listing(engine.__name__)) as server:
        await outage(server, "'abort'.*server's log", ModelUnavailableError, max_retries=2)
    assert len(server.requests) == 3


@both_engines
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"ids": None}, "no token ids"),
        ({"ids": []}, "no token ids"),
        ({"logprobs": [-1.0]}, "3 ids and 1 log-probabilities"),
        ({"logprobs": [-1.0, None, math.nan]}, "3 ids and 1 log-probabilities"),
        ({"reason": None}, "does not say why it ended"),
    ],
)
async def test_a_reply_that_cannot_be_trained_on_is_an_outage(engine, fault, message):
    with ModelServer(engine(**fault), models=listing(engine.__name__)) as server:
        await outage(server, message)
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (refusal("Engine died", 500), "Engine died"),
        (refusal("Token id 9 is out of vocabulary"), "out of vocabulary.*tokenizer"),
        (refusal("The model `base` does not exist.", 404), "does not offer 'base'"),
        (Response(body=b"<html>"), "not JSON"),
        (Response(hang_up=True), "cannot be reached"),
        (Response(body={}, delay_s=60), "timeout_s"),
    ],
)
async def test_a_failing_server_is_an_outage(reply, message):
    with ModelServer(reply, models=listing("vllm")) as server:
        await outage(server, message, timeout_s=1 if reply.delay_s else 600)


async def test_only_the_given_key_is_sent_and_it_is_never_shown(monkeypatch):
    with ModelServer(refusal("sesame-1234 is wrong", 401)) as server:
        monkeypatch.setenv("OPENAI_API_KEY", "from-the-environment")
        monkeypatch.setenv("OPENAI_BASE_URL", server.base_url)
        await outage(server, "api_key", ModelAccessError)
        error = await outage(server, "api_key", ModelAccessError, api_key="sesame-1234")
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer none", "Bearer sesame-1234"]
    assert "sesame" not in str(error)


async def test_calls_share_a_failed_listing_and_a_later_call_asks_again():
    with ModelServer(vllm(), models=listing("vllm")) as server:
        sampler, asked = ServerSampler(server.base_url, max_retries=0), []
        server._list = lambda request: asked.append(request) or refusal("Loading model", 503)
        failures = await asyncio.gather(*(sampler.prepare() for _ in range(50)), return_exceptions=True)
        assert ({type(failure) for failure in failures}, len(asked)) == ({ModelUnavailableError}, 1)
        del server._list
        await sampler.prepare()
    assert sampler.window == 100


async def test_hundreds_of_calls_are_in_flight_and_share_one_listing():
    all_arrived = asyncio.Barrier(300)

    async def echo(request):
        await all_arrived.wait()
        return vllm(ids=request.body["prompt"], logprobs=[-1.0])

    with ModelServer(echo, models=listing("vllm")) as server:
        sampler = ServerSampler(server.base_url)
        samples = await asyncio.gather(*(sampler.sample([n], max_tokens=1, stop=[]) for n in range(300)))
    assert [sample.ids for sample in samples] == [[n] for n in range(300)]
    assert len(server.listings) == 1


def test_it_pickles_before_and_after_use_and_works_on_one_loop_after_another():
    with ModelServer(vllm(), models=listing("vllm")) as server:
        sampler = ServerSampler(server.base_url, api_key="sesame", extra_body={"seed": 1})
        for _ in range(2):
            sampler = pickle.loads(pickle.dumps(sampler))
            for _ in range(2):
                assert asyncio.run(sampler.sample(PROMPT, max_tokens=10, stop=[])) == SAMPLE
    assert {(each.headers["authorization"], each.body["seed"]) for each in server.requests} == {("Bearer sesame", 1)}
    assert (len(server.listings), sampler.window) == (1, 100)


async def test_a_llama_cpp_entry_that_could_belong_to_two_places_is_not_trusted():
    """The last two of the three bytes of `䠠` are the same token, and the server lists only the second of them."""

    def reply(request):
        if request.body["n_predict"] > 1:
            listed = [{"id": 160, "logprob": -9.0}, {"id": 2, "logprob": -0.5}]
            return Response(body={"tokens": [228, 160, 160, 2], "stop_type": "eos", "completion_probabilities": listed})
        likeliest = [{"id": token, "logprob": -len(request.body["prompt"])} for token in (160, 228)]
        return Response(body={"completion_probabilities": [{"top_logprobs": likeliest}]})

    with ModelServer(reply) as server:
        assert await ask(server, engine="llamacpp") == Sample([228, 160, 160, 2], [-3, -4, -5, -0.5])


@pytest.mark.parametrize(
    "option",
    [
        {"base_url": "localhost"},
        {"base_url": ""},
        {"engine": "tgi"},
        {"temperature": -1},
        {"top_p": 0},
        {"top_k": 0.5},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"extra_body": {"stream": True}},
        {"max_retries": -1},
    ],
)
def test_a_bad_option_is_refused_at_once(option):
    with pytest.raises(ConfigError, match=next(iter(option)).replace("base_url", "base URL")):
        ServerSampler(**{"base_url": "http://127.0.0.1:8000"} | option)
