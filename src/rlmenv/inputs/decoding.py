"""This module turns bytes into text, for inputs and task files alike.

charset-normalizer reads byte-order marks, and tells UTF-16 and UTF-32 apart. It is not asked to choose between UTF-8
and Windows-1252: it takes some valid UTF-8 for the other, and scores a column of `21.5°` as garbled in either.
"""

import codecs
import io
import math
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import IO

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from rlmenv import large_text
from rlmenv.inputs.notices import Notify, UnusableInput, show_size
from rlmenv.memory import largest_text

_SAMPLE_BYTES = 4096
_WIDE_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_CHUNK_BYTES = 1 << 16
_MOST_CHAOS = 0.35  # On the library's scale of how garbled a text looks, prose in any script is below this.
_WORDS = re.compile(r"(?s)(?=.*[ \r\n])[^\x00-\x06\x0e-\x1a]*")
_DECLARATION = re.compile(
    rb"""(?ix) (?: <meta\s[^>]*charset | \A<\?xml\s[^>]*encoding | \A(?:.*\n)?[ \t]*\#.*?coding )
    \s*[=:]\s*["']?([\w.-]+)"""
)
# Western text has no words of accented letters alone, no unassigned bytes, no stray ÿ and no half of a UTF-8 character.
_NOT_WESTERN = re.compile(
    rb"""(?x) ([\x80-\xff])(?!\1)[\x80-\xff]{3,} | [\x80-\xff]?[\x81\x8d\x8f\x90\x9d] | (?<![a-z])\xff[\x80-\xff]*
    | [\xe0-\xf4][\x80-\xbf]+\Z"""
)
_WHOLE_1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))

# macOS writes é as e and a combining accent, which a search for é would miss.
_COMBINING_ACCENT = re.compile(r"[\u0300-\u033f]")
_LETTER_WITH_ACCENTS = re.compile(r"\w[\u0300-\u033f]+")


def find_encoding(stream: IO[bytes], given: str | None = None, notify: Notify = lambda notice: None) -> str:
    """Return the codec for a stream: that of its byte-order mark, else `given`, else the one that its content shows."""
    start = stream.read(_SAMPLE_BYTES)
    marked, _ = identify_sig_or_bom(start)
    if marked in ("utf_8", "utf_16", "utf_32"):
        return codecs.lookup(marked).name
    if given:
        return given

    if b"\0" in start and (wide := _wide_encoding(_finish_character(start, stream))):
        return wide
    stream.seek(0)
    if (sample := _sample_unless_utf8(stream)) is None:
        return "utf-8"
    encoding = _declared_encoding(start) or ("cp1252" if _looks_western(sample) else "utf-8")
    if encoding != "utf-8":
        notify(f"Not UTF-8, so read as {show_encoding(encoding)}")
    return encoding


def _wide_encoding(sample: bytes) -> str | None:
    """Return UTF-16 or UTF-32, if that explains a sample's zero bytes better than padding in UTF-8 does."""
    matches = from_bytes(
        sample, cp_isolation=["utf_8", *_WIDE_ENCODINGS], threshold=math.inf, preemptive_behaviour=False
    )
    for match in matches:  # The library scores a terminal's colour codes as garbled, so plain letters come first.
        if match.encoding != "utf_8" and len(re.findall(r"[ -~\n]", text := str(match))) > max(1, 0.6 * len(text)):
            return codecs.lookup(match.encoding).name
    best = next((match for match in matches if match.encoding == "utf_8" or match.chaos < _MOST_CHAOS), None)
    # A few bytes of numbers often pass for rare characters, but seldom for words or lines.
    if best and best.encoding in _WIDE_ENCODINGS and _WORDS.fullmatch(str(best)):
        return codecs.lookup(best.encoding).name
    return None


def _sample_unless_utf8(stream: IO[bytes]) -> bytes | None:
    """Read until valid UTF-8 beyond ASCII outnumbers the bad bytes. If it never does, return the first bad chunk."""
    sample, lead = None, 0
    while chunk := _finish_character(stream.read(_CHUNK_BYTES), stream):
        if not chunk.isascii():
            valid = len(chunk.decode("utf-8", "ignore"))
            lead += (valid - len(chunk.decode("ascii", "ignore"))) - (len(chunk.decode("utf-8", "replace")) - valid)
            if lead >= 0:
                return None
            sample = sample or chunk
    return sample


def _declared_encoding(start: bytes) -> str | None:
    """Return the encoding that an HTML, XML or Python file declares, if the declaration itself is written in it."""
    with suppress(LookupError, UnicodeError):
        match = _DECLARATION.search(start[:2048])
        if match and match[1].decode(declared := match[1].decode(), "replace") == declared:
            name = codecs.lookup(declared).name
            if name in ("ascii", "iso8859-1"):  # Such pages are Windows-1252 in practice.
                return "cp1252"
            return None if name.startswith("utf") or "escape" in name else name
    return None


def _looks_western(sample: bytes) -> bool:
    high_bytes = len(sample) - len(sample.decode("ascii", "ignore"))
    return 2 * sum(len(match[0]) for match in _NOT_WESTERN.finditer(sample)) < high_bytes


def _finish_character(sample: bytes, stream: IO[bytes]) -> bytes:
    """Read on a little, so that a sample does not end inside a character."""
    most = len(sample) + _SAMPLE_BYTES
    while not sample[-2:].isascii() and len(sample) < most and (more := stream.read(4)):
        sample += more
    return sample


def show_encoding(encoding: str) -> str:
    """Return the name by which people know a codec."""
    return re.sub(r"^CP(?=125)", "Windows-", encoding.upper())


def decode(data: bytes, given: str | None = None, notify: Notify = lambda notice: None) -> str:
    """Return the text of `data`, with "\\n" line ends, no byte-order mark and each accent joined to its letter."""
    return decode_stream(io.BytesIO(data), given, notify)


def decode_stream(stream: IO[bytes], given: str | None, notify: Notify) -> str:
    """Decode all of a seekable stream as `decode` does, without holding its bytes."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)
    encoding = find_encoding(stream, given, lambda guess: notify(f"{guess} (if that is wrong, give the encoding)"))
    try:
        with suppress(UnicodeError):
            return large_text.join(partial(_pieces, stream, encoding, "strict"), size, largest_text())
        text = large_text.join(partial(_pieces, stream, encoding, "replace"), size, largest_text())
    except MemoryError:
        raise UnusableInput(
            f"would take more than {show_size(largest_text())} as text, which is half of this machine's memory "
            "(one emoji makes every character take four bytes). Pass a part of it.",
            "too large for this machine's memory",
        ) from None
    _report_bad_bytes(text, encoding, notify)
    return text


def _pieces(stream: IO[bytes], encoding: str, errors: str) -> Iterator[str]:
    """Yield the text of a stream in pieces. Each waits for the next, which may start with its last letter's accent."""
    stream.seek(0)
    chunk, held = stream.read(_CHUNK_BYTES), ""
    name, marked = codecs.lookup(encoding).name, identify_sig_or_bom(chunk)[0]
    if name in ("utf-16", "utf-32") and marked not in ("utf_16", "utf_32"):
        encoding = f"{name}-le"  # The incremental decoders insist on a mark.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    # In UTF-8, every combining accent starts with this byte. Looking for it is far quicker than searching the text.
    may_have_accents = encoding != "utf-8"
    while chunk:
        following = stream.read(_CHUNK_BYTES)
        piece = decoder.decode(chunk, final=not following)
        may_have_accents, chunk = may_have_accents or b"\xcc" in chunk, following
        if not held:
            held = piece.lstrip("\ufeff")
        elif not piece or _COMBINING_ACCENT.match(piece):
            held += piece
        else:
            yield _join_accents(held) if may_have_accents else held
            held = piece
    yield (_join_accents(held) if may_have_accents else held).removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z.


def _join_accents(text: str) -> str:
    if text.isascii() or not _COMBINING_ACCENT.search(text):
        return text
    return _LETTER_WITH_ACCENTS.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)


def decode_as_release_1(data: bytes, given: str | None = None) -> str:
    """Return what `decode` does, except that the five bytes which Windows-1252 leaves unassigned keep their numbers."""
    if not given and find_encoding(io.BytesIO(data)) == "cp1252":
        return decode(codecs.charmap_decode(data, "strict", _WHOLE_1252)[0].encode(), "utf-8")
    return decode(data, given)


def _report_bad_bytes(text: str, encoding: str, notify: Notify) -> None:
    """A few bad bytes are worth a notice. Many mean that the encoding is wrong."""
    bad_count, name = text.count("\ufffd"), show_encoding(encoding)
    if bad_count > 4 and bad_count > 0.1 * len(text):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise UnusableInput(
            f'is not {name} (see line {line:,}). Give its encoding, as in encoding="cp1251" (or shift_jis or gb18030).',
            f"not {name}; give the encoding",
        )
    notify(f"Bytes that are not valid {name} became U+FFFD (if the encoding is another, give it)")
