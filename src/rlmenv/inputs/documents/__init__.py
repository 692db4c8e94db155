"""This package converts the bytes of one document to text. Each format's library is imported on first use."""

import re
from collections.abc import Callable

from rlmenv.inputs.documents.reading import Reading
from rlmenv.inputs.reading import is_pdf

__all__ = ["MAIL_SUFFIXES", "Reading", "html_to_text", "looks_like_html", "reader_for"]

_OFFICE_SUFFIX = re.compile(r"\.(do[ct]|xl[st]|pp[st]|pot)[xm]?")
_OTHER_OFFICE_SUFFIXES = (".msg", ".odp", ".ods", ".odt", ".xlsb")
# Without its name, an Office file is known by its first part, and by a later one in its own folder.
_OFFICE_START = re.compile(
    rb"(?s)(?=PK\x03\x04.{26}(\[Content_Types]|(_rels|docProps|customXml|word|xl|ppt)/))"
    rb".*?PK\x03\x04.{26}(word|xl|ppt)/[\w/]+\.xml"
)
MAIL_SUFFIXES = (".eml", ".mbox", ".mht", ".mhtml")
_MAIL_START = re.compile(rb"(\xef\xbb\xbf)?\s*(From |[!-9;-~]+:)")
_PAGE_START = re.compile(r"(?is)\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html)[\s>]")


def reader_for(head: bytes, suffix: str) -> Callable[[bytes, Reading], str] | None:
    """Return the reader of a document that starts with `head`, or None if it is not in a format that has one."""
    from rlmenv.inputs.documents import notebook, office, pdf

    if is_pdf(head, suffix):
        return pdf.read
    if head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):  # The second starts an old or encrypted Office file.
        is_zip = head.startswith(b"PK")
        if suffix in _OTHER_OFFICE_SUFFIXES:
            return office.refuse
        if _OFFICE_SUFFIX.fullmatch(suffix) or (suffix != ".zip" and _OFFICE_START.match(head)):
            return office.read if is_zip else office.refuse
    elif suffix == ".ipynb":
        return notebook.read
    elif suffix in MAIL_SUFFIXES and _MAIL_START.match(head):
        from rlmenv.inputs.documents import mail

        return mail.read
    return None


def looks_like_html(text: str) -> bool:
    """Return whether a text starts as a whole page does."""
    return _PAGE_START.match(text[:2048]) is not None


def html_to_text(source: str, max_bytes: int = 2**30) -> str:
    """Return the readable text of a page, or "" if it has none. Raise `UnusableInput` if that is too large."""
    from rlmenv.inputs.documents import html

    return html.convert(source, max_bytes)
