import gzip
import io
import sys

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from rlmenv.inputs.documents import release_1


def dictionary(**entries):
    return DictionaryObject(
        {
            NameObject(f"/{key}"): NameObject(value) if isinstance(value, str) else value
            for key, value in entries.items()
        }
    )


def pdf(*pages, password=None, algorithm="RC4-128", after="ET", annotations=()):
    """A PDF with these lines as its pages. None is a page that holds only an image. `after` is drawn next."""
    writer = pypdf.PdfWriter()
    font = dictionary(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    for text in pages:
        page = writer.add_blank_page(200, 200)
        page[NameObject("/Resources")] = dictionary(Font=dictionary(F1=font))
        content = DecodedStreamObject()
        drawing = f"BT /F1 12 Tf 10 100 Td ({text}) Tj {after}" if text else "BI /W 1 /H 1 /CS /G /BPC 8 ID x EI"
        content.set_data(drawing.encode())
        page.replace_contents(content)
        for each in annotations:
            writer.add_annotation(page, DictionaryObject.read_from_stream(io.BytesIO(f"<<{each}>>".encode()), writer))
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
    assert "[page 2]\n\n" in load(io.BytesIO(pdf("Cover", None, None, "Text", None)))
    assert "no text on pages 2-3, 5" in notices[0] and "OCR" in notices[0]


@pytest.mark.parametrize(
    ("data", "cause"),
    [(pdf("Hi", password="pw"), "encrypted"), (pdf("Hi")[:300], "damaged")],
    ids=["encrypted", "damaged"],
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


def test_a_scan_is_no_text_and_its_ocr_layer_is(write, load, refusal):
    write({"scan.pdf": pdf(None, None), "ocr.pdf": pdf(" ", after="3 Tr (Read by OCR) Tj ET")})
    assert "scanned" in refusal("scan.pdf")
    assert load("ocr.pdf") == "Read by OCR\n"


@pytest.mark.parametrize(
    ("after", "text"),
    [
        ("/F1 7 Tf 5 Ts (1) Tj ET", "750^{1}"),
        (".6 0 0 .6 30 104 Tm (1) Tj 1 0 0 1 34 100 Tm (2) Tj ET", "750^{1}2"),
        ("/F1 7 Tf 20 -2 Td (2) Tj ET", "750_{2}"),
        ("20 0 Td (600) Tj ET 10 103 20 .6 re f", "~~750~~600"),
        ("20 0 Td (600) Tj ET 1 0 0 1 30 100 cm 0 3 m 20 3 l S", "750~~600~~"),
        ("3 Tr (9) Tj ET", "750[hidden: 9]"),
        ("ET 10 98 20 .6 re f", "750"),
        ("ET 0 103 m 200 103 l S", "750"),
        ("/F1 7 Tf (kg) Tj ET", "750kg"),
    ],
    ids=["rise", "matrix", "lowered", "bar", "line", "invisible", "underline", "grid", "small"],
)
def test_text_is_marked_by_where_it_is_drawn(load, after, text):
    assert load(io.BytesIO(pdf("750", after=after))).replace("~~ ", "~~").replace(" ~~", "~~") == f"{text}\n"


WIDGET = "/Subtype/Widget/Rect[80 95 150 110]"
BUTTON = f"{WIDGET}/Parent<</FT/Btn/T(Plan)/Ff 32768/V/Gold>>"


@pytest.mark.parametrize(
    ("annotation", "text"),
    [
        (f"{WIDGET}/FT/Tx/T(f1)/TU(Tenant)/V<FEFF004D00E4>", "Rent [field Tenant: Mä]"),
        (f"{WIDGET}/FT/Tx/T(Empty)", "Rent"),
        (f"{WIDGET}/FT/Ch/T(Term)/V[(y)(m)]/Opt[[(y)(Yearly)](m)]", "Rent [field Term: Yearly, m]"),
        (f"{WIDGET}/FT/Btn/T(Pets)", "Rent [field Pets: not checked]"),
        ("/Subtype/Widget/Rect[0 99 8 107]/FT/Btn/T(Pets)/V/Yes", "[field Pets: checked] Rent"),
        (f"{BUTTON}/AP<</N<</Gold 0>>>>", "Rent [field Plan: checked (Gold)]"),
        (f"{BUTTON}/AP<</N<</Free 0>>>>/AS/Off", "Rent [field Plan: not checked]"),
        ("/Subtype/FreeText/Rect[0 0 50 20]/T(Ann)/Contents(Paid)", "Rent\n[comment by Ann: Paid]"),
        ("/Subtype/Widget/Rect(broken)", "Rent"),
    ],
)
def test_a_filled_form_gives_its_values_beside_their_labels(load, annotation, text):
    assert load(io.BytesIO(pdf("Rent", annotations=[annotation]))) == f"{text}\n"


def test_the_first_release_still_gives_its_own_text(notices):
    data = pdf("750", None, after="/F1 7 Tf 5 Ts (1) Tj ET", annotations=[f"{WIDGET}/FT/Tx/T(a)/V(b)"])
    assert release_1.pdf_to_text(data, 1000, notices.append) == "[page 1]\n7501\n\n[page 2]\n\n"
