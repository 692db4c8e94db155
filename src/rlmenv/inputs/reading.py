"""This module reads the bytes of one input. It decompresses gzip, and refuses what is binary or too large."""

import codecs
import gzip
import io
import re
import zlib
from dataclasses import dataclass
from typing import IO

from rlmenv.inputs.decoding import find_encoding
from rlmenv.inputs.notices import NotText, UnusableInput, too_large

HEAD_BYTES = 8192
"""How much of an input's start decides its format."""

_CHUNK_BYTES = 1 << 16
_MOST_GZIP_LAYERS = 3
_EXPORT = "Export it as text, CSV, HTML or PDF"
_BINARY_FORMATS = (
    (rb"PK\x03\x04", "a zip archive or an Office document", "Unpack it, or export it as text, CSV or PDF"),
    (rb"\xd0\xcf\x11\xe0", "an Office document", _EXPORT),
    (rb"(?s).{257}ustar(\x00| +\x00)", "a tar archive", "Unpack it and pass the folder"),
    (rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "compressed, but not with gzip", "Decompress it first"),
    (rb"\x89PNG|\xff\xd8\xff", "an image", "Extract its text with an OCR tool"),
    (rb"SQLite format 3\x00|PAR1\x15", "a database or Parquet file", "Export its rows as CSV or JSON Lines"),
)
# Terminal logs hold bells, backspaces and escapes, and some tables are split by \x1c to \x1f.
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x1a]")

_Stream = IO[bytes] | gzip.GzipFile


def is_gzip(head: bytes) -> bool:
    """Return whether an input starts as gzip does."""
    return head.startswith(b"\x1f\x8b")


def is_pdf(head: bytes, suffix: str = "") -> bool:
    """Return whether an input is a PDF. Only a file named as one may have other bytes before its header."""
    return b"%PDF-" in head[:1024] if suffix == ".pdf" else re.match(rb"\s*%PDF-\d\.\d", head) is not None


def refuse_binary(head: bytes, suffix: str = "", encoding: str | None = None) -> None:
    """Raise `UnusableInput` if an input that starts with `head` cannot become text."""
    if is_gzip(head):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
        except zlib.error:
            return  # Reading it reports the damage.
    if is_gzip(head) or is_pdf(head, suffix):
        return
    for signature, kind, fix in _BINARY_FORMATS:
        if re.match(signature, head):
            raise NotText(f"is binary ({kind}). {fix}.", "binary")
    found = find_encoding(io.BytesIO(head), encoding)
    # Nearly any bytes are valid in an old encoding, so a guess of one says nothing about whether they are text.
    text = head.decode(found if found.startswith("utf") else encoding or "utf-8", "replace")
    if _is_binary(text.removesuffix("\ufffd")):  # The head may end inside a character.
        raise NotText(f"is binary, not text. {_EXPORT}.", "binary")


def _is_binary(text: str) -> bool:
    # A crash leaves zero bytes in a log, and some exports pad with them. What is left must then be lines of text.
    text, gaps = re.subn("\0+", "", text) if "\0" in text else (text, 0)
    controls = len(_CONTROLS.findall(text))
    if gaps and (controls or text.count("\n") < (2 * gaps if "\ufffd" in text else 2)):
        return True
    allowed_share = 0.02 if text.count("\ufffd") > 0.1 * len(text) else 0.3
    return controls > 1 and controls > allowed_share * len(text)


@dataclass(frozen=True)
class ByteReader:
    """A reader of one input that never holds much more than `max_bytes` of it."""

    max_bytes: int
    suffix: str  # Of the input's name, without ".gz".
    encoding: str | None  # The one that the caller gave.

    def read(self, stream: IO[bytes], file_size: int | None = None) -> tuple[bytes, int]:
        """Return the content and the size that counts toward the limit. `file_size` is that of a regular file."""
        data, size = self._read_layer(stream, file_size)
        for _ in range(_MOST_GZIP_LAYERS):  # A download or a log rotation may have applied gzip twice.
            if is_gzip(data):
                data, size = self._decompress(data)
        if is_gzip(data):
            raise UnusableInput(
                f"has more than {_MOST_GZIP_LAYERS} layers of gzip. Decompress it first.", "nested gzip"
            )
        return data, size

    def _decompress(self, data: bytes) -> tuple[bytes, int]:
        try:
            return self._read_layer(gzip.GzipFile(fileobj=io.BytesIO(data)), once="decompressed")
        except EOFError:
            raise UnusableInput("is a truncated gzip file. Copy or download it again.", "truncated gzip") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise UnusableInput(
                f"is a corrupt gzip file ({error}). Copy or download it again.", "corrupt gzip"
            ) from None

    def _read_layer(self, stream: _Stream, file_size: int | None = None, *, once: str = "") -> tuple[bytes, int]:
        start = b""
        while len(start) < HEAD_BYTES and (chunk := _read_chunk(stream, HEAD_BYTES - len(start))):
            start += chunk
        refuse_binary(start, self.suffix, self.encoding)
        if file_size and file_size > self.max_bytes:
            raise too_large(self.max_bytes)
        dropped = 0
        if self.encoding in (None, "utf-8") and _has_crlf_lines(start):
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

        Returns what was kept, and how many bytes were not. This keeps UTF-8 from Windows within twice the time of a
        plain read. Decoding mends any line ends that are left, at three times the cost.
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


def _has_crlf_lines(head: bytes) -> bool:
    """Return whether the byte pairs CR LF are line ends, as they are not in UTF-16, gzip or PDF."""
    is_wide = b"\0" in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return b"\r\n" in head and not is_wide and not is_gzip(head) and b"%PDF-" not in head


def _read_chunk(stream: _Stream, size: int) -> bytes:
    chunk: object = stream.read(size)
    if not isinstance(chunk, bytes):  # None, from a non-blocking stream, must not pass for the end of the input.
        raise UnusableInput('is not a blocking binary stream. Open it with mode "rb", or pass its path.', "not binary")
    return chunk
