"""Build the ASGI apps: one for any environment, and the one that `rlmenv serve` runs."""

import contextlib
import dataclasses
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, WebSocketRoute

from rlmenv.checks import require_count
from rlmenv.env.options import ClientLimits
from rlmenv.env.repl import REPLEnvironment
from rlmenv.options import with_options
from rlmenv.server.access import Gatekeeper
from rlmenv.server.bodies import json_response, read_body
from rlmenv.server.failures import Refusal
from rlmenv.server.options import ServerOptions
from rlmenv.server.routes import add_episode_routes, add_information_routes, error_response
from rlmenv.server.rpc import answer_rpc
from rlmenv.server.service import Service
from rlmenv.server.task_routes import add_task_routes
from rlmenv.server.websocket import SocketEndpoint
from rlmenv.types import REPLAction, REPLObservation, REPLState, State

if TYPE_CHECKING:
    from rlmenv.server.catalogue import TaskSource

_PROTOCOL_VERSION = "1.0.0"  # OpenEnv's validator reads the OpenAPI version as that of its HTTP standard.
_SERVER_OPTIONS = frozenset(field.name for field in dataclasses.fields(ServerOptions))


def create_app(
    env_factory: Callable[[], Any],
    action_cls: type,
    observation_cls: type,
    env_name: str | None = None,
    max_concurrent_envs: int | None = None,
    *,
    state_cls: type = State,
    **options: Any,
) -> FastAPI:
    """An ASGI app that serves an environment, ours or OpenEnv's. Start it with `rlmenv.server.run`.

    Args:
        env_factory: The environment's class, or a function that makes one. Each session gets its own.
        action_cls: The pydantic model that checks each step's data.
        observation_cls: The pydantic model that `/schema` describes as the observation.
        env_name: The name in the task routes. By default it is the factory's.
        max_concurrent_envs: Sessions at once. By default 128 with `SUPPORTS_CONCURRENT_SESSIONS`, and else one.
        state_cls: The pydantic model that `/schema` describes as the state.
        **options: The fields of `ServerOptions`.
    """
    service = Service(env_factory, action_cls, max_concurrent_envs, with_options(ServerOptions(), options))
    name = env_name or getattr(getattr(env_factory, "func", env_factory), "__name__", "environment")
    app = _assemble(service, name, {"action": action_cls, "observation": observation_cls, "state": state_cls})
    add_task_routes(app, name, service.ask_spare)
    app.router.routes.append(WebSocketRoute("/mcp", SocketEndpoint(service, rpc_only=True)))

    @app.post("/mcp", tags=["Tools"])
    async def mcp(request: Request) -> Response:
        """JSON-RPC: `tools/list`, `tools/call`, `openenv/session/create` and `openenv/session/close`."""
        return json_response(await answer_rpc(service, await read_body(request), None))

    return app


def create_repl_app(
    *,
    max_sessions: int | None = None,
    tasks: "TaskSource | None" = None,
    files: Sequence[str] = (),
    allowed_models: Sequence[str] = (),
    **options: Any,
) -> FastAPI:
    """The REPL environment, with the playground at `/web` and a REPL over `files` for agents at `/mcp`.

    Args:
        max_sessions: Sessions at once, 128 by default. As many agents may have a REPL besides.
        tasks: What `load_tasks` takes, a `TaskSet`, or a dict with one for each split's name.
        files: The files, folders or globs that agents get as `context`.
        allowed_models: Models at `sub_model`'s endpoint that a client or a cell may also name.
        **options: The fields of `ServerOptions`, and the options of `REPLEnvironment`, which no client can raise.
    """
    from rlmenv.server.agent_tools.endpoint import AgentEndpoint
    from rlmenv.server.catalogue import Catalogue, require_out_of_reach
    from rlmenv.server.web.routes import playground_routes

    require_count("max_sessions", max_sessions, optional=True)
    server_options = ServerOptions(**{name: options.pop(name) for name in _SERVER_OPTIONS & options.keys()})
    limits = ClientLimits(options.get("max_iterations"), tuple(allowed_models))
    factory = functools.partial(REPLEnvironment, client_limits=limits, **options)
    sandbox = factory().options.run.episode.sandbox  # A bad option fails now, rather than in every session.
    require_out_of_reach(tasks, {"--allow-read": sandbox.readable_paths, "--files": files})
    catalogue = None if tasks is None else Catalogue(tasks)
    service = Service(factory, REPLAction, max_sessions, server_options, catalogue)
    agents = AgentEndpoint(
        list(files),
        options,
        service.sessions.capacity,
        idle_timeout_s=server_options.idle_timeout_s,
        allowed_models=limits.models,
    )
    models = {"action": REPLAction, "observation": REPLObservation, "state": REPLState}
    app = _assemble(service, "repl_env", models, agents.lifespan)
    app.state.agents = agents
    app.router.routes += [Route("/mcp", agents), Route("/", RedirectResponse("web")), *playground_routes()]
    add_task_routes(app, "repl_env", catalogue.ask if catalogue else service.ask_spare)
    return app


def _assemble(
    service: Service,
    name: str,
    models: dict[str, Any],
    alongside: Callable[[], contextlib.AbstractAsyncContextManager[Any]] = contextlib.nullcontext,
) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with alongside():
            try:
                yield
            finally:
                await service.sessions.close_all()

    async def refuse(_: Request, refusal: Exception) -> Response:
        if isinstance(refusal, RequestValidationError):
            refusal = Refusal.of_validation("request", refusal.errors())
        return error_response(service, refusal)

    description = "An OpenEnv environment. Clients hold a session on the WebSocket at `/ws`."
    unused: dict[str, Any] = {"redoc_url": None, "swagger_ui_oauth2_redirect_url": None}
    app = FastAPI(title=name, description=description, version=_PROTOCOL_VERSION, lifespan=lifespan, **unused)
    app.state.sessions = service.sessions
    app.add_middleware(Gatekeeper, options=service.options)
    if origins := [origin.lower().rstrip("/") for origin in service.options.allowed_origins]:
        # Outermost, since a browser's preflight request carries no token.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Mcp-Session-Id"],
        )
    app.add_exception_handler(Refusal, refuse)
    app.add_exception_handler(RequestValidationError, refuse)
    app.router.routes.insert(0, WebSocketRoute("/ws", SocketEndpoint(service)))
    add_episode_routes(app, service)
    add_information_routes(app, service, models)
    return app
