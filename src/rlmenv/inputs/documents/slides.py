"""This module reads a PowerPoint file with python-pptx."""

from collections.abc import Iterator
from typing import IO, Any

from pptx.oxml import parse_xml
from pptx.package import Package

from rlmenv.inputs.documents.marks import aside, comment, marked, marks_of, one_line
from rlmenv.inputs.documents.office import Element, attribute, drawn_lines, is_on, name_of
from rlmenv.inputs.documents.reading import Reading, join_blocks
from rlmenv.inputs.documents.tables import Table


def blocks(file: IO[bytes], reading: Reading) -> Iterator[str]:
    """Yield the text of each slide after a line such as `[slide 2]`, or nothing if no slide has any."""
    package: Any = Package.open(file)  # Unlike `Presentation`, this also opens shows and templates.
    waiting = []
    has_text = False
    for number, slide in enumerate(package.main_document_part.presentation.slides, start=1):
        text = join_blocks(_slide(slide, reading.max_bytes), reading.max_bytes)
        hidden = "" if is_on(slide.element.get("show", "1")) else "[hidden slide]\n"
        waiting.append(f"[slide {number}]\n{hidden}{text}")
        if has_text := has_text or bool(text):
            yield from waiting
            waiting.clear()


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
    elif chart := attribute(shape.find(".//{*}chart"), "id"):
        text = _chart(parse_xml(part.related_part(chart).blob), max_bytes)
    elif diagram := attribute(shape.find(".//{*}relIds"), "dm"):
        text = "\n".join(drawn_lines(parse_xml(part.related_part(diagram).blob)))
    else:
        text = "\n".join(drawn_lines(shape)) or aside("image", attribute(about, "descr") or "")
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


def _chart(chart: Element, max_bytes: int) -> str:
    """Return a chart's titles, and a row for the values of each series under a row for their categories."""
    table = Table(max_bytes)
    row, last_categories = 0, {}
    for series in chart.iterfind(".//{*}ser"):
        categories, values = (
            {int(point.get("idx")): point.findtext("{*}v") or "" for point in series.iterfind(f"{{*}}{axis}//{{*}}pt")}
            for axis in (("cat", "val") if series.find("{*}val") is not None else ("xVal", "yVal"))
        )
        name = series.findtext("{*}tx//{*}v") or ""
        for label, points in [("", categories)] * (categories != last_categories) + [(name, values)]:
            table.add(row, 0, label)
            for index, text in points.items():
                table.add(row, index + 1, text)
            row += 1
        last_categories = categories
    return f"{aside('chart', ', '.join(drawn_lines(chart))) or '[chart]'}\n{table.text()}"
