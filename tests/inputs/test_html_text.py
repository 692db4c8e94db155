import gzip
import io

import pytest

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
