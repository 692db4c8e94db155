import gzip
import io
import sys

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject


def dictionary(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )


def pdf(*pages, password=None, algorithm="RC4-128"):
    """A PDF with these lines as its pages. None is a page that holds only an image."""
    writer = pypdf.PdfWriter()
    font = dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    for text in pages:
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        content = DecodedStreamObject()
        drawing = f"BT /F1 12 Tf 10 100 Td ({text}) Tj ET" if text else "BI /W 1 /H 1 /CS /G /BPC 8 ID x EI"
        content.set_data(drawing.encode())
        page.replace_contents(content)
    if password is not None:
        writer.encrypt(password, "owner", algorithm=algorithm)
    buffer = io.BytesIO()
    writer.write(buffer)
    return buffer.getvalue()


def test_pdf_pages_are_numbered(write, load, notices):
    write({"one.pdf": pdf("Only page"), "two": gzip.compress(pdf("First", "Second"))})
    assert load(".") == {"one.pdf": "Only page\n", "two": "[page 1]\nFirst\n\n[page 2]\nSecond\n"}
    assert notices == []


def test_a_pdf_that_opens_without_a_password_is_read(load):
    assert load(io.BytesIO(pdf("Open", password=""))) == "Open\n"


def test_scanned_pages_among_others_are_announced(load, notices):
    assert "[page 2]\n\n" in load(io.BytesIO(pdf("Cover", None)))
    assert "OCR" in notices[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(pdf(None, None), "scanned"), (pdf("Hi", password="pw"), "encrypted"), (pdf("Hi")[:300], "damaged")],
    ids=["scanned", "encrypted", "damaged"],
)
def test_an_unusable_pdf_is_an_error_alone_and_a_notice_in_a_folder(write, load, refusal, notices, data, cause):
    write({"bad.pdf": data, "good.pdf": pdf("Fine")})
    assert refusal("bad.pdf").startswith("bad.pdf is") and cause in refusal("bad.pdf")
    assert load(".") == {"good.pdf": "Fine\n"}
    assert cause in notices[0] and notices[0].endswith(": bad.pdf")


def test_a_missing_extra_gives_its_install_command(write, refusal, monkeypatch):
    write({"a.pdf": pdf("Hi")})
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert 'pip install ".[pdf]"' in refusal("a.pdf")
    assert 'pip install ".[pdf]"' in refusal(".")


def test_an_error_page_saved_as_pdf_is_announced(write, load, notices):
    write({"paper.pdf": "403 Forbidden\n"})
    assert load("paper.pdf") == "403 Forbidden\n"
    assert "not a PDF" in notices[0]
