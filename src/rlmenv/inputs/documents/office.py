"""This module opens the zip that a Word, Excel or PowerPoint file is, and holds what their readers share."""

import io
import re
import shutil
import warnings
import zipfile
from importlib import import_module
from typing import Any

from rlmenv.inputs.documents.reading import Reading, explaining_failure, join_blocks
from rlmenv.inputs.notices import NotText, UnusableInput, too_large

Element = Any
"""An element of an XML tree."""

# By the folder that holds a document's parts: the module that reads it, and its name in messages.
_FORMATS = {"word": ("word", "Word document"), "xl": ("excel", "workbook"), "ppt": ("slides", "presentation")}
_NO_TEXT = re.compile(r"(?:\s|\[(?:image|slide \d+|hidden slide)]|(?!))*+")
_STRICT = b"purl.oclc.org/ooxml"
_SAVE_AS = "Save it as an ordinary .docx, .xlsx or .pptx file, or export it as PDF."


def read(data: bytes, reading: Reading) -> str:
    """Return the text of a document, workbook or presentation. Its parts say which it is, whatever its name says."""
    with explaining_failure("Microsoft Office file"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        unpacked = _unpack(archive, reading.max_bytes)
        folders = [folder for folder in _FORMATS if any(name.startswith(f"{folder}/") for name in archive.namelist())]
        if not folders or _STRICT in zipfile.ZipFile(unpacked).read("_rels/.rels"):
            return refuse(data, reading)
    module, kind = _FORMATS[folders[0]]
    with explaining_failure(kind, "office"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # It warns of each feature that saving would lose.
        text = join_blocks(import_module(f"{__package__}.{module}").blocks(unpacked, reading), reading.max_bytes)
    if _NO_TEXT.fullmatch(text):
        raise NotText(
            f"is a {kind} with no text. If it holds pictures of text, use an OCR tool.", f"{kind} with no text"
        )
    return text


def refuse(data: bytes, reading: Reading) -> str:
    """Raise the error for an office file that no reader takes."""
    if "EncryptedPackage".encode("utf-16-le") in data:
        raise UnusableInput(
            "is a password-protected Office file. Save a copy without the password.",
            "password-protected Office file; remove its password",
        )
    if "__substg1.0_".encode("utf-16-le") in data:
        raise NotText("is an Outlook message. Save it as .eml.", "Outlook message; save it as .eml")
    raise NotText(
        f"is in an office format that rlmenv does not read, such as .doc, .xls, OpenDocument or Strict XML. {_SAVE_AS}",
        "old or other office format; save it as .docx, .xlsx or .pptx",
    )


def _unpack(archive: zipfile.ZipFile, max_bytes: int) -> io.BytesIO:
    """Return an uncompressed copy. The libraries would inflate a part whole, whatever size it claims to have."""
    if sum(member.file_size for member in archive.infolist()) > max_bytes:
        raise too_large(max_bytes, once="unpacked")
    with zipfile.ZipFile(unpacked := io.BytesIO(), "w") as copy:
        for member in {member.filename: member for member in archive.infolist()}.values():
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # zipfile bounds no other.
                raise zipfile.BadZipFile("a part is compressed in a way that Office does not read")
            with archive.open(member) as source, copy.open(member.filename, "w", force_zip64=True) as target:
                shutil.copyfileobj(source, target)
    return unpacked


def name_of(element: Element) -> str:
    """Return the name of an element without its namespace."""
    return str(element.tag).rpartition("}")[2]


def attribute(element: Element, name: str = "val") -> str | None:
    """Return an attribute in any namespace, or None if it or the element is missing."""
    pairs = () if element is None else element.items()
    return next((value for key, value in pairs if key.rpartition("}")[2] == name), None)


def is_on(value: str | None) -> bool:
    """Return whether an attribute is there and true."""
    return value in ("1", "true", "on")
