"""Backends: blocking objects that answer sub-calls, for programs that wire a runner or an environment themselves."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, runtime_checkable

from rlmenv.budget import Budget, ChildQuota, Ledger
from rlmenv.concurrency import run_blocking
from rlmenv.episode.subcalls import Subcall, SubcallHandler
from rlmenv.errors import ConfigError, FailureKind, ModelTimeoutError, SubcallError
from rlmenv.failures import Failure, Outages
from rlmenv.options import with_options
from rlmenv.rlm.calls import ModelCall
from rlmenv.rlm.loop import run_child
from rlmenv.rlm.models import Model, ModelLike, resolve_client
from rlmenv.rlm.run import ChildTrace
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rlm.subcalls import WAITING_CELL, Callbacks, SubcallDispatcher, WaitingCell
from rlmenv.runner.observers import EventCallbacks, Observer
from rlmenv.trace.events import CallFinished, Event, Purpose
from rlmenv.types import Message

_TIME_TO_REPORT_S = 5.0


@runtime_checkable
class RecursiveBackend(Protocol):
    """The protocol of an object that answers a REPL's four kinds of sub-call."""

    def query(self, prompt: str, model: str | None = None) -> str:
        """Answer `llm_query`."""

    def query_batched(self, prompts: list[str], model: str | None = None) -> list[str]:
        """Answer `llm_query_batched`, with one reply for each prompt, in order."""

    def recursive_query(self, prompt: str, model: str | None = None) -> str:
        """Answer `rlm_query`. Add a `context` keyword to get the cell's context apart from its prompt."""

    def recursive_query_batched(self, prompts: list[str], model: str | None = None) -> list[str]:
        """Answer `rlm_query_batched`. Add a `contexts` keyword to get the contexts apart from the prompts."""


@dataclass
class BackendLimits:
    """The limits of a backend. `None` leaves the engine's default."""

    max_depth: int = 1
    max_batch_workers: int = Budget.max_batch_workers
    max_children_total: int | None = None
    max_children_per_batch: int | None = None
    result_truncation_limit: int | None = None
    per_child_timeout_s: float | None = None


class MeteredChat:
    """The `llm_chat_fn` that a `backend_factory` gets. Calls through it are charged to the run."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def __call__(self, messages: Sequence[Message], model: str | None = None) -> str:
        scope = self.scope
        chosen = scope.sub_model.choose(model)
        call = ModelCall(scope.next_backend_id(), scope.id, Purpose.SUBCALL, chosen, messages)
        try:
            return run_blocking(scope.caller.call(call)).text
        except Exception as error:  # The backend may turn it into text, which would hide an outage.
            is_named = chosen is not scope.sub_model and scope.caller.may_be_unusable(chosen)
            scope.outages.note(Failure.of(error, cell_named_model=is_named))
            raise


class DirectLMBackend:
    """A backend that answers every sub-call, recursive or not, with one model call."""

    def __init__(self, llm_chat_fn: ModelLike, *, depth: int = 0, limits: BackendLimits | None = None) -> None:
        self._join(llm_chat_fn, depth, limits or BackendLimits(), EventCallbacks(), {"max_depth": 0})

    def _join(
        self,
        llm_chat_fn: ModelLike,
        depth: int,
        limits: BackendLimits,
        callbacks: EventCallbacks,
        changes: dict[str, Any],
    ) -> None:
        """Take a place in the run that made `llm_chat_fn`, or else start a tree of our own."""
        self.llm_chat_fn, self.depth, self.limits, self.max_depth = llm_chat_fn, depth, limits, limits.max_depth
        self._observer = Observer(callbacks)
        self.child_traces: list[ChildTrace] = self._observer.child_traces
        changes = {name: value for name, value in (vars(limits) | changes).items() if value is not None}
        self._in_run = isinstance(llm_chat_fn, MeteredChat)
        if isinstance(llm_chat_fn, MeteredChat):
            scope = llm_chat_fn.scope
        else:
            scope = Scope.root(with_options(RunOptions(), changes), Model(resolve_client(llm_chat_fn, "llm_chat_fn")))

        def emit(event: Event) -> None:
            scope.emit(event)
            self._observer(event)

        children = scope.children if limits.max_children_total is None else ChildQuota(limits.max_children_total)
        options = with_options(scope.options, changes)
        self._scope = replace(scope, options=options, depth=depth, children=children, emit=emit, stops_at_outage=False)

    def query(self, prompt: str, model: str | None = None) -> str:
        """Give the model's reply, or a `SubcallError` if the call fails or is refused."""
        return self._ask([prompt], model, recursive=False, batched=False)[0]

    def query_batched(self, prompts: list[str], model: str | None = None) -> list[str]:
        """Call `query` for each prompt, concurrently. The replies keep the order of the prompts."""
        return self._ask(prompts, model, recursive=False, batched=True)

    def recursive_query(self, prompt: str, model: str | None = None, *, context: Any = None) -> str:
        """Give a child's answer about `context`. Where no child may start, one model call gets both as its prompt."""
        return self._ask([prompt], model, [context], recursive=True, batched=False)[0]

    def recursive_query_batched(
        self, prompts: list[str], model: str | None = None, *, contexts: list[Any] | None = None
    ) -> list[str]:
        """Call `recursive_query` for each prompt and its context, concurrently."""
        return self._ask(prompts, model, contexts, recursive=True, batched=True)

    def _ask(
        self,
        prompts: list[str],
        model: str | None,
        contexts: list[Any] | None = None,
        *,
        recursive: bool,
        batched: bool,
    ) -> list[str]:
        scope, cell = self._scope, WAITING_CELL.get()
        if not self._in_run:  # A backend may serve for ever, so the default bounds apply to each request.
            scope = replace(scope, outages=Outages()).with_ledger(Ledger(scope.ledger.budget))
            if self.limits.max_children_total is None:
                scope = replace(scope, children=ChildQuota(scope.children.limit))
        calls = [
            Subcall(scope.next_backend_id(), scope.id, prompt, model, recursive, context)
            for prompt, context in zip(prompts, contexts or [None] * len(prompts), strict=True)
        ]

        async def answer() -> list[str]:
            limit_s = _time_for_children(cell) if cell and recursive and scope.may_recurse else None
            results = await _answer_in_time(scope, calls, batched, limit_s)
            await self._observer.flush()
            return results

        results = run_blocking(answer())
        # A child may answer in spite of an outage in its own sub-calls. No result then shows it.
        is_shown = any(isinstance(result, SubcallError) and Failure.of(result).kind.is_outage for result in results)
        if cell and scope.outages.first and not is_shown:
            cell.outages.note(scope.outages.first)
        return results


def _time_for_children(cell: WaitingCell) -> float:
    """They must end, and say why, before the cell gives up on the callback, which would be an outage."""
    left_s = max(0.0, cell.deadline - time.monotonic())
    return left_s - min(_TIME_TO_REPORT_S, left_s / 4)


async def _answer_in_time(scope: Scope, calls: list[Subcall], batched: bool, limit_s: float | None) -> list[str]:
    """Time that children use up is the policy's, as a run's is, unless one model call took over half of it."""
    slowest_s = 0.0

    def emit(event: Event) -> None:
        nonlocal slowest_s
        slowest_s = max(slowest_s, event.duration_s if isinstance(event, CallFinished) else 0.0)
        scope.caller.emit(event)

    timed = replace(scope, caller=replace(scope.caller, emit=emit))
    try:
        async with asyncio.timeout(limit_s) as deadline:
            return await SubcallDispatcher(timed, run_child)(calls, batched=batched)
    except TimeoutError:
        if limit_s is None or not deadline.expired():
            raise
    if slowest_s > limit_s / 2:
        stall = ModelTimeoutError(f"A child's model took {slowest_s:.3g} s over one call (call_timeout_s).")
        return [Failure.of(stall).as_reply()] * len(calls)
    return [SubcallError(f"child timeout after {limit_s:.3g} s (call_timeout_s)", kind=FailureKind.TIMEOUT)] * len(
        calls
    )


class LocalChildRLMBackend(DirectLMBackend):
    """A backend that answers a recursive sub-call with a child run, while `limits.max_depth` allows one."""

    def __init__(
        self,
        llm_chat_fn: ModelLike,
        *,
        system_prompt: str | None = None,
        max_iterations: int | None = None,
        env_max_iterations_multiplier: int | None = None,
        depth: int = 0,
        limits: BackendLimits | None = None,
        on_subcall_start: Callable[[int, str, str], Any] | None = None,
        on_subcall_complete: Callable[[int, str, float, str | None], Any] | None = None,
        runner_factory: Callable[..., Any] | None = None,
    ) -> None:
        if runner_factory is not None and runner_factory.__module__ != f"{__package__}.runner":
            raise ConfigError("Children always run on the built-in loop. Override recursive_query to use another.")
        changes = {
            "system_prompt": system_prompt,
            "max_iterations": max_iterations,
            "env_max_iterations_multiplier": env_max_iterations_multiplier,
        }
        callbacks = EventCallbacks(on_subcall_start, on_subcall_complete)
        self._join(llm_chat_fn, depth, limits or BackendLimits(), callbacks, changes)


@dataclass(frozen=True)
class RecursiveController:
    """A backend's methods under the names of the environment's callbacks."""

    llm_query_fn: Callable[..., str]
    llm_batch_fn: Callable[..., list[str]]
    rlm_query_fn: Callable[..., str] | None
    rlm_batch_fn: Callable[..., list[str]] | None
    backend: RecursiveBackend

    def close(self) -> None:
        """Do nothing. Each child's sandbox ends with its own call, so nothing is held between calls."""


def create_server_recursive_controller(
    chat_fn: ModelLike, *, max_depth: int, max_iterations: int, **limits: Any
) -> RecursiveController:
    """Make the callbacks for an environment. `limits` are the fields of `BackendLimits`."""
    backend = LocalChildRLMBackend(chat_fn, max_iterations=max_iterations, limits=BackendLimits(max_depth, **limits))
    one, many = (backend.recursive_query, backend.recursive_query_batched) if max_depth > 1 else (None, None)
    return RecursiveController(backend.query, backend.query_batched, one, many, backend)


def subcalls_through(backend: RecursiveBackend, scope: Scope) -> SubcallHandler:
    """Route a run's sub-calls to a user's backend."""
    plain = Callbacks.of(query=backend.query, query_batched=backend.query_batched)
    recursive = Callbacks.of(
        recursive_query=backend.recursive_query, recursive_query_batched=backend.recursive_query_batched
    )
    # The run's ledger is charged through `MeteredChat`. This one bounds a backend that goes around it.
    # Only the backend knows which calls start children, so their limits are its own.
    options = replace(scope.options, max_children_per_batch=None)
    own = replace(scope, options=options, children=ChildQuota(None)).with_ledger(Ledger(scope.ledger.budget))
    return SubcallDispatcher(own, None, plain, recursive)
