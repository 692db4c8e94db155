import gzip
import io

import pytest

from rlmenv.inputs.documents import html_to_text, release_1

PAGE = """<!DOCTYPE html><html><head><title>Menu</title><style>p {color: red}</style></head><body>
<script>if (a < b) { document.write("<p>no</p>") }</script><!-- nor this --><![odd]>
<h2>Caf&eacute; <em>prices</em></h2><p>One   sentence,
un<b>broken</b>.<br>10<sup>3</sup> <img src=a.png alt="a cup">
<ol start=3><li><p>tea<ul><li>green</ul><li>coffee</ol>
<table><tr><th>item<th>note<th>price<tr><td><p>tea</p><td><td>2</table>
<pre>def f():
    return 1</pre>"""
RELEASE_1_TEXT = """Menu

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
PAGE_TEXT = """Menu

## Café prices

One sentence, unbroken.
10^{3} [image: a cup]

3. tea

   - green
4. coffee

item | note | price
tea | | 2

```
def f():
    return 1
```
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


@pytest.mark.parametrize(("ending", "text"), [("AT&T", " AT&T"), ("<a " * 50_000, "")], ids=["entity", "tag"])
def test_a_page_that_is_cut_off_keeps_its_text(load, ending, text):
    assert load(io.BytesIO(f"<html><p>Call {ending}".encode())) == f"Call{text}\n"


def test_the_first_release_still_gives_its_own_text():
    assert release_1.html_to_text(PAGE) == RELEASE_1_TEXT
    assert release_1.html_to_text("<del>40</del>25") == "4025\n"


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("<del>40</del><ins>25</ins> H<sub>2</sub>O <sup>1</sup>750", "~~40~~[inserted: 25] H_{2}O ^{1}750"),
        ("7<span hidden>8</span><b style='DISPLAY: none'>9</b>", "7[hidden: 8][hidden: 9]"),
        ("<span style='text-decoration:line-through'>4 </span>2", "~~4~~ 2"),
        ("<style>/* a */ .c1,b.c2{vertical-align:super}</style>7<span class='x c1'>1</span>", "7^{1}"),
        ("<style>@media print{p{} .a{display:none}} .b{display:none}</style><p class=b><span class=a>1", "1"),
        ("<code>a_b</code> 2*3 [x] <a href=u>a link</a>&nbsp;<b> c</b><br>\n d", "a_b 2*3 [x] a link c\nd"),
        ("<ol><li><font>a<li value=7>b<li>c</ol><template>no</template>", "1. a\n7. b\n8. c"),
        ("<header>1</header><footer>2</footer>", "1\n\n2"),
        ("https://example.com", "https://example.com"),
    ],
)
def test_the_look_of_text_is_marked_and_nothing_is_escaped(source, text):
    assert html_to_text(source) == f"{text}\n"


@pytest.mark.parametrize(
    ("rows", "text"),
    [
        ("<tr><td rowspan=2>North<td>Leeds<td>5<tr><td>York<td>7", "North | Leeds | 5\nNorth | York | 7"),
        ("<tr><td>a<td rowspan=0>$40<td>b<tr><td>c<td>d", "a | $40 | b\nc | [merged] | d"),
        ("<tr><td rowspan=2 colspan=2>A<td>1<tr><td>2<tr><td>x<td>y", "A | [merged] | 1\nA | [merged] | 2\nx | y |"),
        ("<tr><td colspan=999999999 rowspan=999999999>A<td>1<tr><td>2", "A | [merged] | 1\nA | [merged] | 2"),
        ("<tr><td><div>a|b<td>c<tr hidden><td><font>1<td>2", "a\\|b | c\n[hidden: 1] | [hidden: 2]"),
        ("<tr><td>Menu<td><p>Text<table><tr><td>1<td>2</table>", "Menu\n\nText\n\n1 | 2"),
    ],
    ids=["label", "amount", "block", "huge", "unclosed", "layout"],
)
def test_a_cell_stays_in_its_column(rows, text):
    assert html_to_text(f"<table>{rows}</table>") == f"{text}\n"


@pytest.mark.parametrize("opening", ["<div>a", "<font><p>a", "<ul><li>a", "<table><tr><td>a"])
def test_deep_nesting_loses_no_text(opening):
    assert html_to_text(opening * 400).count("a") == 400


def test_a_table_cannot_grow_past_the_limit(write, refusal):
    write({"a.html": "<table><tr>" + "<td>a" * 200 + "<tr><td>b" * 200})
    assert "once converted to text" in refusal("a.html", max_bytes=20_000)


@pytest.mark.parametrize(
    ("style", "text"),
    [
        ("font-size:6.5pt;position:relative;top:-3.5pt;vertical-align:baseline", "10^{3}"),
        ("top: .25em; position: relative", "10_{3}"),
        ("position:relative;top:-1px", "103"),
        ("position:relative;top:40px", "103"),
        ("position:relative;margin-top:-9px", "103"),
        ("position:absolute;top:-9px", "103"),
    ],
)
def test_text_that_is_moved_off_its_line_is_marked(style, text):
    assert html_to_text(f'10<span style="{style}">3</span>') == f"{text}\n"
