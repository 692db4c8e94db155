import bz2
import gzip
import io
import os
import random
import stat
import tarfile
import tempfile
import zipfile
from functools import partial
from pathlib import Path

import pytest

from rlmenv.inputs import archives
from tests.inputs.packing import KEY, PNG, tarred, zipped

PACKERS = {"a.zip": zipped, "a.tar": tarred} | {
    f"a.tar.{compression}": partial(tarred, compression=compression) for compression in ("gz", "bz2", "xz")
}
each_format = pytest.mark.parametrize(("name", "pack"), PACKERS.items(), ids=PACKERS)
zip_and_tar = pytest.mark.parametrize("pack", [zipped, partial(tarred, compression="gz")], ids=["zip", "tar"])
NOISE = random.Random(0).randbytes(20_000)


@pytest.fixture(autouse=True)
def temp(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("temp")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@each_format
def test_an_archive_is_read_like_the_folder_that_it_holds(write, inputs, name, pack):
    members = {
        "notes/a.txt": "Café\r\n".encode("utf-16"),
        "log.gz": gzip.compress(b"line\n"),
        "page.html": "<p>Hello",
        "logo.png": PNG,
        "empty": "",
        "app/.gitignore": "build/\n",
        "app/build/out.txt": "x",
        "app/index.html": "<p>Source",
        "app/.git/HEAD": "x",
        "app/.env": "A=1",
        "app/deploy": KEY,
    }
    write({name: pack(members)} | {f"folder/{key}": content for key, content in members.items()})
    packed, plain = inputs(name), inputs("folder")
    assert (packed.context, packed.record(), packed.name) == (plain.context, plain.record(), name)
    assert packed.context["notes/a.txt"] == "Café\n"
    assert set(packed.left_out) == {"app/build/", "app/.git/", "app/.env", "app/deploy"}
    assert {key: Path(path).read_bytes() for key, path in packed.files.items()} == {
        key: Path(path).read_bytes() for key, path in plain.files.items()
    }


@each_format
def test_an_archive_is_found_by_content(write, load, name, pack):
    write({"download": pack({"a.txt": "a"})})
    assert load("download") == load(io.BytesIO(pack({"a.txt": "a"}))) == {"a.txt": "a"}


def test_among_other_files_its_name_starts_the_keys_and_it_is_no_file_itself(write, inputs):
    write({"a.zip": zipped({"notes/a.txt": "a", "in.tgz": tarred({"b.txt": "b"}, "gz")}), "z.txt": "z"})
    for loaded in (inputs("."), inputs("z.txt", "a.zip")):
        assert list(loaded.context) == list(loaded.files) == ["a.zip/in.tgz/b.txt", "a.zip/notes/a.txt", "z.txt"]
        assert loaded.lines() == []


def test_no_copy_of_what_was_left_out_stays_on_disk(write, inputs, load, temp):
    write({"a.zip": zipped({"a.txt": "a", ".env": "A=1", "deploy": KEY, "in.zip": zipped({"id_rsa": "x"})})})
    load("a.zip")
    assert os.listdir(temp) == []
    loaded = inputs("a.zip")
    assert [str(path) for path in temp.rglob("*") if path.is_file()] == [loaded.files["a.txt"]]
    assert stat.S_IMODE(next(temp.iterdir()).stat().st_mode) == 0o700


def test_the_rules_of_a_repository_around_the_temporary_folder_do_not_apply(write, load, temp):
    (temp / ".git").mkdir()
    (temp / ".gitignore").write_text("*.log\n")
    write({"a.zip": zipped({"a.log": "a"})})
    assert load("a.zip") == {"a.log": "a"}


@zip_and_tar
def test_paths_cannot_leave_the_archive(write, inputs, pack, tmp_path, temp):
    outside = ["../up.txt", "a/../../up.txt", "..\\up.txt"]
    write(
        {
            "in": pack(
                dict.fromkeys([*outside, f"{tmp_path}/root.txt", "C:\\drive.txt", "x" * 300, "d/" * 999 + "x"], "x")
            )
        }
    )
    loaded = inputs("in")
    assert set(loaded.context) == {"drive.txt", f"{str(tmp_path)[1:]}/root.txt"}
    assert sorted(loaded.left_out.values()) == ["name too long"] * 2 + ["path that leads out of its archive"] * 2
    assert os.listdir(tmp_path) == ["in"] and not list(temp.rglob("up.txt"))


def test_links_and_devices_are_left_out(write, inputs, tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = (stat.S_IFLNK | 0o777) << 16
    members = {
        "link": {"type": tarfile.SYMTYPE, "linkname": str(tmp_path)},
        "link/through.txt": "x",
        ".env": "A=1",
        "hard": {"type": tarfile.LNKTYPE, "linkname": ".env"},
        "fifo": {"type": tarfile.FIFOTYPE},
    }
    write({"a.tar": tarred(members), "a.zip": zipped([(link, "a.txt")])})
    loaded = inputs(".")
    assert list(loaded.files) == ["a.tar/link/through.txt"] and not Path("through.txt").exists()
    assert set(loaded.left_out) == {"a.tar/link", "a.tar/.env", "a.tar/hard", "a.tar/fifo", "a.zip/link"}


@zip_and_tar
def test_names_as_tools_write_them_give_clean_keys(write, load, notices, pack):
    litter = ["__MACOSX/docs/._a.txt", "docs/._a.txt", "docs/.DS_Store", "docs/~$port.docx", "Thumbs.db"]
    write({"in": pack(dict.fromkeys(["./docs/a.txt", "docs\\win\\b.txt", "docs//cafe\u0301.txt", *litter], "x"))})
    assert list(load("in")) == ["docs/a.txt", "docs/café.txt", "docs/win/b.txt"]
    assert [line.partition(":")[0] for line in notices] == ["Left out (left by the system or an editor)"]


def test_names_that_are_not_marked_as_utf8(write, load):
    unmarked = zipped({"macXX.txt": "x", "dosX.txt": "x", "dir\\": ""})
    write({"a.zip": unmarked.replace(b"macXX", "macé".encode()).replace(b"dosX", "dosé".encode("cp437"))})
    write({"a.tar": tarred({"café": "x"}, format=tarfile.GNU_FORMAT, encoding="latin-1")})
    assert list(load(".")) == ["a.tar/caf\\xe9", "a.zip/dosé.txt", "a.zip/macé.txt"]


def test_the_last_copy_of_a_name_wins_and_a_folder_wins_over_a_file(write, inputs):
    write({"a.tar": tarred([("a.txt", "old"), ("b", "file"), ("b/c", "c"), ("./a.txt", "new")])})
    loaded = inputs("a.tar")
    assert loaded.context == {"a.txt": "new", "b/c": "c"}
    assert (list(loaded.left_out), list(loaded.notes.values())) == (["b"], [["a.txt"]])


@zip_and_tar
def test_the_limit_is_exact_and_counts_every_unpacked_byte(write, load, refusal, notices, pack):
    write({"one": pack({"a.txt": "x" * 30_000, "zeros.bin": bytes(20_000)}), "two.txt": "y" * 1000})
    assert list(load("one", max_bytes=50_000)) == ["a.txt"]
    assert "one is larger than the limit of 49,999 bytes once unpacked" in refusal("one", max_bytes=49_999)
    assert list(load("one", max_bytes=30_000, exclude="*.bin")) == ["a.txt"]
    assert list(load(".", max_bytes=51_000)) == ["one/a.txt", "two.txt"]
    assert "once unpacked beside the rest" in refusal("one", "two.txt", max_bytes=50_999)
    assert list(load(".", max_bytes=50_999)) == ["two.txt"] and notices[-1].endswith("raise max_bytes): one")


def test_the_limit_holds_through_nesting(write, inputs, refusal):
    inner, log = zipped({"a.txt": "x" * 40_000}), gzip.compress(b"x" * 40_000)
    write({"zips.zip": zipped({"1.zip": inner, "2.zip": inner}), "logs.zip": zipped({"1.gz": log, "2.gz": log})})
    loaded = inputs("zips.zip", max_bytes=60_000)
    assert (list(loaded.context), list(loaded.left_out)) == (["1.zip/a.txt"], ["2.zip"])
    assert "together" in refusal("logs.zip", max_bytes=60_000)


def test_a_claimed_size_is_refused_unread_and_a_false_one_is_damage(write, refusal):
    header = tarfile.TarInfo("a")
    header.size = 2**32
    honest = header.tobuf()
    header.type = tarfile.GNUTYPE_LONGNAME
    small = zipped({"a.txt": "x" * 70_000}).replace((70_000).to_bytes(4, "little"), (10).to_bytes(4, "little"))
    write({"huge.tar": honest, "name.tar": header.tobuf(), "small.zip": small})
    assert "larger than the limit of 2 GiB once unpacked" in refusal("huge.tar")
    assert "a header that is too long" in refusal("name.tar")
    assert "damaged" in refusal("small.zip")


def test_depth_and_members_are_limited(write, inputs, refusal, monkeypatch):
    data = zipped({"a.txt": "4"})
    for depth in "321":
        data = zipped({"a.txt": depth, "z.zip": data})
    write({"deep.zip": data, "many.zip": zipped(dict.fromkeys("abcd", "x"))})
    loaded = inputs("deep.zip")
    assert list(loaded.context.values()) == ["1", "2", "3"]
    assert loaded.left_out == {"z.zip/z.zip/z.zip": "nested more than 3 deep"}
    monkeypatch.setattr(archives, "MOST_MEMBERS", 3)
    assert "past the limit of 3 members" in refusal("many.zip")


def encrypted_zip():
    data = bytearray(zipped({"a.txt": "x"}))
    data[data.index(b"PK\1\2") + 8] |= 1
    return bytes(data)


TWO = {"a.txt": "a", "b.bin": NOISE}
UNOPENABLE = {
    "locked.zip": (encrypted_zip(), "encrypted"),
    "cut.zip": (zipped(TWO)[:-30], "damaged"),
    "noise.zip": (NOISE, "damaged"),
    "cut.tar": (tarred(TWO)[:5000], "damaged"),
    "between.tar": (tarred(TWO)[:1024], "damaged"),
    "header.tar": (tarred(TWO).replace(b"b.bin", b"c.bin"), "damaged"),
    "cut.tgz": (tarred(TWO, "gz")[:20], "damaged"),
    "sum.tar.gz": (tarred(TWO, "gz")[:-8] + bytes(8), "damaged"),
    "cut.tar.xz": (tarred(TWO, "xz")[:-200], "damaged"),
    "a.7z": (b"7z\xbc\xaf\x27\x1c" + NOISE, "cannot be read"),
    "rar": (b"Rar!\x1a\x07\0" + NOISE, "cannot be read"),
    "a.tar.zst": (b"\x28\xb5\x2f\xfd" + NOISE, "cannot be read"),
    "twice.gz": (gzip.compress(zipped(TWO)), "cannot be read"),
}


@pytest.mark.parametrize("name", UNOPENABLE)
def test_an_archive_that_cannot_be_opened_is_an_error_alone_and_left_out_of_a_folder(write, inputs, refusal, name):
    data, cause = UNOPENABLE[name]
    write({name: data, "z.txt": "z"})
    assert refusal(name).startswith(f"{name} is") and cause in refusal(name)
    loaded = inputs(".")
    assert list(loaded.files) == ["z.txt"] and cause in loaded.left_out[name]


def test_formats_that_are_based_on_zip_are_only_files(write, inputs):
    names = ["a.npz", "a.pt", "a.pth.tar", "a.jar", "a.whl", "a.odt", "a.epub"]
    write(dict.fromkeys(names, zipped({"a.txt": "a"})) | {"book": zipped({"mimetype": "application/epub+zip"})})
    loaded = inputs(".")
    assert (loaded.context, set(loaded.only_files)) == ({}, {*names, "book"})


def test_packing_does_not_hide_a_secret(write, inputs):
    hidden = {
        "app.jar": zipped({"conf/.env": "A=1"}),
        ".aws.zip": zipped({"config": "x"}),
        ".env.bz2": bz2.compress(b"A=1"),
        "deploy.bz2": bz2.compress(KEY.encode()),
    }
    write(hidden | {"twice.gz": gzip.compress(tarred({".env": "A=1"}, "gz")), "log.bz2": bz2.compress(b"line")})
    loaded = inputs(".")
    assert loaded.left_out == dict.fromkeys([*hidden, "twice.gz/.env"], "may hold secrets")
    assert (list(loaded.files), loaded.only_files) == (["log.bz2"], {"log.bz2": "compressed file"})


def test_an_empty_archive_and_a_page_that_is_named_as_one(write, load, refusal):
    write({"a.zip": zipped({}), "a.tar.gz": tarred({}, "gz"), "b.zip": "404 Not Found"})
    assert "is empty" in refusal("a.zip") and "is empty" in refusal("a.tar.gz")
    assert load("b.zip") == "404 Not Found"
