import gzip
import io
import sys

import pypdf
import pytest
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

PAGE = """<!DOCTYPE html><html><head><title>Menu</title><style>p {color: red}</style></head><body>
<script>if (a < b) { document.write("<p>no</p>") }</script><!-- nor this --><![odd]>
<h2>Caf&eacute; <em>prices</em></h2><p>One   sentence,
un<b>broken</b>.<br>10<sup>3</sup> <img src=a.png alt="a cup">
<ol start=3><li><p>tea<ul><li>green</ul><li>coffee</ol>
<table><tr><th>item<th>note<th>price<tr><td><p>tea</p><td><td>2</table>
<pre>def f():
    return 1</pre>"""
PAGE_TEXT = """Menu

## Café prices

One sentence, unbroken.
10^3 [image: a cup]

3. tea
  - green
4. coffee

item | note | price
tea | | 2

def f():
    return 1
"""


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


def test_html_becomes_what_a_reader_sees(write, load):
    write({"a.HTML": PAGE, "b.html.gz": gzip.compress(PAGE.encode())})
    assert load("a.HTML") == load("b.html.gz") == load(io.BytesIO(PAGE.encode())) == PAGE_TEXT
    assert load(".") == {"a.HTML": PAGE_TEXT, "b.html.gz": PAGE_TEXT}
    assert load("a.HTML", html="source") == PAGE


@pytest.mark.parametrize("marker", [".git/HEAD", "package.json"])
def test_html_in_a_code_project_is_source_unless_named(write, load, notices, marker):
    write({marker: "x", "templates/a.html": PAGE})
    assert load(".")["templates/a.html"] == PAGE
    assert "kept as source" in notices[-1]
    assert load("templates/a.html") == load(".", html="text")["templates/a.html"] == PAGE_TEXT


def test_markup_is_kept_where_there_is_no_text_or_the_name_says_it_is_code(write, load):
    write({"app.html": "<script>start()</script>", "index.php": PAGE})
    assert load(".") == {"app.html": "<script>start()</script>", "index.php": PAGE}


@pytest.mark.parametrize("ending", ["AT&T", "<a " * 50_000], ids=["entity", "tag"])
def test_a_page_that_is_cut_off_loses_nothing(load, ending):
    assert load(io.BytesIO(f"<html><p>Call {ending}".encode())) == f"Call {ending.strip()}\n"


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


def test_gzip_is_found_by_content(write, load):
    packed = gzip.compress(b"one\n")
    write({"a.log": packed, "joined.gz": packed * 2, "twice.gz": gzip.compress(packed), "plain.gz": "one\n"})
    assert load(".") == {"a.log": "one\n", "joined.gz": "one\none\n", "plain.gz": "one\n", "twice.gz": "one\n"}


def test_damaged_gzip_is_named(write, refusal):
    packed = gzip.compress(b"some text\n" * 50)
    write({"cut.gz": packed[:-12], "sum.gz": packed[:-8] + bytes(8), "body.gz": packed[:10] + b"\xff" * 20})
    assert "cut.gz is a truncated gzip" in refusal("cut.gz")
    assert "sum.gz is a corrupt gzip" in refusal("sum.gz")
    assert "body.gz is a corrupt gzip" in refusal("body.gz")
