"""This module adapts uvicorn's WebSocket protocol to clients that send steps faster than they are taken."""

import asyncio
from typing import Any

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request

from rlmenv.server.websocket import CONNECTION_LOST

_PROBE_INTERVAL_S = 0.1


class SocketProtocol(WebSocketsSansIOProtocol):
    """This protocol notices a client's end even while it reads nothing from that client.

    The end of a connection waits in line behind the unread messages, on the client's machine. But that machine answers
    anything that is sent to a closed socket with a reset, which makes the next write fail. So a socket that is not
    being read is written to, and the app learns of the loss through the scope's `CONNECTION_LOST` extension.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._lost: asyncio.Future[None] = self.loop.create_future()
        self._probe_timer: asyncio.TimerHandle | None = None

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        if not self.close_sent:
            self.scope["extensions"][CONNECTION_LOST] = {"future": self._lost}

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set_result(None)

    def send_receive_event_to_app(self) -> None:
        """Uvicorn stops reading after every message, at two system calls a step. Stop only once messages pile up."""
        if self.read_paused or not self.queue.empty():
            self._probe_timer = self._probe_timer or self.loop.call_later(_PROBE_INTERVAL_S, self._probe)
            return super().send_receive_event_to_app()
        self.read_paused = True
        super().send_receive_event_to_app()
        self.read_paused = False

    def _probe(self) -> None:
        self._probe_timer = None
        if not self.read_paused or self.close_sent or self.transport.is_closing():
            return
        if not self.transport.get_write_buffer_size():  # Otherwise a write is being tried already.
            self.conn.send_pong(b"")  # Unlike a ping, it asks nothing of the client.
            self.transport.write(b"".join(self.conn.data_to_send()))
        self._probe_timer = self.loop.call_later(_PROBE_INTERVAL_S, self._probe)
