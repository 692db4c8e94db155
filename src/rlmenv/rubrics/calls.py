"""One call of a rubric: its hooks, its `forward`, the check of its score, and the record of it.

A call's record lives in a context variable, never on the rubric, so concurrent calls cannot mix. That is also how
the children that a user's own `forward` calls find their place in the `Score` tree.
"""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from inspect import isawaitable
from typing import TYPE_CHECKING, Any

from rlmenv.concurrency import in_thread, is_async, run_blocking
from rlmenv.rubrics.score import Marked, ScoreError, ScoreStatus, bad_score, to_finite

if TYPE_CHECKING:
    from rlmenv.rubrics.base import Rubric

_LONGEST_QUICK_ANSWER = 4096
_AWAIT_ADVICE = "To use an async child's score, write `async def forward` and await the child."

_clock = itertools.count(1)


class Call:
    """The record of one call. `result` is `None` until it has a score."""

    __slots__ = ("calls", "error", "is_awaited", "parent", "result", "rubric", "started")
    is_awaited: bool  # Set only once it is, which keeps a sync call cheap.

    def __init__(self, rubric: "Rubric", parent: "Call | None") -> None:
        self.rubric = rubric
        self.parent = parent
        self.calls: list[Call] = []
        self.result: float | None = None
        self.error: Exception | None = None
        if parent is None:
            self.started: int = next(_clock)
        else:
            self.started = parent.started
            parent.calls.append(self)

    def outermost(self) -> "Call":
        return self if self.parent is None else self.parent.outermost()

    def describe(self) -> str:
        """The component's dotted name from the outermost rubric, and its class."""
        root = self.outermost()
        path = next((path for path, rubric in root.rubric.named_rubrics() if rubric is self.rubric), None)
        return f"{path} ({self.rubric._rubric_label})" if path else self.rubric._rubric_label

    def record(self, result: Any) -> float:
        """Check and keep what `forward` returned. Gives the plain number."""
        if (number := to_finite(result)) is None:
            raise bad_score(f"Rubric {self.describe()}", result)
        self.result = result if type(result) is Marked else number
        vars(self.rubric).update(last_score=None if is_skipped(result) else number, _scored_at=self.started)
        return number

    def require_awaited_children(self) -> None:
        """A sync `forward` that tests an async child's result, as in `if self.judge(...)`, finds it always true."""
        rubric = self.rubric
        if not (rubric._is_builtin() or rubric._calls_user_code or rubric._has_async_forward()):
            for call in self.calls:
                if call.rubric.is_awaitable and not hasattr(call, "is_awaited"):
                    raise ScoreError(f"Rubric {call.describe()} was called, but never awaited. {_AWAIT_ADVICE}")

    def blame(self, error: Exception) -> None:
        """Name this component on `error`, unless a child has already been named."""
        if error is not self.error:
            note = f"Raised in rubric {self.describe()}."
            if isinstance(error, TypeError) and "coroutine" in str(error):
                note += f" {_AWAIT_ADVICE}"
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
        self.error = error
        if self.parent is not None:
            self.parent.error = error

    def clear_stale_scores(self) -> None:
        """Whatever did not score during this call must not keep showing an older score."""
        for rubric in self.rubric._rubric_tree():
            if rubric._scored_at < self.started:
                rubric.__dict__["last_score"] = None

    def hand_up(self, number: float) -> float:
        """A parent learns of a skip, since its own score may rest on it. Anyone else gets a plain float."""
        result = self.result
        return result if type(result) is Marked and self.parent is not None and is_skipped(result) else number


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)

# Set where users' sync code must stay off the event loop. They take turns, as they would in a sync tree.
turns: ContextVar[asyncio.Lock | None] = ContextVar("turns", default=None)

# Set on the thread that runs such code: the loop that its awaitables belong to.
_home_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("home_loop", default=None)


def is_skipped(result: object) -> bool:
    return type(result) is Marked and result.status is ScoreStatus.SKIPPED


def field_of(record: Any, name: str, default: Any = None) -> Any:
    """A field of an observation, be it an object or the dict that it was saved as."""
    return record.get(name, default) if type(record) is dict else getattr(record, name, default)


def final_answer(observation: Any) -> Any:
    """The answer in an observation's metadata, or `None`. The empty string is an answer."""
    metadata = field_of(observation, "metadata")
    return metadata.get("final_answer") if isinstance(metadata, (dict, Mapping)) else None


def is_quick(rubric: "Rubric", observation: Any) -> bool:
    """Whether a sync rubric may run on the event loop: only our own code, and no huge answer to parse."""
    answer = final_answer(observation)
    return rubric._runs_no_user_code() and not (isinstance(answer, str) and len(answer) > _LONGEST_QUICK_ANSWER)


def run_sync(call: Call, action: Any, observation: Any) -> Any:
    """Run a rubric that has nothing async in it. Gives an awaitable only if `forward` surprises us with one."""
    rubric = call.rubric
    token = current_call.set(call)
    try:
        if rubric._forward_pre_hooks:
            _fire_sync(rubric._forward_pre_hooks, rubric, action, observation)
        result = rubric.forward(action, observation)
        if type(result) is float and result - result == 0.0:  # The hot path: `record` for a plain, finite float.
            state = rubric.__dict__
            number = call.result = state["last_score"] = result
            state["_scored_at"] = call.started
        elif isawaitable(result):
            return run_async(call, action, observation, pending=result)
        else:
            number = call.record(result)
        if call.parent is None:
            call.clear_stale_scores()
        if rubric._forward_hooks:
            _fire_sync(rubric._forward_hooks, rubric, action, observation, number)
        return number if number is result else call.hand_up(number)
    except Exception as error:
        _fail(call, error)
        raise
    finally:
        current_call.reset(token)


async def run_async(call: Call, action: Any, observation: Any, pending: Awaitable[Any] | None = None) -> float:
    """Run a rubric that has something async in it, or finish one whose `forward` gave `pending`."""
    call.is_awaited = True
    rubric = call.rubric
    token = current_call.set(call)
    try:
        if pending is not None:
            result = await pending
        else:
            await _fire_async(rubric._forward_pre_hooks, rubric, action, observation)
            result = await invoke(rubric.forward, action, observation, inline=rubric._is_builtin())
        call.require_awaited_children()
        number = call.record(result)
        if call.parent is None:
            call.clear_stale_scores()
        await _fire_async(rubric._forward_hooks, rubric, action, observation, number)
        return call.hand_up(number)
    except Exception as error:
        _fail(call, error)
        raise
    finally:
        current_call.reset(token)


def _fail(call: Call, error: Exception) -> None:
    call.blame(error)
    if call.parent is None:
        call.clear_stale_scores()


def _fire_sync(hooks: list[Callable[..., Any]], *args: Any) -> None:
    token = current_call.set(None)  # A rubric that a hook calls is no part of this score.
    try:
        for hook in tuple(hooks):
            if isawaitable(result := hook(*args)):
                wait(result)
    finally:
        current_call.reset(token)


async def _fire_async(hooks: list[Callable[..., Any]], *args: Any) -> None:
    token = current_call.set(None)
    try:
        for hook in tuple(hooks):
            await invoke(hook, *args)
    finally:
        current_call.reset(token)


async def invoke(fn: Callable[..., Any], *args: Any, inline: bool = False) -> Any:
    """Call `fn` from async code and await what it gives. Under `evaluate`, a user's sync code gets a thread."""
    turn = turns.get()
    if inline or turn is None or is_async(fn):
        result = fn(*args)
    else:
        async with turn:
            result = await in_thread(_away_from, asyncio.get_running_loop(), fn, *args)
    return await result if type(result) is not float and isawaitable(result) else result


def _away_from(loop: asyncio.AbstractEventLoop, fn: Callable[..., Any], *args: Any) -> Any:
    turns.set(None)
    _home_loop.set(loop)
    return fn(*args)


def wait(pending: Awaitable[Any]) -> Any:
    """Finish an awaitable that turned up in a sync call, such as an async hook's."""

    async def finish() -> Any:
        _home_loop.set(None)
        turns.set(asyncio.Lock())
        return await pending

    loop = _home_loop.get()
    if loop is None or not loop.is_running() or asyncio._get_running_loop() is loop:
        return run_blocking(finish())
    return asyncio.run_coroutine_threadsafe(finish(), loop).result()
