"""This module extracts the text of a PDF's pages with pypdf."""

import io
import logging
import unicodedata
from collections.abc import Callable
from itertools import groupby
from typing import Any

from rlmenv.errors import install_command
from rlmenv.inputs.documents.reading import Reading, explaining_failure
from rlmenv.inputs.notices import Notify, NotText, UnusableInput, too_large

# Typeset PDFs hold "fi" as one character, which a search for the word would miss.
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_QUIET = logging.NullHandler()
_RANGES_SHOWN = 10


def read(data: bytes, reading: Reading) -> str:
    """Return the text of a PDF, with its marks and the values of its form."""
    with explaining_failure("PDF", "pdf"):
        from rlmenv.inputs.documents.pdf_page import page_text
    return read_pages(data, reading.max_bytes, reading.notify, page_text)


def read_pages(data: bytes, max_bytes: int, notify: Notify, text_of: Callable[[Any], str]) -> str:
    """Return the text of every page. Where there are several, each starts with a line such as `[page 2]`.

    `release_1` depends on the exact form of this text.
    """
    with explaining_failure("PDF", "pdf"):
        pages = _extract_pages(data, max_bytes, text_of)
    if not any(pages):
        raise NotText(
            "is a PDF with no text: its pages are scanned images or blank. Add text with an OCR tool such as ocrmypdf.",
            "scanned or blank PDF; read it as images or with OCR",
        )
    if not all(pages):
        notify(f"PDF has no text on {_show_blank(pages)} (if scanned, read it as images or with OCR)")
    if len(pages) == 1:
        return f"{pages[0]}\n"
    return "\n".join(f"[page {number}]\n{page}\n" for number, page in enumerate(pages, start=1))


def _extract_pages(data: bytes, max_bytes: int, text_of: Callable[[Any], str]) -> list[str]:
    import pypdf

    logging.getLogger("pypdf").addHandler(_QUIET)  # Or each flaw that it works around is a line on stderr.
    pages = []
    size = 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:  # This tries the empty password, as viewers do.
            text = "\n".join(text_of(page).translate(_LIGATURES).splitlines()).strip()
            pages.append(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))  # No lone surrogates.
            size += len(pages[-1].encode())
            if size > max_bytes:
                raise too_large(max_bytes, once="extracted")
    except pypdf.errors.FileNotDecryptedError:
        raise UnusableInput(
            "is an encrypted PDF. Save a copy without the password, for example with qpdf --decrypt.",
            "encrypted PDF; remove its password",
        ) from None
    except pypdf.errors.DependencyError as error:
        raise UnusableInput(
            f"is an encrypted or specially packed PDF ({error}). For what it needs, run {install_command('pdf')}.",
            f"PDF needs another package: run {install_command('pdf')}",
        ) from None
    return pages


def _show_blank(pages: list[str]) -> str:
    """Name the pages that have no text, as in "pages 2-4, 9"."""
    ranges = []
    for has_text, group in groupby(range(1, len(pages) + 1), key=lambda number: bool(pages[number - 1])):
        first, *rest = group
        if not has_text:
            ranges.append(f"{first}-{rest[-1]}" if rest else str(first))
    shown = ", ".join(ranges[:_RANGES_SHOWN]) + (" and others" if len(ranges) > _RANGES_SHOWN else "")
    return f"page {shown}" if shown.isdigit() else f"pages {shown}"
