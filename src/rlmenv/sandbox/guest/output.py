"""This module captures a worker's stdout and stderr.

Each is a file that Python, C code and subprocesses all append to, so their output stays in order and outlives a
worker that dies. The middle of long output is dropped as it comes, and counted in memory shared with the checkpoint.
"""

from __future__ import annotations

import _thread
import fcntl
import io
import mmap
import os

from rlmenv.sandbox.guest.channel import DeferredInterrupt

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_BATCH_CHARS = 2**16
_COMPACT_BYTES = 2**20
_MAX_COUNTED_BYTES = 2**24  # Of a longer middle, bytes are counted as characters.
_BYTES_PER_CHAR = 4


def shorten(text: str, limit: int, dropped: int = 0) -> str:
    """Cut `text` to `limit` characters of its head and tail, around a count of what is left out."""
    omitted = len(text) + dropped - limit
    if omitted <= 0:
        return text
    head = (limit + 1) // 2
    return f"{text[:head]}\n[... {omitted:,} characters omitted ...]\n{text[max(head, len(text) - limit + head) :]}"


class Capture:
    """The file `fd`, which collects all that is written to descriptor `target` and keeps its head and tail."""

    def __init__(self, fd: int, target: int, limit: int) -> None:
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        self.fd, self.target, self._limit = fd, target, limit
        self._edge_bytes = (limit + 1) * _BYTES_PER_CHAR
        self._dropped = memoryview(mmap.mmap(-1, 8)).cast("q")
        self.reset_after_fork()
        os.dup2(fd, target)

    def reset_after_fork(self) -> None:
        """Drop the parent's unwritten batch, and its lock, which a lost thread may hold."""
        self._lock = _thread.RLock()
        self._batch: list[str] = []
        self._batch_chars = self._seen_chars = self._unchecked_bytes = 0

    def write(self, text: str) -> None:
        """Write straight to the file, or in batches once a cell has printed a great deal."""
        with self._lock:
            if (size := len(text)) > 2 * self._limit:
                self._dropped[0] += size - 2 * self._limit
                text = text[: self._limit] + text[-self._limit :]
            self._batch.append(text)
            self._seen_chars += size
            self._batch_chars += size
            if self._seen_chars < _BATCH_CHARS or self._batch_chars > _BATCH_CHARS:
                self.flush()

    def flush(self) -> None:
        if self._batch:
            with DeferredInterrupt(), self._lock:
                batch, self._batch, self._batch_chars = self._batch, [], 0
                self.write_bytes("".join(batch).encode("utf-8", "backslashreplace"))

    def write_bytes(self, data: bytes) -> None:
        with DeferredInterrupt(), self._lock:
            try:
                self._append(data)
            except OSError:  # A subprocess has filled the file up to its size limit.
                self._compact()
                self._append(data)
            self._unchecked_bytes += len(data)
            if self._unchecked_bytes > _COMPACT_BYTES // 4 + 2 * self._edge_bytes:
                self._unchecked_bytes = 0
                self._compact()

    def take(self) -> str:
        """Return what was written since the last call, and empty the file."""
        with self._lock:
            self.flush()
            os.dup2(self.fd, self.target)  # The cell may have closed or redirected it.
            text, dropped = "", 0
            if size := os.lseek(self.fd, 0, os.SEEK_END):
                text, dropped = self._read_edges(size)
                os.ftruncate(self.fd, 0)
            self._dropped[0] = self._seen_chars = self._unchecked_bytes = 0
            return shorten(text, self._limit, dropped)

    def _compact(self) -> None:
        text, self._dropped[0] = self._read_edges(os.lseek(self.fd, 0, os.SEEK_END))
        os.ftruncate(self.fd, 0)
        self._append(text.encode())

    def _append(self, data: bytes) -> None:
        while data:
            data = data[os.write(self.fd, data) :]

    def _read_edges(self, size: int) -> tuple[str, int]:
        """Return up to `limit` characters from each end of the file, and how many were dropped between them."""
        unread = size - 2 * self._edge_bytes
        if unread <= _MAX_COUNTED_BYTES:
            data, unread = os.pread(self.fd, size, 0), 0
        else:
            data = os.pread(self.fd, self._edge_bytes, 0) + os.pread(self.fd, self._edge_bytes, size - self._edge_bytes)
        text = data.decode("utf-8", "replace")
        if (middle := len(text) - 2 * self._limit) <= 0:
            return text, self._dropped[0] + unread
        return text[: self._limit] + text[-self._limit :], self._dropped[0] + unread + middle


class Stream(io.TextIOBase):
    """The object that a cell sees as `sys.stdout` or `sys.stderr`. The cell cannot close it."""

    encoding = "utf-8"
    errors = "backslashreplace"
    line_buffering = False

    def __init__(self, name: str, capture: Capture) -> None:
        self.name = name
        self.capture = capture
        self.listener: Callable[[str], None] | None = None
        self.buffer = _Bytes(self)

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self.listener is not None:
            self.listener(text)
        self.capture.write(text)
        return len(text)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.capture.target

    def flush(self) -> None:
        self.capture.flush()

    def reconfigure(self, **_: object) -> None:
        """Do nothing: the output is always UTF-8, and never held back."""

    def close(self) -> None:
        self.flush()


class _Bytes(io.BufferedIOBase):
    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def write(self, data: bytes) -> int:  # type: ignore[override]
        data = memoryview(data).tobytes()
        self._stream.flush()
        self._stream.capture.write_bytes(data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._stream.fileno()

    def close(self) -> None:
        """Do nothing: wrappers close what they wrap, but later cells must still print."""
