"""This module defines the bytes that pass between the host and the sandbox's processes. Both sides import it.

A worker and the host exchange frames: a 4-byte length, then one JSON object whose `op` is one of these.

| The host sends | The worker answers |
|---|---|
| `confine`, then `start` | `ready` |
| `run` | Any number of `call`s, each of which gets a `reply`; then `done`, `out_of_memory` or `stuck` |
| `fork` | `ready`, from the new worker on its own socket |

After `ready` and after `done`, the worker makes a checkpoint and sends `idle`. A checkpoint that gets a `WAKE_UP`
becomes the worker and sends `ready`. The zygote and the holders get requests, and never answer.
"""

from __future__ import annotations

import _socket
import json
import marshal
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    Message = dict[str, Any]

Request = tuple[str | int | None, ...]

MAX_FRAME_BYTES = 256 * 2**20
MAX_VARIABLES = 10_000
"""A message describes this many variables at most. Each description goes into observations and traces."""
REQUEST_BYTES = 512
"""Requests have one size, so that each read gives one request and the open files that came with it."""
WAKE_UP = struct.Struct("qq")
"""The message that wakes a checkpoint holds the oldest epoch that will do, and the epoch that begins."""

_HEADER_BYTES = 4
_FD_BYTES = struct.calcsize("i")
_ANCILLARY_BYTES = _socket.CMSG_SPACE(8 * _FD_BYTES)

# These are bound at import, so that a cell that patches `json` does not change the protocol.
_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
_decode = json.JSONDecoder().decode


class FrameError(ValueError):
    """A message is too large, or its bytes are not a frame."""


def pack(message: Message) -> bytes:
    """Encode a message as a frame."""
    body = _encode(message).encode("utf-8", "surrogatepass")
    _check_size(len(body))
    return len(body).to_bytes(_HEADER_BYTES, "big") + body


class FrameReader:
    """A parser that turns untrusted bytes into messages. It raises nothing but `FrameError`."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.last_size = 0

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def take(self) -> Message | None:
        """Return the next message, or `None` until all of it has arrived."""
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


def pack_request(request: Request) -> bytes:
    """Encode a request to the zygote or a holder. Only the host sends these, so `marshal` is safe."""
    data = marshal.dumps(request)
    if len(data) > REQUEST_BYTES:
        raise OSError("the path of the temporary folder is too long")
    return data.ljust(REQUEST_BYTES, b"\0")


def join_parts(data: memoryview) -> object:
    """Rebuild a context from the bytes of `rlmenv.context.value_pieces`, which is too heavy to import here."""
    parts, start = [], 0
    while start < len(data):
        end = start + 8 + int.from_bytes(data[start : start + 8], "big")
        parts.append(marshal.loads(data[start + 8 : end]))
        start = end
    value = parts[0]
    for part in parts[1:]:
        (value.update if isinstance(value, dict) else value.extend)(part)
    return value


def send_fds(sock: _socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    """Send a short message with copies of `fds`. `socket.send_fds` does this too, but `socket` is a heavy import."""
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    sock.sendmsg([data], rights)


def receive_fds(sock: _socket.socket, size: int) -> tuple[bytes, list[int]]:
    """Receive up to `size` bytes, and the descriptors that came with them."""
    data, rights, _, _ = sock.recvmsg(size, _ANCILLARY_BYTES)
    fds = [fd for _, _, packed in rights for fd in struct.unpack(f"{len(packed) // _FD_BYTES}i", packed)]
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, fds


def close_fds(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
