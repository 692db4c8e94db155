"""A text file that may be larger than memory, and whose rows are read again later."""

import codecs
import gzip
import io
import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, cast

from rlmenv.errors import InputError
from rlmenv.inputs.decoding import decode
from rlmenv.inputs.report import Unusable, unreadable
from rlmenv.inputs.sniffing import HEAD_BYTES, is_gzip, marked_encoding, refuse_binary, wide_encoding

_CHUNK_BYTES = 1 << 20


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn each way in which a file can fail into an `InputError`."""
    try:
        yield
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{name} is a truncated or corrupt gzip file. Copy or download it again.") from None
    except UnicodeError:
        raise InputError(f"{name} has bytes that are not valid in its encoding. Save it as UTF-8.") from None
    except Unusable as error:
        raise InputError(f"{name} {error.problem}") from None
    except OSError as error:
        raise InputError(f"{name} {unreadable(error).problem}") from None


@dataclass(frozen=True, slots=True)
class TextFile:
    path: str
    name: str
    encoding: str

    @classmethod
    def detect(cls, path: str, name: str) -> "TextFile":
        with reading(name), _open_bytes(path) as stream:
            head = stream.read(HEAD_BYTES)
            refuse_binary(head, "", None)
            encoding = marked_encoding(head) or wide_encoding(head)
            stream.seek(0)
            return cls(path, name, _narrow_encoding(stream, name) if encoding in (None, "utf-8-sig") else encoding)

    @contextmanager
    def open(self, position: int = 0) -> Iterator[IO[str]]:
        """The text from a position that `tell` gave, with every line end as "\\n"."""
        with reading(self.name), _open_bytes(self.path) as stream, io.TextIOWrapper(stream, self.encoding) as text:
            text.seek(position)
            yield text


@contextmanager
def _open_bytes(path: str) -> Iterator[IO[bytes]]:
    with open(path, "rb") as stream:
        yield cast(IO[bytes], gzip.GzipFile(fileobj=stream)) if is_gzip(stream.peek(2)) else stream


def _narrow_encoding(stream: IO[bytes], name: str) -> str:
    """UTF-8, or else Windows-1252, as Excel saves it. Damage is refused: it could lie in an expected answer."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    line, is_ascii = 1, True
    while True:
        chunk = stream.read(_CHUNK_BYTES)
        try:
            decoder.decode(chunk, final=not chunk)
        except UnicodeDecodeError as error:
            if is_ascii and _is_western(chunk):
                logging.getLogger("rlmenv").warning("%s is not UTF-8, so it was read as Windows-1252", name)
                return "cp1252"
            line += chunk.count(b"\n", 0, error.start)
            raise InputError(f"{name}, line {line}: this is not valid UTF-8. Save the file as UTF-8.") from None
        if not chunk:
            return "utf-8-sig"
        line, is_ascii = line + chunk.count(b"\n"), is_ascii and chunk.isascii()


def _is_western(data: bytes) -> bool:
    with suppress(Unusable):
        return "\ufffd" not in decode(data, None, lambda note: None)
    return False
