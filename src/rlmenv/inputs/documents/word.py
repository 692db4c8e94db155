"""This module reads a Word document.

python-docx opens the file and its parts. Its own text leaves out tracked changes, notes, text boxes, content controls
and the numbers of lists, so the XML is walked here.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Any

from docx.oxml import parse_xml
from docx.package import Package

from rlmenv.inputs.documents.drawings import linked_text
from rlmenv.inputs.documents.marks import IMAGE, Marks, aside, comment, join_runs, marks_of
from rlmenv.inputs.documents.office import Element, attribute, is_on, name_of
from rlmenv.inputs.documents.reading import Reading, join_blocks, text_or_reason
from rlmenv.inputs.documents.tables import Table
from rlmenv.inputs.documents.word_lists import Lists

_CHARACTERS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_MARKED_BY = {"ins": "inserted", "moveTo": "inserted", "del": "struck", "moveFrom": "struck"}
_MARKED_BY |= {"sup": "raised", "sub": "lowered"}  # These are parts of an equation.
_BRACKETS = {"num": ("(", ")/"), "den": ("(", ")"), "d": ("(", ")"), "rad": ("√(", ")"), "rt": ("(", ")")}
_NO_MARKS: Marks = frozenset()


def blocks(file: IO[bytes], reading: Reading) -> Iterator[str]:
    """Yield the headers, then each paragraph and table, then the footers."""
    package: Any = Package.open(file)  # Unlike `Document`, this also opens templates and documents with macros.
    document = _Document(package.main_document_part, reading)
    yield from document.margins("header")
    yield from document.blocks(parse_xml(package.main_document_part.blob))
    yield from document.margins("footer")


class _Document:
    def __init__(self, part: Any, reading: Reading) -> None:
        self._part = part
        self._reading = reading
        self._styles = {attribute(style, "styleId"): style for styles in self._parts("styles") for style in styles}
        self._lists = Lists([each for numbering in self._parts("numbering") for each in numbering])
        self._notes = {
            (kind, attribute(note, "id")): note
            for kind in ("footnote", "endnote", "comment")
            for notes in self._parts(f"{kind}s")
            for note in notes
        }
        self._note_counts: Counter[str] = Counter()

    def margins(self, kind: str) -> Iterable[str]:
        """Return the distinct headers or footers, without their logos."""
        return dict.fromkeys(aside(kind, self._text(root).replace(IMAGE, "")) for root in self._parts(kind))

    def blocks(self, parent: Element, marks: Marks = _NO_MARKS) -> Iterator[str]:
        """Yield the text of each paragraph and table under an element."""
        for element, inner in _find(parent, ("p", "tbl", "altChunk"), marks):
            if name_of(element) == "p":
                yield self._paragraph(element, inner)
            elif name_of(element) == "tbl":
                yield self._table(element, inner)
            else:  # Some exporters only wrap a web page.
                chunk = self._part.rels[attribute(element, "id")].target_part
                yield text_or_reason(self._reading, self._reading.attachment, chunk.partname.filename, chunk.blob)

    def _parts(self, kind: str) -> list[Element]:
        links = [
            link for link in self._part.rels.values() if link.reltype.endswith(f"/{kind}") and not link.is_external
        ]
        return [parse_xml(link.target_part.blob) for link in links]

    def _text(self, parent: Element, marks: Marks = _NO_MARKS) -> str:
        return join_blocks(self.blocks(parent, marks), self._reading.max_bytes)

    def _with_styles(self, element: Element, reference: str) -> list[Element]:
        """Return a paragraph or run, then its style, then the styles on which that is based."""
        chain = [element]
        name = attribute(element.find(reference))
        while name and (style := self._styles.get(name)) is not None and style not in chain:
            chain.append(style)
            name = attribute(style.find("{*}basedOn"))
        return chain

    def _paragraph(self, paragraph: Element, marks: Marks) -> str:
        chain = self._with_styles(paragraph, "{*}pPr/{*}pStyle")
        text = join_runs(self._runs(paragraph, chain[1:], marks)).strip()
        if paragraph.find("{*}pPr/{*}rPr/{*}del") is not None:  # A deleted item takes no number.
            return text
        list_id, level = (_setting(chain, f"{{*}}pPr/{{*}}numPr/{{*}}{name}") for name in ("numId", "ilvl"))
        label = self._lists.next_label(list_id, int(level or 0))
        if heading := re.fullmatch(r"(?i)heading (\d)|title", _setting(chain[1:], "{*}name") or ""):
            label = f"{'#' * int(heading[1] or 1)} {label.lstrip()}"
        return text and label + text

    def _runs(self, parent: Element, styles: list[Element], marks: Marks) -> Iterator[tuple[str, Marks]]:
        for element in _children(parent):
            name = name_of(element)
            if name in ("t", "delText"):
                yield element.text or "", marks
            elif name in _CHARACTERS:
                yield _CHARACTERS[name], marks
            elif name == "sym":  # Its code means something only in its font.
                yield aside("symbol", f"{attribute(element, 'font')} {attribute(element, 'char')}"), marks
            elif name == "ffData":
                yield _old_form_field(element), marks
            elif (text := self._aside(element)) is not None:
                yield text and f" {text}", marks - {"raised"}
            else:
                opening, closing = _BRACKETS.get(name, ("", ""))
                inner = marks | (self._run_marks(element, styles) if name == "r" else _marks_from(element))
                yield opening, marks
                yield from self._runs(element, styles, inner)
                yield closing, marks

    def _run_marks(self, run: Element, styles: list[Element]) -> Marks:
        looks: dict[str, str] = {}
        for holder in reversed([*self._with_styles(run, "{*}rPr/{*}rStyle"), *styles]):
            looks |= {name_of(look): attribute(look) or "1" for look in holder.iterfind("{*}rPr/*")}
        rise = int(shift) if re.fullmatch(r"-?\d+", shift := looks.get("position", "")) else 0  # In half points.
        return marks_of(
            struck=is_on(looks.get("strike")) or is_on(looks.get("dstrike")),
            hidden=is_on(looks.get("vanish")),
            raised=looks.get("vertAlign") == "superscript" or rise > 3,
            lowered=looks.get("vertAlign") == "subscript" or rise < -3,
        )

    def _aside(self, element: Element) -> str | None:
        """Return the text of a note, a text box, a picture, an object or a chart, or None for any other element."""
        name = name_of(element)
        kind = name.removesuffix("Reference")
        if kind != name and (note := self._notes.pop((kind, attribute(element, "id")), None)) is not None:
            if kind == "comment":
                return comment(attribute(note, "author"), self._text(note))
            self._note_counts[kind] += 1
            return aside(f"{kind} {self._note_counts[kind]}", self._text(note))
        if name == "txbxContent":
            return f"[text box: {text}] " if (text := self._text(element).strip()) else ""
        if name == "docPr":
            is_picture = element.find("../{*}graphic/{*}graphicData/{*}pic") is not None
            return aside("image", element.get("descr", "")) or (IMAGE if is_picture else "")
        if name == "imagedata":  # It is the older form of a picture.
            return IMAGE
        if name == "object":
            return aside("embedded object", attribute(element.find("{*}OLEObject"), "ProgID") or "unknown")
        if name == "graphicData":
            return linked_text(element, self._part.rels, self._reading.max_bytes) or None
        return None

    def _table(self, element: Element, marks: Marks) -> str:
        table = Table(self._reading.max_bytes)
        tops: dict[int, int] = {}  # For each column, the row in which its latest cell began.
        for row, (cells, row_marks) in enumerate(_find(element, ("tr",), marks)):
            column = int(attribute(cells.find("{*}trPr/{*}gridBefore")) or 0)
            for cell, cell_marks in _find(cells, ("tc",), row_marks):
                width = max(int(attribute(cell.find("{*}tcPr/{*}gridSpan")) or 1), 1)
                merge = cell.find("{*}tcPr/{*}vMerge")
                if merge is None or attribute(merge) == "restart" or column not in tops:
                    tops[column] = row
                table.add(tops[column], column, self._text(cell, cell_marks))
                table.merge(tops[column], column, row - tops[column] + 1, width)
                column += width
        return table.text()


def _children(parent: Element) -> Iterable[Element]:
    """Return the children that hold content. Of alternatives that say the same thing, that is the first."""
    if name_of(parent) == "ruby":  # The text comes before its pronunciation.
        return [*parent.iterfind("{*}rubyBase"), *parent.iterfind("{*}rt")]
    if name_of(parent) == "AlternateContent":
        return parent[:1]  # type: ignore[no-any-return]
    return [child for child in parent if not (name := name_of(child)).endswith("Pr") or name == "docPr"]


def _find(parent: Element, names: tuple[str, ...], marks: Marks) -> Iterator[tuple[Element, Marks]]:
    """Yield the outermost elements with these names, through any content controls and tracked changes."""
    for child in _children(parent):
        if name_of(child) in names:
            yield child, marks
        else:
            yield from _find(child, names, marks | _marks_from(child))


def _marks_from(element: Element) -> Marks:
    name = name_of(element)
    if name == "sdt":
        return marks_of(placeholder=_is_set(element.find("{*}sdtPr/{*}showingPlcHdr")))
    return frozenset([_MARKED_BY[name]] if name in _MARKED_BY else [])


def _is_set(switch: Element) -> bool:
    return switch is not None and is_on(attribute(switch) or "1")


def _setting(chain: list[Element], path: str) -> str | None:
    return next((value for holder in chain if (value := attribute(holder.find(path))) is not None), None)


def _old_form_field(field: Element) -> str:
    """Return the state of a check box or a list of the kind that came before content controls."""
    if (box := field.find("{*}checkBox")) is not None:
        states = box.findall("{*}checked") or box.findall("{*}default")
        return "☒" if any(map(_is_set, states)) else "☐"
    entries = field.findall("{*}ddList/{*}listEntry")[int(_setting([field], "{*}ddList/{*}result") or 0) :]
    return attribute(entries[0]) or "" if entries else ""
