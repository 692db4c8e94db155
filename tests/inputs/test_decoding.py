import codecs
import gzip
import io
import random
import tracemalloc
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs import load_context

WESTERN = 'name,note\nZoë,"„Spaß“ – 5 €\nação"\n'
LOG = "12:00 INFO request served\n" * 5000


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be", "cp1252"]
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(write, load, notices, encoding, newline):
    data = WESTERN.replace("\n", newline).encode(encoding)
    write({"my file.csv": data, "packed": gzip.compress(data)})
    assert load("my file.csv") == load("packed") == WESTERN
    assert len(notices) == (2 if encoding == "cp1252" else 0)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Привет, как дела\nхорошо\n", "東京は日本の首都です。\n大阪は西にあります。\n", "hi"])
def test_utf16_needs_no_mark_in_any_script(load, text, encoding):
    assert load(io.BytesIO(text.encode(encoding))) == text


@pytest.mark.parametrize("padding", range(12))
def test_crlf_is_mended_across_chunks_and_among_other_line_ends(write, load, padding):
    text = "x" * padding + "a\r\n" * 50_000 + "b\r\r\nc\nd\r" + "e\r\n" * 9
    write({"a.log": text, "a.gz": gzip.compress(text.encode())})
    for source in ("a.log", "a.gz", io.BytesIO(text.encode())):
        assert load(source) == text.replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_dropped_cr_still_counts_toward_the_limit(load, refusal, pack):
    data = pack(b"a\r\n" * 100_000)
    assert load(io.BytesIO(data), max_bytes=300_000) == "a\n" * 100_000
    assert "larger than the limit" in refusal(io.BytesIO(data), max_bytes=299_999)
    assert "together" in refusal(io.BytesIO(data), io.BytesIO(data), max_bytes=599_999)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_crlf_in_a_stream_takes_no_more_memory_than_bytes_and_text(load, pack):
    data = LOG.replace("\n", "\r\n").encode() * 20
    stream = io.BytesIO(pack(data))
    tracemalloc.start()
    try:
        load(stream)
        assert tracemalloc.get_traced_memory()[1] < 2.3 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_loose_accents_are_joined_and_nothing_else_is_normalised(load, encoding):
    assert load(io.BytesIO((unicodedata.normalize("NFD", "Zoë ") + "\u2126 ℃").encode(encoding))) == "Zoë \u2126 ℃"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("café ".encode() + b"\xff ok\n", "café \ufffd ok\n"),
        (b"caf\xe9\n" + LOG.encode() + "naïve\n".encode(), f"caf\ufffd\n{LOG}naïve\n"),
        ("東京\n".encode() + LOG.encode() + b"\xe9 " * 5, f"東京\n{LOG}" + "\ufffd " * 5),
        (LOG.encode() + b"\xff\xfe\n", f"{LOG}\ufffd\ufffd\n"),
        ("cut in 東".encode()[:-1], "cut in \ufffd"),
        (codecs.BOM_UTF8 + b"caf\xe9\n", "caf\ufffd\n"),
        ("cut short".encode("utf-16")[:-1], "cut shor\ufffd"),
    ],
    ids=["near", "far", "outnumbered", "ascii", "cut", "marked", "utf-16"],
)
def test_a_few_bad_bytes_spoil_only_themselves(load, notices, data, expected):
    assert load(io.BytesIO(data)) == expected
    assert "U+FFFD" in notices[0]


@pytest.mark.parametrize("text", ["café", "«\xa0café\xa0»\n", LOG + "Müller\n", "………… ää\n"], ids=range(4))
def test_windows_1252_is_a_guess_that_is_announced(load, notices, text):
    assert load(io.BytesIO(text.encode("cp1252"))) == text
    assert "Windows-1252" in notices[0]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Привет, это обычный текст\n", "cp1251"),
        ("これは日本語の文章です。\n", "shift_jis"),
        ("这是一段中文文本。\n", "gbk"),
    ],
)
def test_other_encodings_are_asked_for_not_guessed(load, refusal, text, encoding):
    data = (text * 3).encode(encoding)
    assert "is not UTF-8 (see line 1). Give its encoding" in refusal(io.BytesIO(data))
    assert load(io.BytesIO(data), encoding=encoding) == text * 3


@pytest.mark.parametrize("start", ["# -*- coding: koi8-r -*-\n", '<?xml version="1.0" encoding="KOI8-R"?>\n'])
def test_a_declared_encoding_is_used(load, start):
    assert load(io.BytesIO(f"{start}Привет\n".encode("koi8-r"))) == f"{start}Привет\n"


def test_a_byte_order_mark_outranks_the_option(load):
    assert load(io.BytesIO(WESTERN.encode("utf-16")), encoding="cp1251") == WESTERN


@pytest.mark.parametrize(
    "text",
    [
        "Café\nsecond line\0\nend\n",
        "Café\nsecond line.\0\nend\n",
        "a\nb\n" + "\0" * 4096 + "c\n",
        "\x1b[32mok\x1b[0m\a\n",
    ],
    ids=range(4),
)
def test_stray_control_characters_leave_text_as_it_is(load, text):
    assert load(io.BytesIO(text.encode())) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (random.Random(0).randbytes(4000), "binary, not text"),
        (b"\0" * 100, "binary, not text"),
        (b"abc\0def", "binary, not text"),
        (b"\xa7\r\r\n\0\0\0\0\x02\0\0\0" + LOG.encode(), "binary, not text"),
        (b"PK\x03\x04word/document.xml", "Office document"),
        (b"\x89PNG\r\n", "an image"),
        (gzip.compress(b"a.txt".ljust(257, b"\0") + b"ustar\x0000"), "tar archive"),
    ],
    ids=["random", "zeros", "short", "bytecode", "docx", "png", "tar.gz"],
)
def test_binary_files_are_refused(write, refusal, data, cause):
    write({"thing": data})
    assert refusal("thing").startswith("thing is binary") and cause in refusal("thing")


@pytest.mark.parametrize("option", [{"encoding": "klingon"}, {"encoding": "base64"}, {"max_bytes": 0}, {"html": "x"}])
def test_bad_options_are_named(option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        load_context(io.BytesIO(b"text"), **option)


@given(
    st.text(st.characters(categories=["L", "N", "P", "S", "Zs"]) | st.just("\n")),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_any_text_survives(text, encoding):
    assert load_context(io.BytesIO(f"x{text}".encode(encoding))) == f"x{text}"


@given(
    st.sampled_from([b"", b"\x1f\x8b\x08", b"%PDF-1.4\n", b"\xff\xfe", b"<html><![", b"# coding: idna\n"]),
    st.binary(),
    st.sampled_from([None, "utf-16", "shift_jis"]),
)
def test_any_bytes_give_text_or_an_input_error(start, rest, encoding):
    try:
        text = load_context(io.BytesIO(start + rest), encoding=encoding, on_notice=len)
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert text.encode().strip() and "\r" not in text
