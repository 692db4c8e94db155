"""This module reads e-mail with the standard library: headers, the best body, and attachments."""

import codecs
import mimetypes
import re
from collections.abc import Iterator
from email import message_from_bytes, policy
from email.headerregistry import HeaderRegistry, UnstructuredHeader
from email.message import Message
from itertools import chain
from typing import Any

from rlmenv.inputs.decoding import decode
from rlmenv.inputs.documents import html_to_text
from rlmenv.inputs.documents.marks import one_line
from rlmenv.inputs.documents.reading import Reading, explaining_failure, join_blocks, text_or_reason

_BODIES = ("text/plain", "text/html")
_HEADERS = ("From", "Reply-To", "To", "Cc", "Bcc", "Date", "Subject")
# Some writers do not escape a line of a body that starts with "From ", so the separator must hold a time too.
_SEPARATOR = re.compile(rb"(?m)^From [^\n]{0,200}\d\d:\d\d[^\n]*\n(?=[!-9;-~]+:)")
_REGISTRY = HeaderRegistry()
for _name in _HEADERS:  # As plain text, a malformed address or date is shown as it was written.
    _REGISTRY.map_to_type(_name, UnstructuredHeader)  # type: ignore[arg-type]
_POLICY = policy.default.clone(header_factory=_REGISTRY)


def read(data: bytes, reading: Reading) -> str:
    """Return the text of a message, or of each in a mailbox after a line such as `[message 2]`."""
    data = data.removeprefix(codecs.BOM_UTF8).lstrip()
    sources = [each for each in _SEPARATOR.split(data) if each] if data.startswith(b"From ") else []
    if len(sources) < 2:
        return _parse(data, reading)
    texts = (text_or_reason(reading, _parse, source, reading) for source in sources)
    return join_blocks((f"[message {number}]\n{text}" for number, text in enumerate(texts, start=1)), reading.max_bytes)


def _parse(source: bytes, reading: Reading) -> str:
    with explaining_failure("mail message"):
        return _message(message_from_bytes(source, policy=_POLICY), reading)


def _message(message: Message, reading: Reading) -> str:
    headers = [f"{name}: {one_line(value)}" for name in _HEADERS for value in message.get_all(name, ())]
    return join_blocks(chain(["\n".join(headers)], _content(message, reading)), reading.max_bytes)


def _content(part: Any, reading: Reading) -> Iterator[str]:
    kind, name = part.get_content_type(), one_line(part.get_filename() or "")
    if kind == "message/delivery-status":  # It is blocks of headers that say why a message came back.
        yield from ("\n".join(f"{key}: {value}" for key, value in each.items()) for each in part.get_payload())
    elif part.is_multipart() and part.get_content_maintype() == "message":
        yield from (f"[attached message]\n{_message(each, reading)}" for each in part.get_payload())
    elif part.is_multipart():
        parts = part.get_payload()
        if kind == "multipart/alternative":  # The HTML keeps the tables and struck text that the plain form loses.
            bodies = [each for each in parts if each.get_content_type() in _BODIES or each.is_multipart()]
            parts = [each for each in parts if each not in bodies]  # Such as an invitation.
            bodies.sort(key=lambda each: each.get_content_type() == "text/plain")
            yield next(filter(None, (join_blocks(_content(each, reading), reading.max_bytes) for each in bodies)), "")
        for each in parts:
            yield from _content(each, reading)
    elif (kind in _BODIES and not name and not part.is_attachment()) or kind.startswith("multipart/"):
        text = decode(part.get_payload(decode=True), _charset(part) or reading.encoding, reading.notify)
        yield html_to_text(text, reading.max_bytes) if kind == "text/html" else text
    elif kind.startswith("image/") and "Content-ID" in part and not part.is_attachment():
        yield f"[image: {name or kind}]"  # The logo in each signature is not worth a notice.
    else:
        name = name or f"unnamed{mimetypes.guess_extension(kind) or ''}"
        yield f"[attachment {name}]\n{text_or_reason(reading, reading.attachment, name, part.get_payload(decode=True))}"


def _charset(part: Message) -> str | None:
    """Return the encoding that a part declares, unless it is unknown or is one that mail programs declare for any."""
    try:
        "".encode(declared := part.get_content_charset() or "ascii")
    except (LookupError, ValueError):
        return None
    name = codecs.lookup(declared).name
    return {"ascii": None, "iso8859-1": "cp1252", "gb2312": "gb18030"}.get(name, name)
