"""This module converts HTML to the text that a reader sees, with markdownify."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import takewhile
from typing import Any

from bs4 import BeautifulSoup, Tag
from markdownify import MarkdownConverter

from rlmenv.inputs.documents.marks import Marks, aside, marked, marks_of
from rlmenv.inputs.documents.reading import join_blocks
from rlmenv.inputs.documents.tables import Table

_DEEPEST = 100  # markdownify takes four frames of the stack for each level.
# Emphasis and links are not converted, since their markup would come between the words that a search looks for.
_CONVERTED = (
    {"blockquote", "br", "caption", "dd", "div", "dl", "dt", "h1", "h2", "h3", "h4", "h5", "h6", "hr", "img", "li"}
    | {"iframe", "ol", "p", "pre", "q", "script", "style", "table", "td", "template", "th", "tr", "ul"}
)  # fmt: skip
_BLOCKS = (
    {"address", "article", "aside", "body", "button", "center", "details", "dialog", "fieldset", "figcaption", "figure"}
    | {"footer", "form", "header", "legend", "main", "nav", "option", "section", "summary", "text", "textarea", "title"}
)  # fmt: skip
_TAG_MARKS = {"del": "struck", "s": "struck", "strike": "struck", "ins": "inserted", "sup": "raised", "sub": "lowered"}
_STYLE_MARKS = re.compile(
    r"""(?ix) (?<![\w-]) (?: (?P<hidden> display\s*:\s*none | visibility\s*:\s*hidden ) | (?P<struck> line-through )
    | vertical-align\s*:\s* (?: (?P<raised> super ) | (?P<lowered> sub ) ) )"""
)
# Word and the tools that write company filings raise a footnote's number by moving it.
_MOVED = re.compile(r"(?is)(?=.*position\s*:\s*relative).*?(?<![\w-])top\s*:\s*(-?(?:\d*\.)?\d+)\s*(pt|px|r?em)")
# A cell, row or item ends the last one in its container. lxml misses that if a tag was left open in the last one.
_ENDED_BY = {"td": ("td", "th"), "th": ("td", "th"), "tr": ("tr",), "li": ("li",)}
_TABLE_PARTS = ("td", "th", "tr", "thead", "tbody", "tfoot")


def convert(source: str, max_bytes: int) -> str:
    """Return the readable text of a page, or "" if it has none."""
    # The doctype keeps Beautiful Soup from warning that a text looks like XML or a URL.
    page = _Page("<!doctype html>" + source.encode(errors="replace").decode(), "lxml", element_classes={Tag: _Tag})
    text = _Converter(page, max_bytes).convert_soup(page)
    return join_blocks(["\n".join(line.rstrip() for line in text.split("\n"))], max_bytes)


class _Page(BeautifulSoup):
    """A `_Page` is a parsed page of bounded depth, in which the blocks that markdownify does not know are `div`s."""

    def reset(self) -> None:
        super().reset()
        self._started: list[Tag | None] = []  # lxml reports the end of each, even of one that was closed here.

    def handle_starttag(self, name: str, *args: Any, **options: Any) -> Tag | None:
        if len(self.tagStack) > _DEEPEST:  # Old pages leave a tag open on each line.
            self._close(self.tagStack[_DEEPEST // 2])
        if ended := _ENDED_BY.get(name):
            containers = ("ol", "ul", "table") if name == "li" else ("table",)
            inside = takewhile(lambda tag: tag.name not in containers, reversed(self.tagStack))
            self._close(next((tag for tag in inside if tag.name in ended), None))
        self._started.append(super().handle_starttag("div" if name in _BLOCKS else name, *args, **options))
        return self._started[-1]

    def handle_endtag(self, name: str, nsprefix: str | None = None) -> None:
        self._close(self._started.pop() if self._started else None)

    def _close(self, tag: Tag | None) -> None:
        self.endData()
        while any(each is tag for each in reversed(self.tagStack)):
            self.popTag()


class _Tag(Tag):
    def find_parent(self, name: Any = None, *args: Any, **options: Any) -> Tag | None:
        """Find a parent by name only. markdownify does so for every tag, and the general search is far slower."""
        return next((parent for parent in self.parents if parent.name == name), None)


class _Converter(MarkdownConverter):
    def __init__(self, page: _Page, max_bytes: int) -> None:
        super().__init__(convert=list(_CONVERTED), heading_style="atx", wrap=True, wrap_width=None)
        self._max_bytes = max_bytes
        self._class_marks = dict(_class_marks("".join(style.get_text() for style in page.find_all("style"))))
        self._after_space = True
        self._rows: defaultdict[int, list[list[tuple[Tag, str]]]] = defaultdict(lambda: [[]])  # By the table's id.
        self._numbers: dict[int, int] = {}  # The next number of each list, by its id.

    def escape(self, text: str, parent_tags: set[str]) -> str:
        """Escape nothing, and drop a space that follows another across a tag."""
        text = re.sub("[ \xa0]+", " ", text)
        text = text.lstrip(" ") if self._after_space else text
        self._after_space = text.endswith(" ") if text else self._after_space
        return text

    def process_tag(self, node: Tag, parent_tags: set[str]) -> str:
        if node.name in ("code", "kbd", "samp"):
            node.name = "span"  # Or markdownify would not call `escape` for their text.
        # Without "_inline", a cell keeps its lines until its table is laid out.
        text: str = super().process_tag(node, parent_tags - {"_inline"})  # type: ignore[misc]
        return text if node.name in _TABLE_PARTS else marked(text, self._marks(node))

    def _marks(self, node: Tag) -> Marks:
        marks = _style_marks(str(node.get("style", ""))) | marks_of(hidden=node.has_attr("hidden"))
        if node.name in ("span", "font"):
            marks |= _moved_marks(str(node.get("style", "")))
        for name in node.get_attribute_list("class"):
            # A block that its class hides is usually a tab or a menu, which another rule shows.
            marks |= self._class_marks.get(name, frozenset()) - marks_of(hidden=node.name != "span")
        return marks | {_TAG_MARKS[node.name]} if node.name in _TAG_MARKS else marks

    def convert_br(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        self._after_space = True
        return f"\n{text}"

    def convert_img(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        description = aside("image", str(el.get("alt", "")))
        return self.escape(f" {description} ", parent_tags) if description else ""

    def convert_template(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        return ""

    convert_iframe = convert_template

    def convert_li(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        """Number an item by counting on, where markdownify would count all the earlier items again."""
        marker = "- "
        if el.parent is not None and el.parent.name == "ol":
            number = _number(el, "value", self._numbers.get(id(el.parent), _number(el.parent, "start", 1)))
            self._numbers[id(el.parent)] = number + 1
            marker = f"{number}. "
        return marker + text.strip().replace("\n", "\n" + " " * len(marker)) + "\n" if text.strip() else ""

    def convert_td(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        marks = self._marks(el)
        for parent in el.parents:
            if parent.name == "table":
                self._rows[id(parent)][-1].append((el, marked(text, marks)))
                return ""
            if parent.name in _TABLE_PARTS:
                marks |= self._marks(parent)
        return f" {marked(text, marks)} "

    convert_th = convert_td

    def convert_tr(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        self._rows[id(el.find_parent("table"))].append([])
        return f"\n{text}\n" if text.strip() else ""

    def convert_table(self, el: Tag, text: str, parent_tags: set[str]) -> str:
        rows = self._rows.pop(id(el), [])
        cells = [cell for row in rows for cell in row]
        if el.find(["table", "pre"]) and all(cell.name == "td" for cell, _ in cells):  # It only lays out the page.
            body = join_blocks((content for _, content in cells), self._max_bytes)
        else:
            body = _lay_out(rows, self._max_bytes)
        return f"\n\n{join_blocks([text, body], self._max_bytes)}\n"


def _lay_out(rows: list[list[tuple[Tag, str]]], max_bytes: int) -> str:
    table = Table(max_bytes)
    above: dict[int, tuple[int, int]] = {}  # By its first column, the row and the column at which each span ends.
    for row, cells in enumerate(rows):
        column = 0
        for cell, text in cells:
            while column in above and above[column][0] > row:
                column = above[column][1]
            height, width = _number(cell, "rowspan", 1) or len(rows), _number(cell, "colspan", 1) or 1
            table.add(row, column, text)
            table.merge(row, column, height, width)
            above[column] = (row + height, column + width)
            column += width
    return table.text()


def _number(tag: Tag, attribute: str, default: int) -> int:
    match = re.match(r"\s*(\d{1,9})", str(tag.get(attribute, "")))
    return int(match[1]) if match else default


def _style_marks(declarations: str) -> Marks:
    return frozenset(str(match.lastgroup) for match in _STYLE_MARKS.finditer(declarations))


def _moved_marks(declarations: str) -> Marks:
    """Return the mark of text that is moved by less than a line, but by more than the nudge that lines up an icon."""
    moved = _MOVED.match(declarations)
    points = float(moved[1]) * {"pt": 1, "px": 0.75}.get(moved[2].lower(), 12) if moved else 0
    return marks_of(raised=-10 < points < -1.5, lowered=1.5 < points < 10)


def _class_marks(css: str) -> Iterator[tuple[str, Marks]]:
    """Yield the marks of each rule for one class, which is how word processors export the look of text."""
    depth = 0
    for rule in css.split("}"):
        *heads, declarations = rule.split("{")
        if depth == 0 and len(heads) == 1 and (marks := _style_marks(declarations)):
            for selector in heads[0].rpartition("*/")[2].rpartition(";")[2].split(","):
                if match := re.fullmatch(r"\w*\.([\w-]+)", selector.strip()):
                    yield match[1], marks
        depth = max(depth + len(heads) - 1, 0)
