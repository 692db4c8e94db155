"""`ModelServer` is a loopback model endpoint that speaks the OpenAI and Anthropic wire formats.

    with ModelServer(["first reply", Response(status=429, headers={"Retry-After": "0"}), "second reply"]) as server:
        model = load_model("any-name", base_url=server.base_url)
        ...
        assert server.requests[0].prompt == "..."

`replies` is one reply for every call, a list used in order whose last item repeats, or a function of the `Request`
(sync or async; it runs on the server's loop, so it must not block). A reply is a string or a `Response`.
"""

import asyncio
import contextlib
import inspect
import json
import threading
from dataclasses import dataclass, field


@dataclass
class Request:
    method: str
    path: str
    headers: dict  # Names are in lower case.
    body: dict

    @property
    def model(self):
        return self.body.get("model")

    @property
    def messages(self):
        """The conversation as `{"role", "content"}` with plain text, system message first, in either format."""
        system = [{"role": "system", "content": self.body["system"]}] if "system" in self.body else []
        return [{"role": m["role"], "content": _plain(m["content"])} for m in system + self.body.get("messages", [])]

    @property
    def prompt(self):
        """The last message's text."""
        return self.messages[-1]["content"]


@dataclass
class Response:
    """A reply. With an error `status`, `text` is the error's message. `body` (JSON or bytes) replaces the body."""

    text: str | None = ""
    status: int = 200
    headers: dict = field(default_factory=dict)
    delay_s: float | None = None
    truncated: bool = False
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    body: object = None
    hang_up: bool = False


class ModelServer:
    """`requests` records chat calls and `listings` the rest. `models` is the `data` of `GET /v1/models`."""

    def __init__(self, replies="ok", *, delay_s=0.0, models=None):
        self.replies = replies
        self.delay_s = delay_s
        self.models = models
        self.requests = []
        self.listings = []
        self.in_flight = 0
        self.peak_in_flight = 0
        self.open_connections = 0
        self.endpoint = "http://127.0.0.1"
        self.port = None

    @property
    def base_url(self):
        return f"{self.endpoint}:{self.port}/v1"

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run(ready)), daemon=True)
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stopping.set)
        self._thread.join()

    async def _run(self, ready):
        self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
        server = await asyncio.start_server(self._serve, "127.0.0.1", 0, backlog=2048)
        self.port = server.sockets[0].getsockname()[1]
        ready.set()
        await self._stopping.wait()
        server.close()

    async def _serve(self, reader, writer):
        self.open_connections += 1
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                request = await _read_request(reader)
                response = await self._chat(request) if request.method == "POST" else self._list(request)
                if response.hang_up:
                    break
                writer.write(_encode(request, response))
        self.open_connections -= 1
        writer.close()

    async def _chat(self, request):
        self.requests.append(request)
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        try:
            reply = await self._script(request)
            response = reply if isinstance(reply, Response) else Response(reply)
            if delay_s := self.delay_s if response.delay_s is None else response.delay_s:
                await asyncio.sleep(delay_s)
            return response
        finally:
            self.in_flight -= 1

    async def _script(self, request):
        if isinstance(self.replies, list | tuple):
            return self.replies[min(len(self.requests), len(self.replies)) - 1]
        if not callable(self.replies):
            return self.replies
        try:
            reply = self.replies(request)
            return await reply if inspect.isawaitable(reply) else reply
        except Exception as error:
            return Response(f"The test's reply function raised {error!r}", status=400)

    def _list(self, request):
        self.listings.append(request)
        if self.models is not None and request.path.endswith("/models"):
            return Response(body={"object": "list", "data": self.models})
        for model in self.models or ():
            if request.path.endswith(f"/models/{model['id']}"):
                return Response(body=model)
        return Response("Not found", status=404)


def _plain(content):
    return content if isinstance(content, str) else "".join(block.get("text", "") for block in content)


async def _read_request(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").rstrip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    body = await reader.readexactly(int(headers.get("content-length", 0)))
    method, path, _ = first.split()
    return Request(method, path, headers, json.loads(body) if body else {})


def _encode(request, response):
    body = _body(request, response) if response.body is None else response.body
    kind, payload = ("text/html", body) if isinstance(body, bytes) else ("application/json", json.dumps(body).encode())
    headers = {"Content-Type": kind, "Content-Length": len(payload), **response.headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {response.status} Scripted\r\n{head}\r\n".encode() + payload


def _body(request, response):
    if response.status != 200:
        return {"type": "error", "error": {"type": "error", "message": response.text}}
    sent, written = response.input_tokens, response.output_tokens
    if sent is None:
        sent = 1 + sum(len(message["content"]) for message in request.messages) // 4
    if written is None:
        limit = request.body.get("max_tokens") or request.body.get("max_completion_tokens") or float("inf")
        written = min(1 + len(response.text or "") // 4, limit)
    cost = {} if response.cost is None else {"cost": response.cost}
    if request.path.endswith("/messages"):
        return {
            "id": "msg_1",
            "type": "message",
            "role": "assistant",
            "model": request.model,
            "content": [{"type": "text", "text": response.text}] if response.text else [],
            "stop_reason": "max_tokens" if response.truncated else "end_turn",
            "usage": {"input_tokens": sent, "output_tokens": written, **cost},
        }
    message = {"role": "assistant", "content": response.text}
    return {
        "id": "chatcmpl-1",
        "object": "chat.completion",
        "created": 0,
        "model": request.model,
        "choices": [{"index": 0, "message": message, "finish_reason": "length" if response.truncated else "stop"}],
        "usage": {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written, **cost},
    }
