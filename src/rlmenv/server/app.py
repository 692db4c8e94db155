"""This module builds the ASGI apps: one for any environment, and the one that `rlmenv serve` runs."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import Field, StrictStr
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route, WebSocketRoute

from rlmenv.env.repl_environment import ClientLimits, REPLEnvironment
from rlmenv.errors import ConfigError
from rlmenv.inputs import Inputs, load_inputs
from rlmenv.options import Amount, Checked, Count, check, with_options
from rlmenv.rubrics.settings import Flag
from rlmenv.server.access import AccessControl
from rlmenv.server.http_routes import (
    add_episode_routes,
    add_information_routes,
    add_task_routes,
    error_response,
    read_body,
)
from rlmenv.server.json_rpc import answer_rpc
from rlmenv.server.repl_adapter import TaskRules
from rlmenv.server.responses import RequestError, json_response
from rlmenv.server.served_environment import ServedEnvironment
from rlmenv.server.websocket import SocketEndpoint
from rlmenv.types import REPLAction, REPLObservation, REPLState, State

if TYPE_CHECKING:
    from rlmenv.server.served_tasks import TaskSource

_PROTOCOL_VERSION = "1.0.0"  # OpenEnv's validator reads the OpenAPI version as that of its HTTP standard.

_Origin: TypeAlias = Annotated[
    StrictStr, Field(pattern=r"^[A-Za-z][\w+.-]*://[^/*\s]+/?$", description="written in full, like https://ui.example")
]
_Host: TypeAlias = Annotated[StrictStr, Field(pattern=r"^[^/*\s]*$", description="one bare name, like env.example")]


@dataclasses.dataclass(frozen=True)
class ServerOptions(Checked):
    """These are the keywords that `create_app` and `create_repl_app` share.

    Attributes:
        token: The secret that clients must show.
        no_auth: Whether to serve addresses other than loopback with no token.
        allowed_hosts: Names by which a server with no token may be reached, besides `localhost` and IP addresses.
        allowed_origins: Web origins, besides the server's own, whose pages may use it.
        idle_timeout_s: How long a session may send nothing before it is reclaimed.
        context_cache_mb: Uploaded contexts kept for later resets. As much again may be on its way in.
    """

    token: str | None = dataclasses.field(default=None, repr=False)
    no_auth: bool = False
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()
    idle_timeout_s: Amount = 3600.0
    context_cache_mb: Count = 2048

    def __post_init__(self) -> None:
        super().__post_init__()
        # The token is not checked by a constraint, whose error would quote it.
        token = self.token
        if token is not None and not (token and token.isascii() and token.isprintable() and " " not in token):
            raise ConfigError("The token must be one or more printable ASCII characters, with no spaces.")
        for name, constraint in (("allowed_hosts", _Host), ("allowed_origins", _Origin)):
            if isinstance(values := getattr(self, name), str):
                raise ConfigError(f"{name} must be a list, such as [{values!r}].")
            for value in values:
                check(f"Each of {name}", value, constraint)


SERVER_OPTIONS = frozenset(field.name for field in dataclasses.fields(ServerOptions))


def create_app(
    env_factory: Callable[[], Any],
    action_cls: type,
    observation_cls: type,
    env_name: str | None = None,
    max_concurrent_envs: int | None = None,
    *,
    state_cls: type = State,
    playground: bool = False,
    **options: Any,
) -> FastAPI:
    """Build an ASGI app that serves an environment, ours or OpenEnv's. Start it with `rlmenv.server.run`.

    Args:
        env_factory: The environment's class, or a function that makes one. Each session gets its own.
        action_cls: The pydantic model that checks each step's data.
        observation_cls: The pydantic model that `/schema` describes as the observation.
        env_name: The name in the task routes. By default it is the factory's.
        max_concurrent_envs: Sessions at once. By default 128 with `SUPPORTS_CONCURRENT_SESSIONS`, and else one.
        state_cls: The pydantic model that `/schema` describes as the state.
        playground: Whether to add a page at `/web` on which to play the environment, and to redirect `/` to it.
        **options: The fields of `ServerOptions`.
    """
    server_options = with_options(ServerOptions(), options)
    served = _served(env_factory, action_cls, max_concurrent_envs, server_options)
    name = env_name or getattr(getattr(env_factory, "func", env_factory), "__name__", "environment")
    models = {"action": action_cls, "observation": observation_cls, "state": state_cls}
    app = _assemble(served, server_options, name, models)
    add_task_routes(app, name, served.call_without_session)
    app.router.routes.append(WebSocketRoute("/mcp", SocketEndpoint(served, rpc_only=True)))
    if playground:
        from rlmenv.server.playground import playground_routes

        app.router.routes += playground_routes(action_cls)

    @app.post("/mcp", tags=["Tools"])
    async def mcp(request: Request) -> Response:
        """Answer JSON-RPC: `tools/list`, `tools/call`, `openenv/session/create` and `openenv/session/close`."""
        return json_response(await answer_rpc(served, await read_body(request), None))

    return app


def create_repl_app(
    *,
    max_sessions: int | None = None,
    tasks: "TaskSource | None" = None,
    rubric_for_tasks: bool | None = None,
    files: Sequence[str] = (),
    allowed_models: Sequence[str] = (),
    chat: bool = False,
    **options: Any,
) -> FastAPI:
    """Build an ASGI app that serves the REPL environment, the playground at `/web`, and agents' REPLs at `/mcp`.

    Args:
        max_sessions: Sessions at once, 128 by default. Agents and chat requests share as many REPLs besides.
        tasks: What `load_tasks` takes, a `TaskSet`, or a dict with one for each split's name.
        rubric_for_tasks: Whether `rubric` scores `tasks` too, in place of each task's metric. If this is left out, it
            does not, and there is a warning.
        files: The files, folders or globs that agents and chat requests get as `context`.
        allowed_models: Models at `sub_model`'s endpoint that a client or a cell may also name.
        chat: Whether `sub_model` also answers OpenAI's chat API under `/v1`, with one run for each request.
        **options: The fields of `ServerOptions`, and the options of `REPLEnvironment`, which no client can raise.
    """
    # These are imported here so that `create_app` starts without them.
    from rlmenv.server.agent_tools.endpoint import AgentEndpoint
    from rlmenv.server.chat.endpoint import chat_routes
    from rlmenv.server.playground import playground_routes
    from rlmenv.server.repl_pool import ReplPool
    from rlmenv.server.served_tasks import ServedTasks

    check("max_sessions", max_sessions, Count | None)
    check("rubric_for_tasks", rubric_for_tasks, Flag | None)
    check("chat", chat, Flag)
    server_options = ServerOptions(**{name: options.pop(name) for name in SERVER_OPTIONS & options.keys()})
    limits = ClientLimits(options.get("max_iterations"), tuple(allowed_models))
    factory = functools.partial(REPLEnvironment, client_limits=limits, **options)
    sandbox = factory().options.run.episode.sandbox  # A bad option fails now, rather than in every session.
    served_tasks = None if tasks is None else ServedTasks(tasks)
    if served_tasks is not None:
        served_tasks.require_secret(sandbox, files)
    has_rubric = options.get("rubric") is not None
    if has_rubric and tasks is not None and rubric_for_tasks is None:
        warnings.warn(
            "The server's tasks are scored by their own metrics, and not by `rubric`. Pass rubric_for_tasks=True to "
            "score them with it, or rubric_for_tasks=False to keep their metrics.",
            stacklevel=2,
        )
    rules = TaskRules(
        served_tasks, served_by_metric=not (has_rubric and rubric_for_tasks), sent_by_metric=not has_rubric
    )
    served = _served(factory, REPLAction, max_sessions, server_options, rules)
    repls = ReplPool(
        load_inputs(list(files)) if files else Inputs(""),
        options,
        served.sessions.capacity,
        allowed_models=limits.models,
    )
    agents = AgentEndpoint(repls, server_options.idle_timeout_s)
    models = {"action": REPLAction, "observation": REPLObservation, "state": REPLState}
    app = _assemble(served, server_options, "repl_env", models, agents.lifespan)
    app.state.agents = agents
    app.router.routes += [Route("/mcp", agents), *playground_routes(REPLAction)]
    if chat:
        app.router.routes += chat_routes(repls, served)
    add_task_routes(app, "repl_env", served_tasks.call if served_tasks else served.call_without_session)
    return app


def _served(
    factory: Callable[[], Any],
    action_cls: type,
    capacity: int | None,
    options: ServerOptions,
    tasks: TaskRules | None = None,
) -> ServedEnvironment:
    return ServedEnvironment(
        factory,
        action_cls,
        capacity,
        idle_timeout_s=options.idle_timeout_s,
        context_cache_mb=options.context_cache_mb,
        tasks=tasks,
    )


def _assemble(
    served: ServedEnvironment,
    options: ServerOptions,
    name: str,
    models: dict[str, Any],
    alongside: Callable[[], contextlib.AbstractAsyncContextManager[Any]] = contextlib.nullcontext,
) -> FastAPI:
    """Build what every app has. `alongside` is entered for as long as the app runs."""

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with alongside():
            try:
                yield
            finally:
                await served.sessions.close_all()

    async def refuse(_: Request, refusal: Exception) -> Response:
        if isinstance(refusal, RequestValidationError):
            refusal = RequestError.of_validation("request", refusal.errors())
        return error_response(served, refusal)

    description = "An OpenEnv environment. Clients hold a session on the WebSocket at `/ws`."
    unused: dict[str, Any] = {"redoc_url": None, "swagger_ui_oauth2_redirect_url": None}
    app = FastAPI(title=name, description=description, version=_PROTOCOL_VERSION, lifespan=lifespan, **unused)
    app.state.sessions = served.sessions
    origins = [origin.lower().rstrip("/") for origin in options.allowed_origins]
    app.add_middleware(
        AccessControl, token=options.token, no_auth=options.no_auth, hosts=options.allowed_hosts, origins=origins
    )
    if origins:
        # Outermost, since a browser's preflight request carries no token.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["Mcp-Session-Id"],
        )
    app.add_exception_handler(RequestError, refuse)
    app.add_exception_handler(RequestValidationError, refuse)
    app.router.routes.insert(0, WebSocketRoute("/ws", SocketEndpoint(served)))
    add_episode_routes(app, served)
    add_information_routes(app, served, models)
    return app
