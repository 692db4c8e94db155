import gzip
import io
import logging
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rlmenv import load_context


def test_one_file_is_a_string_and_anything_else_a_sorted_mapping(write, load):
    write({"b/x.txt": "b", "a/x.txt": "a", "a/deep/y.txt": "y"})
    assert load("a/x.txt") == load([Path("a/x.txt")]) == "a"
    assert list(load("b/x.txt", "a/x.txt").items()) == [("a/x.txt", "a"), ("b/x.txt", "b")]
    assert load("b") == load("b/") == load("b/*") == load("a/../b") == {"x.txt": "b"}
    assert list(load(["b", "a", "a/x.txt", "./a"])) == ["a/deep/y.txt", "a/x.txt", "b/x.txt"]


@pytest.mark.parametrize(
    ("pattern", "keys"),
    [
        ("*.log", ["a.log"]),
        ("**/*.log", ["a.log", "app/b.log", "app/old/c.log"]),
        ("*/*.log", ["app/b.log", "vendor/v.log"]),
        ("app/**", ["b.log", "old/c.log"]),
        ("ap?", ["app/b.log", "app/old/c.log"]),
        (".*.log", [".hidden.log"]),
        ("[ab].log", ["a.log"]),
        ("run [1]/*.txt", ["r[0].txt"]),
    ],
)
def test_globs(write, load, pattern, keys):
    names = ["a.log", ".hidden.log", "app/b.log", "app/old/c.log", "vendor/v.log", "run [1]/r[0].txt"]
    write(dict.fromkeys(names, "x") | {".gitignore": "vendor/\n/a.log\n"})
    assert list(load(pattern)) == keys


def test_an_existing_path_with_brackets_is_a_path(write, load):
    write({"report[1].txt": "this", "report1.txt": "not this"})
    assert load("report[1].txt") == "this"


def test_a_home_folder_is_expanded(write, load, monkeypatch, tmp_path):
    write({"a.txt": "a"})
    monkeypatch.setenv("HOME", str(tmp_path))
    assert (load("~/a.txt"), load("~/*.txt")) == ("a", {"a.txt": "a"})


def test_standard_input_keeps_apart_from_a_file_of_that_name(write, load, monkeypatch):
    write({"stdin": "file"})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("piped é".encode("utf-16"))))
    assert load("-", "stdin", "-") == {"stdin": "file", "stdin (2)": "piped é"}


def test_process_substitution_and_a_pipe_from_a_shell():
    code = "import sys; from rlmenv.inputs import load_context; print(load_context(sys.argv[1:]))"
    script = 'echo three | gzip | "$0" -c "$1" <(echo one) <(echo two) -'
    output = subprocess.check_output(["bash", "-c", script, sys.executable, code], text=True)
    assert output == "{'pipe': 'one\\n', 'pipe (2)': 'two\\n', 'stdin': 'three\\n'}\n"


def test_a_named_fifo_is_read(write, load):
    os.mkfifo("feed")
    threading.Thread(target=Path("feed").write_text, args=["line\n" * 50_000], daemon=True).start()
    assert load("feed") == "line\n" * 50_000


def test_a_stream_that_gives_a_byte_at_a_time_is_read_whole(load):
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(1)

    assert load(Trickle(gzip.compress(b"slowly"))) == "slowly"


def test_a_terminal_is_refused_instead_of_waited_for(refusal, monkeypatch):
    controller, terminal = os.openpty()
    with open(controller), open(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert "nothing piped in" in refusal("-")


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        (["server.lgo"], "server.lgo does not exist. Did you mean server.log?"),
        (["server.log", "gone/x"], "gone/x does not exist."),
        (["*.csv"], "*.csv does not exist and matches no file"),
        (["https://example.invalid/a?b"], "Download it first"),
        (["empty"], "empty is empty."),
        (["blank"], "blank is empty."),
        (["empty.gz"], "empty.gz is empty."),
        (["hollow"], "hollow is empty."),
        (["loop"], "loop cannot be read"),
        (["pasted text\n" * 1000], "cannot be read"),
        ([""], "not a path"),
        ([b"bytes"], "not bytes"),
        ([], "nothing to load"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_source_and_the_cause(write, refusal, sources, message):
    write({"server.log": "x", "empty": "", "blank": "\ufeff \r\n", "empty.gz": gzip.compress(b"")})
    os.mkdir("hollow")
    os.symlink("loop", "loop")
    assert message in refusal(*sources) and len(refusal(*sources)) < 400


def test_notices_are_logged_by_default(write, caplog):
    write({"a.txt": "a", ".env": "KEY=1"})
    load_context(".")
    assert caplog.record_tuples == [("rlmenv", logging.WARNING, "Left out (may hold secrets): .env")]


def test_importing_loads_no_package_that_only_some_inputs_need():
    code = "import sys, rlmenv.inputs; print({'pypdf', 'pathspec'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_an_environment_imports_no_reader_until_one_is_used():
    code = """
import sys
from rlmenv import LocalREPLEnv, Rubric
assert "rlmenv.inputs.loader" not in sys.modules
from rlmenv.inputs import *
assert load_context is sys.modules["rlmenv.inputs.loader"].load_context
"""
    subprocess.run([sys.executable, "-c", code], check=True)
