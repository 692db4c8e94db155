"""This module decides where a user's code runs while a rubric scores.

A direct call runs everything on the caller's thread. Under `evaluate`, sync code gets a thread so that the event loop
stays free, and async code stays on the caller's loop, since the clients and queues that it uses may belong there.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import isawaitable
from typing import Any, NamedTuple

from rlmenv.concurrency import Limiter, in_thread, is_async, run_blocking


class _Placement(NamedTuple):
    """Where the running code is. At most one field is set, and neither is in a direct call."""

    turn: Limiter | None = None  # On a loop that must stay free. Sync parts take turns, as they do in a sync tree.
    caller_loop: asyncio.AbstractEventLoop | None = None  # On a thread that was started to keep this loop free.


_placement: ContextVar[_Placement] = ContextVar("placement", default=_Placement())  # noqa: B039 (it is immutable)


def is_pending(result: object) -> bool:
    """Tell whether a result has yet to be awaited. Most are floats, which are the quickest to rule out."""
    return not isinstance(result, float) and isawaitable(result)


@contextmanager
def keeping_loop_free() -> Iterator[None]:
    """Make `invoke` give sync code a thread, within this block."""
    token = _placement.set(_Placement(turn=Limiter(1)))
    try:
        yield
    finally:
        _placement.reset(token)


async def invoke(fn: Callable[..., Any], *args: Any, inline: bool = False) -> Any:
    """Call a sync or async `fn` from async code, and await what it gives. `inline` promises that it cannot block."""
    turn = _placement.get().turn
    if inline or turn is None or is_async(fn):
        result = fn(*args)
    else:
        async with turn:
            result = await in_thread(_call_off_loop, asyncio.get_running_loop(), fn, *args)
    return await result if is_pending(result) else result


def _call_off_loop(loop: asyncio.AbstractEventLoop, fn: Callable[..., Any], *args: Any) -> Any:
    _placement.set(_Placement(caller_loop=loop))
    return fn(*args)


def resolve(result: Any) -> Any:
    """Give sync code the value of `result`, which may be an awaitable, as an async hook's is."""
    if not is_pending(result):
        return result
    work = _await_keeping_loop_free(result)
    loop = _placement.get().caller_loop
    if loop is None or not loop.is_running() or loop is asyncio._get_running_loop():
        return run_blocking(work)
    # `run_blocking` cannot take it there: it needs the engine's loop, which may be blocked on this very evaluation.
    return asyncio.run_coroutine_threadsafe(work, loop).result()


async def _await_keeping_loop_free(pending: Awaitable[Any]) -> Any:
    with keeping_loop_free():
        return await pending
