"""`ask` as an analyst uses it: files in and out, evidence, and a job that recurs."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest

from rlmenv import ConfigError, InputError
from tests.support.command import COMMAND, clean_environment
from tests.support.model_server import ModelServer
from tests.support.scripts import repl

JOB = repl("""
loud = llm_query_batched(context['notes.txt'].split())
open('output/loud.txt', 'w').write(' '.join(loud))
cite(context['notes.txt'][:7])
FINAL(len(loud))""")


def reply(request):
    if len(request.messages) == 1:
        return request.prompt.upper()
    return JOB if len(request.messages) == 2 else "FINAL_VAR(new_result)"


def test_a_job_in_its_own_folder_is_repeated_for_one_turn_and_the_new_rows(command):
    Path("logo.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(100))
    Path("draft.txt").write_text("no")
    with ModelServer(reply) as server:
        shared = [".", "--model", "m", "--base-url", server.base_url, "--out", "got", "--cache", "paid"]
        first = command("ask", "How many?", *shared, "--exclude", "draft.*", "--trace", "run.jsonl")
        assert first.stdout == "3\n" and "Evidence (notes.txt, line 1): one two" in first.stderr
        assert f"Saved: {Path('got/loud.txt').absolute()}" in first.stderr
        assert "matches" in command("replay", "run.jsonl").stderr

        Path("notes.txt").write_text("one two three four")
        second = json.loads(command("ask", "--like", "run.jsonl", *shared, "--json").stdout)
    assert (second["final_answer"], second["usage"]["calls"], second["cached_calls"]) == ("4", 2, 3)
    assert [(each["source"], each["line"], each["quote"]) for each in second["evidence"]] == [
        ("notes.txt", 1, "one two")
    ]
    assert [Path(path).read_text() for path in second["files"]] == ["ONE TWO THREE FOUR"]
    account = second["input"]
    assert (account["loaded"], list(account["only_files"]), account["allow_read"]) == (["notes.txt"], ["logo.png"], [])
    assert account["left_out"].keys() == {"draft.txt", "got/", "paid/", "run.jsonl"}


def test_a_trace_chooses_neither_the_endpoint_nor_the_cache_of_a_later_run(command):
    with ModelServer(repl("FINAL(1)")) as server:
        model = ["--model", "m", "--base-url", server.base_url]
        command("ask", "How many?", "notes.txt", *model, "--trace", "run.jsonl", "--cache", "paid")
        Path("paid").rename("moved")
        with pytest.raises(ConfigError, match="Nothing was sent"):
            command("ask", "--like", "run.jsonl", "notes.txt")
        with pytest.raises(InputError, match="only the new input"):
            command("ask", "--like", "run.jsonl", "Another question?", "notes.txt", *model)
        assert command("ask", "--like", "run.jsonl", "notes.txt", *model).stdout == "1\n"
        assert command("ask", "--resume", "run.jsonl", *model).stdout == "1\n"
    assert not Path("paid").exists()


def test_a_terminated_run_delivers_its_files_and_leaves_nothing_unpacked(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.txt", "text")
    (tmp_path / "temporary").mkdir()
    with ModelServer([repl("open('output/a', 'w').write('kept')"), repl("while True: pass")]) as server:
        words = [*COMMAND, "ask", "Q?", "a.zip", "--model", "m", "--base-url", server.base_url, "--out", "got"]
        environment = clean_environment(TMPDIR=str(tmp_path / "temporary"))
        with subprocess.Popen(words, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as run:
            next(line for line in run.stderr if "while True" in line)
            run.terminate()
            run.stderr.read()
    assert run.returncode == 143 and (tmp_path / "got" / "a").read_text() == "kept"
    assert not list((tmp_path / "temporary").glob("rlmenv-inputs-*"))
