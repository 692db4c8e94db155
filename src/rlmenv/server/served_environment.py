"""This module holds the operations on a served environment that WebSockets, HTTP and JSON-RPC share."""

import importlib
import time
from collections.abc import Callable
from typing import Any

import pydantic
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from rlmenv.context import ContextCache
from rlmenv.env.repl_environment import REPLEnvironment
from rlmenv.errors import ConfigError, describe
from rlmenv.options import Count, check
from rlmenv.protocol import ErrorCode
from rlmenv.server.adapters import EnvAdapter, EnvThread, close_blocking
from rlmenv.server.repl_adapter import REPLAdapter, TaskRules
from rlmenv.server.responses import RequestError, as_data, error_data, validated
from rlmenv.server.sessions import Session, SessionPool
from rlmenv.server.uploads import UploadRegistry

DEFAULT_MAX_SESSIONS = 128

_MAX_CACHED_CONTEXTS = 4096
_BUCKETS_S = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 30, 120, 600)
_OUTSIDE_OBSERVATION = {"reward", "done"}
_TOOL_ACTIONS = {"list_tools": "ListToolsAction", "call_tool": "CallToolAction"}


class _ResetArguments(pydantic.BaseModel):
    seed: int | None = pydantic.Field(default=None, strict=True)
    episode_id: str | None = None


class _StepArguments(pydantic.BaseModel):
    timeout_s: float | None = pydantic.Field(default=None, gt=0, strict=True)


class Metrics:
    """These are the series that `/metrics` reports. No label takes its value from a client."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.active = Gauge("rlmenv_sessions_active", "Sessions open now.", registry=registry)
        self.capacity = Gauge("rlmenv_sessions_max", "Sessions that may be open at once.", registry=registry)
        self.cached = Gauge("rlmenv_context_cache_bytes", "Size of the kept contexts.", registry=registry)
        self.opened = Counter("rlmenv_sessions_opened", "Sessions opened.", registry=registry)
        self.uploaded = Counter("rlmenv_uploaded_bytes", "Bytes of contexts uploaded.", registry=registry)
        self.errors = Counter("rlmenv_errors", "Error replies.", ["code"], registry=registry)
        self.finished = Counter("rlmenv_episodes_finished", "Steps that ended an episode.", registry=registry)
        seconds = Histogram(
            "rlmenv_request_seconds", "Time to answer.", ["type"], registry=registry, buckets=_BUCKETS_S
        )
        self.reset_seconds = seconds.labels("reset")
        self.step_seconds = seconds.labels("step")


class ServedEnvironment:
    """A served environment makes an instance for each session, checks each request to it, and keeps the metrics."""

    def __init__(
        self,
        factory: Callable[[], Any],
        action_cls: Any,
        capacity: int | None,
        *,
        idle_timeout_s: float,
        context_cache_mb: int,
        tasks: TaskRules | None = None,
    ) -> None:
        if not callable(factory):
            raise TypeError(f"Pass the environment's class or a factory, not a {type(factory).__name__} instance.")
        cache = ContextCache(context_cache_mb * 2**20, _MAX_CACHED_CONTEXTS)
        check("max_concurrent_envs", capacity, Count | None)
        kind = _class_made_by(factory, may_call=capacity != 1)
        self.metrics = Metrics()
        self.sessions = SessionPool(self._build, _capacity(kind, capacity), idle_timeout_s, self.metrics.opened.inc)
        self.metrics.capacity.set(self.sessions.capacity)
        self.metrics.active.set_function(lambda: self.sessions.active)
        self.metrics.cached.set_function(lambda: cache.size)
        self._uploads = UploadRegistry(cache)
        self._tasks = tasks or TaskRules()
        self._factory = factory
        self._action_cls = action_cls
        self._tool_actions = _tool_actions(action_cls)
        one_thread = any(getattr(each, "REQUIRES_SINGLE_THREAD_EXECUTOR", False) for each in (factory, kind))
        self._shared_thread = EnvThread(is_shared=True) if one_thread else None

    @property
    def steps_through_tools(self) -> bool:
        """This is true if the environment declares one of OpenEnv's tool actions as its own."""
        return self._action_cls in self._tool_actions.values()

    async def reset(self, session: Session, arguments: dict[str, Any]) -> dict[str, Any]:
        """Start an episode in a session, and return the reply's data."""
        self.sessions.require_not_draining()
        validated(_ResetArguments, arguments, "reset")
        began = time.perf_counter()
        result = _result(session, await session.adapter.reset(arguments))
        self.metrics.reset_seconds.observe(time.perf_counter() - began)
        return result

    async def step(self, session: Session, action: object, arguments: dict[str, Any]) -> dict[str, Any]:
        """Check an action, take it in a session, and return the reply's data."""
        began = time.perf_counter()
        action = validated(self._class_of(action), action, "action")
        if arguments:
            validated(_StepArguments, arguments, "step")
        result = _result(session, await session.adapter.step(action, arguments))
        self.metrics.step_seconds.observe(time.perf_counter() - began)
        if result["done"]:
            self.metrics.finished.inc()
        return result

    async def give_up(self, session: Session, adapter: REPLAdapter) -> dict[str, Any]:
        """End a session's episode with no answer, and return the reply's data."""
        result = _result(session, await adapter.give_up())
        self.metrics.finished.inc()
        return result

    async def call_without_session(self, method: str, *arguments: Any) -> Any:
        """Call a method that needs no episode, on an environment that takes no client's slot."""
        adapter = await self._build()
        try:
            if not hasattr(adapter.env, method):
                raise NotImplementedError
            return await adapter.call(getattr(adapter.env, method), *arguments)
        finally:
            await adapter.close()

    def report_error(self, error: BaseException, arguments: object = None) -> dict[str, Any]:
        """Count an error and return its reply's data, without any `hf_token` from the request's `arguments`."""
        data = error_data(error, arguments.get("hf_token") if isinstance(arguments, dict) else None)
        self.metrics.errors.labels(data["code"].value).inc()
        return data

    def _class_of(self, action: object) -> Any:
        if self._tool_actions and isinstance(action, dict) and isinstance(kind := action.get("type"), str):
            return self._tool_actions.get(kind, self._action_cls)
        return self._action_cls

    async def _build(self) -> EnvAdapter:
        thread = self._shared_thread or EnvThread()
        try:
            env = await thread.call(self._factory)
        except BaseException as error:
            thread.stop()
            if not isinstance(error, Exception):
                raise
            name = getattr(self._factory, "__name__", type(self._factory).__name__)
            message = f"The server could not make an environment: {describe(error)}"
            raise RequestError(ErrorCode.FACTORY_ERROR, message, factory_name=name) from error
        if not isinstance(env, REPLEnvironment):
            return EnvAdapter(env, thread)
        thread.stop()
        return REPLAdapter(env, self._uploads, self._tasks)


def _tool_actions(action_cls: Any) -> dict[str, Any]:
    """An environment that declares OpenEnv's bare `Action`, or either of its tool actions, takes both of those."""
    if not (
        action_cls.__module__.startswith("openenv.") and action_cls.__name__ in ("Action", *_TOOL_ACTIONS.values())
    ):
        return {}
    module = importlib.import_module("openenv.core.env_server.mcp_types")
    return {kind: getattr(module, name) for kind, name in _TOOL_ACTIONS.items()}


def _result(session: Session, observation: Any) -> dict[str, Any]:
    data = as_data(observation, exclude=_OUTSIDE_OBSERVATION)
    session.in_episode = not observation.done
    result = {"observation": data, "reward": observation.reward, "done": observation.done}
    if data.get("metadata"):
        result["metadata"] = data["metadata"]
    return result


def _class_made_by(factory: Callable[[], Any], *, may_call: bool) -> Any:
    """Find the class on which an environment declares how it may be run."""
    kind = getattr(factory, "func", factory)
    if isinstance(kind, type) or not may_call:
        return kind
    sample = factory()
    close_blocking(sample)
    return type(sample)


def _capacity(kind: Any, asked: int | None) -> int:
    if getattr(kind, "SUPPORTS_CONCURRENT_SESSIONS", False):
        return asked or DEFAULT_MAX_SESSIONS
    if asked not in (None, 1):
        raise ConfigError(
            f"{asked} sessions at once (max_concurrent_envs, --max-sessions or MAX_CONCURRENT_ENVS) need "
            f"SUPPORTS_CONCURRENT_SESSIONS = True on {kind.__name__}. Set it if its instances share nothing."
        )
    return 1
