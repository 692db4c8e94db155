"""The chat endpoint behind a real socket, driven by OpenAI's SDK and by Hugging Face's client."""

import asyncio
import datetime
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pydantic
import pytest
from huggingface_hub import InferenceClient

from rlmenv import ConfigError, create_repl_app, load_model
from rlmenv.server.chat import endpoint
from tests.server.support import http, is_running
from tests.support.command import rlmenv
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, is_subcall, repl, task_of
from tests.support.serving import serve_command, wait_until

LOG = "".join(f"{number} {'ERROR' if number % 10 == 0 else 'INFO'} disk\n" for number in range(100_000))
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


def client_of(url, **options):
    plain = openai.DefaultHttpxClient(trust_env=False, verify=False)  # Loading certificates is slow.
    return openai.OpenAI(**{"base_url": f"{url}/v1", "api_key": "none", "http_client": plain} | options)


def user(text):
    return {"role": "user", "content": text}


def say(client, *messages, model="default", **fields):
    messages = [user(each) if isinstance(each, str) else each for each in messages]
    return client.chat.completions.create(model=model, messages=messages, **fields)


def content(completion):
    return completion.choices[0].message.content


def code_in_task(messages):
    """A model that runs the first line of its task."""
    return f"echo:{messages[-1]['content']}" if is_subcall(messages) else repl(task_of(messages))


@pytest.fixture
def chat(serve):
    return lambda model, **options: client_of(serve(chat=True, sub_model=model, **options))


@pytest.fixture
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_S", 0.01)


@pytest.mark.parametrize(
    "message",
    [
        "How many failed?\n\n{}",
        "How many failed?\n{}",
        "Hello.\n\nHow many failed?\n{}",
        "Here is my log:\r\n\r\n```\r\n{}```\r\nHow many failed?\r\n\r\nThank you.",
        "{} How many failed?",
        "Hello.\n\n" + "This is some background. " * 60 + "How many failed?\n{}",
        "{}\nHow many failed?" + "\n- This is a rule." * 60,
        "{}How many failed?" + " This is some background." * 60,
    ],
)
def test_the_question_beside_a_huge_paste_is_the_task_and_the_paste_is_the_context(chat, message):
    model = Script(repl("FINAL(f\"{context.count('ERROR')} {chr(13) in context}\")"))
    reply = say(chat(model), {"role": "system", "content": "Be brief."}, message.format(LOG))
    task = model.heard(0).partition("Task: ")[2]
    assert content(reply) == "10000 False"
    assert "How many failed?" in task and "Be brief." in task and task.count(" disk") <= 16


def test_a_long_conversation_is_the_context_with_the_files_beside_it(chat, tmp_path):
    (tmp_path / "app.log").write_text("ERROR one\n")
    model = Script(repl("import json\nFINAL(json.dumps([context, open('input/app.log').read()]))"))
    client = chat(model, files=[str(tmp_path / "app.log")])
    assert json.loads(content(say(client, "What failed?"))) == ["ERROR one\n", "ERROR one\n"]

    earlier = [{"role": ("user", "assistant")[number % 2], "content": f"turn {number}"} for number in range(2000)]
    parts = [{"type": "text", "text": "And now?"}, {"type": "text", "text": "x" * 600}]
    context, _ = json.loads(content(say(client, *earlier, user(parts))))
    assert list(context)[:3] == ["app.log", "messages/0001-user", "messages/0002-assistant"]
    assert list(context.values()) == ["ERROR one\n", *(each["content"] for each in earlier), "And now?\n\n" + "x" * 600]
    assert "assistant: turn 1999\n\nNow answer this message:\nAnd now?" in model.heard(1)
    assert json.loads(content(say(client, "Again?")))[0] == "ERROR one\n"  # No request leaves anything behind.


def test_long_instructions_are_data_too(chat):
    model = Script(repl("FINAL(len(context))"))
    rules = "A rule.\n" * 99 + f"Use this log.\n{LOG}"
    assert content(say(chat(model), {"role": "developer", "content": rules}, "How long is it?")) == str(len(rules))
    assert "Use this log." in model.heard(0) and len(model.heard(0)) < 8000


def test_a_picture_earlier_in_the_chat_does_not_spoil_the_rest_of_it(chat):
    earlier = user([{"type": "text", "text": "Look."}, PICTURE])
    assert content(say(chat(Script(repl("FINAL(context)"))), earlier, "Never mind.")) == "Look.\n\n[image_url left out]"


def test_usage_is_the_whole_trees_and_citations_come_with_the_answer(serve):
    def reply(request):
        text = "FINAL(2)" if is_subcall(request.messages) else repl(task_of(request.messages))
        return Response(text, input_tokens=100, output_tokens=7)

    with ModelServer(reply) as server:
        model = load_model("m", base_url=server.base_url, price=(1000, 0))
        client = client_of(serve(chat=True, sub_model=model, rlm_max_depth=2))
        code = "cite('cite'); llm_query('a'); FINAL(rlm_query('FINAL(llm_query(\"b\"))', context='c'))"
        whole = say(client, code, model="m")
        *chunks, last = say(client, code, model="m", stream=True, stream_options={"include_usage": True})
    assert (content(whole), whole.choices[0].finish_reason, whole.model) == ("FINAL(2)", "stop", "m")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (400, 28, 428)
    assert (whole.rlmenv["calls"], whole.rlmenv["cost_usd"]) == (4, pytest.approx(0.4))
    assert [each["quote"] for each in whole.rlmenv["evidence"]] == ["cite"]
    assert (last.choices, last.usage, chunks[-1].rlmenv) == ([], whole.usage, whole.rlmenv)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "FINAL(2)"


def test_a_stream_is_kept_alive_until_the_answer(chat, quick_keep_alives):
    heard = threading.Event()
    client = chat(lambda messages: heard.wait(60) and repl("FINAL('a\\u2028b\\n\\ndata: [DONE]')"))
    with client.chat.completions.stream(model="default", messages=[user("Go")]) as stream:
        waiting = [next(event for event in stream if event.type == "chunk").chunk for _ in range(3)]
        heard.set()
        final = stream.get_final_completion()
    assert [chunk.choices[0].delta.content for chunk in waiting] == ["", "", ""]
    assert (content(final), final.choices[0].message.role) == ("a\u2028b\n\ndata: [DONE]", "assistant")


def test_hugging_faces_client_gets_the_same_answers(serve, quick_keep_alives):
    url = serve(chat=True, sub_model=code_in_task, token="secret")
    with InferenceClient(base_url=f"{url}/v1", api_key="secret") as client:
        messages = [user("import time; time.sleep(0.05); FINAL('é\\u2028é')")]
        assert content(client.chat_completion(messages, model="default")) == "é\u2028é"
        chunks = client.chat_completion(messages, model="default", stream=True, max_tokens=1, temperature=0.5)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "é\u2028é"


class Line(pydantic.BaseModel):
    sku: str = pydantic.Field(pattern=r"^[A-Z]\d+$")
    count: int = pydantic.Field(gt=0)


class Order(pydantic.BaseModel):
    day: datetime.date
    lines: list[Line]
    follows: "Order | None"


def test_response_format_is_the_answers_type(chat):
    order = {"day": "2026-01-02", "lines": [{"sku": "A1", "count": 2}], "follows": None}
    tries = [order | {"lines": [{"sku": "a", "count": 2}]}, order | {"day": "2 January"}, order]
    model = Script(*(repl(f"FINAL({each})") for each in tries))
    client = chat(model)
    parsed = client.chat.completions.parse(model="default", messages=[user("Read it.")], response_format=Order)
    assert parsed.choices[0].message.parsed == Order(**order)
    assert "FINAL({'day': ..., 'lines': ..., 'follows': ...})" in model.heard(0)
    assert "at lines.0.sku" in model.heard(1) and "at day" in model.heard(2)

    assert json.loads(content(say(client, "Again.", response_format={"type": "json_object"}))) == order
    text = {"type": "json_schema", "json_schema": {"name": "word", "schema": {"type": "string"}}}
    assert content(say(chat(code_in_task), "FINAL('word')", response_format=text)) == '"word"'


def schema(**definition):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": definition}}}


def test_a_bad_request_is_refused_in_openais_shape_before_any_model_call(chat):
    model = Script("FINAL(1)")
    client = chat(model)
    for messages, fields, advice in [
        ([], {}, "no question"),
        (["An old question.", " "], {}, "no question"),
        ([{"role": "wizard", "content": "x"}], {}, "messages.0.role"),
        ([user([PICTURE])], {}, "'image_url'"),
        (["x"], {"n": 2}, "Leave out n"),
        (["x"], {"tool_choice": "required"}, "Leave out tool_choice"),
        (["x"], {"response_format": {"type": "json_schema"}}, "needs"),
        (["x"], schema(type="nothing"), "not a valid JSON Schema"),
        (["x"], schema(**{"$ref": "other.json"}), r"its own \$defs"),
        (["x"], schema(pattern="(?=a)((a{1000}){1000}){1000}"), "no look-around"),
        (["x"], schema(patternProperties={"a": True}), "Use additionalProperties"),
        (["x"], schema(description="x" * 20_000), "20,000 characters"),
    ]:
        with pytest.raises(openai.BadRequestError, match=advice) as refusal:
            say(client, *messages, stream=True, **fields)
        assert (refusal.value.type, refusal.value.code) == ("invalid_request_error", "invalid_request")
    with pytest.raises(openai.NotFoundError, match="only POST /v1/chat/completions"):
        client.responses.create(model="default", input="x")
    broken = http("POST", f"{client.base_url}chat/completions", content="{")
    assert (broken.status_code, broken.json()["error"]["code"], model.turns) == (400, "invalid_json", [])


def test_only_the_offered_models_can_be_chosen_by_a_client_or_a_cell(serve):
    with ModelServer(lambda request: code_in_task(request.messages)) as server:
        model = load_model("org/main", base_url=server.base_url)
        client = client_of(serve(chat=True, sub_model=model, allowed_models=["other"]))
        assert [each.id for each in client.models.list()] == ["org/main", "other"]
        assert client.models.retrieve("org/main").id == "org/main"
        with pytest.raises(openai.NotFoundError, match="It offers 'org/main', 'other'") as refusal:
            say(client, "FINAL(1)", model="dear")
        assert refusal.value.code == "model_not_found"
        assert "does not offer" in content(say(client, "FINAL(llm_query('x', model='dear'))", model="org/main"))
        assert content(say(client, "FINAL(llm_query('x'))", model="other")) == "echo:x"
        assert [request.model for request in server.requests] == ["org/main", "other", "other"]


def test_a_slip_in_the_base_url_is_forgiven_or_named(serve):
    url = serve(chat=True, sub_model=code_in_task)
    reply = http("POST", f"{url}/v1//chat/completions/", json={"messages": [user("FINAL(1)")]})
    assert reply.json()["choices"][0]["message"]["content"] == "1"
    with pytest.raises(openai.NotFoundError, match="must end in /v1"):
        say(client_of(url, base_url=url), "FINAL(1)")


def test_the_token_and_the_origin_are_checked(serve):
    url = serve(chat=True, sub_model=code_in_task, token="secret")
    with pytest.raises(openai.AuthenticationError, match="needs its token") as refusal:
        client_of(url).models.list()
    assert refusal.value.code == "invalid_api_key"
    client = client_of(url, api_key="secret")
    with pytest.raises(openai.PermissionDeniedError, match="--allow-origin"):
        say(client, "FINAL(1)", extra_headers={"Origin": "https://page.example"})
    assert content(say(client, "FINAL(1)")) == "1"


def test_the_limits_hold_for_each_request_and_nothing_is_written_to_the_servers_disk(chat, tmp_path, monkeypatch):
    client = chat(code_in_task, max_llm_calls=3, max_iterations=2, rlm_max_iterations=9)
    for _ in range(2):
        assert content(say(client, "FINAL([llm_query('x')[:5] for _ in 'ab'])")) == "['echo:', 'Error']"
    with pytest.raises(openai.UnprocessableEntityError, match="no answer in 2 turns") as refusal:
        say(client, "pass")
    assert (refusal.value.code, refusal.value.response.json()["rlmenv"]["calls"]) == ("no_answer", 3)

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert content(say(client, "FINAL(open('output/a.txt', 'w').write('x'))")) == "1"
    assert not list(tmp_path.rglob("a.txt"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_model_is_the_servers_error_which_is_not_retried_and_shows_no_key(serve, quick_keep_alives, stream):
    with ModelServer(Response("Bad key sk-operators-key-123.", status=401), delay_s=0.05) as server:
        model = load_model("m", base_url=server.base_url, api_key="sk-operators-key-123")
        with pytest.raises(openai.APIError) as failure:
            list(say(client_of(serve(chat=True, sub_model=model)), "x", model="m", stream=stream))
    assert (failure.value.type, failure.value.code, len(server.requests)) == ("server_error", "model_access", 1)
    assert "operators-key" not in str(failure.value.body)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_run_and_frees_its_place(serve, stream):
    model = Script(repl("import os\nllm_query(str(os.getpid()))\nwhile True: pass"), "FINAL(next)")
    url = serve(chat=True, sub_model=model, max_sessions=1, step_timeout_s=1000)
    body = json.dumps({"messages": [user("Go")], "stream": stream})
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        worker = psutil.Process(int(wait_until(lambda: model.subcalls)[0]))
        with pytest.raises(openai.InternalServerError, match="--max-sessions") as refusal:
            say(client_of(url, max_retries=0), "Me too")
        assert (refusal.value.status_code, refusal.value.code) == (503, "capacity_reached")
    wait_until(lambda: not is_running(worker))
    assert (content(say(client_of(url), "Now me")), len(model.turns)) == ("next", 2)


def test_64_requests_at_once_each_get_their_own_answer(serve):
    everyone = asyncio.Barrier(64)

    async def reply(request):
        if is_subcall(request.messages):
            await everyone.wait()  # No run ends until all are under way.
            return request.prompt
        return repl("FINAL(llm_query(context['messages/1-user']))")

    def converse(number):
        messages = [f"mine is {number}", {"role": "assistant", "content": "Noted."}, "Which is mine?"]
        if number % 2:
            return content(say(client, *messages, model="m"))
        return "".join(each.choices[0].delta.content or "" for each in say(client, *messages, model="m", stream=True))

    with ModelServer(reply) as server, ThreadPoolExecutor(64) as threads:
        client = client_of(serve(chat=True, sub_model=load_model("m", base_url=server.base_url)), max_retries=0)
        assert list(threads.map(converse, range(64))) == [f"mine is {number}" for number in range(64)]


def test_chat_needs_a_model():
    with pytest.raises(ConfigError, match="sub_model"):
        create_repl_app(chat=True)


@pytest.mark.slow
def test_the_command_serves_chat_and_lets_a_run_finish_after_sigterm():
    refused = rlmenv("serve", "--chat")
    assert (refused.returncode, "--model" in refused.stderr) == (2, True)
    may_answer = threading.Event()

    async def reply(request):
        await asyncio.to_thread(may_answer.wait, 60)
        return "FINAL(done)"

    with ModelServer(reply) as model, serve_command("--chat", "--model", "m", "--base-url", model.base_url) as server:
        client = client_of(server.url, max_retries=0)
        stream = say(client, "Go", model="m", stream=True)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: http("GET", f"{server.url}/health").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            say(client, "Too late", model="m")
        may_answer.set()
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "done"
        assert (server.process.wait(60), "/v1" in server.log(), "Traceback" in server.log()) == (0, True, False)
