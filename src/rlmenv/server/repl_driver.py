"""What serving adds to the REPL environment: a client's limits, uploaded contexts and the operator's tasks."""

import difflib
import inspect
from typing import TYPE_CHECKING, Any

from rlmenv.concurrency import Limiter, in_thread
from rlmenv.env.options import ClientLimits
from rlmenv.env.repl import REPLEnvironment
from rlmenv.env.wire import Feature, is_large, tagged
from rlmenv.errors import ConfigError
from rlmenv.server.driver import Driver, as_data
from rlmenv.server.threads import SessionThread
from rlmenv.server.uploads import Receiver, Uploads
from rlmenv.text import one_line

if TYPE_CHECKING:
    from rlmenv.server.catalogue import Catalogue

_RESET_ARGUMENTS = frozenset(inspect.signature(REPLEnvironment.reset_async).parameters) - {"self"}
_TASK_CHOICE = ("task_id", "split", "index")
_SET_BY_TASK = ("context", "context_ref", "task_prompt", "expected_answer")

# A burst of starts fills the queue of the process that forks workers, and the next request then blocks the event
# loop. Large contexts wait apart, since loading one takes seconds.
_SMALL_STARTS, _LARGE_STARTS = Limiter(4), Limiter(4)


class REPLDriver(Driver):
    env: REPLEnvironment

    def __init__(self, env: REPLEnvironment, uploads: Uploads, tasks: "Catalogue | None", rubric: Any = None) -> None:
        super().__init__(env, SessionThread())
        env.client_limits = env.client_limits or ClientLimits()
        self.receiver = Receiver(uploads)
        self._uploads = uploads
        self._store = uploads.store
        self._tasks = tasks
        self._has_own_reset = getattr(self._reset, "__func__", None) is not REPLEnvironment.reset_async
        self._operators_rubric = env.rubric if rubric is None else rubric

    @property
    def features(self) -> list[Feature]:
        return [*super().features, Feature.UPLOAD]

    async def reset(self, arguments: dict[str, Any]) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        if not self._has_own_reset:  # A subclass has its own arguments.
            _require_known(given)
            choice = [given.pop(name, None) for name in _TASK_CHOICE]
            if any(part is not None for part in choice):
                return await self._reset_to_task(choice, given)
        if "context_ref" in given:
            if "context" in given:
                raise ConfigError("Give reset either context or context_ref, not both.")
            given["context"] = self.receiver.take(given.pop("context_ref"))
        elif isinstance(context := given.get("context"), str) and is_large(context):
            given["context"] = await self._store.shared(context)
        if self._tasks is not None:
            self.env.rubric = self._operators_rubric.clone()
        return await self._start(given)

    async def state(self) -> dict[str, Any]:
        state = self.env.state
        omitted = is_large(state.context)
        context = None if omitted else tagged(state.context)
        return as_data(state, exclude={"context"}) | {"context": context, "context_omitted": omitted}

    async def close(self) -> None:
        self.receiver.abandon()
        await super().close()

    def _driving(self, branch: Any) -> Driver:
        return REPLDriver(branch, self._uploads, self._tasks, self._operators_rubric)

    async def _start(self, arguments: dict[str, Any]) -> Any:
        if self._has_own_reset:  # It may hang, and must not do so in everyone's queue.
            return await self.call(self._reset, **arguments)
        async with _LARGE_STARTS if is_large(arguments.get("context")) else _SMALL_STARTS:
            return await self.call(self._reset, **arguments)

    async def _reset_to_task(self, choice: list[Any], given: dict[str, Any]) -> Any:
        if self._tasks is None:
            raise ConfigError("This server offers no tasks. The operator can start it with --tasks.")
        if fixed := [name for name in _SET_BY_TASK if name in given]:
            raise ConfigError(f"A task brings its own {fixed[0]}. Leave that out, or leave out the task.")
        task = await in_thread(self._tasks.find, *choice)
        context = await self._store.loaded(f"task:{task.context_key}", task.load_context)
        self.env.rubric = task.rubric()
        observation = await self._start(
            given | {"context": context, "task_prompt": task.task_prompt, "expected_answer": task.expected_answer}
        )
        observation.metadata["task_id"] = task.id
        return observation


def _require_known(given: dict[str, Any]) -> None:
    """A misspelt `expected_answer` that was dropped in silence would score every episode zero."""
    known = _RESET_ARGUMENTS.union(_TASK_CHOICE)
    for name in given.keys() - known - {"context_ref"}:
        name = one_line(str(name))
        close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
        advice = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(sorted(known))}."
        raise ConfigError(f"reset has no argument {name!r}. {advice}")
