"""Get the bytes of a file or stream, decompressed, without ever holding more than the size limit."""

import gzip
import io
import zlib
from collections.abc import Callable
from typing import IO

from rlmenv.inputs.report import Unusable, too_large
from rlmenv.inputs.sniffing import HEAD_BYTES, is_crlf_text, is_gzip

_CHUNK_BYTES = 1 << 16
_MOST_GZIP_LAYERS = 3

HeadCheck = Callable[[bytes], None]


def read_file(path: str, size: int, max_bytes: int, check_head: HeadCheck, *, may_drop_cr: bool) -> bytes:
    """Read a regular file whose size was `size` a moment ago: a log may have grown since."""
    with open(path, "rb") as file:
        head = file.read(HEAD_BYTES)
        check_head(head)
        if size > max_bytes:
            raise too_large(max_bytes)
        if size > HEAD_BYTES:
            file.seek(0)
            head = _read_without_cr(file, size) if may_drop_cr and is_crlf_text(head) else file.read(size)
        return _read_rest(file, head, max_bytes)


def read_stream(stream: IO[bytes] | gzip.GzipFile, max_bytes: int, check_head: HeadCheck, *, once: str = "") -> bytes:
    head = b""
    while len(head) < HEAD_BYTES and (chunk := _read_chunk(stream, HEAD_BYTES - len(head))):
        head += chunk
    check_head(head)
    return _read_rest(stream, head, max_bytes, once)


def decompress(data: bytes, max_bytes: int, check_head: HeadCheck) -> bytes:
    """Undo gzip, also where a download or a log rotation has applied it twice."""
    for _ in range(_MOST_GZIP_LAYERS):
        try:
            data = read_stream(gzip.GzipFile(fileobj=io.BytesIO(data)), max_bytes, check_head, once="decompressed")
        except EOFError:
            raise Unusable("is a truncated gzip file. Copy or download it again.", "truncated gzip") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise Unusable(f"is a corrupt gzip file ({error}). Copy or download it again.", "corrupt gzip") from None
        if not is_gzip(data):
            return data
    raise Unusable(f"has more than {_MOST_GZIP_LAYERS} layers of gzip. Decompress it first.", "nested gzip")


def _read_without_cr(file: IO[bytes], size: int) -> bytes:
    """Read on for as long as lines end in CR LF, dropping each CR while its chunk is in the processor's cache.

    Only a shortcut: decoding mends any line ends that are left, at three times the cost.
    """
    buffer = io.BytesIO()
    while file.tell() < size and (chunk := file.read(_CHUNK_BYTES)):
        if chunk.endswith(b"\r"):
            chunk += file.read(1)
        short = chunk.replace(b"\r", b"")
        if short.replace(b"\n", b"\r\n") != chunk:  # Two one-byte searches are faster than one for two bytes.
            buffer.write(chunk)
            break
        buffer.write(short)
    return buffer.getvalue()


def _read_rest(stream: IO[bytes] | gzip.GzipFile, start: bytes, max_bytes: int, once: str = "") -> bytes:
    buffer = io.BytesIO(start)  # Unlike joining chunks, this grows in place and hands over its bytes without a copy.
    size = buffer.seek(0, io.SEEK_END)
    while size <= max_bytes and (chunk := _read_chunk(stream, _CHUNK_BYTES)):
        size += buffer.write(chunk)
    if size > max_bytes:
        raise too_large(max_bytes, once=once)
    return buffer.getvalue()


def _read_chunk(stream: IO[bytes] | gzip.GzipFile, size: int) -> bytes:
    chunk: object = stream.read(size)
    if not isinstance(chunk, bytes):  # None, from a non-blocking stream, must not pass for the end of the input.
        raise Unusable('is not a blocking binary stream. Open it with mode "rb", or pass its path.', "not binary")
    return chunk
