"""Get the bytes of a file or stream, decompressed, without ever holding more than the size limit."""

import gzip
import io
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

from rlmenv.inputs.report import Unusable, too_large
from rlmenv.inputs.sniffing import HEAD_BYTES, is_crlf_text, is_gzip

_CHUNK_BYTES = 1 << 16
_MOST_GZIP_LAYERS = 3

_Stream = IO[bytes] | gzip.GzipFile


@dataclass(frozen=True)
class Reader:
    """`check_head` may refuse an input by its first bytes. `may_drop_cr` lets CR LF become LF on the way."""

    max_bytes: int
    check_head: Callable[[bytes], None]
    may_drop_cr: bool

    def read(self, stream: IO[bytes], file_size: int | None = None) -> tuple[bytes, int]:
        """The content, and the bytes that it counts for. `file_size` is a regular file's, which may have grown."""
        data, size = self._read_layer(stream, file_size)
        for _ in range(_MOST_GZIP_LAYERS):  # A download or a log rotation may have applied gzip twice.
            if is_gzip(data):
                data, size = self._decompress(data)
        if is_gzip(data):
            raise Unusable(f"has more than {_MOST_GZIP_LAYERS} layers of gzip. Decompress it first.", "nested gzip")
        return data, size

    def _decompress(self, data: bytes) -> tuple[bytes, int]:
        try:
            return self._read_layer(gzip.GzipFile(fileobj=io.BytesIO(data)), once="decompressed")
        except EOFError:
            raise Unusable("is a truncated gzip file. Copy or download it again.", "truncated gzip") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise Unusable(f"is a corrupt gzip file ({error}). Copy or download it again.", "corrupt gzip") from None

    def _read_layer(self, stream: _Stream, file_size: int | None = None, *, once: str = "") -> tuple[bytes, int]:
        start = b""
        while len(start) < HEAD_BYTES and (chunk := _read_chunk(stream, HEAD_BYTES - len(start))):
            start += chunk
        self.check_head(start)
        if file_size and file_size > self.max_bytes:
            raise too_large(self.max_bytes)
        dropped = 0
        if self.may_drop_cr and is_crlf_text(start):
            start, dropped = self._read_without_cr(stream, start)
        elif file_size and file_size > HEAD_BYTES:
            stream.seek(0)
            start = stream.read(file_size)
        buffer = io.BytesIO(start)  # Unlike joining chunks, this grows in place and gives its bytes without a copy.
        size = buffer.seek(0, io.SEEK_END) + dropped
        del start  # Or the buffer's first write would have to copy it.
        while size <= self.max_bytes and (chunk := _read_chunk(stream, _CHUNK_BYTES)):
            size += buffer.write(chunk)
        if size > self.max_bytes:
            raise too_large(self.max_bytes, once=once)
        return buffer.getvalue(), size

    def _read_without_cr(self, stream: _Stream, chunk: bytes) -> tuple[bytes, int]:
        """Read on from `chunk` while lines end in CR LF, dropping each CR while it is in the processor's cache.

        Returns what was kept, and how many bytes were not. Only a shortcut: decoding mends any line ends that are
        left, at three times the cost.
        """
        buffer = io.BytesIO()
        size = 0
        while chunk:
            if chunk.endswith(b"\r"):
                chunk += _read_chunk(stream, 1)
            size += len(chunk)
            short = chunk.replace(b"\r", b"")
            is_pure = short.replace(b"\n", b"\r\n") == chunk  # Two one-byte searches are faster than one for two.
            buffer.write(short if is_pure else chunk)
            chunk = _read_chunk(stream, _CHUNK_BYTES) if is_pure and size <= self.max_bytes else b""
        return buffer.getvalue(), size - buffer.tell()


def _read_chunk(stream: _Stream, size: int) -> bytes:
    chunk: object = stream.read(size)
    if not isinstance(chunk, bytes):  # None, from a non-blocking stream, must not pass for the end of the input.
        raise Unusable('is not a blocking binary stream. Open it with mode "rb", or pass its path.', "not binary")
    return chunk
