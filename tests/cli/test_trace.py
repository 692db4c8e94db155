import asyncio
import json
import os
import pty
import random
import signal
import subprocess
import threading

import pytest

from rlmenv import LocalRLMRunner, TraceFile, load_context, read_trace, replay_trace
from rlmenv.trace import events as ev
from tests.support.command import COMMAND, clean_environment, rlmenv
from tests.support.model_server import ModelServer
from tests.support.traces import TREE, TREE_ANSWER, TREE_CALLS, TREE_CONTEXT, Plan, name_of, of_kind, read_whole

pytestmark = pytest.mark.slow  # Each starts the command.


@pytest.fixture
def notes(tmp_path):
    (tmp_path / "my notes.txt").write_text(TREE_CONTEXT)
    return tmp_path / "my notes.txt"


class Stopper:
    """Runs the command against the plan, and signals it `delay_s` after the server has had `calls` more requests."""

    def __init__(self):
        self._plan = Plan(**TREE)
        self._calls_left = None

    async def reply(self, request):
        if self._calls_left is not None:
            self._calls_left -= 1
            if self._calls_left <= 0:
                self._due.set()
                await asyncio.sleep(self._hold_s)
        return self._plan.reply(name_of(request.messages))

    def run(self, arguments, calls, *, sign=signal.SIGKILL, delay_s=0.0):
        self._calls_left, self._due, self._hold_s = calls, threading.Event(), 0 if delay_s else 100
        command = [*COMMAND, "ask", *map(str, arguments)]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=clean_environment()
        ) as process:
            while not self._due.wait(0.05) and process.poll() is None:
                pass
            threading.Event().wait(delay_s)
            process.send_signal(sign)
            progress = process.communicate(timeout=100)[1].decode()
        self._calls_left = None
        return progress


def held_by(path):
    trace = read_trace(path)
    return sum(call.error is None for call in of_kind(trace, ev.CallFinished))


def finish(server, path, *arguments):
    held, sent = held_by(path), len(server.requests)
    done = rlmenv("ask", "--resume", path, "--json", *arguments)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["final_answer"] == TREE_ANSWER and held + len(server.requests) - sent == len(TREE_CALLS)
    assert result["usage"]["total_tokens"] == read_whole(path).usage.total_tokens
    assert replay_trace(path).matches
    return result


def test_a_run_survives_a_kill_in_a_batch_and_then_ctrl_c(tmp_path, notes):
    path, stopper = tmp_path / "run.jsonl", Stopper()
    with ModelServer(stopper.reply) as server:
        model = ["--model", "m", "--base-url", server.base_url]
        stopper.run(["root", notes, "--trace", path, "--expect", TREE_ANSWER, "--max-batch-workers", 1, *model], 4)
        assert held_by(path) == 3
        assert "context" not in [json.loads(line).get("event") for line in path.read_text().splitlines()]
        assert f"rlmenv ask --resume {path}" in stopper.run(["--resume", path, *model], 5, sign=signal.SIGINT)
        assert finish(server, path, *model)["reward"] == 1.0


@pytest.mark.parametrize("seed", range(5))
def test_kills_at_random_points(tmp_path, notes, seed):
    path, stopper, chance = tmp_path / "run.jsonl", Stopper(), random.Random(seed)
    with ModelServer(stopper.reply, delay_s=0.005) as server:
        model = ["--model", "m", "--base-url", server.base_url]
        for arguments in (["root", notes, "--trace", path], ["--resume", path]):
            stopper.run([*arguments, *model], chance.randint(1, 7), delay_s=chance.uniform(0.001, 0.03))
        finish(server, path, *model)


def stopped_run(path, notes, base_url, **options):
    metadata = {"ask_models": {"model": "m", "base_url": base_url}}
    runner = LocalRLMRunner(Plan(root=["x = 1"]), max_llm_calls=1, **options)
    runner.run(load_context(notes), "root", trace=TraceFile(path, paths=notes, metadata=metadata))


def test_a_trace_alone_chooses_no_endpoint_and_loosens_nothing(tmp_path, notes):
    with ModelServer() as server:
        stopped_run(tmp_path / "run", notes, server.base_url, readable_paths=[tmp_path])
        done = rlmenv("ask", "--resume", tmp_path / "run", OPENAI_API_KEY="key-0a1b2c3d")
    assert (done.returncode, server.requests, server.listings) == (2, [], [])
    assert f"add: --model m --base-url {server.base_url}" in done.stderr
    assert f"add: --allow-read {tmp_path}" in done.stderr and str(notes) in done.stderr


def test_a_terminal_asks_and_the_run_goes_on_in_a_copy(tmp_path, notes):
    with ModelServer("FINAL_VAR(x)") as server:
        stopped_run(tmp_path / "run", notes, server.base_url)
        before = (tmp_path / "run").read_bytes()
        ours, theirs = pty.openpty()
        os.write(ours, b"y\n")
        command = [*COMMAND, "ask", "-q", "--resume", "run", "--trace", "copy", "--max-llm-calls", "2"]
        options = {"stdin": theirs, "stderr": theirs, "stdout": subprocess.PIPE, "env": clean_environment()}
        done = subprocess.run(command, cwd=tmp_path, timeout=100, **options)
        shown = os.read(ours, 10_000).decode()
    os.close(ours)
    os.close(theirs)
    assert done.stdout.endswith(b"1\n") and server.base_url in shown
    assert (tmp_path / "run").read_bytes() == before and read_whole(tmp_path / "copy").usage.calls == 2


def test_replay_keeps_a_rubrics_output_and_errors_off_stdout(tmp_path):
    trace = LocalRLMRunner(lambda messages: "FINAL(1)").run("", "q", trace=tmp_path).trace_path
    (rewards := tmp_path / "rewards.py").write_text("def noisy(a, o): print('hi'); return 1\ndef broken(a, o): 1 / 0")
    done = rlmenv("replay", trace, "--score-only", "--json", "--rubric", f"{rewards}:noisy")
    assert json.loads(done.stdout)["reward"] == 1
    done = rlmenv("replay", trace, "--score-only", "--rubric", f"{rewards}:broken")
    assert done.returncode == 1 and "Raised in rubric broken" in done.stderr and "Traceback" not in done.stderr


def test_replay_scores_again_and_reports_a_changed_input(tmp_path, notes):
    target = TraceFile(tmp_path / "run", paths=notes)
    LocalRLMRunner(Plan(**TREE)).run(load_context(notes), "root", trace=target)
    done = rlmenv("replay", target.path, "--rubric", "FuzzyMatchRubric", "--expect", "B C", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["final_answer"], result["stop_reason"]) == (0, TREE_ANSWER, "final")
    assert (result["reward"], result["usage"]["calls"]) == (0.5, len(TREE_CALLS))
    notes.write_text("changed")
    done = rlmenv("replay", target.path)
    assert (done.returncode, done.stdout) == (1, "") and "The input has changed" in done.stderr
