import asyncio
import json
import subprocess
import time

import pytest
from typer.testing import CliRunner

from rlmenv import ConfigError, InputError
from rlmenv.cli.main import app
from tests.eval.support import SOLUTION, number_of, results_in, write_tasks
from tests.support.command import COMMAND, clean_environment
from tests.support.model_server import ModelServer, Response


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def run(server, *arguments):
    arguments = ["eval", *map(str, arguments), "--model", "m", "--base-url", server.base_url]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_comparison_is_one_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ModelServer("FINAL(0)") as server:
        done = run(server, "needle", "--size", "1KB,2KB", "--count", 2, "--compare", "--truncate-to", "1KB")
    [folder] = (tmp_path / "evals").iterdir()
    assert done.exit_code == 0 and done.stdout.split()[:4] == ["plain", "repl", "depth1", "depth2"]
    assert "In all: 8 episodes" in done.stdout and f"Report: evals/{folder.name}/report.html" in done.stderr


def test_the_table_names_each_group_of_sizes_by_its_range(tmp_path, out):
    sizes = [1_900, 2_100, 5_000, 5_200]
    rows = [{"task_prompt": f"Add up, number {n}.", "context": "x" * sizes[n], "expected_answer": 1} for n in range(4)]
    (path := tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with ModelServer(lambda request: f"FINAL({int(number_of(request.messages) < 3)})") as server:
        lines = [
            " ".join(line.split()) for line in run(server, path, "--out", out, "--methods", "plain").stdout.split("\n")
        ]
    start = lines.index("Mean reward by size plain") + 1
    assert lines[start : start + 2] == ["1.9 to 2.1 KB 1.000 (n=2)", "5 to 5.2 KB 0.500 (n=2)"]


def test_errors_reach_the_json_and_the_exit_status(tmp_path, out):
    with ModelServer([SOLUTION, Response("bad \x1b[2J prompt", status=400)]) as server:
        done = run(server, write_tasks(tmp_path, 2), "--out", out, "--json", "--retries", 0)
    summary = json.loads(done.stdout)
    assert (done.exit_code, summary["mean_reward"], summary["episodes"], summary["errors"]) == (1, 1, 2, 1)
    assert "Left out of the mean: 1 error" in done.stderr and "\x1b" not in done.stderr


def test_a_rubric_from_a_file_scores_every_episode_and_binds_the_resume(tmp_path, out, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = (
        "print('loading')\ndef score(action, observation, task):\n    print('scoring')\n    return int(task.id[1]) / 2"
    )
    (path := tmp_path / "reward.py").write_text(source)
    arguments = [write_tasks(tmp_path, 2), "--out", out, "--json", "--rubric", f"{path}:score"]
    with ModelServer(SOLUTION) as server:
        assert [json.loads(run(server, *arguments).stdout)["mean_reward"] for _ in range(2)] == [0.25, 0.25]
        path.write_text(source.replace("/ 2", "/ 4"))
        with pytest.raises(ConfigError, match=r"the rubric has changed \(score\(\)\)"):
            run(server, *arguments)
    assert len(server.requests) == 2


def test_a_rejected_key_is_one_line(tmp_path, out):
    with ModelServer(Response("Incorrect API key", status=401)) as server:
        done = run(server, write_tasks(tmp_path, 50), "--out", out, "--quiet", "--concurrency", 1)
    [line] = done.stderr.splitlines()
    assert (done.exit_code, done.stdout, len(server.requests)) == (1, "", 1) and "rejected the key" in line


@pytest.mark.parametrize(
    "arguments",
    [
        ["count"],
        ["--compare", "--methods", "rlm"],
        ["--column", "question"],
        ["--ray", "count"],
        ["--ray="],
        ["--rubric", "absent.py:score"],
    ],
)
def test_bad_usage_calls_no_model(out, arguments):
    with ModelServer() as server, pytest.raises((ConfigError, InputError)):
        run(server, "needle", "--out", out, *arguments)
    assert not server.requests and not out.exists()


@pytest.mark.parametrize(
    ("arguments", "ray"),
    [
        (["needle"], False),
        (["--ray", "needle"], True),
        (["needle", "--ray", "auto"], "auto"),
        (["--ray", "head:6379", "needle"], "head:6379"),
        (["needle", "--ray=head:6379"], "head:6379"),
        (["--ray=[::1]:6379", "needle"], "[::1]:6379"),
    ],
)
def test_each_spelling_of_ray_gives_its_address(monkeypatch, out, arguments, ray):
    def stop(tasks, **options):
        raise InputError(f"{tasks.name} on {options['ray']!r}")

    monkeypatch.setattr("rlmenv.cli.eval.evaluate", stop)
    with ModelServer() as server, pytest.raises(InputError) as caught:
        run(server, *arguments, "--out", out)
    assert str(caught.value) == f"needle on {ray!r}"


def test_a_rerun_after_a_kill_does_only_what_is_missing(tmp_path, out):
    stalled = True

    async def reply(request):
        if stalled and number_of(request.messages) >= 3:
            await asyncio.Event().wait()
        return SOLUTION

    arguments = [write_tasks(tmp_path, 6), "--out", out, "--concurrency", 2, "--json"]
    with ModelServer(reply) as server:
        command = [*COMMAND, "eval", *map(str, arguments), "--model", "m", "--base-url", server.base_url]
        with subprocess.Popen(command, env=clean_environment(), stderr=subprocess.DEVNULL) as process:
            while len(server.requests) < 5 and process.poll() is None:
                time.sleep(0.02)
            process.kill()
        stalled = False
        done = run(server, *arguments)
    assert sorted(number_of(request.messages) for request in server.requests[5:]) == [3, 4, 5]
    assert "3 of 6 episodes already done" in done.stderr
    assert [result.reward for result in results_in(out)] == [1] * 6
