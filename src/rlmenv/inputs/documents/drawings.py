"""This module reads DrawingML, the markup of shapes, charts and diagrams in all three Office formats."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from xml.etree.ElementTree import fromstring

from rlmenv.inputs.documents.marks import aside, join_runs, marks_of
from rlmenv.inputs.documents.office import Element, attribute, is_on, name_of
from rlmenv.inputs.documents.tables import Table


def drawn_lines(element: Element) -> Iterator[str]:
    """Yield the paragraphs under an element, with the markers of lists."""
    numbers: dict[int, int] = {}  # The last number at each level of a list.
    for paragraph in element.iterfind(".//{*}p"):
        runs = []
        for run in paragraph:
            look: Mapping[str, str] = next((each.attrib for each in run.iterfind("{*}rPr")), {})
            baseline = float(look.get("baseline", "0").removesuffix("%"))
            struck = look.get("strike", "noStrike") != "noStrike"
            text = "\n" if name_of(run) == "br" else " ".join(each.text or "" for each in run.iterfind(".//{*}t"))
            if run.get("type") != "slidenum":
                runs.append((text, marks_of(struck=struck, raised=baseline > 0, lowered=baseline < 0)))
        if not (text := join_runs(runs)).strip():
            continue
        level = min(int(attribute(paragraph.find("{*}pPr"), "lvl") or 0), 8)
        numbering = paragraph.find("{*}pPr/{*}buAutoNum")
        numbers = {each: number for each, number in numbers.items() if each < level + (numbering is not None)}
        marker = "- " if level or paragraph.find("{*}pPr/{*}buChar") is not None else ""
        if numbering is not None:
            numbers[level] = numbers.get(level, int(numbering.get("startAt", 1)) - 1) + 1
            marker = f"{numbers[level]}. "
        yield "  " * level + marker + text


def linked_text(graphic: Element, links: Mapping[str, Any], max_bytes: int) -> str:
    """Return the text of the chart or diagram that a `graphicData` element links to, or "" if it holds neither."""
    for child in graphic:
        link = links.get(attribute(child, "id") or attribute(child, "dm") or "")
        if link and link.reltype.endswith("/chart"):
            return _chart(fromstring(link.target_part.blob), max_bytes)
        if link and link.reltype.endswith("/diagramData"):
            return aside("diagram", "; ".join(drawn_lines(fromstring(link.target_part.blob))))
    return ""


def _chart(chart: Element, max_bytes: int) -> str:
    """Return a chart's titles, and a row for the values of each series under the rows for their categories."""
    is_1904 = is_on(attribute(chart.find("{*}date1904")))
    rows: list[tuple[str, dict[int, str]]] = []
    last_categories = None
    for series in chart.iterfind(".//{*}ser"):
        axes = ("cat", "val") if series.find("{*}val") is not None else ("xVal", "yVal")
        categories, values = (_levels(series, axis, is_1904) for axis in axes)
        if categories != last_categories:
            rows += [("", points) for points in categories]
        rows += [(series.findtext("{*}tx//{*}v") or "", points) for points in values]
        last_categories = categories

    table = Table(max_bytes)
    for row, (label, points) in enumerate(rows):
        table.add(row, 0, label)
        for index, text in points.items():
            table.add(row, index + 1, text)
    return f"{aside('chart', ', '.join(drawn_lines(chart))) or '[chart]'}\n{table.text()}"


def _levels(series: Element, axis: str, is_1904: bool) -> list[dict[int, str]]:
    """Return the text of each point on an axis. Categories may have levels, such as years above quarters."""
    from rlmenv.inputs.documents.number_formats import number_writer  # Text alone has no need of openpyxl.

    levels = []
    for level in series.iterfind(f"{{*}}{axis}//{{*}}pt/.."):
        points = {int(point.get("idx")): point.findtext("{*}v") or "" for point in level.iterfind("{*}pt")}
        if number_format := level.findtext("{*}formatCode"):
            write = number_writer(number_format, is_1904)
            for index, text in points.items():
                with suppress(ValueError):  # Such as #N/A.
                    points[index] = write(float(text))
        levels.append(points)
    return levels[::-1]  # The file has the innermost first.
