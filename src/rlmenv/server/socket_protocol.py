"""This module adapts uvicorn's WebSocket protocol to clients that send many steps."""

from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol


class SocketProtocol(WebSocketsSansIOProtocol):
    def send_receive_event_to_app(self) -> None:
        """Uvicorn stops reading after every message, at two system calls a step. Stop only once messages pile up."""
        if self.read_paused or not self.queue.empty():
            return super().send_receive_event_to_app()
        self.read_paused = True
        super().send_receive_event_to_app()
        self.read_paused = False
