"""This package converts the bytes of one document to text. Each format's library is imported on first use."""

import re
from collections.abc import Callable

from rlmenv.inputs.documents import pdf
from rlmenv.inputs.documents.html import html_to_text, looks_like_html
from rlmenv.inputs.documents.reading import Reading

__all__ = ["Reading", "html_to_text", "looks_like_html", "reader_for"]


def reader_for(head: bytes, suffix: str) -> Callable[[bytes, Reading], str] | None:
    """Return the reader of a document that starts with `head`, or None if it is not in a format that has one."""
    # Only a file that is named as a PDF may have other bytes before its header.
    if b"%PDF-" in head[:1024] if suffix == ".pdf" else re.match(rb"\s*%PDF-\d\.\d", head):
        return pdf.read
    return None
