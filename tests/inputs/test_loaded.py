import dataclasses
import email.message
import io
import json
import os
import sqlite3
from pathlib import Path

import pytest

from rlmenv import ConfigError, InputError
from rlmenv.inputs import Inputs, list_files
from tests.inputs.packing import KEY, PNG, tarred, zipped

DATABASE = b"SQLite format 3\0" + bytes(5000)


def test_every_file_is_text_only_a_file_or_left_out(write, inputs, notices, tmp_path):
    write({"d/a.txt": "a", "d/old.txt": "Café".encode("cp1252"), "d/.env": "A=1", "d/.git/HEAD": "x"})
    write({"d/b.png": PNG, "d/c.db": DATABASE, "d/d.parquet": b"PAR1\x15\0"})
    os.symlink("d", "shortcut")
    loaded = inputs("shortcut", max_bytes=100)
    assert json.loads(json.dumps(loaded.record())) == {
        "loaded": ["a.txt", "old.txt"],
        "only_files": {"b.png": "image", "c.db": "SQLite database", "d.parquet": "Parquet file"},
        "left_out": {".env": "may hold secrets", ".git/": "version control"},
        "notes": {"Not UTF-8, so read as Windows-1252 (if that is wrong, give the encoding)": ["old.txt"]},
    }
    assert loaded.files == {key: str(tmp_path / "d" / key) for key in [*loaded.context, *loaded.only_files]}
    assert notices == loaded.lines() and notices[0] == "Only a file, not in the context (image): b.png"
    assert repr(loaded) == "Inputs(name='shortcut', 2 loaded, 3 only files, 2 left out)"


def test_a_named_file_with_no_text_is_only_a_file_but_a_faulty_one_is_an_error(write, inputs, tmp_path):
    write({"d/c.db": DATABASE, "a.txt": "a", "cut.gz": b"\x1f\x8b\x08", "empty": ""})
    assert inputs("d/c.db") == Inputs(
        "", "c.db", {"c.db": str(tmp_path / "d/c.db")}, {"c.db": "SQLite database"}, key="c.db"
    )
    assert (inputs("d").context, inputs("d/c.db").record()["loaded"]) == ({}, [])
    assert (inputs("a.txt").context, inputs("a.txt").record()["loaded"]) == ("a", ["a.txt"])
    for name, cause in [("cut.gz", "truncated"), ("empty", "is empty")]:
        with pytest.raises(InputError, match=cause):
            inputs(name)


def test_a_found_file_that_cannot_be_text_is_only_a_file_unless_it_may_hold_a_secret(write, inputs):
    russian = "Привет, мир! Это проверка.\n".encode("cp1251") * 9
    kept = {"long.log": "x" * 2000, "russian.txt": russian, "cut.gz": b"\x1f\x8b\x08"}
    secrets = {"long": KEY * 99, "wide": (KEY * 99).encode("utf-16"), "mixed": KEY.encode() + russian}
    secrets |= {"vault.kdbx": DATABASE, ".secrets.toml.swp": DATABASE}
    write(kept | secrets)
    loaded = inputs(".", max_bytes=1000)
    assert set(loaded.files) == set(loaded.only_files) == set(kept)
    assert loaded.left_out == dict.fromkeys(secrets, "may hold secrets")


def test_a_pipe_is_saved_only_if_it_is_not_plain_text(write, inputs):
    text, image = inputs(io.BytesIO(b"text")), inputs(io.BytesIO(PNG * 2000))
    assert (text.name, text.files, text.record()["loaded"]) == (None, {}, ["stream"])
    assert (image.context, image.name, Path(image.files["stream"]).read_bytes()) == ("", "stream", PNG * 2000)
    with pytest.raises(InputError, match="larger than the limit"):
        inputs(io.BytesIO(PNG * 2000), max_bytes=19_999)
    write({"stream/a.txt": "a"})
    assert list(inputs(".", io.BytesIO(PNG)).files) == ["stream (file)", "stream/a.txt"]


def test_unpacked_files_last_as_long_as_any_copy(inputs):
    loaded = inputs(io.BytesIO(zipped({"a.txt": "a"})))
    copy, path = dataclasses.replace(loaded, context=None), Path(loaded.files["a.txt"])
    del loaded
    assert path.read_text() == "a"
    del copy
    assert not path.parent.parent.exists()


def test_litter_is_left_out_even_if_a_shell_names_it(write, inputs):
    litter = {"~$port.docx": b"\x03Ann" + b" " * 50, "._a.docx": b"\0\5\x16\7\0\2", ".DS_Store": b"\0\0\0\1Bud1"}
    write(litter | {"._mine": "text"})
    for loaded in (inputs("."), inputs(os.listdir())):
        assert (list(loaded.files), set(loaded.left_out)) == (["._mine"], set(litter))


def test_the_lines_are_bounded_and_safe_to_print():
    many = {f"\x1b[2J{number}.png": "image" for number in range(500)}
    [line] = Inputs({}, only_files=many).lines()
    assert line.isprintable() and line.endswith("and 480 more")
    lines = Inputs({}, None, many, {key: key for key in many}, {key: key for key in many}).lines()
    assert len(lines) == 42 and all(line.isprintable() and len(line) < 150 for line in lines)


@pytest.mark.parametrize(
    ("exclude", "left_out"),
    [
        ("*.log", ["a.log", "old/b.log", "z.tar/c.log"]),
        (["*.log", "!b.log"], ["a.log", "z.tar/c.log"]),
        ("old/", ["old/", "z.tar/old/"]),
        (("./old", "#1"), ["#1", "old/"]),
        ("z.tar/old", ["z.tar/old/"]),
        ("*.tar", ["z.tar"]),
    ],
)
def test_exclude_matches_keys_however_the_files_were_named(write, inputs, load, exclude, left_out):
    write({"#1": "x", "a.log": "x", "old/b.log": "x", "z.tar": tarred({"c.log": "x", "old/d": "x"})})
    kept = [key for key in load(".") if not key.startswith(tuple(left_out))]
    for sources in (["."], ["*"], os.listdir(), ["#1", "a.log", "old/b.log", "z.tar"]):
        loaded = inputs(sources, exclude=exclude)
        assert list(loaded.files) == list(load(sources, exclude=exclude)) == kept
        assert (loaded.left_out, loaded.notes) == (dict.fromkeys(left_out, "excluded"), {})


def test_exclude_is_not_undone_by_a_link_or_by_excluding_the_ignore_file(write, load):
    write({"d/a.txt": "a", "d/pay.csv": "x", "a.zip": zipped({".gitignore": "*.log", "a.log": "x", "a.txt": "a"})})
    os.symlink("pay.csv", "d/latest")
    assert load("d", exclude="*.csv") == load("a.zip", exclude=[".*", "*.zip"]) == {"a.txt": "a"}


def test_a_pattern_that_does_nothing_or_too_much_is_pointed_out(write, load, refusal, notices):
    write({"d/raw/a.txt": "a"})
    assert list(load("d", exclude="d/raw")) == ["raw/a.txt"]
    assert notices == ["Patterns that matched nothing (they start inside the folder that is loaded): d/raw"]
    assert refusal("d/raw/a.txt", exclude="*.txt").endswith("Left out (excluded): a.txt. Exclude less.")
    for wrong in ("", "[z-a]", [1], 7):
        with pytest.raises(ConfigError, match=r"^exclude"):
            load("d", exclude=wrong)


def test_a_skipped_folder_is_left_out_only_beneath_the_root(write, inputs, tmp_path):
    write({"a.txt": "a", "sub/out/rows.csv": "x"})
    os.symlink(".", "here")
    skip = [tmp_path / "sub/out"]
    assert inputs("here", skip=skip).left_out["sub/out/"] == "the run's own output, cache or trace"
    assert (list(inputs(".", skip=skip).files), list(inputs("sub/out", skip=skip).files)) == (["a.txt"], ["rows.csv"])


def test_files_are_listed_under_the_same_rules_with_nothing_converted(write):
    write({"d/a.txt": "a", "d/bad.pdf": "%PDF-1.4", "d/.env": "A=1", "d/deploy": KEY})
    write({"d/a.zip": zipped({"b.png": PNG, ".env": "A=1"})})
    listed, one = list_files(Path("d")), list_files("d/a.zip")
    assert (listed.context, listed.name) == ({}, "d")
    assert list(listed.files) == list(listed.only_files) == ["a.txt", "a.zip/b.png", "bad.pdf"]
    assert set(listed.left_out) == {".env", "deploy", "a.zip/.env"}
    assert (one.context, one.name, one.files) == ("", "a.zip", {"a.zip": os.path.realpath("d/a.zip")})
    os.mkfifo("fifo")
    for name, cause in [("fifo", "pipe"), ("gone", "does not exist")]:
        with pytest.raises(InputError, match=cause):
            list_files(name)


def mail(attachments):
    message = email.message.EmailMessage()
    message["From"], message["Subject"] = "ann@example.com", "Files"
    message.set_content("See attached.")
    for name, content in attachments.items():
        data = content.encode() if isinstance(content, str) else content
        message.add_attachment(data, "application", "octet-stream", filename=name)
    return message.as_bytes()


def test_attachments_are_read_by_the_same_rules(write, inputs, load):
    write({"a.eml": mail({"n.txt": "Café".encode("utf-16"), "b.png": PNG, "c.zip": zipped({"in/d.txt": "4417"})})})
    loaded = inputs(".")
    assert all(part in loaded.context["a.eml"] for part in ("Café", "b.png", "image", "[in/d.txt]\n4417"))
    assert list(loaded.files) == list(list_files(".").files) == ["a.eml"]
    assert load(".") == loaded.context
    assert inputs(".", exclude="*.zip").files == {} and "4417" not in load("a.eml", exclude="*.zip")


@pytest.mark.parametrize(
    "attachments",
    [
        {".env": "hunter2"},
        {"deploy": KEY + "hunter2"},
        {"a.zip": zipped({".env": "hunter2"})},
        {"a.7z": b"7z\xbc\xaf\x27\x1c"},
        {"forwarded.eml": mail({".env": "hunter2"})},
    ],
    ids=lambda attachments: next(iter(attachments)),
)
def test_a_mail_with_a_secret_gives_its_text_but_not_its_file(write, inputs, attachments):
    write({"a.eml": mail(attachments)})
    for loaded in (inputs("."), inputs("a.eml")):
        assert "See attached." in str(loaded.context) and "hunter2" not in str(loaded.context)
        assert loaded.files == {} and "withheld" in loaded.lines()[-1]
    assert (list_files(".").files, list(list_files(".").left_out)) == ({}, ["a.eml"])


def test_a_mail_that_cannot_be_checked_is_left_out(write, inputs):
    write({"a.eml": mail({".env": "x" * 2000}), "a.txt": "a"})
    assert list(inputs(".", max_bytes=1000).left_out) == ["a.eml"]


def test_a_database_that_is_still_open_gets_a_notice(tmp_path, inputs):
    database = sqlite3.connect(path := tmp_path / "a.db")
    database.executescript("pragma journal_mode=wal; create table t(a);")
    [(heading, keys)] = inputs(path).notes.items()
    assert "-wal" in heading
    assert keys == ["a.db"]
    database.close()
    assert not inputs(path).notes
