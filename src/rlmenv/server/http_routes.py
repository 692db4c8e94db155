"""This module adds the HTTP routes: episodes, tasks, and what the server says about itself."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from fastapi import FastAPI, HTTPException, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from rlmenv.errors import EpisodeError
from rlmenv.protocol import MAX_MESSAGE_BYTES, ErrorCode
from rlmenv.server.responses import RequestError, as_data, decoded, http_status, json_response
from rlmenv.server.served_environment import ServedEnvironment
from rlmenv.server.sessions import Session

_Operation: TypeAlias = Callable[[Session, dict[str, Any]], Awaitable[Any]]

_NO_SESSION = " Over HTTP each request has a fresh environment, unless it adds ?session_id= from POST /sessions."


class Split(BaseModel):
    split: str


class TaskIndex(Split):
    index: int


class TaskRange(Split):
    start: int | None = None
    stop: int | None = None


def add_episode_routes(app: FastAPI, served: ServedEnvironment) -> None:
    """Add `/reset`, `/step`, `/state` and `/sessions`."""

    async def take_step(session: Session, body: dict[str, Any]) -> Any:
        if "action" not in body:
            raise RequestError.invalid('The body needs an "action", as /schema describes it.')
        return await served.step(session, body["action"], {name: body[name] for name in body.keys() - {"action"}})

    @app.post("/reset", tags=["Episodes"], openapi_extra=_example_body({"seed": 0}))
    async def reset(request: Request, session_id: str | None = None) -> Response:
        """Start an episode. With no `session_id`, the environment lasts for this request only."""
        return await _respond(served, request, session_id, served.reset)

    @app.post("/step", tags=["Episodes"], openapi_extra=_example_body({"action": {}, "timeout_s": 30}))
    async def step(request: Request, session_id: str | None = None) -> Response:
        """Take one action, as `/schema` describes it."""
        return await _respond(served, request, session_id, take_step)

    @app.get("/state", tags=["Episodes"])
    async def state(request: Request, session_id: str | None = None) -> Response:
        """Get the episode so far."""
        return await _respond(served, request, session_id, lambda session, _: session.adapter.state())

    @app.post("/sessions", tags=["Episodes"])
    async def open_session() -> Response:
        """Open a session that lasts across requests, until it is deleted or idle."""
        return json_response({"session_id": (await served.sessions.open_persistent()).id})

    @app.delete("/sessions/{session_id}", tags=["Episodes"])
    async def close_session(session_id: str) -> Response:
        """End a session and its environment."""
        await served.sessions.close(served.sessions.find(session_id))
        return json_response({"session_id": session_id, "closed": True})


def add_information_routes(app: FastAPI, served: ServedEnvironment, models: dict[str, Any]) -> None:
    """Add `/health`, `/metadata`, `/schema` and `/metrics`."""
    described: dict[str, Any] = {}

    @app.get("/health", tags=["Server"])
    async def health() -> Response:
        """Get the server's health. It is healthy until it begins to shut down."""
        if served.sessions.draining:
            return json_response({"status": "unhealthy"}, 503)
        return json_response({"status": "healthy"})

    @app.get("/metadata", tags=["Server"])
    async def metadata() -> Response:
        """Get the environment's name and description."""
        if not described:
            described.update(as_data(await served.call_without_session("get_metadata")))
        return json_response(described)

    @app.get("/schema", tags=["Server"])
    async def schema() -> Response:
        """Get the JSON Schemas of the action, the observation and the state."""
        schemas = {name: model.model_json_schema() for name, model in models.items()}
        return json_response(schemas | {"reset_observation": schemas["observation"]})

    @app.get("/metrics", tags=["Server"])
    async def metrics() -> Response:
        """Get the Prometheus metrics."""
        return Response(generate_latest(served.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def add_task_routes(app: FastAPI, name: str, provider: Callable[..., Awaitable[Any]]) -> None:
    """Add OpenEnv's task routes. `provider(method, *arguments)` calls a method of OpenEnv's `TaskProvider`."""

    async def call(env_name: str, method: str, *arguments: Any) -> Any:
        if env_name.lower() != name.lower():
            raise HTTPException(404, f"This server's only environment is {name!r}.")
        try:
            return await provider(method, *arguments)
        except NotImplementedError:
            raise HTTPException(501, f"This server offers no tasks: its environment has no {method}().") from None
        except (LookupError, ValueError) as error:
            raise HTTPException(400, str(error)) from None

    @app.get("/list_environments", tags=["Tasks"])
    async def list_environments() -> Response:
        return json_response([name])

    @app.get("/{env_name}/splits", tags=["Tasks"])
    async def list_splits(env_name: str) -> Response:
        return json_response([_split_entry(split) for split in await call(env_name, "list_splits")])

    @app.post("/{env_name}/tasks", tags=["Tasks"])
    async def list_tasks(env_name: str, body: Split) -> Response:
        return json_response({"tasks": await call(env_name, "list_tasks", body.split), "env_name": name})

    @app.post("/{env_name}/num_tasks", tags=["Tasks"])
    async def num_tasks(env_name: str, body: Split) -> Response:
        return json_response({"num_tasks": await call(env_name, "num_tasks", body.split)})

    @app.post("/{env_name}/task", tags=["Tasks"])
    async def get_task(env_name: str, body: TaskIndex) -> Response:
        return json_response({"task": await call(env_name, "get_task", body.split, body.index)})

    @app.post("/{env_name}/task_range", tags=["Tasks"])
    async def get_task_range(env_name: str, body: TaskRange) -> Response:
        return json_response({"tasks": await call(env_name, "get_task_range", body.split, body.start, body.stop)})


def error_response(served: ServedEnvironment, error: Exception, body: object = None, advice: str = "") -> Response:
    """Make the response for an error, with both FastAPI's `detail` and the fields of a socket's error."""
    data = served.report_error(error, body)
    data["message"] += advice
    return json_response({"detail": data.get("errors", data["message"]), **data}, http_status(error))


async def read_body(request: Request, limit: int = MAX_MESSAGE_BYTES) -> bytes:
    """Read a request's body, and refuse one of more than `limit` bytes without reading it all."""
    declared = request.headers.get("content-length", "")
    size, chunks = 0, []
    if not (declared.isdecimal() and int(declared) > limit):
        try:
            async for chunk in request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    break
            else:
                return b"".join(chunks)
        except ClientDisconnect:
            raise RequestError.invalid("The client hung up before its request was complete.") from None
    raise RequestError(ErrorCode.VALIDATION_ERROR, f"A request may take {limit:,} bytes.", status=413)


async def read_object(request: Request) -> dict[str, Any]:
    """Read a request's body as a JSON object."""
    body = await decoded(await read_body(request) or b"{}")
    if not isinstance(body, dict):
        raise RequestError.invalid("The body must be a JSON object.")
    return body


async def _respond(
    served: ServedEnvironment, request: Request, session_id: str | None, operation: _Operation
) -> Response:
    body = None
    try:
        body = await read_object(request)
        async with served.sessions.borrow(session_id) as session:
            return json_response(await _unless_abandoned(request, session, operation(session, body)))
    except Exception as error:
        advice = _NO_SESSION if session_id is None and isinstance(error, EpisodeError) else ""
        return error_response(served, error, body, advice)


async def _unless_abandoned(request: Request, session: Session, operation: Awaitable[Any]) -> Any:
    """Cancel `operation` if its client hangs up or its session ends."""
    work, hang_up = asyncio.ensure_future(operation), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([work, hang_up, session.ended], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            raise EpisodeError("The request was abandoned: its session ended, or its client hung up.")
        return work.result()
    finally:
        work.cancel()
        hang_up.cancel()
        await asyncio.gather(work, hang_up, return_exceptions=True)


def _example_body(example: dict[str, Any]) -> dict[str, Any]:
    """Bodies are parsed here rather than by FastAPI, which would do it on the event loop and echo them in errors."""
    return {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}, "example": example}}}}


def _split_entry(split: Any) -> Any:
    if not isinstance(split, str):
        return split
    return {"name": split, "type": split if split in ("train", "test") else "validation"}
