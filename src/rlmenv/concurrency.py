"""The bridges between blocking and async code. All logic is async; this module alone makes it block."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_CLEANUP_WAIT_S = 5.0

_engine: asyncio.AbstractEventLoop | None = None
_engine_lock = threading.Lock()

# Set on a callback's thread. It completes when the callback's caller gives up, so that whatever the callback
# started through `run_blocking` stops too.
_abandoned: contextvars.ContextVar[concurrent.futures.Future[None] | None] = contextvars.ContextVar(
    "abandoned", default=None
)


def _engine_loop() -> asyncio.AbstractEventLoop:
    global _engine
    with _engine_lock:
        if _engine is None:
            _engine = asyncio.new_event_loop()
            threading.Thread(target=_run_engine, args=(_engine,), name="rlmenv-engine", daemon=True).start()
        return _engine


def _run_engine(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops the loop for these two. The task that raised still hands them to whoever awaits it.
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()


def _forget_engine() -> None:
    global _engine, _engine_lock
    _engine, _engine_lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_engine)


def run_blocking(work: Awaitable[T]) -> T:
    """Wait for `work` from blocking code, even inside a running event loop. Ctrl-C cancels it and awaits cleanup."""
    loop = _engine_loop()
    if asyncio._get_running_loop() is loop:
        # An async callback called a blocking method: the engine cannot wait for itself.
        with concurrent.futures.ThreadPoolExecutor(1) as helper:
            return helper.submit(asyncio.run, asyncio.wait_for(work, None)).result()

    tasks: list[asyncio.Future[T]] = []
    finished = threading.Lock()
    finished.acquire()

    def start() -> None:
        tasks.append(asyncio.ensure_future(work, loop=loop))
        tasks[0].add_done_callback(lambda _: finished.release())

    def cancel(_: object = None) -> None:
        loop.call_soon_threadsafe(lambda: [task.cancel() for task in tasks])

    try:
        loop.call_soon_threadsafe(start)
        if (abandoned := _abandoned.get()) is not None:
            abandoned.add_done_callback(cancel)
        finished.acquire()
    except BaseException:
        cancel()
        finished.acquire(timeout=_CLEANUP_WAIT_S)
        raise
    return tasks.pop().result()


async def in_thread(fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Run blocking `fn` on a daemon thread, so that a hang can be abandoned and never holds up exit."""
    loop = asyncio.get_running_loop()
    outcome: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()
    abandoned: concurrent.futures.Future[None] = concurrent.futures.Future()

    def deliver(value: Any, error: BaseException | None) -> None:
        if not outcome.done():
            outcome.set_result((value, error))

    def work() -> None:
        _abandoned.set(abandoned)
        value, error = None, None
        try:
            value = fn(*args, **kwargs)
        except BaseException as raised:
            error = raised
        with contextlib.suppress(RuntimeError):  # The loop closed while `fn` hung.
            loop.call_soon_threadsafe(deliver, value, error)

    threading.Thread(target=contextvars.copy_context().run, args=(work,), name="rlmenv-callback", daemon=True).start()
    try:
        value, error = await outcome
    except asyncio.CancelledError:
        abandoned.set_result(None)
        raise
    if error is not None:
        raise error
    return value  # type: ignore[no-any-return]


def is_async(fn: object) -> bool:
    """Whether calling `fn` is declared to return a coroutine."""
    return inspect.iscoroutinefunction(fn) or (callable(fn) and inspect.iscoroutinefunction(type(fn).__call__))


async def call_user(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a user's function, sync or async, without letting it block the event loop."""
    try:
        result = fn(*args, **kwargs) if is_async(fn) else await in_thread(fn, *args, **kwargs)
        return await result if inspect.isawaitable(result) else result
    except asyncio.CancelledError as error:
        if (task := asyncio.current_task()) is None or task.cancelling():
            raise
        raise RuntimeError("Something that the function awaited was cancelled.") from error


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Await everything in order. The first error cancels the rest, waits for them, and keeps its type."""
    tasks = [asyncio.ensure_future(item) for item in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            if not task.cancelling():
                task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise


class Limiter:
    """A fair bound on concurrent work (`async with`) that any number of event loops can share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._free = limit
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free:
                self._free -= 1
                return
            waiter = asyncio.get_running_loop().create_future()
            self._waiters.append(waiter)
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.done() and not waiter.cancelled():
                self._release()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._release()

    def _release(self) -> None:
        with self._lock:
            while self._waiters:
                waiter = self._waiters.popleft()
                if not waiter.done():
                    with contextlib.suppress(RuntimeError):  # Its loop has closed.
                        waiter.get_loop().call_soon_threadsafe(self._hand_over, waiter)
                        return
            self._free += 1

    def _hand_over(self, waiter: asyncio.Future[None]) -> None:
        if waiter.done():
            self._release()
        else:
            waiter.set_result(None)

    def __reduce__(self) -> tuple[type["Limiter"], tuple[int]]:
        return Limiter, (self.limit,)

    def __deepcopy__(self, memo: object) -> "Limiter":
        return self  # A copy of its owner must stay under the same bound.
