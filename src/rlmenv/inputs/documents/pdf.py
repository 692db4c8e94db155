"""This module extracts the text layer of a PDF with pypdf."""

import io
import logging
import unicodedata
from collections.abc import Callable
from typing import Any

from rlmenv.errors import describe
from rlmenv.inputs.documents.reading import Reading
from rlmenv.inputs.notices import Notify, NotText, UnusableInput, show_name, too_large

_INSTALL = '`pip install ".[pdf]"` in the rlmenv folder'
# Typeset PDFs hold "fi" as one character, which a search for the word would miss.
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_QUIET = logging.NullHandler()


def read(data: bytes, reading: Reading) -> str:
    """Return the text of a PDF."""
    return read_pages(data, reading.max_bytes, reading.notify, lambda page: page.extract_text())


def read_pages(data: bytes, max_bytes: int, notify: Notify, text_of: Callable[[Any], str]) -> str:
    """Return the text of every page. Where there are several, each starts with a line such as `[page 2]`."""
    pages = _extract_pages(data, max_bytes, text_of)
    if not any(pages):
        raise NotText(
            "is a PDF with no text: its pages are scanned images or blank. Add text with an OCR tool such as ocrmypdf.",
            "scanned or blank PDF; it needs OCR",
        )
    if not all(pages):
        notify("Some PDF pages have no text (if they are scanned, they need OCR)")
    if len(pages) == 1:
        return f"{pages[0]}\n"
    return "\n".join(f"[page {number}]\n{page}\n" for number, page in enumerate(pages, start=1))


def _extract_pages(data: bytes, max_bytes: int, text_of: Callable[[Any], str]) -> list[str]:
    try:
        import pypdf
    except ImportError:
        raise UnusableInput(
            f"is a PDF, and reading one needs pypdf. Run {_INSTALL}.", f"PDF needs pypdf: run {_INSTALL}"
        ) from None

    logging.getLogger("pypdf").addHandler(_QUIET)  # Or each flaw that it works around is a line on stderr.
    pages = []
    size = 0
    try:
        for page in pypdf.PdfReader(io.BytesIO(data)).pages:  # This tries the empty password, as viewers do.
            text = "\n".join(text_of(page).translate(_LIGATURES).splitlines()).strip()
            pages.append(text.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))  # No lone surrogates.
            size += len(pages[-1].encode())
            if size > max_bytes:
                break
    except pypdf.errors.FileNotDecryptedError:
        raise UnusableInput(
            "is an encrypted PDF. Save a copy without the password, for example with qpdf --decrypt.",
            "encrypted PDF; remove its password",
        ) from None
    except pypdf.errors.DependencyError as error:
        raise UnusableInput(
            f"is an encrypted or specially packed PDF ({error}). For what it needs, run {_INSTALL}.",
            f"PDF needs another package: run {_INSTALL}",
        ) from None
    except Exception as error:  # On a damaged file, pypdf raises all kinds.
        cause = show_name(describe(error))
        raise UnusableInput(f"is a damaged PDF ({cause}). Download or export it again.", "damaged PDF") from error
    if size > max_bytes:
        raise too_large(max_bytes, once="extracted")
    return pages
