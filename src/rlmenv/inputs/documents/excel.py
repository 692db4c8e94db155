"""This module reads an Excel workbook with openpyxl.

openpyxl's ordinary mode makes an object for every cell that a merge covers, and its read-only mode does not tell what
is merged or hidden. So the rows are streamed through its parser here.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.rich_text import CellRichText
from openpyxl.comments.comment_sheet import CommentSheet
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils import range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser
from openpyxl.xml.functions import fromstring, iterparse

from rlmenv.inputs.documents.drawings import drawn_lines
from rlmenv.inputs.documents.marks import Marks, aside, comment, join_runs, marked, marks_of, one_line
from rlmenv.inputs.documents.number_formats import number_writer
from rlmenv.inputs.documents.office import is_on, name_of
from rlmenv.inputs.documents.reading import Reading
from rlmenv.inputs.documents.tables import Table

_LAST_COLUMN = 16384
_EAST_ASIAN_DATES = {*range(27, 37), *range(50, 59)}  # These built-in formats are unknown to openpyxl.


def blocks(file: IO[bytes], reading: Reading) -> Iterator[str]:
    """Yield the text of each sheet, after a line such as `[sheet Sales]`."""
    book = ExcelReader(file, read_only=True, keep_links=False, rich_text=True)
    book.read()
    for sheet, link in book.parser.find_sheets():
        if link.Type.endswith("/worksheet"):
            table = Table(reading.max_bytes)
            _add_cells(table, book, book.wb[sheet.name], link.target, reading)
            shapes = _add_comments_and_find_shapes(table, book, link.target)
            hidden = "" if sheet.state == "visible" else "[hidden sheet]\n"
            yield f"[sheet {one_line(sheet.name)}]\n{hidden}{table.text()}"
            yield from shapes


def _add_cells(table: Table, book: Any, sheet: Any, path: str, reading: Reading) -> None:
    @cache
    def style(number: int) -> tuple[Callable[[float], str], Marks]:
        cell = ReadOnlyCell(sheet, 1, 1, None, style_id=number)
        marks = _font_marks(cell.font) | marks_of(hidden=cell.number_format in (";;", ";;;"))
        number_format = "yyyy-mm-dd" if cell.style_array.numFmtId in _EAST_ASIAN_DATES else cell.number_format
        return number_writer(number_format, is_1904=book.wb.epoch.year == 1904), marks

    # Some libraries store 0 for each formula, and ask Excel to calculate them all when it opens the file.
    zeros_are_stale = b'fullCalcOnLoad="1"' in book.archive.read(book.parser.workbook_part_name)
    parser = WorkSheetParser(None, book.shared_strings, data_only=True, epoch=book.wb.epoch, rich_text=True)
    hidden_columns: set[int] = set()
    for _, element in iterparse(book.archive.open(path)):
        kind = name_of(element)
        if kind == "row":
            row, cells = parser.parse_row(element)
            is_hidden = is_on(element.get("hidden"))
            for cell, source in zip(cells, element, strict=True):
                value, (write_number, marks) = cell["value"], style(cell["style_id"] or 0)
                is_unknown = (value is None and cell["data_type"] != "str") or (zeros_are_stale and value == 0)
                if is_unknown and (formula := source.find(FORMULA_TAG)) is not None:
                    reading.notify("Some formulas have no stored value (open and save the workbook to calculate them)")
                    value = f"[not calculated: ={formula.text or '...'}]"
                if is_hidden or cell["column"] in hidden_columns:
                    marks |= {"hidden"}
                table.add(row - 1, cell["column"] - 1, _cell_text(value, write_number, marks))
            element.clear()
            parser.row_dimensions.clear()
        elif kind == "col" and is_on(element.get("hidden")):
            hidden_columns.update(
                range(max(int(element.get("min")), 1), min(int(element.get("max")), _LAST_COLUMN) + 1)
            )
        elif kind == "mergeCell" and None not in (bounds := range_boundaries(element.get("ref"))):
            left, top, right, bottom = bounds
            table.merge(top - 1, left - 1, bottom - top + 1, right - left + 1)


def _add_comments_and_find_shapes(table: Table, book: Any, path: str) -> list[str]:
    shapes = []
    links = get_dependents(book.archive, get_rels_path(path)) if get_rels_path(path) in book.valid_files else ()
    for link in links:
        if link.Type.endswith("/comments"):
            for place, note in CommentSheet.from_tree(fromstring(book.archive.read(link.target))).comments:
                column, row, *_ = range_boundaries(place)
                table.add(row - 1, column - 1, comment(None, note.text))
        elif link.Type.endswith("/drawing"):
            bodies = fromstring(book.archive.read(link.target)).iterfind(".//{*}txBody")
            shapes += [aside("text box", " ".join(drawn_lines(body))) for body in bodies]
    return shapes


def _cell_text(value: Any, write_number: Callable[[float], str], marks: Marks) -> str:
    if isinstance(value, CellRichText):  # A piece with a font of its own does not take the cell's.
        runs = [
            (str(piece), marks - {"hidden"} if isinstance(piece, str) else _font_marks(piece.font)) for piece in value
        ]
        return marked(unescape(join_runs(runs)), marks & {"hidden"})
    if isinstance(value, bool):
        text = str(value).upper()
    elif isinstance(value, int | float):
        text = write_number(value)
    else:
        text = "" if value is None else unescape(str(value))
    return marked(text, marks)


def _font_marks(font: Any) -> Marks:
    place = getattr(font, "vertAlign", None)
    return marks_of(struck=getattr(font, "strike", None), raised=place == "superscript", lowered=place == "subscript")
