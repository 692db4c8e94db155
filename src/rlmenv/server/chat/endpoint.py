"""This module answers OpenAI's routes under `/v1`: each chat request is one run, whose answer is the reply."""

import asyncio
import json
import logging
import secrets
import time
from dataclasses import asdict, replace
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from rlmenv.concurrency import in_thread
from rlmenv.episode.episode import Task
from rlmenv.errors import ConfigError, FailureKind
from rlmenv.protocol import ErrorCode
from rlmenv.rlm.run import RLMRunResult
from rlmenv.server.chat.request import ChatRequest
from rlmenv.server.http_routes import read_object
from rlmenv.server.repl_pool import ReplPool
from rlmenv.server.responses import RequestError, http_status, json_response, openai_error, validated
from rlmenv.server.served_environment import ServedEnvironment
from rlmenv.text import one_line, printable

KEEP_ALIVE_S = 2.0

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the keep-alives back.
]

_log = logging.getLogger("rlmenv.server")


def chat_routes(pool: ReplPool, served: ServedEnvironment) -> list[Route]:
    """Give the routes that answer with the model, the files and the REPLs of `pool`."""
    if not pool.models:
        raise ConfigError("chat=True needs the model that answers. Give sub_model.")
    without_v1 = [Route(path, _missing_prefix, methods=["GET", "POST"]) for path in ("/chat/completions", "/models")]
    return [Route("/v1/{path:path}", _ChatEndpoint(pool, served)), *without_v1]


class _ChatEndpoint:
    """This ASGI app serves everything under `/v1`."""

    def __init__(self, pool: ReplPool, served: ServedEnvironment) -> None:
        self._pool = pool
        self._served = served
        self._created = int(time.time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, reply = Request(scope, receive), _Reply(scope, receive, send)
        try:
            # A base URL may end in a slash, which some apps then double.
            match request.method, *filter(None, request.path_params["path"].split("/")):
                case "POST", "chat", "completions":
                    await self._complete(request, reply)
                case "GET", "models":
                    await reply.send_json({"object": "list", "data": list(map(self._described, self._pool.models))})
                case "GET", "models", *name:
                    await reply.send_json(self._described(self._offered("/".join(name))))
                case _:
                    message = "This server has only POST /v1/chat/completions and GET /v1/models of OpenAI's API."
                    raise RequestError(ErrorCode.UNKNOWN_TYPE, message, status=404, reason="unknown_url")
        except Exception as error:
            data = self._served.report_error(error)
            status, code = http_status(error), data.get("reason", data["code"].lower())
            if status == 422:
                status, code = 400, "invalid_request"
            await reply.send_error(status, data["message"], code)

    def _described(self, model: str) -> dict[str, Any]:
        return {"id": model, "object": "model", "created": self._created, "owned_by": "rlmenv"}

    def _offered(self, model: str | None) -> str:
        if model and model not in self._pool.models:
            offer = ", ".join(map(repr, self._pool.models))
            message = f"This server does not offer the model {one_line(model)!r}. It offers {offer}."
            raise RequestError(ErrorCode.VALIDATION_ERROR, message, status=404, reason="model_not_found")
        return model or self._pool.models[0]

    async def _complete(self, request: Request, reply: "_Reply") -> None:
        chat: ChatRequest = await in_thread(validated, ChatRequest, await read_object(request), "request")
        model = self._offered(chat.model)
        task, inputs = await in_thread(chat.as_task, self._pool.workspace.inputs)
        self._served.sessions.require_not_draining()
        scope = self._pool.scope(replace(self._pool.workspace, inputs=inputs), model, chat.seed)
        assert scope is not None
        completion = _Completion(model)
        run, hang_up = self._pool.start(self._pool.answer(scope, task)), asyncio.ensure_future(request.receive())
        try:
            # A stream begins with its first keep-alive, so that a quick failure still gets its HTTP status.
            while not (await asyncio.wait([run, hang_up], timeout=KEEP_ALIVE_S, return_when="FIRST_COMPLETED"))[0]:
                if chat.stream:
                    await reply.send_event(completion.chunk(""))
            if hang_up.done():
                return
            if run.cancelled():
                raise RequestError(ErrorCode.SESSION_ERROR, "The server has shut down.", status=503)
            result = run.result()
        finally:
            run.cancel()
            hang_up.cancel()

        if result.outage is not None:
            _log.warning("A chat request met a failure: %s", printable(result.outage))
        extra = _usage_fields(result)
        if result.final_answer is None:
            await reply.send_error(*_failure_of(result), **extra)
        elif not chat.stream:
            await reply.send_json(completion.whole(_content(task, result)) | extra)
        else:
            await reply.send_event(completion.chunk(_content(task, result)))
            await reply.send_event(completion.chunk(None) | {"rlmenv": extra["rlmenv"]})
            if chat.stream_options and chat.stream_options.include_usage:
                await reply.send_event(completion.chunk(None) | {"choices": [], "usage": extra["usage"]})
            await reply.end_stream()


async def _missing_prefix(_: Request) -> Response:
    return json_response(openai_error(404, "The base URL of this server must end in /v1.", "unknown_url"), 404)


class _Completion:
    """This writes one reply in OpenAI's two forms."""

    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model}
        self._has_begun = False

    def whole(self, content: str) -> dict[str, Any]:
        choice = {"index": 0, "message": {"role": "assistant", "content": content}, "finish_reason": "stop"}
        return self._head | {"object": "chat.completion", "choices": [choice]}

    def chunk(self, content: str | None) -> dict[str, Any]:
        """`None` ends the message. "" keeps it alive, as some clients time out on a stream of comments alone."""
        delta = ({} if self._has_begun else {"role": "assistant"}) | ({} if content is None else {"content": content})
        self._has_begun = True
        choice = {"index": 0, "delta": delta, "finish_reason": "stop" if content is None else None}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}


class _Reply:
    """This sends one HTTP response: a JSON body, or server-sent events from the first of those on."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._asgi = scope, receive, send
        self._send = send
        self._is_streaming = False

    async def send_json(self, body: dict[str, Any]) -> None:
        await json_response(body)(*self._asgi)

    async def send_event(self, event: dict[str, Any]) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # In ASCII, because some clients split lines at characters such as U+2028.
        line = f"data: {json.dumps(event)}\n\n"
        await self._send({"type": "http.response.body", "body": line.encode(), "more_body": True})

    async def end_stream(self) -> None:
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def send_error(self, status: int, message: str, code: str, **more: Any) -> None:
        body = openai_error(status, message, code) | more
        if self._is_streaming:
            await self.send_event(body)
            return await self.end_stream()
        response = json_response(body, status)
        if status != 503:  # OpenAI's SDKs would otherwise pay for a failed run twice more.
            response.headers["x-should-retry"] = "false"
        await response(*self._asgi)


def _content(task: Task, result: RLMRunResult) -> str:
    return str(result.final_answer) if task.answer_type is None else json.dumps(result.output, ensure_ascii=False)


def _failure_of(result: RLMRunResult) -> tuple[int, str, str]:
    """Give the status, the message and the code for a run with no answer."""
    kind = result.failure or FailureKind.UNKNOWN
    return 502 if kind.is_outage else 422, f"The run gave no answer. {result.error}", kind.value


def _usage_fields(result: RLMRunResult) -> dict[str, Any]:
    """Give the whole tree's `usage`, and under `rlmenv` what OpenAI's form has no place for."""
    used = result.usage
    tokens = {"prompt_tokens": used.input_tokens, "completion_tokens": used.output_tokens}
    facts = {"stop_reason": result.stop_reason, "calls": used.calls, "cost_usd": used.cost_usd, "outage": result.outage}
    return {
        "usage": tokens | {"total_tokens": used.total_tokens},
        "rlmenv": facts | {"evidence": [asdict(each) for each in result.evidence]},
    }
