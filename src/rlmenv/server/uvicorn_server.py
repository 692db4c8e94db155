"""This module runs an app with the socket settings that training needs, and drains it before it stops."""

import asyncio
import contextlib
import signal
import socket
import time
from types import FrameType
from typing import Any

import uvicorn

from rlmenv.errors import ConfigError
from rlmenv.options import AmountOrZero, check
from rlmenv.protocol import MAX_MESSAGE_BYTES
from rlmenv.server.socket_protocol import SocketProtocol

DEFAULT_DRAIN_TIMEOUT_S = 20.0

_PING_INTERVAL_S = 20.0
_UNACKNOWLEDGED_TIMEOUT_MS = 120_000
_BACKLOG = 2048
_KEEP_ALIVE_S = 75  # Uvicorn's 5 s is also httpx's, so an agent's request could meet its connection's closing.
_POLL_S = 0.05


def listen(host: str, port: int) -> socket.socket:
    """Open a listening socket for `Server.run`. Port 0 picks a free one."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, OverflowError, UnicodeError) as error:
        raise ConfigError(f"Cannot listen on {host} port {port}: {error}. Choose another --host or --port.") from None
    # Connections inherit these. A client's kernel acknowledges our pings even while its program is blocked, so
    # only a machine that has really gone runs into the timeout.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(AttributeError, OSError):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNACKNOWLEDGED_TIMEOUT_MS)
    return listener


class Server(uvicorn.Server):
    """This is uvicorn's server, set up for large messages and for clients that block.

    Start it with `run([listen(host, port)])`. SIGTERM lets the episodes under way finish, for up to `drain_timeout_s`.
    Ctrl-C or a second signal does not. `config` goes to `uvicorn.Config`.
    """

    def __init__(self, app: Any, drain_timeout_s: float = DEFAULT_DRAIN_TIMEOUT_S, **config: Any) -> None:
        check("drain_timeout_s", drain_timeout_s, AmountOrZero)
        settings: dict[str, Any] = {
            "ws": SocketProtocol,
            "ws_max_size": MAX_MESSAGE_BYTES,
            "ws_ping_interval": _PING_INTERVAL_S,
            "ws_ping_timeout": None,  # A trainer that is generating answers no pings.
            "ws_per_message_deflate": False,  # It would run on the event loop.
            "timeout_graceful_shutdown": 2,
            "timeout_keep_alive": _KEEP_ALIVE_S,
            "backlog": _BACKLOG,
            "log_config": None,
            "access_log": False,
        }
        super().__init__(uvicorn.Config(app, **settings | config))
        self._sessions = getattr(app.state, "sessions", None)
        self._agents = getattr(app.state, "agents", None)
        self._drain_timeout_s = drain_timeout_s

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to shut down, as uvicorn does on a signal."""
        if self.should_exit or sig == signal.SIGINT:
            self._drain_timeout_s = 0.0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain and close the sessions, and then stop serving."""
        if self._sessions is not None:
            self._sessions.draining = True
            began = time.monotonic()
            while self._has_work() and time.monotonic() - began < self._drain_timeout_s:
                await asyncio.sleep(_POLL_S)
            if self._agents is not None:
                self._agents.stop_cells()
            await self._sessions.close_all()
        await super().shutdown(sockets)

    def _has_work(self) -> bool:
        return any(part is not None and part.has_work for part in (self._sessions, self._agents))


def run(
    app: Any, host: str = "127.0.0.1", port: int = 8000, *, drain_timeout_s: float = DEFAULT_DRAIN_TIMEOUT_S
) -> None:
    """Serve an app from `create_app` or `create_repl_app` until a signal stops it."""
    with listen(host, port) as listener:
        Server(app, drain_timeout_s).run([listener])
