"""This module gives the text that the first release made of a page or a PDF.

That release's traces hold only a hash of the text, so they resume and replay only while it stays exactly the same.
Nothing else uses this module, and its faults must not be mended.
"""

import re
from html.parser import HTMLParser

from rlmenv.inputs.documents import pdf
from rlmenv.inputs.notices import Notify

_UNSEEN = frozenset({"script", "style", "template"})
_PARAGRAPHS = frozenset({"blockquote", "dl", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "p", "pre", "table", "title"})
_LINES = frozenset(
    {"address", "article", "aside", "body", "br", "caption", "center", "dd", "details", "div", "dt", "fieldset"}
    | {"figcaption", "figure", "footer", "form", "header", "legend", "li", "main", "nav", "ol", "option", "section"}
    | {"summary", "text", "textarea", "tr", "ul"}
)


def pdf_to_text(data: bytes, max_bytes: int, notify: Notify) -> str:
    """Return the text layer of a PDF, without the values of its form."""
    return pdf.read_pages(data, max_bytes, notify, lambda page: page.extract_text())


def html_to_text(source: str) -> str:
    """Return the readable text of a page, or "" if it has none."""
    reader = _PageReader()
    reader.feed(source)
    reader.close()
    return reader.text()


class _PageReader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self._lines: list[str] = []
        self._pieces: list[str] = []  # The line that is being built.
        self._marker = ""  # What that line starts with, if it turns out to have text.
        self._unseen_depth = 0
        self._in_pre = False
        self._cells_in_row = 0
        self._list_numbers: list[int | None] = []  # For each open list, its next number, or None for bullets.

    def text(self) -> str:
        self._end_line()
        text = "\n".join(self._lines).strip("\n")
        return f"{text}\n" if text else ""

    def close(self) -> None:
        if self.rawdata.startswith("<"):  # A tag that never ends. Older Pythons take quadratic time to give it up.
            self.handle_data(self.rawdata)
            self.rawdata = ""
        super().close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._unseen_depth += tag in _UNSEEN
        if self._unseen_depth:
            return
        self._break_at(tag)
        if tag in ("td", "th"):
            self._pieces.append(" | " if self._cells_in_row else "")
            self._cells_in_row += 1
        elif tag == "pre":
            self._in_pre = True
        elif tag in ("ol", "ul"):
            start = dict(attrs).get("start") or ""
            first = int(start) if re.fullmatch(r"\d{1,9}", start) else 1
            self._list_numbers.append(first if tag == "ol" else None)
        elif tag == "li":
            self._marker = self._next_list_marker()
        elif tag in _PARAGRAPHS and tag[1:].isdigit():
            self._marker = "#" * int(tag[1]) + " "
        elif tag == "img" and (description := dict(attrs).get("alt")):
            self._pieces.append(f" [image: {description}] ")
        elif tag == "sup":  # Or 10<sup>3</sup> would read as 103.
            self._pieces.append("^")

    def handle_endtag(self, tag: str) -> None:
        if self._unseen_depth:
            self._unseen_depth -= tag in _UNSEEN
            return
        self._break_at(tag)
        if tag == "pre":
            self._in_pre = False
        elif tag in ("ol", "ul") and self._list_numbers:
            self._list_numbers.pop()
        elif tag == "li" or tag in _PARAGRAPHS:
            self._marker = ""

    def handle_data(self, data: str) -> None:
        if not self._unseen_depth:
            self._pieces.append(data)

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        """Skip `<![...>` as browsers do. Older Pythons raise on the kinds that they do not know."""
        end = self.rawdata.find(">", i)
        return end + 1 if end >= 0 else -1

    def _break_at(self, tag: str) -> None:
        if tag in ("tr", "table"):
            self._cells_in_row = 0
        if tag not in _LINES and tag not in _PARAGRAPHS:
            return
        if self._in_pre and tag == "br":
            self._pieces.append("\n")
        elif self._cells_in_row and tag != "pre":  # A row stays on one line, whatever its cells hold.
            self._pieces.append(" ")
        else:
            self._end_line()
            if tag in _PARAGRAPHS and self._lines and self._lines[-1]:
                self._lines.append("")

    def _end_line(self) -> None:
        line = "".join(self._pieces)
        line = line.strip("\n") if self._in_pre else " ".join(line.split())
        self._pieces.clear()
        if line.strip():
            self._lines.append(self._marker + line)
            self._marker = ""

    def _next_list_marker(self) -> str:
        indent = "  " * min(len(self._list_numbers) - 1, 8)
        number = self._list_numbers[-1] if self._list_numbers else None
        if number is None:
            return f"{indent}- "
        self._list_numbers[-1] = number + 1
        return f"{indent}{number}. "
