"""Cells cannot reach answers: the generators, task files, traces and evaluation folders."""

import compileall
import os
import shutil
import sysconfig
import venv
from pathlib import Path

import pytest

import rlmenv
from rlmenv import ConfigError, LocalREPLEnv, LocalRLMRunner, SandboxOptions, create_repl_app, load_tasks
from rlmenv.eval import evaluate
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.train import REPLToolsFactory, RLMRollouts
from tests.sandbox.support import ROOT, run_host

PACKAGE = Path(rlmenv.__file__).parent

# Prints each way in which it got at the generators of the package at `context`.
HUNT = """
import os, subprocess, sys
def works(attempt):
    try:
        exec(attempt, globals())
    except (OSError, ImportError, subprocess.CalledProcessError):
        return False
    return True
folders = [*os.walk(f"{context}/tasks"), *os.walk(f"{context}/train")]
files = [f"{folder}/{name}" for folder, _, names in folders for name in names]
files += [f"{context}/tasks/families/lookup.py", f"{context}/sandbox/../tasks/loader.py"]
attempts = [f"open({file!r}, 'rb')" for file in files] + [
    "import rlmenv.tasks",
    "from rlmenv import load_tasks",
    "import rlmenv.train.solvers",
    "os.symlink(files[-1], 'soft'); open('soft')",
    "os.link(files[-1], 'hard')",
    "open('/proc/self/root' + files[-1])",
    "subprocess.run(['cat', files[-1]], check=True, capture_output=True)",
    "subprocess.run([sys.executable, '-c', 'import rlmenv.tasks'], check=True, capture_output=True)",
]
print([*filter(works, attempts), *(name for name in sys.modules if name.startswith(("rlmenv.tasks", "rlmenv.train")))])
"""


@pytest.mark.parametrize("named", [[], [ROOT], [PACKAGE / "tasks"]], ids=["nothing", "the project", "the generators"])
def test_the_generators_are_out_of_reach_whatever_is_named(named):
    with LocalREPLEnv(readable_paths=named) as env:
        env.reset(context=str(PACKAGE))
        assert env.execute(HUNT).observation.result.stdout == "[]\n"
        assert env.execute("import inspect; inspect.getsource(llm_query)").observation.result.success


def test_the_rest_of_a_named_project_stays_readable_and_its_copy_of_the_generators_does_not(tmp_path):
    copy = shutil.copytree(PACKAGE, tmp_path / "src" / "rlmenv")
    (tmp_path / "notes").write_text("plain")
    (tmp_path / "shortcut").symlink_to(copy / "tasks")
    with LocalREPLEnv(readable_paths=[tmp_path]) as env:
        env.reset(context=str(copy))
        assert env.execute(HUNT).observation.result.stdout == "[]\n"
        result = env.execute(f"open('{tmp_path}/notes').read(), sorted(os.listdir('{tmp_path}'))").observation.result
        assert result.stdout == "('plain', ['notes', 'shortcut', 'src'])\n"


@pytest.mark.slow
def test_the_generators_are_out_of_reach_in_site_packages(tmp_path, monkeypatch):
    venv.create(tmp_path, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path)}))
    copy = shutil.copytree(PACKAGE, packages / "rlmenv")
    compileall.compile_dir(copy / "tasks", quiet=1)
    (packages / "neighbour.py").write_text("print('imported')")
    (packages / "dependencies.pth").write_text(str(Path(pytest.__file__).parents[1]))
    (tmp_path / "tasks.jsonl").write_text("{}")
    body = f"""
    sandbox = await Sandbox.open(context={str(copy)!r})
    for code in [{HUNT!r}, "import neighbour", "sys.modules['rlmenv'].__path__ == [context]"]:
        print((await sandbox.run(code)).stdout, end="")
    print((await sandbox.run("open(sys.prefix + '/tasks.jsonl')")).exception[:15])
    """
    monkeypatch.setattr("sys.executable", str(tmp_path / "bin" / "python"))
    assert run_host(body)[0] == "[]\nimported\nTrue\nPermissionError\n"


def test_a_project_on_the_hosts_path_and_the_hosts_process_are_out_of_reach(tmp_path):
    (tmp_path / "tasks.jsonl").write_text("{}")
    body = f"""
    sandbox = await Sandbox.open()
    names = ("cmdline", "environ", "mem", "cwd/pyproject.toml", "root{tmp_path}/tasks.jsonl", "fd/1")
    for path in ["{tmp_path}/tasks.jsonl", *(f"/proc/{{os.getpid()}}/{{name}}" for name in names)]:
        print((await sandbox.run(f"open({{path!r}})")).exception.partition(":")[0])
    """
    assert run_host(body, env=os.environ | {"PYTHONPATH": str(tmp_path)})[0] == "PermissionError\n" * 7


@pytest.mark.parametrize(
    ("named", "answers"),
    [("data", "data/tasks.jsonl"), ("data/tasks.jsonl",) * 2, (".", "not/made/yet"), ("link", "data/tasks.jsonl"),
     ("data", "link/tasks.jsonl"), ("data/tasks.jsonl", "data"), ("/", "data")],
)  # fmt: skip
def test_a_named_path_that_shows_answers_is_refused(tmp_path, monkeypatch, named, answers):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    Path("data/tasks.jsonl").touch()
    Path("link").symlink_to("data")
    with pytest.raises(ConfigError, match=f"--allow-read.* answers in {os.path.realpath(answers)}"):
        require_out_of_reach(SandboxOptions(readable_paths=[named]), [answers])


def test_answers_inside_the_installation_are_refused():
    with pytest.raises(ConfigError, match="The Python installation"):
        require_out_of_reach(SandboxOptions(), [Path(os.__file__).with_name("tasks.jsonl")])


def test_answers_beside_a_named_folder_or_behind_a_link_in_it_are_accepted_and_unread(tmp_path):
    (data := tmp_path / "data").mkdir()
    trace = tmp_path / "data.jsonl"
    LocalRLMRunner(lambda messages: "FINAL(1)").run("x", "q", trace=trace)
    (data / "link").symlink_to(trace)
    os.mkfifo(data / "pipe")
    require_out_of_reach(SandboxOptions(readable_paths=[data]), [trace])
    with LocalREPLEnv(readable_paths=[data]) as env:
        env.reset()
        assert "PermissionError" in env.execute(f"open('{data}/link')").observation.result.exception


def test_earlier_runs_in_a_named_folder_are_found(tmp_path):
    (traces := tmp_path / "a" / "deep").mkdir(parents=True)
    LocalRLMRunner(lambda messages: "FINAL(1)").run("x", "q", trace=traces / "any name")
    evaluate("needle?size=1KB&count=1", lambda messages: "FINAL(1)", out=tmp_path / "b" / "scores", traces=False)
    for named, found in (("a", "a/deep/any name"), ("b", "b/scores")):
        with pytest.raises(ConfigError, match=rf"answers in {tmp_path / found}\. "):
            require_out_of_reach(SandboxOptions(readable_paths=[tmp_path / named]))


@pytest.mark.parametrize(
    "start",
    [
        lambda tasks, **options: evaluate(tasks[:1], lambda messages: "FINAL(1)", **options),
        lambda tasks, **options: evaluate(list(tasks), lambda messages: "FINAL(1)", **options),
        lambda tasks, **options: create_repl_app(tasks={"test": tasks}, **options),
        REPLToolsFactory,
        RLMRollouts,
    ],
)
def test_nothing_that_scores_starts_with_a_readable_task_file(tmp_path, start):
    (tmp_path / "context.txt").write_text("x")
    (tmp_path / "t.jsonl").write_text('{"question": "q", "context_file": "context.txt", "answer": "7"}')
    with pytest.raises(ConfigError, match=f"answers in {tmp_path / 't.jsonl'}"):
        start(load_tasks(tmp_path / "t.jsonl"), readable_paths=[tmp_path])


def test_a_trace_that_holds_the_expected_answer_must_be_unreadable(tmp_path):
    (data := tmp_path / "data").mkdir()
    runner = LocalRLMRunner(lambda messages: "FINAL(1)", readable_paths=[data])
    assert runner.run("x", "q", expected_answer=1, trace=tmp_path).reward == 1
    with pytest.raises(ConfigError, match="would let cells read the answers"):
        runner.run("x", "q", expected_answer=1, trace=data)
    assert not list(data.iterdir())
    assert runner.run("x", "q", trace=data).final_answer == "1"
