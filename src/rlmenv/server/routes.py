"""The HTTP routes: episodes, and what the server says about itself."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from rlmenv.errors import EpisodeError
from rlmenv.server.bodies import json_response, read_object
from rlmenv.server.driver import as_data
from rlmenv.server.failures import Refusal, http_status
from rlmenv.server.service import Service
from rlmenv.server.sessions import Session

_Operation: TypeAlias = Callable[[Session, dict[str, Any]], Awaitable[Any]]

_NO_SESSION = " Over HTTP each request has a fresh environment, unless it adds ?session_id= from POST /sessions."


def add_episode_routes(app: FastAPI, service: Service) -> None:
    async def take_step(session: Session, body: dict[str, Any]) -> Any:
        if "action" not in body:
            raise Refusal.invalid('The body needs an "action", as /schema describes it.')
        return await service.step(session, body["action"], {name: body[name] for name in body.keys() - {"action"}})

    @app.post("/reset", tags=["Episodes"], openapi_extra=_body_like({"seed": 0}))
    async def reset(request: Request, session_id: str | None = None) -> Response:
        """Start an episode. With no `session_id`, the environment lasts for this request only."""
        return await _respond(service, request, session_id, service.reset)

    @app.post("/step", tags=["Episodes"], openapi_extra=_body_like({"action": {}, "timeout_s": 30}))
    async def step(request: Request, session_id: str | None = None) -> Response:
        """Take one action, as `/schema` describes it."""
        return await _respond(service, request, session_id, take_step)

    @app.get("/state", tags=["Episodes"])
    async def state(request: Request, session_id: str | None = None) -> Response:
        """The episode so far."""
        return await _respond(service, request, session_id, lambda session, _: session.driver.state())

    @app.post("/sessions", tags=["Episodes"])
    async def open_session() -> Response:
        """Open a session that lasts across requests, until it is deleted or idle."""
        return json_response({"session_id": (await service.sessions.open_lasting()).id})

    @app.delete("/sessions/{session_id}", tags=["Episodes"])
    async def close_session(session_id: str) -> Response:
        """End a session and its environment."""
        await service.sessions.close(service.sessions.find(session_id))
        return json_response({"session_id": session_id, "closed": True})


def add_information_routes(app: FastAPI, service: Service, models: dict[str, Any]) -> None:
    described: dict[str, Any] = {}

    @app.get("/health", tags=["Server"])
    async def health() -> Response:
        """Healthy until the server begins to shut down."""
        if service.sessions.draining:
            return json_response({"status": "unhealthy"}, 503)
        return json_response({"status": "healthy"})

    @app.get("/metadata", tags=["Server"])
    async def metadata() -> Response:
        """The environment's name and description."""
        if not described:
            described.update(as_data(await service.ask_spare("get_metadata")))
        return json_response(described)

    @app.get("/schema", tags=["Server"])
    async def schema() -> Response:
        """JSON Schemas of the action, the observation and the state."""
        schemas = {name: model.model_json_schema() for name, model in models.items()}
        return json_response(schemas | {"reset_observation": schemas["observation"]})

    @app.get("/metrics", tags=["Server"])
    async def metrics() -> Response:
        """Prometheus metrics."""
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def error_response(service: Service, error: Exception, body: object = None, advice: str = "") -> Response:
    data = service.failure(error, body)
    data["message"] += advice
    return json_response({"detail": data.get("errors", data["message"]), **data}, http_status(error))


async def _respond(service: Service, request: Request, session_id: str | None, operation: _Operation) -> Response:
    body = None
    try:
        body = await read_object(request)
        async with service.sessions.borrow(session_id) as session:
            return json_response(await _while_wanted(request, session, operation(session, body)))
    except Exception as error:
        advice = _NO_SESSION if session_id is None and isinstance(error, EpisodeError) else ""
        return error_response(service, error, body, advice)


async def _while_wanted(request: Request, session: Session, operation: Awaitable[Any]) -> Any:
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


def _body_like(example: dict[str, Any]) -> dict[str, Any]:
    """Bodies are parsed here rather than by FastAPI, which would do it on the event loop and echo them in errors."""
    return {"requestBody": {"content": {"application/json": {"schema": {"type": "object"}, "example": example}}}}
