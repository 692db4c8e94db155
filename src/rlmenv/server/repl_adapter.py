"""This module serves a `REPLEnvironment`, with a client's limits, uploaded contexts and the operator's tasks."""

import difflib
import inspect
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import pydantic

from rlmenv.concurrency import Limiter, in_thread
from rlmenv.context import WIRE_JSON, fingerprint, text_pieces
from rlmenv.env.repl_environment import ClientLimits, REPLEnvironment
from rlmenv.episode.scorer import Scorer
from rlmenv.errors import ConfigError, EpisodeError, SandboxError
from rlmenv.protocol import Feature, is_large
from rlmenv.rubrics import TaskInfo
from rlmenv.server.adapters import EnvAdapter, EnvThread
from rlmenv.server.responses import as_data, validated
from rlmenv.server.task_secrets import without_message, without_reasons
from rlmenv.server.uploads import SessionUploads, UploadRegistry
from rlmenv.text import one_line
from rlmenv.types import REPLObservation

if TYPE_CHECKING:
    from rlmenv.server.served_tasks import ServedTasks

_RESET_ARGUMENTS = frozenset(inspect.signature(REPLEnvironment.reset_async).parameters) - {"self"}
_TASK_CHOICE = ("task_id", "split", "index")
_SET_BY_TASK = ("context", "context_ref", "task_prompt", "expected_answer", "task_metadata", "task_info")

_SMALL_STARTS, _LARGE_STARTS = Limiter(4), Limiter(4)


def start_queue(context: Any) -> Limiter:
    """Give the queue in which a REPL with this context waits to start.

    A burst of starts fills the queue of the process that forks workers, and the next request then blocks the event
    loop. Large contexts wait apart, since loading one takes seconds.
    """
    return _LARGE_STARTS if is_large(context) else _SMALL_STARTS


@dataclass(frozen=True)
class TaskRules:
    """These rules say which tasks a server has, and which tasks are scored by their metric and not by its rubric.

    Attributes:
        served: The operator's tasks.
        served_by_metric: Whether each of those is scored by its own metric.
        sent_by_metric: Whether a task that a client sends is scored by the metric that it names.
    """

    served: "ServedTasks | None" = None
    served_by_metric: bool = False
    sent_by_metric: bool = False


class _SentTask(pydantic.BaseModel, extra="forbid"):
    """A `TaskInfo`, as a client sends it."""

    task_prompt: str | None = None
    expected_answer: Any = None
    metadata: dict[Any, Any] = {}
    id: str | None = None
    metric: str | None = None


class REPLAdapter(EnvAdapter):
    """This adapter adds a client's limits, uploaded contexts and the operator's tasks to a `REPLEnvironment`."""

    env: REPLEnvironment

    def __init__(self, env: REPLEnvironment, registry: UploadRegistry, tasks: TaskRules, rubric: Any = None) -> None:
        super().__init__(env, EnvThread())
        env.client_limits = env.client_limits or ClientLimits()
        self.uploads = SessionUploads(registry)
        self._registry = registry
        self._cache = registry.cache
        self._tasks = tasks
        self._has_own_reset = getattr(self._reset, "__func__", None) is not REPLEnvironment.reset_async
        self._has_own_step = getattr(self._step, "__func__", None) is not REPLEnvironment.step_async
        self._operators_rubric = env.rubric if rubric is None else rubric
        self._served_task: str | None = None  # The id of the operator's task that is being played.

    @property
    def features(self) -> list[Feature]:
        optional = {Feature.TASK_INFO: not self._has_own_reset, Feature.GIVE_UP: not self._has_own_step}
        return [*super().features, Feature.UPLOAD, *(feature for feature, offered in optional.items() if offered)]

    async def reset(self, arguments: dict[str, Any]) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        if not self._has_own_reset:  # A subclass has its own arguments.
            _require_known(given)
            choice = [given.pop(name, None) for name in _TASK_CHOICE]
            if any(part is not None for part in choice):
                return await self._reset_to_task(choice, given)
            if "task_info" in given:
                given["task_info"] = TaskInfo(**dict(validated(_SentTask, given["task_info"], "task_info")))
        if "context_ref" in given:
            if "context" in given:
                raise ConfigError("Give reset either context or context_ref, not both.")
            given["context"] = self.uploads.take(given.pop("context_ref"))
        elif isinstance(context := given.get("context"), str) and is_large(context):
            given["context"] = await self._shared_copy(context)
        if self._tasks.served is not None or self._tasks.sent_by_metric:
            self.env.rubric = self._rubric_for_sent(given.get("task_info"))
        observation = await self._start(given)
        self._served_task = None
        return observation

    def step(self, action: Any, arguments: dict[str, Any]) -> Awaitable[Any]:
        return self._for_client(super().step(action, arguments))

    async def give_up(self) -> Any:
        """End the episode with no answer, and return its last observation."""
        return await self._for_client(self.env.give_up_async())

    async def state(self) -> dict[str, Any]:
        state = self.env.state
        omitted = is_large(state.context)
        context = None if omitted else WIRE_JSON.tag(state.context)
        return as_data(state, exclude={"context"}) | {"context": context, "context_omitted": omitted}

    async def close(self) -> None:
        self.uploads.abandon()
        await super().close()

    def _for_branch(self, branch: Any) -> EnvAdapter:
        adapter = REPLAdapter(branch, self._registry, self._tasks, self._operators_rubric)
        adapter._served_task = self._served_task
        return adapter

    async def _for_client(self, step: Awaitable[REPLObservation]) -> REPLObservation:
        """Take a step, and leave out of its result what a client may not see or cannot read."""
        try:
            observation = await step
        except Exception as error:
            if self._served_task is None or isinstance(error, EpisodeError | SandboxError):
                raise
            raise without_message(error, self._served_task) from None
        if not self._has_own_step:
            # A cell chooses its variables' names, and a client would take `{"\0set": ...}` for a tagged value.
            variables = observation.result.locals_snapshot
            if len(variables) == 1 and next(iter(variables)).startswith("\0"):
                variables.clear()
        return observation if self._served_task is None else without_reasons(observation, self._served_task)

    def _rubric_for_sent(self, task: TaskInfo | None) -> Any:
        if task is None or task.metric is None or not self._tasks.sent_by_metric:
            return self._operators_rubric.clone()
        from rlmenv.tasks.metrics import METRICS, rubric_of_metric  # A server that sees no task starts without it.

        if task.metric not in METRICS:
            raise ConfigError(f"This server has no metric {one_line(task.metric)!r}. It has {', '.join(METRICS)}.")
        return rubric_of_metric(task.metric)

    async def _shared_copy(self, text: str) -> str:
        """Sessions that each send the same text in a plain reset hold one copy between them."""
        sha256, size = await in_thread(fingerprint, text_pieces(text))
        return text if size > self._cache.capacity else await self._cache.add(f"text:{sha256}", text)

    async def _start(self, arguments: dict[str, Any]) -> Any:
        if self._has_own_reset:  # It may hang, and must not do so in everyone's queue.
            return await self.call(self._reset, **arguments)
        async with start_queue(arguments.get("context")):
            return await self.call(self._reset, **arguments)

    async def _reset_to_task(self, choice: list[Any], given: dict[str, Any]) -> Any:
        if self._tasks.served is None:
            raise ConfigError("This server offers no tasks. The operator can start it with --tasks.")
        if fixed := [name for name in _SET_BY_TASK if name in given]:
            raise ConfigError(f"A task brings its own {fixed[0]}. Leave that out, or leave out the task.")
        task = await in_thread(self._tasks.served.find, *choice)
        context = await self._cache.load(f"task:{task.context_key}", partial(in_thread, task.load_context))
        info = (await in_thread(task.as_task, context)).info()  # Long metadata is read from its file.
        rubric = self.env.rubric = task.rubric() if self._tasks.served_by_metric else self._operators_rubric.clone()
        try:
            observation = await self._start(given | {"context": context, "task_info": info})
        except Exception:
            # The client may read an error of its own arguments, but not one of a rubric that was given the task.
            try:
                await in_thread(Scorer, rubric, info)
            except Exception as error:
                raise without_message(error, task.id) from None
            raise
        observation.metadata["task_id"] = self._served_task = task.id
        return observation


def _require_known(given: dict[str, Any]) -> None:
    """A misspelt `expected_answer` that was dropped in silence would score every episode zero."""
    known = _RESET_ARGUMENTS.union(_TASK_CHOICE)
    for name in given.keys() - known - {"context_ref"}:
        name = one_line(str(name))
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(sorted(known))}."
        raise ConfigError(f"reset has no argument {name!r}. {advice}")
