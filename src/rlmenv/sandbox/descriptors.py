"""Passing open files over a Unix socket. It uses `_socket`, since `socket` would weigh on every worker."""

from __future__ import annotations

import _socket
import os
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_INT_BYTES = struct.calcsize("i")
_SPACE = _socket.CMSG_SPACE(8 * _INT_BYTES)


def send(sock: _socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    """Send a short message along with copies of `fds`."""
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))] if fds else []
    sock.sendmsg([data], rights)


def receive(sock: _socket.socket, size: int) -> tuple[bytes, list[int]]:
    data, rights, _, _ = sock.recvmsg(size, _SPACE)
    fds = [fd for _, _, packed in rights for fd in struct.unpack(f"{len(packed) // _INT_BYTES}i", packed)]
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, fds


def close_all(fds: Sequence[int]) -> None:
    for fd in fds:
        os.close(fd)
