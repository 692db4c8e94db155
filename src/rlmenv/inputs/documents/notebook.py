"""This module reads a Jupyter notebook: its cells, and the text that they put out."""

import json
import re
from collections.abc import Iterator
from typing import Any

from rlmenv.inputs.decoding import decode
from rlmenv.inputs.documents import html_to_text
from rlmenv.inputs.documents.marks import IMAGE
from rlmenv.inputs.documents.reading import Reading, join_blocks

_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_BLOB = re.compile(r"(data:[\w/+.-]{1,99};base64,)[\w+/=]{100,}")


def read(data: bytes, reading: Reading) -> str:
    """Return each cell after a line such as `[cell 2: code]`. A file that is not a notebook is read as it is."""
    source = decode(data, reading.encoding, reading.notify)
    try:
        return join_blocks(_cells(json.loads(source)["cells"], reading.max_bytes), reading.max_bytes)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        reading.notify("Named .ipynb but not a notebook of format 4, so read as text (a merge conflict?)")
        return source


def _cells(cells: Any, max_bytes: int) -> Iterator[str]:
    for number, cell in enumerate(cells, start=1):
        yield f"[cell {number}: {cell['cell_type']}]\n{_clean(cell['source'])}"
        for output in cell.get("outputs", ()):
            if (text := _clean(_output(output, max_bytes))).strip():
                yield f"[output]\n{text}"


def _output(output: Any, max_bytes: int) -> Any:
    if output["output_type"] == "error":
        return "\n".join(output.get("traceback") or [f"{output['ename']}: {output['evalue']}"])
    forms = output.get("data", {"text/plain": output.get("text", "")})
    if "text/html" in forms and (text := html_to_text("".join(forms["text/html"]), max_bytes)):
        return text  # The plain form of a table has no borders, and that of a page is only the name of an object.
    if any(form.startswith("image/") for form in forms):
        return IMAGE
    return forms.get("text/markdown") or forms.get("text/plain", "")


def _clean(lines: str | list[str]) -> str:
    """Join lines, without colours, embedded files or the earlier states of a progress bar."""
    text = _BLOB.sub(r"\1...", _COLOUR.sub("", "".join(lines)))
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
