"""This module bridges blocking and async code, and starts the event loops and worker threads that do so.

| To | Use |
|---|---|
| Wait for async code from blocking code | `run_blocking` |
| Wait for a blocking call from async code | `in_thread`, or `call_user` if it may also be async |
| Make blocking calls in order, all on one thread | `WorkerThread` |
| Keep async work going whatever its callers do | `BackgroundLoop` |

Every thread is a daemon. The threads of `concurrent.futures` are joined at exit, where one hung call would keep the
program from ending.
"""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import inspect
import os
import queue
import threading
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

_CLEANUP_WAIT_S = 5.0


class BackgroundLoop:
    """A background loop is an event loop on a thread of its own, which starts on first use and never ends.

    A forked child gets a new one, since threads do not survive a fork.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._forget_parents_loop)

    def get(self) -> asyncio.AbstractEventLoop:
        """Return the running loop."""
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                _start_thread(self._name, partial(_run_forever, self._loop))
            return self._loop

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on this loop, and wait for it from any other. Cancelling the wait cancels the work."""
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self.get()))

    def _forget_parents_loop(self) -> None:
        self._loop, self._lock = None, threading.Lock()


_engine = BackgroundLoop("rlmenv-engine")

# This is set on the thread of an `in_thread` call. It completes when the caller gives up, so that whatever the call
# started through `run_blocking` stops too.
_abandoned: contextvars.ContextVar[concurrent.futures.Future[None] | None] = contextvars.ContextVar(
    "abandoned", default=None
)


def run_blocking(work: Awaitable[T]) -> T:
    """Wait for `work` from blocking code, even inside a running event loop. Ctrl-C cancels it and awaits cleanup."""
    loop = _engine.get()
    if asyncio._get_running_loop() is loop:  # An async callback called a blocking method.
        return _run_on_new_loop(work)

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
    """Run blocking `fn` on a new thread, with the caller's context variables. Cancelling abandons the call."""
    abandoned: concurrent.futures.Future[None] = concurrent.futures.Future()
    variables = contextvars.copy_context()
    variables.run(_abandoned.set, abandoned)
    call = _ThreadCall(partial(variables.run, fn, *args, **kwargs))
    _start_thread("rlmenv-callback", call.run)
    try:
        outcome = await call.outcome
    except asyncio.CancelledError:
        abandoned.set_result(None)
        raise
    value: T = outcome.result()
    return value


class WorkerThread:
    """A worker thread runs blocking calls in order, for objects that belong to the thread that made them.

    The thread starts with the first call, and has context variables of its own.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] | None = None
        self._lock = threading.Lock()

    async def call(self, fn: Callable[[], T]) -> T:
        """Run `fn` after the earlier calls. Cancelling skips it if it has not begun, and otherwise abandons it."""
        call = _ThreadCall(fn)
        self.submit(call.run_unless_cancelled)
        value: T = (await call.outcome).result()
        return value

    def submit(self, fn: Callable[[], object]) -> None:
        """Run `fn` after the earlier calls, without waiting for it. Its result and any error are dropped."""
        with self._lock:
            if self._jobs is None:
                jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
                _start_thread(self._name, partial(_run_jobs, jobs))
                self._jobs = jobs
            self._jobs.put(fn)

    def stop(self) -> None:
        """Let the thread end once it has run the calls that it was given."""
        with self._lock:
            if self._jobs is not None:
                self._jobs.put(None)
                self._jobs = None


def is_async(fn: object) -> bool:
    """Say whether calling `fn` is declared to return a coroutine."""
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
    """A limiter is a fair semaphore (`async with`) that any number of event loops can share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._free = limit
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        with self._lock:
            if self._free > 0:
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

    @property
    def in_use(self) -> int:
        """This is the number of holders."""
        return self.limit - self._free

    def resize(self, limit: int) -> None:
        """Change the limit. Holders above a lower one keep their places until they leave."""
        with self._lock:
            self._free, self.limit = self._free + limit - self.limit, limit
            self._admit_waiters()

    def _release(self) -> None:
        with self._lock:
            self._free += 1
            self._admit_waiters()

    def _admit_waiters(self) -> None:
        while self._waiters and self._free > 0:
            waiter = self._waiters.popleft()
            if not waiter.done():
                with contextlib.suppress(RuntimeError):  # Its loop has closed.
                    waiter.get_loop().call_soon_threadsafe(self._hand_over, waiter)
                    self._free -= 1

    def _hand_over(self, waiter: asyncio.Future[None]) -> None:
        if waiter.done():
            self._release()
        else:
            waiter.set_result(None)

    def __reduce__(self) -> tuple[type["Limiter"], tuple[int]]:
        return Limiter, (self.limit,)

    def __deepcopy__(self, memo: object) -> "Limiter":
        return self  # A copy of its owner must stay under the same bound.


class _Outcome(NamedTuple):
    """A call's value or error. A future cannot carry `StopIteration` as its exception, so it carries this."""

    value: Any
    error: BaseException | None

    @classmethod
    def of(cls, fn: Callable[[], object]) -> "_Outcome":
        try:
            return cls(fn(), None)
        except BaseException as error:
            return cls(None, error)

    def result(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


class _ThreadCall:
    """A call that is made on one thread, and awaited on the event loop that created it."""

    def __init__(self, fn: Callable[[], object]) -> None:
        loop = asyncio.get_running_loop()
        self.outcome: asyncio.Future[_Outcome] = loop.create_future()
        self._fn = fn
        self._finished = _finished_calls.get(loop) or _finished_calls.setdefault(loop, _FinishedCalls())

    def run(self) -> None:
        outcome = _Outcome.of(self._fn)
        if not self.outcome.cancelled():
            self._finished.add(self.outcome, outcome)

    def run_unless_cancelled(self) -> None:
        if not self.outcome.cancelled():
            self.run()


class _FinishedCalls:
    """The outcomes that threads have ready for one event loop.

    Waking a loop costs more than a server's quick step, so outcomes that come together share one wake-up.
    """

    def __init__(self) -> None:
        self._ready: deque[tuple[asyncio.Future[_Outcome], _Outcome]] = deque()
        self._is_scheduled = False

    def add(self, future: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
        self._ready.append((future, outcome))
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # The loop closed during the call.
                future.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_scheduled = False  # First, so that an outcome added from here on is seen below or schedules again.
        while self._ready:
            future, outcome = self._ready.popleft()
            if not future.done():
                future.set_result(outcome)


_finished_calls: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _FinishedCalls] = weakref.WeakKeyDictionary()


def _start_thread(name: str, fn: Callable[[], object]) -> None:
    threading.Thread(target=fn, name=name, daemon=True).start()


def _run_forever(loop: asyncio.AbstractEventLoop) -> None:
    while True:
        # asyncio stops the loop for these two. The task that raised still hands them to whoever awaits it.
        with contextlib.suppress(KeyboardInterrupt, SystemExit):
            loop.run_forever()


def _run_on_new_loop(work: Awaitable[T]) -> T:
    """The engine's loop cannot wait for itself, so `work` gets a loop and a thread for as long as it lasts."""
    outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
    run = partial(asyncio.run, asyncio.wait_for(work, None))
    _start_thread("rlmenv-nested", lambda: outcomes.put(_Outcome.of(run)))
    value: T = outcomes.get().result()
    return value


def _run_jobs(jobs: queue.SimpleQueue[Callable[[], object] | None]) -> None:
    while (job := jobs.get()) is not None:
        _Outcome.of(job)
        del job  # An idle thread must not keep its last call's arguments alive.
