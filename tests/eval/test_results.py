import asyncio
import json
import shutil
from pathlib import Path

import pytest

from rlmenv import ConfigError, InputError, ModelUnavailableError, RLMEnvError, load_model
from rlmenv.eval import evaluate, evaluate_async, read_summary
from rlmenv.eval.report import render_report
from rlmenv.rubrics import NumericRubric
from tests.eval.support import number_of, results_in, solver, write_tasks
from tests.support.model_server import ModelServer, Response

VERSION_1 = Path(__file__).with_name("version_1")
QUICK = {"methods": "plain", "traces": False, "concurrency": 1}


class Counting:
    def __init__(self):
        self.asked = []

    async def __call__(self, messages):
        self.asked.append(number_of(messages))
        return str(self.asked[-1] + 110)


@pytest.mark.parametrize(("cut", "redone"), [(0, []), (1, []), (2, [2]), (100, [2]), (10**6, [0, 1, 2])])
def test_a_results_file_that_was_cut_off_resumes(tmp_path, out, cut, redone):
    tasks, results = write_tasks(tmp_path, 3), out / "results.jsonl"
    evaluate(tasks, Counting(), out=out, **QUICK)
    results.write_bytes(results.read_bytes()[: -cut or None])
    summary = evaluate(tasks, model := Counting(), out=out, **QUICK)
    assert (model.asked, summary.episodes, summary.mean_reward) == (redone, 3, 1)
    assert [json.loads(line)["position"] for line in results.read_text().splitlines()] == [0, 1, 2]


def test_a_damaged_line_is_named_and_nothing_is_lost(tmp_path, out):
    tasks, results = write_tasks(tmp_path, 3), out / "results.jsonl"
    evaluate(tasks, Counting(), out=out, **QUICK)
    results.write_text(damaged := results.read_text().replace('"position":1', '"position":'))
    with pytest.raises(InputError, match="Line 2 "):
        evaluate(tasks, Counting(), out=out, **QUICK)
    assert results.read_text() == damaged


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"samples": 2}, "samples was 1 and is now 2"),
        ({"max_iterations": 3}, "max_iterations was 30 and is now 3"),
        ({"methods": "plain,repl"}, "methods"),
        ({"model": solver}, r"settings: model was 'Counting' and is now 'solver'\. "),
        ({"sub_model": solver}, "sub_model"),
        ({"rubric": NumericRubric()}, "rubric"),
        ({"tools": [number_of]}, "tools"),
        ({"tasks": "needle?count=1"}, "the tasks differ"),
    ],
)
def test_changed_settings_are_refused(tmp_path, out, change, named):
    options = {"tasks": write_tasks(tmp_path, 1), "model": Counting(), "out": out, **QUICK}
    evaluate(**options)
    before = {path: path.read_bytes() for path in out.iterdir()}
    with pytest.raises(ConfigError, match=named):
        evaluate(**options | change)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_what_does_not_decide_results_may_change(tmp_path, out):
    tasks = write_tasks(tmp_path, 1)
    evaluate(tasks, Counting(), out=out, **QUICK)
    moved = tasks.rename(tmp_path / "moved.jsonl")
    evaluate(moved, model := Counting(), out=out, methods="plain", concurrency=9, retries=0, max_batch_workers=2)
    assert model.asked == []


def test_a_folder_with_only_errors_takes_new_settings(tmp_path, out):
    async def misnamed(messages):
        raise ModelUnavailableError("down")

    tasks = write_tasks(tmp_path, 1)
    assert evaluate(tasks, misnamed, out=out, **QUICK).errors == 1
    assert evaluate(tasks, Counting(), out=out, **QUICK).mean_reward == 1


@pytest.mark.parametrize("name", ["results.jsonl", "report.html", "evaluation.json"])
def test_another_programs_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises((ConfigError, InputError), match=name):
        evaluate(write_tasks(tmp_path), Counting(), out=tmp_path, **QUICK)
    assert (tmp_path / name).read_text() == "mine"


async def test_two_evaluations_cannot_share_a_folder(tmp_path, out):
    started, release = asyncio.Event(), asyncio.Event()

    async def model(messages):
        started.set()
        await release.wait()
        return "110"

    tasks = write_tasks(tmp_path, 1)
    first = asyncio.create_task(evaluate_async(tasks, model, out=out, **QUICK))
    await started.wait()
    with pytest.raises(ConfigError, match="Another evaluation is running"):
        await evaluate_async(tasks, model, out=out, **QUICK)
    release.set()
    assert (await first).episodes == 1


def test_a_folder_that_cannot_be_written_stops_the_evaluation(tmp_path, out):
    async def model(messages):
        asked.append(messages)
        (out / "results.jsonl").unlink()
        (out / "results.jsonl").mkdir()
        return "110"

    asked = []
    with pytest.raises(RLMEnvError, match="Cannot write to"):
        evaluate(write_tasks(tmp_path, 3), model, out=out, **QUICK)
    assert len(asked) == 1


def test_no_file_holds_a_credential(tmp_path, out):
    key, in_query = "key-0123456789abcdef", "sig-0123456789abcdef"
    with ModelServer([f"FINAL({key})", Response(f"{key} and {in_query} are bad", status=400)]) as server:
        model = load_model("m", base_url=f"{server.base_url}?sig={in_query}", api_key=key)
        summary = evaluate(write_tasks(tmp_path, 2), model, out=out, concurrency=1, retries=0, system_prompt=key)
    assert (summary.scored, summary.errors) == (1, 1)
    assert not [path for path in out.rglob("*") if path.is_file() and b"0123456789abcdef" in path.read_bytes()]


def test_version_1_opens(out):
    """The sample is never regenerated: it stands for the folders that users have."""
    shutil.copytree(VERSION_1, out)
    summary = read_summary(out)
    assert (summary.scored, summary.unscored, summary.errors, summary.missing) == (5, 1, 1, 1)
    assert (summary.by_method["plain"].mean_reward, summary.by_method["rlm"].mean_reward) == (0.5, 1)
    assert results_in(out)[0].final_answer == "110"
    assert "tasks.jsonl" in render_report(out, summary)


def test_version_1_resumes(out):
    shutil.copytree(VERSION_1, out)
    with ModelServer(lambda request: f"FINAL({number_of(request.messages) + 110})") as server:
        stored = json.loads((out / "evaluation.json").read_text())["settings"]
        options = {name: stored[name] for name in ("methods", "timeout_s", "price", "max_iterations")}
        summary = evaluate(out / "tasks.jsonl", "m", base_url=server.base_url, out=out, **options)
    assert (len(server.requests), summary.scored, summary.unscored, summary.errors) == (2, 7, 1, 0)


def test_a_later_version_is_refused_and_later_fields_are_not(out):
    shutil.copytree(VERSION_1, out)
    results, header = out / "results.jsonl", out / "evaluation.json"
    results.write_text(results.read_text().replace('{"task_id"', '{"added":1,"task_id"'))
    assert read_summary(out).scored == 5
    header.write_text(header.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(InputError, match="Upgrade rlmenv"):
        read_summary(out)
