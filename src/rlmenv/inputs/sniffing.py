"""Tell from the first bytes of an input what it holds."""

import codecs
import re
import zlib

from rlmenv.inputs.report import Unusable

HEAD_BYTES = 8192

_BYTE_ORDER_MARKS = (  # UTF-32 comes first: its little-endian mark starts with that of UTF-16.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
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


def is_gzip(head: bytes) -> bool:
    return head.startswith(b"\x1f\x8b")


def is_pdf(head: bytes, suffix: str = "") -> bool:
    """Readers allow junk before the header, but a text that only mentions the header is no PDF."""
    return b"%PDF-" in head[:1024] if suffix == ".pdf" else re.match(rb"\s*%PDF-\d\.\d", head) is not None


def marked_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark gives."""
    return next((encoding for mark, encoding in _BYTE_ORDER_MARKS if head.startswith(mark)), None)


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 without a byte-order mark, which shows in the zero bytes of its ASCII characters."""
    if b"\0" not in head:
        return None
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        text = _decode_head(head, encoding)
        if len(text) < 2 or "\ufffd" in text or _CONTROLS.search(text):
            continue
        if len(text.encode("ascii", "ignore")) > 0.6 * len(text) or ("\n" in text and not _reads_as_narrow(head)):
            return encoding
    return None


def starts_as_utf8(head: bytes) -> bool:
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def is_crlf_text(head: bytes) -> bool:
    """Whether the byte pairs CR LF are line ends, as they are not in UTF-16, gzip or PDF."""
    is_narrow = b"\0" not in head and marked_encoding(head) in (None, "utf-8-sig")
    return b"\r\n" in head and is_narrow and not is_gzip(head) and b"%PDF-" not in head


def refuse_binary(head: bytes, suffix: str, encoding: str | None) -> None:
    """Raise if an input that starts with `head` cannot become text, before the rest is read."""
    if is_gzip(head):
        try:
            head = zlib.decompressobj(wbits=31).decompress(head, HEAD_BYTES)
        except zlib.error:
            return  # Reading it reports the damage.
    if is_gzip(head) or is_pdf(head, suffix):
        return
    for signature, kind, fix in _BINARY_FORMATS:
        if re.match(signature, head):
            raise Unusable(f"is binary ({kind}). {fix}.", "binary")
    if _is_binary(_decode_head(head, marked_encoding(head) or wide_encoding(head) or encoding or "utf-8")):
        raise Unusable(f"is binary, not text. {_EXPORT}.", "binary")


def _reads_as_narrow(head: bytes) -> bool:
    """Whether this is ordinary text with a stray zero byte, which before a line end looks like UTF-16."""
    text = _decode_head(head, "utf-8")
    return len(_CONTROLS.findall(text)) - text.count("\0") + text.count("\ufffd") < 0.1 * len(text)


def _is_binary(text: str) -> bool:
    # A crash leaves zero bytes in a log, and some exports pad with them. What is left must then be lines of text.
    text, gaps = re.subn("\0+", "", text) if "\0" in text else (text, 0)
    controls = len(_CONTROLS.findall(text))
    if gaps and (controls or text.count("\n") < (2 * gaps if "\ufffd" in text else 2)):
        return True
    allowed_share = 0.02 if text.count("\ufffd") > 0.1 * len(text) else 0.3
    return controls > 1 and controls > allowed_share * len(text)


def _decode_head(head: bytes, encoding: str) -> str:
    try:
        return codecs.getincrementaldecoder(encoding)("replace").decode(head)  # Holds back a cut-off character.
    except UnicodeError:  # The incremental UTF-16 and UTF-32 decoders insist on a byte-order mark.
        return head.decode(encoding, "replace")
