"""Each provider on loopback, through its real SDK client. Requests and replies are checked by the SDK's own types."""

import json
import typing

import pytest
from anthropic.types import Message
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response as ResponseObject
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import TypeAdapter

from rlmenv import ConfigError, ModelAccessError, ModelError, Reply, load_model
from tests.support.model_server import ModelServer, Response

HI = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {}, "required": [], "additionalProperties": False}


@pytest.fixture(autouse=True)
def no_cloud(monkeypatch, tmp_path):
    """The clouds' libraries must find none of this machine's credentials, and must ask no metadata service."""
    for name in ("AWS_REGION", "AWS_DEFAULT_REGION", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_SESSION_TOKEN", "AWS_WEB_IDENTITY_TOKEN_FILE", "CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"):
        monkeypatch.delenv(name, raising=False)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "GOOGLE_APPLICATION_CREDENTIALS"):
        monkeypatch.setenv(name, str(tmp_path / "missing"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def typed(kind, **fields):
    return Response(body=TypeAdapter(kind).validate_python(fields).model_dump(mode="json"))


def check(kind, body):
    assert body.keys() <= typing.get_type_hints(kind).keys()
    for value in TypeAdapter(kind).validate_python(body).values():
        assert not isinstance(value, typing.Iterator) or list(value)  # pydantic checks an Iterable as it is read.


def completion():
    choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "42"}}
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
    return typed(ChatCompletion, id="1", object="chat.completion", created=0, model="m", choices=[choice], usage=usage)


def message():
    content, usage = [{"type": "text", "text": "42"}], {"input_tokens": 9, "output_tokens": 2}
    return typed(Message, id="1", type="message", role="assistant", model="m", content=content, usage=usage)


def response(part=None, status="completed", **fields):
    part = part or {"type": "output_text", "text": "42", "annotations": []}
    output = [
        {"id": "r", "type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"id": "m", "type": "message", "role": "assistant", "status": "completed", "content": [part]},
    ]
    usage = {"input_tokens": 9, "output_tokens": 2, "total_tokens": 11}
    usage["input_tokens_details"] = {"cached_tokens": 4, "cache_write_tokens": 3}
    usage["output_tokens_details"] = {"reasoning_tokens": 1}
    fields |= {"parallel_tool_calls": False, "tool_choice": "auto", "tools": [], "output": output, "usage": usage}
    return typed(ResponseObject, id="1", object="response", created_at=0, model="m", status=status, **fields)


async def test_the_responses_api():
    with ModelServer(response()) as server:
        client = load_model("responses:m", base_url=server.base_url, reasoning_effort="high", max_tokens=99)
        reply = await client.chat_as_json(HI, SCHEMA)
    (request,) = server.requests
    check(ResponseCreateParamsNonStreaming, request.body)
    assert (request.path, request.body["input"]) == ("/v1/responses", HI)
    assert (request.body["store"], request.body["max_output_tokens"]) == (False, 99)
    assert (reply, reply.cache_write_tokens) == (Reply("42", 9, 2, reasoning="hm", cached_input_tokens=4), 3)


@pytest.mark.parametrize(
    ("spec", "status", "refusal"),
    [
        ("openai:m", 404, "This model is only supported in v1/responses and not in v1/chat/completions."),
        ("azure:m", 400, "The chatCompletion operation does not work with the specified model, m."),
    ],
)
async def test_a_model_with_only_the_responses_api_is_found_out_once(spec, status, refusal):
    with ModelServer(lambda r: response() if "input" in r.body else Response(refusal, status=status)) as server:
        client = load_model(spec, base_url=server.base_url)
        assert [await client.complete("hi"), await client.complete("hi")] == ["42", "42"]
    assert [request.path.rpartition("/")[2] for request in server.requests] == ["completions", "responses", "responses"]


async def test_a_response_that_is_not_whole():
    replies = [
        response(status="failed", error={"code": "server_error", "message": "Broke."}),
        response(status="cancelled"),
        response(status="incomplete", incomplete_details={"reason": "max_output_tokens"}),
        response(status="incomplete", incomplete_details={"reason": "content_filter"}),
        response({"type": "refusal", "refusal": "No."}),
        response(status="failed", error={"code": "invalid_prompt", "message": "No."}),
    ]
    with ModelServer(replies) as server:
        client = load_model("responses:m", base_url=server.base_url)
        assert (await client.chat(HI)).truncated
        for _ in range(3):
            with pytest.raises(ModelError, match="refused to give"):
                await client.chat(HI)
    assert len(server.requests) == len(replies)


@pytest.mark.parametrize("end", ["", "/openai/v1/", "/openai/deployments/d/chat/completions?api-version=2025-01-01"])
async def test_azure(monkeypatch, end):
    with ModelServer(completion()) as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"{server.endpoint}:{server.port}{end}")
        monkeypatch.setenv("AZURE_OPENAI_API_KEY", "azure-key")
        monkeypatch.setenv("OPENAI_ORG_ID", "canary")
        assert await load_model("azure:d", reasoning_effort="low").chat_as_json(HI, SCHEMA) == Reply("42", 9, 2)
    (request,) = server.requests
    check(CompletionCreateParamsNonStreaming, request.body)
    assert (request.path, request.model) == ("/openai/v1/chat/completions", "d")
    assert request.headers["authorization"] == "Bearer azure-key" and "canary" not in str(request.headers)
    assert "max_completion_tokens" in request.body


async def test_gemini(monkeypatch):
    monkeypatch.setenv("GEMINI_API_KEY", "gemini-key")
    assert "https://generativelanguage.googleapis.com/v1beta/openai" in repr(load_model("gemini:g"))
    with ModelServer(completion()) as server:
        monkeypatch.setenv("RLMENV_GEMINI_BASE_URL", f"{server.endpoint}:{server.port}/v1beta/openai/")
        assert await load_model("gemini:g", thinking=False).chat(HI) == Reply("42", 9, 2)
    (request,) = server.requests
    check(CompletionCreateParamsNonStreaming, request.body)
    assert (request.path, request.headers["authorization"]) == ("/v1beta/openai/chat/completions", "Bearer gemini-key")


def check_claude(request):
    body = dict(request.body)
    assert body.pop("anthropic_version") and "model" not in body
    check(MessageCreateParamsNonStreaming, body | {"model": "m"})
    assert "canary" not in str(request.headers)


@pytest.fixture
def anthropic_variables(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "canary")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Gateway: canary")


@pytest.mark.parametrize("model", ["global.anthropic.claude", "arn:aws:bedrock:r:1:inference-profile/p:0"])
async def test_bedrock_signs_what_is_sent(monkeypatch, anthropic_variables, model):
    for name, value in {"AWS_REGION": "r-1", "AWS_ACCESS_KEY_ID": "id", "AWS_SECRET_ACCESS_KEY": "secret"}.items():
        monkeypatch.setenv(name, value)
    assert "https://bedrock-runtime.r-1.amazonaws.com" in repr(load_model(f"bedrock:{model}"))
    with ModelServer(message()) as server:
        url = f"{server.endpoint}:{server.port}"
        client = load_model(f"bedrock:{model}", base_url=url, thinking=True, reasoning_effort="low")
        await client.prepare()
        assert await client.chat(HI) == Reply("42", 9, 2)
    (request,) = server.requests
    check_claude(request)
    assert request.path == f"/model/{model.replace('/', '%2F')}/invoke"
    signed = request.headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
    data = json.dumps(request.body, separators=(",", ":"))
    received = AWSRequest("POST", url + request.path, {name: request.headers[name] for name in signed}, data)
    received.context["timestamp"] = request.headers["x-amz-date"]
    signer = SigV4Auth(Credentials("id", "secret"), "bedrock", "r-1")
    signature = signer.signature(signer.string_to_sign(received, signer.canonical_request(received)), received)
    assert request.headers["authorization"].endswith(f"Signature={signature}")


async def test_bedrock_with_an_api_key(monkeypatch):
    monkeypatch.setenv("AWS_REGION", "r-2")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "bedrock-key")
    with ModelServer(
        [message(), Response(status=400, body={"message": "The provided model identifier is invalid."})]
    ) as server:
        monkeypatch.setenv("ANTHROPIC_BEDROCK_BASE_URL", f"{server.endpoint}:{server.port}")
        assert await load_model("bedrock:m").complete("hi") == "42"
        with pytest.raises(ModelAccessError, match="does not offer"):
            await load_model("bedrock:m").complete("hi")
    assert server.requests[0].headers["authorization"] == "Bearer bedrock-key"


async def test_vertex(monkeypatch, anthropic_variables):
    monkeypatch.setenv("CLOUD_ML_REGION", "global")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "p")
    assert "https://aiplatform.googleapis.com/v1" in repr(load_model("vertex:m"))
    with ModelServer(message()) as server:
        client = load_model("vertex:m", base_url=server.base_url, api_key="access-token")
        assert await client.chat_as_json(HI, SCHEMA) == Reply("42", 9, 2)
    (request,) = server.requests
    check_claude(request)
    assert request.path == "/v1/projects/p/locations/global/publishers/anthropic/models/m:rawPredict"
    assert request.headers["authorization"] == "Bearer access-token"


@pytest.mark.parametrize(
    ("spec", "key", "missing"),
    [
        ("gemini:m", None, "GEMINI_API_KEY"),
        ("azure:m", None, "AZURE_OPENAI_API_KEY"),
        ("azure:m", "k", "AZURE_OPENAI_ENDPOINT"),
        ("bedrock:m", None, "AWS_REGION"),
        ("vertex:m", None, "CLOUD_ML_REGION"),
    ],
)
def test_a_missing_setting_is_named_at_once(spec, key, missing):
    with pytest.raises(ConfigError, match=missing):
        load_model(spec, api_key=key)


@pytest.mark.parametrize(("spec", "fix"), [("bedrock:m", "AWS credentials"), ("vertex:m", "default credentials")])
async def test_missing_credentials_are_named_and_nothing_is_sent(monkeypatch, spec, fix):
    for name in ("AWS_REGION", "CLOUD_ML_REGION", "ANTHROPIC_VERTEX_PROJECT_ID"):
        monkeypatch.setenv(name, "r-3")
    with ModelServer() as server, pytest.raises(ModelAccessError, match=fix):
        await load_model(spec, base_url=server.base_url).complete("hi")
    assert server.requests == []


@pytest.mark.parametrize(("aside", "text"), [("I guess 7.", "9"), ("```repl\n1\n```", "```repl\n1\n```\n\n9")])
async def test_commentary_is_no_part_of_the_answer_unless_it_has_code(aside, text):
    said = {"commentary": aside, "final_answer": "9"}
    output = [{"type": "message", "phase": phase, "content": [{"text": words}]} for phase, words in said.items()]
    with ModelServer(Response(body={"output": output})) as server:
        assert await load_model("responses:m", base_url=server.base_url).complete("hi") == text
