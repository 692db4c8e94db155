"""Open a file of rows, whatever its format, encoding and compression."""

import os
import re
import stat

from rlmenv.errors import InputError
from rlmenv.inputs.report import show_name
from rlmenv.tasks.files.delimited import DelimitedTable
from rlmenv.tasks.files.json_lines import JsonLinesTable
from rlmenv.tasks.files.parquet import ParquetTable
from rlmenv.tasks.files.table import Fields, Table
from rlmenv.tasks.files.text_file import TextFile, reading

_JSON_START = re.compile(r"\{|\[\s*(?:\{|$)")  # An array is JSON too, and is refused as such.


def open_table(path: str, fields: Fields) -> Table:
    """The content decides the format. `fields` tell a CSV's header from a title above it."""
    name = show_name(path)
    with reading(name):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InputError(f"{name} is a folder or a pipe, not a file. Name a saved file, or a glob of several.")
        with open(path, "rb") as stream:
            signature = stream.read(4)
    if signature == b"PAR1":
        return ParquetTable(os.path.abspath(path), name)
    file = TextFile.detect(os.path.abspath(path), name)
    with file.open() as text:
        start = next((part.lstrip() for part in iter(lambda: text.readline(1024), "") if part.strip()), "")
    if not start:
        raise InputError(f"{name} is empty. Check the path, or the command that wrote it.")
    if _JSON_START.match(start) or path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
        return JsonLinesTable(file)
    return DelimitedTable.detect(file, fields)
