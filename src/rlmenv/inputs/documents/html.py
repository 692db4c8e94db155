"""This module converts HTML to the text that a reader sees."""

import re

from rlmenv.inputs.documents.release_1 import html_to_text

__all__ = ["html_to_text", "looks_like_html"]

_PAGE_START = re.compile(r"(?is)\s*(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)?<(?:!doctype\s+html|html)[\s>]")


def looks_like_html(text: str) -> bool:
    """Return whether a text starts as a whole page does."""
    return _PAGE_START.match(text[:2048]) is not None
