"""The wire format between host and worker: a 4-byte length, then one JSON object."""

from __future__ import annotations

import json
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

MAX_FRAME_BYTES = 256 * 2**20
WAKE_UP = struct.Struct("qq")
"""What wakes a checkpoint: the oldest epoch that will do, and the epoch that begins."""
_HEADER_BYTES = 4

# Bound now, so that a cell that patches `json` does not change the wire.
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


class FrameError(ValueError):
    """A message is too large, or its bytes are not a frame."""


def pack(message: Message) -> bytes:
    body = _encode(message).encode("utf-8", "surrogatepass")
    _check_size(len(body))
    return len(body).to_bytes(_HEADER_BYTES, "big") + body


class FrameReader:
    """Turns untrusted bytes into messages. It raises nothing but `FrameError`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.last_size = 0

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> Message | None:
        """The next whole message, if it has arrived."""
        if len(self._buffer) < _HEADER_BYTES:
            return None
        size = int.from_bytes(self._buffer[:_HEADER_BYTES], "big")
        _check_size(size)
        end = _HEADER_BYTES + size
        if len(self._buffer) < end:
            return None
        body = self._buffer[_HEADER_BYTES:end]
        del self._buffer[:end]
        self.last_size = size
        try:
            message = _decode(body.decode("utf-8", "surrogatepass"))
        except (ValueError, RecursionError):
            raise FrameError("The message is not valid JSON.") from None
        if not isinstance(message, dict) or not isinstance(message.get("op"), str):
            raise FrameError("The message names no operation.")
        return message


def _check_size(size: int) -> None:
    if size > MAX_FRAME_BYTES:
        raise FrameError(
            f"A message of {size >> 20:,} MB is past the sandbox's limit of {MAX_FRAME_BYTES >> 20} MB. "
            "Send it in smaller parts."
        )
