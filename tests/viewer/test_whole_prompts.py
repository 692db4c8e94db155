"""`rlmenv view --whole-prompts`, and what a page says of the text that it lacks."""

import json
import shlex
from pathlib import Path

import pytest

from rlmenv import LocalRLMRunner, TraceFile, evaluate, load_context, load_tasks
from rlmenv.eval import read_results
from rlmenv.replay import replay_prompts
from tests.support.command import rlmenv
from tests.support.scripts import is_subcall, repl
from tests.viewer.runs import data_in, page_data

RELEASE_1 = Path(__file__).parents[1] / "release_1"
LOG = "-" * 3000 + "needle" + "-" * 3000


def reader(code="llm_query(context)"):
    return lambda messages: "Nothing." if is_subcall(messages) else repl(f"{code}\nFINAL(1)")


def view(trace, *arguments):
    return rlmenv("view", trace, "--no-open", *arguments, cwd=trace.parent)


def prompts_in(shown):
    return [text["text"] for node in shown["nodes"] for text in node["texts"] if text["title"] == "Prompt"]


def test_code_runs_only_on_request_and_only_in_the_sandbox_that_the_user_allows(tmp_path):
    sign = tmp_path / "ran"
    model = reader(f"open({str(sign)!r}, 'w').close()\nllm_query(context)")
    trace = LocalRLMRunner(model, isolation="none").run(LOG, "q", trace=tmp_path / "run.jsonl").trace_path
    sign.unlink()
    (tmp_path / "rlmenv.toml").write_text("isolation = 'strict'")
    assert view(trace).stderr == "" and "needle" not in prompts_in(data_in(tmp_path / "run.html"))[0]

    done = view(trace, "--whole-prompts")
    assert "Defaults from rlmenv.toml: isolation." in done.stderr and "rebuilt: 0 of 1. A replay cannot" in done.stderr
    [notice] = data_in(tmp_path / "run.html")["notices"]
    assert "A replay cannot" in notice and "--whole-prompts" not in notice and not sign.exists()

    assert view(trace, "--whole-prompts", "--isolation", "none").stderr == "Long prompts rebuilt: 1 of 1.\n"
    assert prompts_in(data_in(tmp_path / "run.html")) == [LOG] and sign.exists()


@pytest.mark.slow
def test_an_input_that_has_moved_is_given_after_the_trace(tmp_path):
    (log := tmp_path / "a.log").write_text(LOG)
    LocalRLMRunner(reader()).run(load_context(log), "q", trace=TraceFile(trace := tmp_path / "run.jsonl", paths=log))
    log.rename(tmp_path / "b.log")
    for arguments, advice in [
        (["--whole-prompts"], "If it has moved, give it."),
        (["b.log"], "need --whole-prompts"),
        (["--whole-prompts", "--tasks", "needle"], "not from an evaluation"),
    ]:
        refused = view(trace, *arguments)
        assert refused.returncode == 2 and advice in refused.stderr
    assert view(trace, "b.log", "--whole-prompts").stdout == f"{tmp_path / 'run.html'}\n"
    assert prompts_in(data_in(tmp_path / "run.html")) == [LOG]


def evaluated(tasks, folder):
    evaluate(tasks, reader(), out=folder)
    [result] = read_results(folder)
    return folder / result.trace


@pytest.mark.slow
def test_a_familys_task_is_made_again_from_its_id(tmp_path):
    tasks = load_tasks("needle", count=1, sizes="5KB")
    assert replay_prompts(evaluated(tasks, tmp_path)) == {"q1.t1.c1.s1": tasks[0].load_context()}


def follow_notice(page, folder, file=""):
    """Run the command in a page's notice word for word, with `file` for FILE, and give what the new page holds."""
    command = data_in(page)["notices"][0].splitlines()[1]
    assert str(folder) not in command and ("FILE" in command) is bool(file)
    done = rlmenv(*shlex.split(command.replace("FILE", file))[1:], "--no-open", cwd=folder)
    assert done.stderr == "Long prompts rebuilt: 1 of 1.\n"
    return data_in(folder / done.stdout.strip())


@pytest.mark.parametrize("given", ["my runs/run.jsonl", "./-runs/run.jsonl", "{folder}/runs/run.jsonl"])
@pytest.mark.slow
def test_the_notices_command_works_from_the_folder_where_the_view_was_made(tmp_path, given):
    (trace := tmp_path / given.format(folder=tmp_path)).parent.mkdir()
    LocalRLMRunner(reader()).run(LOG, "q", trace=trace)
    rlmenv("view", given.format(folder=tmp_path), "--no-open", cwd=tmp_path)
    assert prompts_in(follow_notice(trace.with_suffix(".html"), tmp_path)) == [LOG]


@pytest.fixture
def task_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tasks.jsonl").write_text(json.dumps({"context": LOG, "question": "q", "answer": "1"}))
    Path("lab.csv").write_text("text,label\n" + "".join(f"Some text number {n},{'abc'[n % 3]}\n" for n in range(900)))


@pytest.mark.parametrize(
    ("source", "file"),
    [
        ("needle?size=5KB&count=1", ""),
        ("tasks.jsonl", "tasks.jsonl"),
        ("labels?csv=lab.csv&size=5KB&split=train&seed=3&count=1", "lab.csv"),
    ],
)
@pytest.mark.slow
def test_the_notice_in_a_reports_view_works_and_leaves_that_view_alone(task_files, tmp_path, source, file):
    tasks = load_tasks(source)
    page = evaluated(tasks, Path("e1")).with_suffix(".html")
    before = page.read_text()
    assert prompts_in(follow_notice(page, tmp_path, file)) == [tasks[0].load_context()]
    assert page.read_text() == before and "Back to the report" in before


@pytest.mark.slow
def test_a_task_from_a_file_needs_that_file(task_files, tmp_path):
    refused = view(evaluated(load_tasks("tasks.jsonl"), tmp_path / "out"), "--whole-prompts")
    assert (refused.returncode, refused.stderr) == (
        2,
        "rlmenv: This trace does not hold its task's context. Add --tasks FILE. FILE is the evaluation's task file.\n",
    )


@pytest.mark.slow
def test_a_task_from_labelled_texts_is_refused_with_the_form_that_works(task_files, tmp_path):
    trace = evaluated(load_tasks("labels?csv=lab.csv&size=5KB&count=1"), tmp_path / "out")
    for arguments in ([], ["--tasks", tmp_path / "lab.csv"]):
        refused = view(trace, "--whole-prompts", *arguments)
        assert refused.returncode == 2 and refused.stderr.count("--tasks") == 1
        assert "--tasks 'labels?csv=FILE&size=5KB&split=test&seed=0&count=1'" in refused.stderr


def test_the_first_releases_prompts_are_rebuilt_and_its_childrens_contexts_are_said_to_be_missing(tmp_path):
    trace = RELEASE_1 / "long_prompts.jsonl"
    shown = page_data(trace, out=tmp_path, prompts=replay_prompts(trace))
    assert prompts_in(shown) == [f"Find it: {LOG}", LOG]
    assert shown["notices"] == [
        "Text is left out of 1 child run. The release that wrote this trace did not record a child's context."
    ]


def test_a_prompt_that_a_backend_answered_is_said_to_be_missing(tmp_path):
    class Backend:
        def query(self, prompt, model=None):
            return "Nothing."

        def query_batched(self, prompts, model=None):
            return ["Nothing."] * len(prompts)

        recursive_query, recursive_query_batched = query, query_batched

    runner = LocalRLMRunner(reader(), backend_factory=lambda *arguments, **options: Backend())
    [notice] = page_data(runner.run(LOG, "q", trace=tmp_path).trace_path)["notices"]
    assert notice.startswith("Text is left out of 1 sub-call. A trace does not record a prompt that a backend")
