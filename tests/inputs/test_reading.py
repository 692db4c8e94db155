import gzip
import io
import os
import random
import tracemalloc

import pytest

LOG = "12:00 INFO request served\n" * 5000


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (random.Random(0).randbytes(4000), "binary, not text"),
        (b"\0" * 100, "binary, not text"),
        (b"abc\0def", "binary, not text"),
        (b"\0\1\2\3", "binary, not text"),
        (b"\xa7\r\r\n\0\0\0\0\x02\0\0\0" + LOG.encode(), "binary, not text"),
        (b"GIF89a\1\0\1\0\x80\0\0", "an image"),
        (b"\x89PNG\r\n", "an image"),
        (gzip.compress(b"SQLite format 3\0"), "an SQLite database"),
    ],
    ids=["random", "zeros", "short", "numbers", "bytecode", "gif", "png", "db.gz"],
)
def test_binary_files_are_refused(write, refusal, data, cause):
    write({"thing": data})
    assert refusal("thing").startswith("thing is binary") and cause in refusal("thing")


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


def test_the_limit_is_exact_and_holds_after_decompression(write, load, refusal):
    write({"a": "x" * 20_000, "a.gz": gzip.compress(b"x" * 20_000)})
    assert load("a", max_bytes=20_000) == load("a.gz", max_bytes=20_000) == "x" * 20_000
    assert "a is larger than the limit of 19,999 bytes" in refusal("a", max_bytes=19_999)
    assert "once decompressed" in refusal("a.gz", max_bytes=19_999)
    assert "2 files together" in refusal(".", max_bytes=39_999)
    assert "2 files together" in refusal("a", "a.gz", max_bytes=20_001)


def test_endless_input_is_refused_at_the_limit(refusal):
    class Endless:
        served = 0

        def read(self, size):
            self.served += size
            return b"y" * size

    stream = Endless()
    assert "larger than the limit of 1 MiB" in refusal(stream, max_bytes=2**20)
    assert stream.served < 2**21


def test_a_huge_file_is_refused_from_its_size(write, refusal):
    write({"huge.log": "line\n" * 2000})
    os.truncate("huge.log", 2**38)
    assert "huge.log is larger than the limit of 5461 MiB" in refusal("huge.log")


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


def test_the_default_limits_follow_the_machines_memory(write, load, refusal, machine):
    machine(12 * 2**20)
    write({"one.log": "x\n" * 2**21, "more.log": "x\n" * (2**21 + 1), "page.html": "<p>x" * 2**20})
    assert len(load("one.log")) == 2**22
    assert "larger than the limit of 4 MiB" in refusal("more.log")
    assert "larger than the limit of 3 MiB" in refusal("page.html")
    assert "larger than the limit of 3 MiB" in refusal("one.log", "more.log")
    assert len(load("more.log", max_bytes=2**23)) == 2**22 + 2


def test_a_text_that_one_emoji_makes_too_large_is_refused(write, refusal, machine):
    machine(12 * 2**20)
    write({"a.log": "x\n" * 2**20 + "\U0001f525"})
    assert "a.log would take more than 6 MiB as text" in refusal("a.log")


def test_a_text_too_long_for_a_dict_is_only_a_file(write, inputs, machine):
    machine(64 * 2**30)
    write({"a.txt": "notes", "huge.log": LOG})
    os.truncate("huge.log", 2**31)
    loaded = inputs(".")
    assert (list(loaded.context), list(loaded.only_files)) == (["a.txt"], ["huge.log"])
