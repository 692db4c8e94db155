"""`input/` and `output/`, and the objects that a Python caller may put in a context."""

import asyncio
import contextlib
import os
import pickle
import sqlite3
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from rlmenv import ConfigError, InputError, LocalRLMRunner, TraceFile, load_inputs, replay_trace
from tests.support.scripts import Script, by_task, repl


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    Path("data").mkdir()
    Path("data/readme.txt").write_text("Sales.\n")
    Path("data/.env").write_text("KEY=hunter2\n")
    with contextlib.closing(sqlite3.connect("data/sales.db")) as database:
        database.executescript("pragma journal_mode=wal; create table sales(n); insert into sales values (40), (2);")


SUM = """
import glob, shutil, sqlite3
for path in glob.glob('input/sales.db*'):
    shutil.copy(path, '.')
FINAL(sqlite3.connect('sales.db').execute('select sum(n) from sales').fetchone()[0])"""


def run(code, context="", *, out=None, trace=None, **options):
    return LocalRLMRunner(Script(repl(code)), max_iterations=1, **options).run(context, "Work.", out=out, trace=trace)


def tree(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in Path(folder).rglob("*") if path.is_file()}


def test_the_model_is_told_of_every_file_and_code_opens_a_database():
    Path("extra").mkdir()
    model = Script(repl(SUM))
    assert LocalRLMRunner(model, readable_paths=["extra"]).run(load_inputs("data"), "Sum?").final_answer == "42"
    for told in ("`input/`", "(SQLite database): sales.db", "secrets): .env", "NAME-wal", "`output/`", "/extra."):
        assert told in model.heard(0)


def test_a_database_that_is_in_use_gives_all_of_its_rows():
    with contextlib.closing(sqlite3.connect("data/sales.db")) as database:
        database.executescript("insert into sales values (1)")
        assert run(SUM, load_inputs("data")).final_answer == "43"


def test_code_that_reads_only_a_file_is_not_taken_for_a_guess():
    Path("data/readme.txt").write_text("Sales.\n" * 1000)
    assert LocalRLMRunner(Script(repl(SUM))).run(load_inputs("data"), "Sum?").iterations == 1


def test_inputs_are_read_only_and_what_was_left_out_is_out_of_reach():
    code = """
import os
real = os.path.dirname(os.path.realpath('input/readme.txt'))
def fails(path, mode):
    try:
        open(path, mode)
    except OSError:
        return True
tries = [('input/readme.txt', 'w'), ('input/new', 'w'), ('input/.env', 'r'), (real + '/.env', 'r')]
FINAL([sorted(os.listdir('input')), all(fails(*each) for each in tries)])"""
    assert run(code, load_inputs("data")).final_answer == "[['readme.txt', 'sales.db'], True]"


def test_with_no_isolation_a_cell_writes_to_a_copy():
    run("open('input/readme.txt', 'w').write('gone')\nFINAL(1)", load_inputs("data"), isolation="none")
    assert Path("data/readme.txt").read_text() == "Sales.\n"


def test_a_child_reads_inputs_and_its_files_are_delivered():
    child = repl("open('output/a.txt', 'w').write(open('input/readme.txt').read())\nFINAL(1)")
    model = by_task(root=repl("open('output/a.txt', 'w').write('root')\nFINAL(rlm_query('kid', context=1))"), kid=child)
    result = LocalRLMRunner(model).run(load_inputs("data"), "root", out="got", trace="run.jsonl")
    assert tree("got") == {"a.txt": "Sales.\n", "a-2.txt": "root"} and len(result.files) == 2
    assert replay_trace("run.jsonl", context=load_inputs("data")).matches
    assert LocalRLMRunner(model).resume("run.jsonl", context=load_inputs("data"), out="got").files == result.files
    with pytest.raises(InputError, match="Give its input"):
        replay_trace("run.jsonl")


def test_frames_arrays_bytes_and_paths_arrive_as_themselves(monkeypatch):
    frame = pd.DataFrame({"zip": ["007", None], "day": pd.to_datetime(["2024-01-02", "2024-01-03"])})
    context = {"frame": frame, "more": [np.eye(2), (b"\xff", np.int8(3))], "db": Path("data/sales.db")}
    context |= {"all": Path("data"), "text": "plain"}
    code = """
frame, (array, (data, number)) = context['frame'], context['more']
FINAL([frame.zip[0], str(frame.day[1].date()), array.shape, data, int(number), context['db'].read_bytes()[:6],
       sorted(path.name for path in context['all'].iterdir())])"""
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    model = Script(repl(code))
    result = LocalRLMRunner(model).run(context, "Look.", trace="run.jsonl")
    assert result.final_answer == str(["007", "2024-01-03", (2, 2), b"\xff", 3, b"SQLite", ["readme.txt", "sales.db"]])
    assert "pandas DataFrame of shape (2, 2) with columns 'zip'" in model.heard(0) and "data/.env" in model.heard(0)
    assert context["frame"] is frame and replay_trace("run.jsonl", context=context).matches


def test_a_stored_array_replays_and_a_missing_path_is_refused():
    assert run("FINAL(context.sum())", np.arange(100_000), trace="run.jsonl").final_answer == "4999950000"
    assert replay_trace("run.jsonl").matches
    with pytest.raises(InputError, match="does not exist"):
        run("FINAL(1)", [Path("missing.csv")])


def test_a_trace_cannot_reach_a_file_other_than_the_one_that_it_was_recorded_on():
    run(SUM, load_inputs("data"), trace=TraceFile("run.jsonl", paths=["data"]))
    assert replay_trace("run.jsonl").matches
    with contextlib.closing(sqlite3.connect("data/sales.db")) as database:
        database.executescript("insert into sales values (1)")
    assert replay_trace("run.jsonl").divergence.where == "input"


def test_a_trace_cannot_reach_what_a_files_text_does_not_show():
    Path("page.html").write_text("<p>Hello<script>KEY=dummy</script>")
    run("FINAL(1)", load_inputs("page.html"), trace=TraceFile("run.jsonl", paths=["page.html"]))
    Path("page.html").write_text("<p>Hello<script>KEY=a1b2c</script>")
    assert replay_trace("run.jsonl").divergence.where == "input"


def test_a_renamed_file_and_a_folder_that_got_the_runs_files_are_no_change():
    run("FINAL(open('input/readme.txt').read())", load_inputs("data/readme.txt"), trace="one.jsonl")
    Path("moved.txt").write_text("Sales.\n")
    assert replay_trace("one.jsonl", context=load_inputs("moved.txt")).matches
    code = "open('output/a.txt', 'w').write('a')\nopen('output/b.bin', 'wb').write(bytes(9))\nuser_input = FINAL(1)"
    run(code, load_inputs("data"), out="data", trace=TraceFile("data/run.jsonl", paths=["data"]))
    run(code, load_inputs("data"), out="got", trace="stored.jsonl")
    assert replay_trace("data/run.jsonl").matches and replay_trace("stored.jsonl").matches


def test_a_file_that_was_left_open_is_whole_and_one_beside_the_folder_is_reported():
    code = "import csv\nwriter = csv.writer(open('output/rows.csv', 'w'))\nwriter.writerows([n] for n in range(3000))"
    result = run(code + "\nopen('chart.png', 'wb').write(b'x')\nFINAL(1)", out="got")
    assert len(tree("got")["rows.csv"].split()) == 3000 and list(result.undelivered) == ["../chart.png"]


def test_only_plain_files_within_the_limit_are_delivered():
    code = """
import os
os.makedirs('output/deep/er')
open('output/deep/er/rows.csv', 'w').write('a,b')
open('output/.bashrc', 'w').write('x')
open('output/\\x1b[2J', 'w').write('x')
open('output/huge', 'w').truncate(10**8)
os.symlink(os.path.realpath('input/readme.txt').replace('readme.txt', '.env'), 'output/link')
os.symlink('/etc', 'output/folder')
os.mkfifo('output/pipe')
FINAL(1)"""
    result = run(code, load_inputs("data"), out="got", max_out_bytes=1000)
    assert tree("got") == {"deep/er/rows.csv": "a,b"} and result.files == [Path("got/deep/er/rows.csv").absolute()]
    assert result.undelivered.keys() == {".bashrc", "\x1b[2J", "huge", "link", "folder", "pipe"}
    assert "max_out_bytes" in result.undelivered["huge"]


def test_an_output_folder_that_is_a_link_delivers_nothing():
    result = run(
        f"import os\nos.rmdir('output')\nos.symlink({os.path.abspath('data')!r}, 'output')\nFINAL(1)", out="got"
    )
    assert (result.files, result.undelivered) == ([], {"output": "it is a link"})


def test_a_users_files_and_links_are_never_written_over_or_through():
    Path("got").mkdir()
    Path("got/mine.txt").write_text("mine")
    Path("got/dangling.txt").symlink_to("../data/new.txt")
    Path("got/sub").symlink_to("../data")
    code = "import os\nos.mkdir('output/sub')\nfor name in 'mine', 'dangling', 'sub/readme':"
    code += "\n    open(f'output/{name}.txt', 'w').write('new')\nFINAL(1)"
    before = sorted(os.listdir("data"))
    for _ in range(2):  # The second time, the same files are there already.
        files = [str(path.relative_to(Path("got").absolute())) for path in run(code, out="got").files]
        assert files == ["dangling-2.txt", "mine-2.txt", "sub-2/readme.txt"]
    assert Path("got/mine.txt").read_text() == "mine" and sorted(os.listdir("data")) == before


def test_with_no_folder_named_files_are_kept_and_that_is_said_even_if_the_run_raises(caplog):
    def model(messages):
        if len(messages) > 2:
            raise RuntimeError("down")
        return repl("open('output/a.txt', 'w').write('kept')")

    with pytest.raises(Exception, match="down"):
        LocalRLMRunner(model).run("", "Write.")
    [kept] = Path("temporary").glob("rlmenv-output-*")
    assert tree(kept) == {"a.txt": "kept"} and str(kept) in caplog.text


async def test_a_cancelled_run_delivers_its_files():
    async def stop():
        task.cancel()

    runner = LocalRLMRunner(
        Script(repl("open('output/a.txt', 'w').write('kept')\nstop()\nwhile 1: pass")), tools=[stop]
    )
    task = asyncio.create_task(runner.run_async("", "Write.", out="got"))
    with pytest.raises(asyncio.CancelledError):
        await task
    assert tree("got") == {"a.txt": "kept"}


def test_each_question_and_branch_delivers_only_what_it_changed():
    cells = (f"open('output/{name}', 'w').write('{name}')\nFINAL(1)" for name in "abc")
    with LocalRLMRunner(Script(*map(repl, cells))).conversation("", out="got") as conversation:
        first = conversation.ask("One.")
        with conversation.fork() as branch:
            results = [first, branch.ask("Two."), conversation.ask("Three.")]
    assert [[path.name for path in result.files] for result in results] == [["a"], ["b"], ["c"]]


def test_a_folder_that_cannot_take_files_is_refused_before_any_call():
    model = Script("unused")
    with pytest.raises(ConfigError, match="Name another folder"):
        LocalRLMRunner(model).run("", "Write.", out="data/readme.txt")
    assert not model.turns
