import codecs
import gzip
import io
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import ConfigError, InputError, load_context
from rlmenv.inputs import decoding

WESTERN = 'name,note\nZoë,"„Spaß“ – 5 €\nação"\n'
LOG = "12:00 INFO request served\n" * 5000
COLOURED = "\x1b[32mINFO\x1b[0m server started on port 80\n" * 200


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
@pytest.mark.parametrize(
    "text",
    [
        "Привет, как дела\nхорошо\n",
        "東京は日本の首都です。\n大阪は西にあります。\n",
        "hi",
        COLOURED,
        f"{COLOURED}José\n",
    ],
)
def test_utf16_needs_no_mark_in_any_script(load, text, encoding):
    assert load(io.BytesIO(text.encode(encoding))) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_loose_accents_are_joined_and_nothing_else_is_normalised(load, encoding):
    assert load(io.BytesIO((unicodedata.normalize("NFD", "Zoë ") + "\u2126 ℃").encode(encoding))) == "Zoë \u2126 ℃"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("café ".encode() + b"\xff ok\n", "café \ufffd ok\n"),
        ("naïve\n".encode() + LOG.encode() + b"caf\xe9\n", f"naïve\n{LOG}caf\ufffd\n"),
        ("東京\n".encode() + LOG.encode() + b"\xe9 " * 5, f"東京\n{LOG}" + "\ufffd " * 5),
        (b"caf\xe9\n" + LOG.encode() + "naïve\n".encode(), f"caf\ufffd\n{LOG}naïve\n"),
        (LOG.encode() + b"\xff\xfe\n", f"{LOG}\ufffd\ufffd\n"),
        ("cut in 東".encode()[:-1], "cut in \ufffd"),
        (codecs.BOM_UTF8 + b"caf\xe9\n", "caf\ufffd\n"),
        ("cut short".encode("utf-16")[:-1], "cut shor\ufffd"),
    ],
    ids=["near", "far", "outnumbered", "first", "ascii", "cut", "marked", "utf-16"],
)
def test_a_few_bad_bytes_spoil_only_themselves(load, notices, data, expected):
    assert load(io.BytesIO(data)) == expected
    assert "U+FFFD" in notices[0]


@pytest.mark.parametrize("text", ["    )\n", "x = [];\n", "a—b—c—d\n", "┌──┬──┐\n", "real \ufffd" * 9], ids=range(5))
def test_valid_utf8_is_never_taken_for_another_encoding(load, notices, text):
    assert (load(io.BytesIO(text.encode())), notices) == (text, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_a_character_may_lie_across_the_end_of_the_sample(load, notices, encoding):
    for length in (*range(2044, 2050), *range(4092, 4098)):
        text = ("some words " * 400)[:length] + "😀 and more\n"
        assert (load(io.BytesIO(text.encode(encoding))), notices) == (text, [])


@pytest.mark.parametrize(
    "text",
    [
        "café",
        "«\xa0café\xa0»\n",
        LOG + "Müller\n",
        "Hyvää päivää, mitä kuuluu?\n",
        "………… ää\n",
        "t,temp\n" + "1,21.5°\n" * 300,
        "Price?,£1,£1\n" * 50,
        f"{COLOURED}José\n",
        "Content-Transfer-Encoding: base64\nencoding: cp850\ncafé\n",
    ],
    ids=range(9),
)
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
def test_text_that_does_not_look_western_needs_its_encoding(load, refusal, text, encoding):
    data = (text * 3).encode(encoding)
    assert "is not UTF-8 (see line 1). Give its encoding" in refusal(io.BytesIO(data))
    assert load(io.BytesIO(data), encoding=encoding) == text * 3


@pytest.mark.parametrize("start", ["# -*- coding: koi8-r -*-\n", '<?xml version="1.0" encoding="KOI8-R"?>\n'])
def test_a_declared_encoding_is_used(load, start):
    assert load(io.BytesIO(f"{start}Привет\n".encode("koi8-r"))) == f"{start}Привет\n"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_option(load, encoding):
    assert load(io.BytesIO(WESTERN.encode(encoding)), encoding="cp1251") == WESTERN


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


@pytest.mark.parametrize("padding", ["", " "])
def test_a_declared_encoding_of_two_byte_characters_is_trusted(load, padding):
    text = f'<?xml version="1.0" encoding="Shift_JIS"?>{padding}' + "これは日本語の文章です。" * 9000
    assert load(io.BytesIO(text.encode("shift_jis"))) == text


@given(
    st.lists(st.sampled_from(["a", " ", "\r\n", "\r", "e\u0301\u0323", "\u6771", "\U0001f525", "\x1a", "\ufeff"])),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"]),
    st.integers(4, 9),
)
def test_a_text_is_the_same_wherever_its_chunks_end(parts, encoding, size):
    data, given = "".join(["x", *parts]).encode(encoding), encoding.removesuffix("-sig")
    whole = decoding.decode(data, given)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "_CHUNK_BYTES", size)
        patch.setattr("rlmenv.large_text.MIN_BUILT_IN_PLACE", 0)
        assert decoding.decode(data, given) == whole
    assert "\r" not in whole and "e\u0301" not in whole


def test_utf_16_with_no_mark_may_start_like_another_encodings_mark(load):
    assert load(io.BytesIO(b"+/v8" + "text".encode("utf-16-le")), encoding="utf-16") == "\u2f2b\u3876text"
