"""One thread for each blocking environment."""

import asyncio
import contextlib
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

from rlmenv.errors import describe

T = TypeVar("T")

_Job: TypeAlias = tuple[Callable[[], Any], asyncio.Future[Any]]


class SessionThread:
    """Runs calls in order on one daemon thread, which starts on demand.

    An environment may hold things that belong to the thread that made them, and one that hangs must hold up
    neither its neighbours nor the server's exit. A pool gives neither. A thread that `is_shared` serves every
    session, and so never ends.
    """

    def __init__(self, *, is_shared: bool = False) -> None:
        self.is_shared = is_shared
        self._jobs: queue.SimpleQueue[_Job | None] | None = None

    def call(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Cancelling the result skips the call if it has not begun."""
        loop = asyncio.get_running_loop()
        if self._jobs is None:
            mailbox = _mailboxes.setdefault(loop, _Mailbox())
            jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
            threading.Thread(target=_work, args=(jobs, mailbox), name="rlmenv-session", daemon=True).start()
            self._jobs = jobs
        outcome: asyncio.Future[T] = loop.create_future()
        self._jobs.put((work, outcome))
        return outcome

    def release(self) -> None:
        """Let the thread end once it has done what it was given."""
        if self._jobs is not None and not self.is_shared:
            self._jobs.put(None)
            self._jobs = None


class _Mailbox:
    """Hands outcomes to one loop. Waking a loop costs more than a quick step, so those that come together share it."""

    def __init__(self) -> None:
        self._letters: deque[tuple[asyncio.Future[Any], Any, BaseException | None]] = deque()
        self._woken = False

    def post(self, outcome: asyncio.Future[Any], value: Any, error: BaseException | None) -> None:
        self._letters.append((outcome, value, error))
        if not self._woken:
            self._woken = True
            with contextlib.suppress(RuntimeError):  # The server stopped meanwhile.
                outcome.get_loop().call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._woken = False  # First, so that a letter posted from here on is either seen below or wakes us again.
        while self._letters:
            outcome, value, error = self._letters.popleft()
            if outcome.done():
                continue
            if error is None:
                outcome.set_result(value)
            else:
                outcome.set_exception(error)


_mailboxes: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Mailbox] = weakref.WeakKeyDictionary()


def _work(jobs: "queue.SimpleQueue[_Job | None]", mailbox: _Mailbox) -> None:
    while (job := jobs.get()) is not None:
        if not job[1].cancelled():
            mailbox.post(job[1], *_attempt(job[0]))
        del job  # An idle thread must not keep its last request alive.


def _attempt(work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
    try:
        return work(), None
    except BaseException as error:
        fits_a_future = isinstance(error, Exception) and not isinstance(error, StopIteration)
        return None, error if fits_a_future else RuntimeError(f"The environment raised {describe(error)}")
