"""This module turns bytes into text. charset-normalizer finds the encoding, for inputs and task files alike."""

import codecs
import io
import math
import re
import unicodedata
from typing import IO

from charset_normalizer import from_bytes
from charset_normalizer.utils import any_specified_encoding, identify_sig_or_bom

from rlmenv.inputs.notices import Notify, UnusableInput

_SAMPLE_BYTES = 4096
_WIDE_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# Pages that declare these are Windows-1252 in practice, once they are not valid UTF-8.
_UNRELIABLE_DECLARATIONS = ("utf", "ascii", "latin_1")
# On the library's scale of how garbled a text looks, Western prose is below this. Cyrillic read as Western is above.
_MOST_CHAOS = 0.35

# macOS writes é as e and a combining accent, which a search for é would miss.
_COMBINING_ACCENT = re.compile(r"[\u0300-\u033f]")
_LETTER_WITH_ACCENTS = re.compile(r"\w[\u0300-\u033f]+")


def find_encoding(stream: IO[bytes], given: str | None = None, notify: Notify = lambda notice: None) -> str:
    """Return the codec for a stream: that of its byte-order mark, else `given`, else the library's choice."""
    start = stream.read(_SAMPLE_BYTES)
    marked, _ = identify_sig_or_bom(start)
    if marked in ("utf_8", "utf_16", "utf_32"):
        return codecs.lookup(marked).name
    if given:
        return given

    # The library has no preference for UTF-8. Left to choose freely, it reads some short ASCII as UTF-16, and some
    # valid or slightly damaged UTF-8 as Windows-1252. So only zero bytes admit UTF-16 and UTF-32, and without them
    # UTF-8 wins if most of what is not ASCII is valid in it.
    has_zeros = b"\0" in start
    sample = _finish_character(start, stream) if has_zeros else _first_non_ascii(start, stream)
    if not has_zeros and _is_mostly_utf8(sample):
        return "utf-8"
    candidates = ["utf_8", *_WIDE_ENCODINGS] if has_zeros else [_legacy_encoding(start)]
    matches = from_bytes(sample, cp_isolation=candidates, threshold=math.inf, preemptive_behaviour=False)
    ranked = [match.encoding for match in matches if match.encoding == "utf_8" or match.chaos < _MOST_CHAOS]
    if not ranked:
        return "utf-8"
    encoding = codecs.lookup(ranked[0]).name
    if not encoding.startswith("utf"):
        notify(f"Not UTF-8, so read as {show_encoding(encoding)}")
    return encoding


def _is_mostly_utf8(sample: bytes) -> bool:
    valid = sample.decode("utf-8", "ignore")
    bad_count = len(sample.decode("utf-8", "replace")) - len(valid)
    return len(valid) - len(sample.decode("ascii", "ignore")) >= bad_count


def _legacy_encoding(start: bytes) -> str:
    """Return the encoding that an HTML, XML or Python file declares, or else Windows-1252."""
    declared = any_specified_encoding(start, search_zone=2048)
    return declared if declared and not declared.startswith(_UNRELIABLE_DECLARATIONS) else "cp1252"


def _first_non_ascii(chunk: bytes, stream: IO[bytes]) -> bytes:
    """Return the first chunk that tells encodings apart. The only accent in a large file may be near its end."""
    while chunk and chunk.isascii():
        chunk = stream.read(_SAMPLE_BYTES)
    return _finish_character(chunk, stream)


def _finish_character(sample: bytes, stream: IO[bytes]) -> bytes:
    """Read on, since the library rules out an encoding in which the sample's last character is cut short."""
    while not sample[-2:].isascii() and len(sample) < 2 * _SAMPLE_BYTES and (more := stream.read(4)):
        sample += more
    return sample


def show_encoding(encoding: str) -> str:
    """Return the name by which people know a codec."""
    return re.sub(r"^CP(?=125)", "Windows-", encoding.upper())


def decode(data: bytes, given: str | None = None, notify: Notify = lambda notice: None) -> str:
    """Return the text of `data`, with "\\n" line ends, no byte-order mark and each accent joined to its letter."""
    encoding = find_encoding(
        io.BytesIO(data), given, lambda guess: notify(f"{guess} (if that is wrong, give the encoding)")
    )
    # A view drops the mark without a copy of the data or the text.
    body = memoryview(data)[len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0 :]
    try:
        text = _normalise_line_ends(str(body, encoding))
    except UnicodeError:
        text = _normalise_line_ends(str(body, encoding, "replace"))
        _report_bad_bytes(text, encoding, notify)
    text = text.lstrip("\ufeff").removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z.

    # In UTF-8, every combining accent starts with this byte. Looking for it is far quicker than searching the text.
    may_have_accents = not text.isascii() and (encoding != "utf-8" or b"\xcc" in data)
    if may_have_accents and _COMBINING_ACCENT.search(text):
        return _LETTER_WITH_ACCENTS.sub(lambda match: unicodedata.normalize("NFC", match[0]), text)
    return text


def _normalise_line_ends(text: str) -> str:
    return io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True) if "\r" in text else text


def _report_bad_bytes(text: str, encoding: str, notify: Notify) -> None:
    """A few bad bytes are worth a notice. Many mean that the encoding is wrong."""
    bad_count, name = text.count("\ufffd"), show_encoding(encoding)
    if bad_count > 4 and bad_count > 0.1 * len(text):
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise UnusableInput(
            f"is not {name} (see line {line:,}). Give its encoding, such as cp1251, shift_jis or gb18030.",
            f"not {name}; give the encoding",
        )
    notify(f"Bytes that are not valid {name} became U+FFFD (if the encoding is another, give it)")
