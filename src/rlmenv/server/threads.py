"""One thread for each blocking environment."""

import asyncio
import contextlib
import queue
import threading
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from rlmenv.errors import describe

T = TypeVar("T")

_Job: TypeAlias = tuple[Callable[[], Any], asyncio.Future[Any]]


class SessionThread:
    """Runs calls in order on one daemon thread, which starts on demand.

    An environment may hold things that belong to the thread that made them, and one that hangs must hold up
    neither its neighbours nor the server's exit. A pool gives neither.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[_Job | None] | None = None

    def call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Cancelling the result skips the call if it has not begun."""
        if self._jobs is None:
            jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            threading.Thread(target=_work, args=(jobs,), name="rlmenv-session", daemon=True).start()
            self._jobs = jobs
        outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._jobs.put((work, outcome))
        return outcome

    def release(self) -> None:
        """Let the thread end once it has done what it was given."""
        if self._jobs is not None:
            self._jobs.put(None)
            self._jobs = None


def _work(jobs: "queue.SimpleQueue[_Job | None]") -> None:
    while (job := jobs.get()) is not None:
        _run(*job)
        del job  # An idle thread must not keep its last request alive.


def _run(work: Callable[[], Any], outcome: asyncio.Future[Any]) -> None:
    if outcome.cancelled():
        return
    value, error = None, None
    try:
        value = work()
    except BaseException as raised:
        fits_a_future = isinstance(raised, Exception) and not isinstance(raised, StopIteration)
        error = raised if fits_a_future else RuntimeError(f"The environment raised {describe(raised)}")
    with contextlib.suppress(RuntimeError):  # The server stopped meanwhile.
        outcome.get_loop().call_soon_threadsafe(_deliver, outcome, value, error)


def _deliver(outcome: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
    if outcome.done():
        return
    if error is None:
        outcome.set_result(value)
    else:
        outcome.set_exception(error)
