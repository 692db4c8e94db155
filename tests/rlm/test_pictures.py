"""Sub-calls with images, from a real sandbox through the real SDKs."""

import base64
import hashlib
import io

import pytest
from PIL import Image as Pillow

from rlmenv import AnthropicClient, LocalREPLEnv, LocalRLMRunner, ModelError, OpenAIClient, replay_trace
from rlmenv.failures import kind_of
from rlmenv.llm import hosted
from rlmenv.llm.hosted_apis import ResponsesClient
from rlmenv.llm.images import Image
from rlmenv.trace.events import CallStarted, ImageInfo
from tests.llm.test_servers import HI, Ollama
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import Script, repl
from tests.support.traces import of_kind, read_whole


def png(colour, side=64):
    Pillow.new("RGB", (side, side), colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


RED, BLUE = png("red"), png("blue")
DATA = base64.b64encode(RED).decode()
URL = f"data:image/png;base64,{DATA}"
IMAGE = Image(ImageInfo(hashlib.sha256(RED).hexdigest(), "image/png", 64, 64, len(RED)), DATA)


def client(server, kind=OpenAIClient, **options):
    return kind(server.endpoint, server.port, "m", **options)


def run(code, sub_model, **options):
    return LocalRLMRunner(Script(repl(code)), sub_model=sub_model, **options).run("", "q")


def pictures_in(request):
    urls = (part["image_url"]["url"] for part in request.body["messages"][0]["content"][:-1])
    return [Pillow.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


@pytest.mark.parametrize(
    ("kind", "part"),
    [
        (OpenAIClient, {"type": "image_url", "image_url": {"url": URL}}),
        (ResponsesClient, {"type": "input_image", "image_url": URL, "detail": "auto"}),
        (AnthropicClient, {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}),
    ],
)
async def test_each_api_gets_its_own_form(kind, part):
    with ModelServer(Response(body={"output": []}) if kind is ResponsesClient else "ok") as server:
        retry = [*HI, {"role": "assistant", "content": "?"}, *HI]
        await client(server, kind, system_prompt="Look.").chat(retry, images=[IMAGE])
    body = server.requests[0].body
    text = {"type": "input_text" if kind is ResponsesClient else "text", "text": "hi"}
    assert body.get("input", body.get("messages"))[-3] == {"role": "user", "content": [part, text]}


class SeeingOllama(Ollama):
    def _reply(self, request):
        if request.path == "/api/show":
            return Response(body={"capabilities": ["completion", *["vision"] * (request.model == "m")]})
        return super()._reply(request)


async def test_ollama_gets_images_only_for_a_model_that_can_see():
    with SeeingOllama() as server:
        await (model := client(server)).prepare()
        await model.chat(HI, images=[IMAGE])
        assert server.requests[-1].body["messages"] == [HI[0] | {"images": [DATA]}]
        with pytest.raises(ModelError, match="does not list vision"):
            await model.chat(HI, model="blind", images=[IMAGE])
    assert server.requests[-1].path == "/api/show"


@pytest.mark.parametrize(
    ("status", "text", "is_outage"),
    [
        (400, f"Invalid image: {URL}", False),
        (404, "No endpoints found that support image input", False),
        (500, "image input is not supported - hint: you may need to provide the mmproj", False),
        (500, "Internal Server Error", False),
        (413, "Request Entity Too Large", False),
        (404, "The model llama3.2-vision does not exist", True),
        (503, "Overloaded", True),
        (401, "Incorrect API key provided", True),
    ],
)
async def test_a_refused_image_is_no_outage(status, text, is_outage, monkeypatch):
    monkeypatch.setattr(hosted, "FIRST_BACKOFF_S", 0.001)
    with ModelServer(Response(text, status)) as server, pytest.raises(ModelError) as caught:
        await client(server, max_retries=1).chat(HI, images=[IMAGE])
    assert kind_of(caught.value).is_outage == is_outage and DATA[:64] not in str(caught.value)


def test_a_trace_has_hashes_and_the_cache_and_a_resume_tell_images_apart(tmp_path):
    trace = tmp_path / "run.jsonl"
    code = f"open('r.png', 'wb').write({RED!r})\n"
    code += f"FINAL(llm_query_batched(['Red?'] * 2, images=[['r.png'], {BLUE!r}], output_type=int))"
    with ModelServer(lambda r: Response(str(pictures_in(r)[0].getpixel((0, 0))[0]), input_tokens=5000)) as server:
        first = run(code, client(server), trace=trace, cache=tmp_path / "cache")
        assert first.final_answer == "[255, 0]" and first.usage.input_tokens > 10_000
        assert (
            run(
                f"FINAL(llm_query('Red?', images={BLUE!r}, output_type=int))", client(server), cache=tmp_path / "cache"
            ).final_answer
            == "0"
        )
        assert (IMAGE.info,) in [call.images for call in of_kind(read_whole(trace), CallStarted)]
        assert DATA not in trace.read_text() and replay_trace(trace).matches
        trace.write_text(trace.read_text().partition('{"event":"cell_finished"')[0])
        assert LocalRLMRunner(client(server)).resume(trace).final_answer == "[255, 0]"
    assert len(server.requests) == 2


def test_the_sandbox_renders_a_page_of_a_pdf(tmp_path):
    pdf = tmp_path / "scan.pdf"
    Pillow.new("L", (200, 50)).save(pdf, save_all=True, append_images=[Pillow.new("L", (200, 50), 255)])
    with ModelServer("seen") as server:
        result = run(f"FINAL(llm_query('Read.', images=['{pdf}#page=2']))", client(server), readable_paths=[pdf])
    [page] = pictures_in(server.requests[0])
    assert (result.final_answer, page.size, page.getpixel((9, 9))) == ("seen", (2000, 500), (255, 255, 255))


def test_images_count_against_the_window_and_the_budget():
    code = f"FINAL(llm_query_batched(['a'] * 2, images=[[{png('red', 1200)!r}] * 3, [{RED!r}] * 9]))"
    with ModelServer() as server:
        answer = run(code, client(server, context_window=4096), max_total_tokens=50_000).final_answer
    assert "Send fewer images" in answer and "max_total_tokens exceeded" in answer and not server.requests


class Rewriting(OpenAIClient):
    async def chat(self, messages, **options):
        raise AssertionError


@pytest.mark.parametrize(
    "options",
    [{"llm_query_fn": str}, {"llm_batch_fn": list}, {"sub_model": Rewriting("http://127.0.0.1", 1, "m")}],
)
def test_a_model_that_cannot_see_says_so(options):
    with LocalREPLEnv(**options) as env:
        env.reset()
        observation = env.execute(f"print(llm_query('What?', images=[{RED!r}]))").observation
    assert observation.result.stdout.startswith("Error: ") and "takes only text" in observation.result.stdout
    assert "outage" not in observation.metadata
