"""Turn bytes into the text that their author saw, with "\\n" line ends and no byte-order mark."""

import codecs
import io
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from rlmenv.inputs.report import Unusable
from rlmenv.inputs.sniffing import HEAD_BYTES, marked_encoding, starts_as_utf8, wide_encoding

_CHUNK_BYTES = 1 << 16
_SAMPLE_BYTES = 1 << 16
_BAD_BYTES_PER_SIGN = 20  # A file with more bad bytes than this for each sign of UTF-8 is in another encoding.

_DECLARATION = re.compile(
    rb"""(?ix) (?: <meta\s[^>]*charset | \A<\?xml\s[^>]*encoding | \A(?:.*\n)?[ \t]*\#.*?coding )
    \s*[=:]\s*["']?([\w.-]+)"""
)
# What other encodings rarely spell by accident: Latin letters, punctuation, emoji, or two characters in a row.
_SIGN_OF_UTF8 = re.compile(
    r"[^\x00-\x7f\ufffd](?:(?<=[\xa0-\u017f\u2000-\u2bff\U0001f000-\U0001faff])|[^\x00-\x7f\ufffd])"
)
_CUT_OFF_CHARACTER = re.compile(rb"[\xe0-\xf4][\x80-\xbf]+\Z")  # As `head -c` leaves.
# What Western text does not hold: unassigned bytes, words of accented letters alone, or a stray ÿ.
_NOT_WESTERN = re.compile(
    rb"([\x80-\xff])(?!\1)[\x80-\xff]{3,}|[\x80-\xff]?[\x81\x8d\x8f\x90\x9d]|(?<![a-z])\xff[\x80-\xff]*"
)
# macOS writes é as e and an accent, which a search for é would miss.
_LOOSE_ACCENT = re.compile(r"[\u0300-\u033f]")
_LETTER_WITH_ACCENTS = re.compile(r"\w[\u0300-\u033f]+")
# As in browsers, the five bytes that Windows-1252 leaves unassigned keep their numbers.
_WINDOWS_1252 = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in range(256))

Note = Callable[[str], None]


def decode(data: bytes, encoding: str | None, note: Note) -> str:
    """Decode by the byte-order mark, else by `encoding`, else by the content. `note` hears of each guess."""
    head = data[:HEAD_BYTES]
    known = marked_encoding(head) or encoding or wide_encoding(head)
    if known or starts_as_utf8(head):  # A failure is dear: the exception holds a copy of the data.
        with suppress(UnicodeError):
            return _decode_as(data, known or "utf-8")
    return _decode_damaged(data, known, note) if known else _decode_unknown(data, note)


def _decode_unknown(data: bytes, note: Note) -> str:
    """Decode what is not valid UTF-8: a damaged UTF-8 file, or a file in an older encoding."""
    declared = _declared_encoding(data[:2048])
    if declared:
        return _decode_windows_1252(data) if declared == "cp1252" else _decode_damaged(data, declared, note)

    sample = _sample_from_first_bad_byte(data)
    high_bytes = len(sample) - len(sample.decode("ascii", "ignore"))
    is_western = 2 * sum(len(match[0]) for match in _NOT_WESTERN.finditer(sample)) < high_bytes
    if is_western and not _shows_utf8(data):
        note("Not UTF-8, so read as Windows-1252 (if that is wrong, give the encoding)")
        return _decode_windows_1252(data)
    return _decode_damaged(data, "utf-8", note)


def _decode_damaged(data: bytes, encoding: str, note: Note) -> str:
    """Put up with a few bad bytes. Many mean that the encoding is wrong."""
    text = _decode_as(data, encoding, "replace")
    bad_count = text.count("\ufffd")
    label = encoding.removesuffix("-sig").upper()
    if bad_count > 4 and bad_count > 0.1 * len(text):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise Unusable(
            f"is not {label} (see line {line:,}). Give its encoding, such as cp1251, shift_jis or gb18030.",
            f"not {label}; give the encoding",
        )
    if bad_count:
        note(f"Bytes that are not valid {label} became U+FFFD (if the encoding is another, give it)")
    return text


def _declared_encoding(head: bytes) -> str | None:
    """The encoding that an HTML, XML or Python file names for itself, unless it names a Unicode one."""
    match = _DECLARATION.search(head)
    if not match:
        return None
    try:
        name = codecs.lookup(match[1].decode()).name
        keeps_ascii = match[0].decode(name, "replace") == match[0].decode("ascii", "replace")
    except (LookupError, UnicodeError):
        return None
    if not keeps_ascii or name.startswith("utf") or "escape" in name:
        return None
    return "cp1252" if name in ("ascii", "iso8859-1") else name


def _sample_from_first_bad_byte(data: bytes) -> bytes:
    decoder = codecs.getincrementaldecoder("utf-8")()
    start = 0
    try:
        for start in range(0, len(data), _CHUNK_BYTES):
            decoder.decode(data[start : start + _CHUNK_BYTES])
    except UnicodeDecodeError as error:
        start += error.start
    return data[max(0, start - 4) : start + _SAMPLE_BYTES]


def _shows_utf8(data: bytes) -> bool:
    """Weigh the whole input: the only accent of a log may be far from its only bad byte."""
    enough_per_chunk = _CHUNK_BYTES // _BAD_BYTES_PER_SIGN
    signs = int(_CUT_OFF_CHARACTER.search(data[-3:]) is not None)
    bad_count = 0
    for start in range(0, len(data), _CHUNK_BYTES):
        chunk = data[start : start + _CHUNK_BYTES + 3]  # The overlap keeps a character on the border whole.
        valid = chunk.decode("utf-8", "ignore")
        bad_count += len(chunk) - len(valid.encode())
        if not valid.isascii():
            found = _SIGN_OF_UTF8.finditer(chunk.decode("utf-8", "replace"))
            signs += sum(1 for _ in islice(found, enough_per_chunk))
    return signs > 0 and signs * _BAD_BYTES_PER_SIGN >= bad_count


def _decode_windows_1252(data: bytes) -> str:
    return _tidy(codecs.charmap_decode(data, "strict", _WINDOWS_1252)[0])


def _decode_as(data: bytes, encoding: str, errors: str = "strict") -> str:
    if encoding == "utf-8-sig":  # That codec copies the whole input to drop three bytes.
        text = _tidy(str(memoryview(data)[len(codecs.BOM_UTF8) :], "utf-8", errors))
    else:
        text = _tidy(data.decode(encoding, errors))
    accent_byte = b"\xcc" if encoding.startswith("utf-8") else b"\x03"  # A quick way to rule loose accents out.
    if not text.isascii() and accent_byte in data and _LOOSE_ACCENT.search(text):
        return _LETTER_WITH_ACCENTS.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)
    return text


def _tidy(text: str) -> str:
    if "\r" in text:
        text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    return text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z.
