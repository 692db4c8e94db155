"""What the server does, whichever transport asks."""

import functools
import importlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import pydantic

from rlmenv.checks import require_count
from rlmenv.env.repl import REPLEnvironment
from rlmenv.env.wire import ErrorCode
from rlmenv.errors import ConfigError, describe
from rlmenv.server.contexts import ContextStore
from rlmenv.server.driver import Driver, as_data
from rlmenv.server.failures import Refusal, error_data
from rlmenv.server.metrics import Metrics
from rlmenv.server.options import DEFAULT_MAX_SESSIONS, ServerOptions
from rlmenv.server.repl_driver import REPLDriver
from rlmenv.server.sessions import Session, Sessions
from rlmenv.server.threads import SessionThread
from rlmenv.server.uploads import Uploads

if TYPE_CHECKING:
    from rlmenv.server.catalogue import Catalogue

_BESIDE_OBSERVATION = {"reward", "done"}
_TOOL_ACTIONS = {"list_tools": "ListToolsAction", "call_tool": "CallToolAction"}


class _ResetBasics(pydantic.BaseModel):
    seed: int | None = pydantic.Field(default=None, strict=True)
    episode_id: str | None = None


class _StepBasics(pydantic.BaseModel):
    timeout_s: float | None = pydantic.Field(default=None, gt=0, strict=True)


class Service:
    """The sessions of one environment, and the operations that sockets, HTTP and JSON-RPC share."""

    def __init__(
        self,
        factory: Callable[[], Any],
        action_cls: Any,
        capacity: int | None,
        options: ServerOptions,
        tasks: "Catalogue | None" = None,
    ) -> None:
        if not callable(factory):
            raise TypeError(f"Pass the environment's class or a factory, not a {type(factory).__name__} instance.")
        self.options = options
        self.metrics = Metrics()
        store = ContextStore(options.context_cache_mb * 2**20)
        self.sessions = Sessions(self._build, _capacity(factory, capacity), options.idle_timeout_s, self.metrics)
        self.metrics.cached.set_function(lambda: store.size)
        self._uploads = Uploads(store)
        self._tasks = tasks
        self._factory = factory
        self._action_cls = action_cls
        self._tool_actions = _tool_actions(action_cls)
        one_thread = getattr(getattr(factory, "func", factory), "REQUIRES_SINGLE_THREAD_EXECUTOR", False)
        self._shared_thread = SessionThread(is_shared=True) if one_thread else None

    @property
    def steps_through_tools(self) -> bool:
        """Whether the environment declares one of OpenEnv's tool actions as its own."""
        return self._action_cls in self._tool_actions.values()

    async def reset(self, session: Session, arguments: dict[str, Any]) -> dict[str, Any]:
        self.sessions.require_not_draining()
        validated(_ResetBasics, arguments, "reset")
        began = time.perf_counter()
        result = _result(session, await session.driver.reset(arguments))
        self.metrics.reset_seconds.observe(time.perf_counter() - began)
        return result

    async def step(self, session: Session, action: object, arguments: dict[str, Any]) -> dict[str, Any]:
        began = time.perf_counter()
        action = validated(self._class_of(action), action, "action")
        if arguments:
            validated(_StepBasics, arguments, "step")
        result = _result(session, await session.driver.step(action, arguments))
        self.metrics.step_seconds.observe(time.perf_counter() - began)
        if result["done"]:
            self.metrics.finished.inc()
        return result

    async def ask_spare(self, method: str, *arguments: Any) -> Any:
        """Call a method that needs no episode, on an environment that takes no client's slot."""
        driver = await self._build()
        try:
            if not hasattr(driver.env, method):
                raise NotImplementedError
            return await driver.call(getattr(driver.env, method), *arguments)
        finally:
            await driver.close()

    def failure(self, error: BaseException, arguments: object = None) -> dict[str, Any]:
        data = error_data(error, arguments.get("hf_token") if isinstance(arguments, dict) else None)
        self.metrics.errors.labels(data["code"].value).inc()
        return data

    def _class_of(self, action: object) -> Any:
        if self._tool_actions and isinstance(action, dict) and isinstance(kind := action.get("type"), str):
            return self._tool_actions.get(kind, self._action_cls)
        return self._action_cls

    async def _build(self) -> Driver:
        thread = self._shared_thread or SessionThread()
        try:
            env = await thread.call(self._factory)
        except BaseException as error:
            thread.release()
            if not isinstance(error, Exception):
                raise
            name = getattr(self._factory, "__name__", type(self._factory).__name__)
            message = f"The server could not make an environment: {describe(error)}"
            raise Refusal(ErrorCode.FACTORY_ERROR, message, factory_name=name) from error
        if not isinstance(env, REPLEnvironment):
            return Driver(env, thread)
        thread.release()
        return REPLDriver(env, self._uploads, self._tasks)


def validated(model: Any, data: object, what: str) -> Any:
    try:
        return model.model_validate(data)
    except pydantic.ValidationError as error:
        raise Refusal.of_validation(what, error.errors(include_url=False, include_input=False)) from None


def _tool_actions(action_cls: Any) -> dict[str, Any]:
    """An environment that declares OpenEnv's bare `Action`, or either of its tool actions, takes both of those."""
    if not (
        action_cls.__module__.startswith("openenv.") and action_cls.__name__ in ("Action", *_TOOL_ACTIONS.values())
    ):
        return {}
    module = importlib.import_module("openenv.core.env_server.mcp_types")
    return {kind: getattr(module, name) for kind, name in _TOOL_ACTIONS.items()}


def _result(session: Session, observation: Any) -> dict[str, Any]:
    data = as_data(observation, exclude=_BESIDE_OBSERVATION)
    session.in_episode = not observation.done
    result = {"observation": data, "reward": observation.reward, "done": observation.done}
    if data.get("metadata"):
        result["metadata"] = data["metadata"]
    return result


def _capacity(factory: Callable[[], Any], asked: int | None) -> int:
    require_count("max_concurrent_envs", asked, optional=True)
    if asked == 1:
        return 1
    kind: Any = factory.func if isinstance(factory, functools.partial) else factory
    if not isinstance(kind, type):
        sample = factory()
        sample.close()
        kind = type(sample)
    if getattr(kind, "SUPPORTS_CONCURRENT_SESSIONS", False):
        return asked or DEFAULT_MAX_SESSIONS
    if asked is not None:
        raise ConfigError(
            f"max_concurrent_envs={asked} needs SUPPORTS_CONCURRENT_SESSIONS = True on {kind.__name__}. "
            "Set it if its instances share nothing."
        )
    return 1
