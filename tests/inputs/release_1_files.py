"""The files behind `release_1.json`, which holds what the first release (ce22729) made of each entry of `LOADS`."""

import gzip
import json

from tests.inputs.packing import KEY, PNG, tarred, zipped

_PAGE = "<!doctype html><h1>Prices</h1><p><del>40</del>25 m<sup>2</sup><table><tr><td rowspan=2>A<td>1<tr><td>2</table>"
_NOTEBOOK = {"cells": [{"cell_type": "markdown", "metadata": {}, "source": ["Hi"]}], "metadata": {}, "nbformat": 4}


def _pdf(drawing):
    objects = [
        b"<</Type/Catalog/Pages 2 0 R>>",
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
        b"<</Length %d>>\nstream\n%s\nendstream" % (len(drawing), drawing),
        b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R>>\nstartxref\n0\n%%EOF\n"  # Readers rebuild the index.


FILES = {
    "d/a.txt": "Café\r\n".encode("cp1252"),
    "d/stray.csv": b"caf\xe9,ol\xe9,d\xe9j\xe0 \x80\nx\x9d\n",
    "d/four.bin": b"\0\1\2\3",
    "d/page.html": _PAGE,
    "d/saved": gzip.compress(_PAGE.encode()),
    "d/app/package.json": "{}",
    "d/app/index.html": _PAGE,
    "d/note.pdf": _pdf(b"BT /F 12 Tf 9 50 Td (People: 750) Tj /F 7 Tf 5 Ts (1) Tj ET"),
    "d/scan.pdf": _pdf(b""),
    "d/run.ipynb": json.dumps(_NOTEBOOK),
    "d/mail.eml": "Subject: Hi\r\nContent-Transfer-Encoding: base64\r\n\r\nSGk=\r\n",
    "d/report.docx": zipped({"[Content_Types].xml": "<Types/>", "word/document.xml": "<document/>"}),
    "d/~$port.docx": "Ann",
    "d/a.zip": zipped({"b.txt": "b"}),
    "d/a.tgz": tarred({"b.txt": "b"}, "gz"),
    "d/logo.png": PNG,
    "d/deploy": KEY,
}
LOADS = {
    "folder": (["d"], {}),
    "page": (["d/page.html"], {}),
    "named": (["d/note.pdf", "d/mail.eml", "d/run.ipynb", "d/app/index.html"], {}),
    "options": (["d/**/*.html", "d/a.txt"], {"html": "text", "encoding": "cp850"}),
}
TASKS = "".join(
    json.dumps({"question": "Price?", "answer": "low", "context_file": path}) + "\n" for path in ("d", "d/page.html")
)
