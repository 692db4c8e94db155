"""This module reads a PowerPoint file with python-pptx."""

from collections.abc import Iterator
from typing import IO, Any

from pptx.oxml import parse_xml
from pptx.package import Package

from rlmenv.inputs.documents.drawings import drawn_lines, linked_text
from rlmenv.inputs.documents.marks import IMAGE, aside, comment, marked, marks_of, one_line
from rlmenv.inputs.documents.office import Element, attribute, is_on, name_of
from rlmenv.inputs.documents.reading import Reading, join_blocks
from rlmenv.inputs.documents.tables import Table


def blocks(file: IO[bytes], reading: Reading) -> Iterator[str]:
    """Yield the text of each slide after a line such as `[slide 2]`."""
    package: Any = Package.open(file)  # Unlike `Presentation`, this also opens shows and templates.
    for number, slide in enumerate(package.main_document_part.presentation.slides, start=1):
        text = join_blocks(_slide(slide, reading.max_bytes), reading.max_bytes)
        hidden = "" if is_on(slide.element.get("show", "1")) else "[hidden slide]\n"
        yield f"[slide {number}]\n{hidden}{text}"


def _slide(slide: Any, max_bytes: int) -> Iterator[str]:
    for shape in sorted(slide.element.find("{*}cSld/{*}spTree"), key=lambda shape: not _is_title(shape)):
        yield _shape(shape, slide.part, max_bytes)
    if slide.has_notes_slide and (notes := slide.notes_slide.notes_placeholder) is not None:
        yield aside("notes", " ".join(drawn_lines(notes.element)))
    for link in slide.part.rels.values():
        if link.reltype.endswith("/comments"):
            for each in parse_xml(link.target_part.blob):
                yield comment(None, each.findtext("{*}text") or " ".join(drawn_lines(each)))


def _is_title(shape: Element) -> bool:
    return attribute(shape.find("*/{*}nvPr/{*}ph"), "type") in ("title", "ctrTitle")


def _shape(shape: Element, part: Any, max_bytes: int) -> str:
    kind, about = name_of(shape), shape.find("*/{*}cNvPr")
    if kind in ("grpSp", "AlternateContent"):  # The first of the alternatives is the fullest.
        members = shape if kind == "grpSp" else shape[0]
        text = join_blocks((_shape(member, part, max_bytes) for member in members), max_bytes)
    elif (table := shape.find(".//{*}tbl")) is not None:
        text = _table(table, max_bytes)
    elif (embedded := shape.find(".//{*}oleObj")) is not None:
        text = aside("embedded object", embedded.get("progId") or "unknown")
    elif (graphic := shape.find("{*}graphic/{*}graphicData")) is not None:
        text = linked_text(graphic, part.rels, max_bytes)
    else:
        text = "\n".join(drawn_lines(shape)) or aside("image", attribute(about, "descr") or "")
        text = text or (IMAGE if kind == "pic" else "")
    if text and _is_title(shape):
        text = f"# {one_line(text)}"
    return marked(text, marks_of(hidden=is_on(attribute(about, "hidden"))))


def _table(element: Element, max_bytes: int) -> str:
    table = Table(max_bytes)
    for row, cells in enumerate(element.iterfind("{*}tr")):
        for column, cell in enumerate(cells.iterfind("{*}tc")):
            if not is_on(cell.get("hMerge")) and not is_on(cell.get("vMerge")):
                table.add(row, column, "\n".join(drawn_lines(cell)))
                table.merge(row, column, int(cell.get("rowSpan", 1)), int(cell.get("gridSpan", 1)))
    return table.text()
