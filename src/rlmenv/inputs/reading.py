"""This module reads the bytes of one input. It decompresses gzip, and refuses what is binary or too large."""

import gzip
import io
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, cast

from rlmenv.inputs.decoding import find_encoding
from rlmenv.inputs.notices import NotText, UnusableInput, too_large

HEAD_BYTES = 8192
"""How much of an input's start decides its format."""

TAR = re.compile(rb"(?s:.{257})ustar(\x00| +\x00)")

_CHUNK_BYTES = 1 << 16
_MOST_GZIP_LAYERS = 3
_EXPORT = "Export it as text, CSV, HTML or PDF"
_ROWS = "Export its rows as CSV or JSON Lines"
_OCR = "Extract its text with an OCR tool"
# No text starts like these.
_BINARY_FORMATS = (
    (rb"PK\x03\x04", "a zip-based file", "Unpack it, or export it as text, CSV or PDF"),
    (rb"\xd0\xcf\x11\xe0", "an old or encrypted Office document", _EXPORT),
    (TAR.pattern, "a tar archive", "Unpack it and pass the folder"),
    (rb"BZh\d1AY&SY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf", "a compressed file", "Decompress it, or use gzip"),
    (rb"\x89PNG|\xff\xd8\xff", "an image", _OCR),
    (rb"SQLite format 3\x00", "an SQLite database", _ROWS),
    (rb"PAR1\x15", "a Parquet file", _ROWS),
)
_BINARY_START = re.compile(b"|".join(signature for signature, _, _ in _BINARY_FORMATS))
# These only name a file that has been found to be binary, since a text could start like some of them.
_OTHER_FORMATS = (
    (rb"(?s)GIF8[79]a|RIFF.{4}WEBP|II\*\x00|MM\x00\*|BM.{4}\x00{4}|.{4}ftyp(?:hei[cx]|avif)", "an image", _OCR),
    (rb"(?s)ID3|OggS|fLaC|RIFF.{4}(?:WAVE|AVI )|.{4}ftyp|\x1a\x45\xdf\xa3", "an audio or video file", "Transcribe it"),
    (rb"\x93NUMPY", "a NumPy array", _ROWS),
    (rb"\x89HDF", "an HDF5 file", _ROWS),
    (rb"ARROW1", "an Arrow file", _ROWS),
    (rb"PAR1", "a Parquet file", _ROWS),
)
# Terminal logs hold bells, backspaces and escapes, and some tables are split by \x1c to \x1f.
_CONTROLS = re.compile(r"[\x00-\x06\x0e-\x1a]")

_Stream = IO[bytes] | gzip.GzipFile


class Binary(NotText):
    """An input's bytes are not text. The summary names its format, if that is known."""


def read_head(stream: _Stream) -> bytes:
    """Read the start of an input, however little each read gives."""
    head = b""
    while len(head) < HEAD_BYTES and (chunk := _read_chunk(stream, HEAD_BYTES - len(head))):
        head += chunk
    return head


def copy_stream(head: bytes, stream: _Stream, file: IO[bytes], max_bytes: int, *, once: str = "") -> int:
    """Write `head` and the rest of its stream to a file, and return their size."""
    size = file.write(head)
    while size <= max_bytes and (chunk := _read_chunk(stream, _CHUNK_BYTES)):
        size += file.write(chunk)
    if size > max_bytes:
        raise too_large(max_bytes, once=once)
    return size


def gunzipped_head(head: bytes) -> bytes:
    """Return the start of what is under one layer of gzip. Without sound gzip, that is `head` itself."""
    with suppress(zlib.error):
        return zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES) if is_gzip(head) else head
    return head  # Reading it reports the damage.


def is_gzip(head: bytes) -> bool:
    """Return whether an input starts as gzip does."""
    return head.startswith(b"\x1f\x8b")


def is_pdf(head: bytes, suffix: str = "") -> bool:
    """Return whether an input is a PDF. Only a file named as one may have other bytes before its header."""
    return b"%PDF-" in head[:1024] if suffix == ".pdf" else re.match(rb"\s*%PDF-\d\.\d", head) is not None


def refuse_binary(head: bytes, suffix: str = "", encoding: str | None = None) -> None:
    """Raise `Binary` if an input that starts with `head` is neither text nor a PDF."""
    head = gunzipped_head(head)
    if is_gzip(head) or is_pdf(head, suffix):
        return
    if _BINARY_START.match(head):
        _refuse_formats(head, _BINARY_FORMATS)
    found = find_encoding(io.BytesIO(head), encoding)
    # Nearly any bytes are valid in an old encoding, so a guess of one says nothing about whether they are text.
    text = head.decode(found if found.startswith("utf") else encoding or "utf-8", "replace")
    if _is_binary(text.removesuffix("\ufffd")):  # The head may end inside a character.
        _refuse_formats(head, _OTHER_FORMATS)
        raise Binary(f"is binary, not text. {_EXPORT}.", "binary")


def _refuse_formats(head: bytes, formats: Sequence[tuple[bytes, str, str]]) -> None:
    for signature, kind, fix in formats:
        if re.match(signature, head):
            raise Binary(f"is binary ({kind}). {fix}.", kind.partition(" ")[2])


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
    check_head: Callable[[bytes], None]  # Raises if the rest is not worth reading.

    def read(self, stream: IO[bytes], head: bytes, file_size: int | None = None) -> tuple[IO[bytes], int]:
        """Go on from `head`, and give the content as a seekable stream, with its size. A file has a `file_size`."""
        content, size = self._read_layer(stream, head, file_size)
        for _ in range(_MOST_GZIP_LAYERS):  # A download or a log rotation may have applied gzip twice.
            if not is_gzip(peek_head(content)):
                return content, size
            content, size = self._decompress(content)
        if is_gzip(peek_head(content)):
            raise UnusableInput(
                f"has more than {_MOST_GZIP_LAYERS} layers of gzip. Decompress it first.", "nested gzip"
            )
        return content, size

    def _decompress(self, content: IO[bytes]) -> tuple[IO[bytes], int]:
        try:
            stream = gzip.GzipFile(fileobj=content, mode="rb")
            return self._read_layer(stream, read_head(stream), once="decompressed")
        except EOFError:
            raise UnusableInput("is a truncated gzip file. Copy or download it again.", "truncated gzip") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise UnusableInput(
                f"is a corrupt gzip file ({error}). Copy or download it again.", "corrupt gzip"
            ) from None

    def _read_layer(
        self, stream: _Stream, head: bytes, file_size: int | None = None, *, once: str = ""
    ) -> tuple[IO[bytes], int]:
        self.check_head(head)
        if file_size and file_size > self.max_bytes:
            raise too_large(self.max_bytes)
        if file_size and file_size > HEAD_BYTES:  # The kernel's own files give a smaller size than they have.
            return cast(IO[bytes], stream), file_size
        buffer = io.BytesIO()
        return buffer, copy_stream(head, stream, buffer, self.max_bytes, once=once)


def peek_head(content: IO[bytes]) -> bytes:
    """Give the start of a seekable stream, and leave the stream at its start."""
    content.seek(0)
    head = read_head(content)
    content.seek(0)
    return head


def _read_chunk(stream: _Stream, size: int) -> bytes:
    chunk: object = stream.read(size)
    if not isinstance(chunk, bytes):  # None, from a non-blocking stream, must not pass for the end of the input.
        raise UnusableInput('is not a blocking binary stream. Open it with mode "rb", or pass its path.', "not binary")
    return chunk
