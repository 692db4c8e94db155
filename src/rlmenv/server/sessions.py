"""This module opens sessions up to a capacity, and closes those that nobody uses."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable

from rlmenv.errors import describe
from rlmenv.protocol import ErrorCode
from rlmenv.server.adapters import EnvAdapter
from rlmenv.server.responses import RequestError
from rlmenv.text import printable

UNCLAIMED_TIMEOUT_S = 60.0
"""A fork's session ends if no socket has joined it after this long."""

_SLOT_WAIT_S = 0.25  # A client that closes one session and opens the next must not trip over its own.
_CLOSE_WAIT_S = 5.0

_log = logging.getLogger("rlmenv.server")


class Session:
    """A session is one client's environment. Requests use it under `async with`, in turn, which keeps it alive."""

    def __init__(self, adapter: EnvAdapter) -> None:
        self.id = secrets.token_urlsafe(18)
        self.adapter = adapter
        self.in_episode = False
        self.attached = False
        self.outlives_socket = False
        self.used_at: float | None = None
        self.timer: asyncio.TimerHandle | None = None
        self.ended: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        """This gives the reason once the session is over."""
        self._lock = asyncio.Lock()

    @property
    def busy(self) -> bool:
        """This is true while a request is using the session."""
        return self._lock.locked()

    async def __aenter__(self) -> "Session":
        await self._lock.acquire()
        if self.ended.done():
            self._lock.release()
            raise RequestError(ErrorCode.SESSION_ERROR, self.ended.result(), status=404)
        return self

    async def __aexit__(self, *_: object) -> None:
        self.used_at = time.monotonic()
        self._lock.release()


class SessionPool:
    """A pool holds the open sessions of one server, at most `capacity` of them."""

    def __init__(
        self,
        build: Callable[[], Awaitable[EnvAdapter]],
        capacity: int,
        idle_timeout_s: float,
        on_open: Callable[[], None],
    ) -> None:
        self.capacity = capacity
        self.draining = False
        self._build = build
        self._idle_timeout_s = idle_timeout_s
        self._on_open = on_open
        self._open: dict[str, Session] = {}
        self._closing: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(capacity)

    @property
    def active(self) -> int:
        """This is the number of sessions that are open or still closing."""
        return len(self._open) + len(self._closing)

    @property
    def has_work(self) -> bool:
        """This is true if stopping now would cut an episode short."""
        return any(session.busy or session.in_episode for session in self._open.values())

    def require_not_draining(self) -> None:
        """Refuse a new session or episode once the server has begun to shut down."""
        if self.draining:
            message = "The server is shutting down, and starts no more episodes."
            raise RequestError(ErrorCode.SESSION_ERROR, message, status=503)

    async def open(self, build: Callable[[], Awaitable[EnvAdapter]] | None = None) -> Session:
        """Open a session on a new environment, or on the one that `build` gives."""
        self.require_not_draining()
        await self._take_slot()
        try:
            session = Session(await (build or self._build)())
            await session.adapter.connect_tools()
        except BaseException:
            self._slots.release()
            raise
        self._open[session.id] = session
        self._on_open()
        self._schedule_idle_check(session, min(self._idle_timeout_s, UNCLAIMED_TIMEOUT_S))
        return session

    async def open_persistent(self) -> Session:
        """Open a session for callers that name it in each request. It lasts until it is closed or idle."""
        session = await self.open()
        session.outlives_socket, session.used_at = True, time.monotonic()
        return session

    def find(self, session_id: object) -> Session:
        """Return the open session with this id."""
        if not isinstance(session_id, str) or session_id not in self._open:
            message = "Unknown session_id: that session was closed or reclaimed, or the server has restarted."
            raise RequestError(ErrorCode.SESSION_ERROR, message, status=404)
        return self._open[session_id]

    @contextlib.asynccontextmanager
    async def borrow(self, session_id: object) -> AsyncIterator[Session]:
        """Hold the named session for one request. With `None`, open one that lasts only that long."""
        session = await self.open() if session_id is None else self.find(session_id)
        try:
            async with session:
                yield session
        finally:
            if session_id is None:
                await self.close(session)

    async def close(self, session: Session) -> None:
        """End a session, and wait until its environment has closed."""
        if (closing := self._end(session)) is not None:
            await asyncio.shield(closing)

    async def close_all(self) -> None:
        """End every session, and wait until their environments have closed."""
        for session in list(self._open.values()):
            self._end(session, "The server has shut down.")
        await asyncio.gather(*self._closing)

    def _end(self, session: Session, reason: str = "The session was closed.") -> asyncio.Task[None] | None:
        if self._open.pop(session.id, None) is None:
            return None
        session.ended.set_result(reason)
        if session.timer is not None:
            session.timer.cancel()
        task = asyncio.create_task(self._close_environment(session))
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)
        return task

    async def _take_slot(self) -> None:
        while True:
            try:
                async with asyncio.timeout(_SLOT_WAIT_S):
                    await self._slots.acquire()
                    return
            except TimeoutError:
                if not self._closing:
                    break
        raise RequestError(
            ErrorCode.CAPACITY_REACHED,
            f"The server is at capacity: all {self.capacity} sessions are in use. Close one, or have the operator "
            "raise --max-sessions (MAX_CONCURRENT_ENVS, or max_concurrent_envs in create_app).",
            active_sessions=self.capacity,
            max_sessions=self.capacity,
        )

    async def _close_environment(self, session: Session) -> None:
        try:
            await asyncio.wait_for(session.adapter.close(), _CLOSE_WAIT_S)
        except Exception as error:
            _log.warning("An environment did not close: %s", printable(describe(error)))
        finally:
            self._slots.release()

    def _schedule_idle_check(self, session: Session, delay_s: float) -> None:
        session.timer = asyncio.get_running_loop().call_later(delay_s, self._reclaim_if_idle, session)

    def _reclaim_if_idle(self, session: Session) -> None:
        limit = self._idle_timeout_s
        if session.busy:
            self._schedule_idle_check(session, limit)
        elif session.used_at is not None and (left := session.used_at + limit - time.monotonic()) > 0:
            self._schedule_idle_check(session, left)
        else:
            self._end(session, f"The session was reclaimed after {limit:g} s without a message (--idle-timeout).")
