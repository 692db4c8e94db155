import asyncio
import contextlib
import json
import os
import pty
import signal
import socket
import subprocess
import threading

import psutil
import pytest

from tests.support.command import COMMAND, clean_environment, rlmenv
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import is_subcall, repl

pytestmark = pytest.mark.slow  # Each starts the command.

ESCAPES = "\x1b]0;owned\x07\x1b[2J[bold]plain[/bold]"


@pytest.fixture
def notes(tmp_path):
    path = tmp_path / "my notes.txt"
    path.write_text("one two three")
    return path


def ask(server, *arguments, **options):
    return rlmenv("ask", *arguments, "--model", "m", "--base-url", server.base_url, **options)


def test_the_answer_goes_to_stdout_and_progress_to_stderr(notes):
    with ModelServer([repl("print(context.split())"), repl("FINAL(len(context.split()))")]) as server:
        done = ask(server, "How many words?", notes, "--expect", "3")
    assert (done.returncode, done.stdout) == (0, "3\n")
    assert "print(context.split())" in done.stderr and "['one', 'two', 'three']" in done.stderr
    assert "Reward: 1 " in done.stderr


def test_an_outage_in_a_subcall_leaves_the_answer_and_no_reward(notes):
    replies = [repl("llm_query('x'); FINAL(3)"), Response("down", status=503, headers={"Retry-After": "0"})]
    with ModelServer(replies) as server:
        done = ask(server, "How many words?", notes, "--expect", "3", "--json")
    record = json.loads(done.stdout)
    assert (record["final_answer"], record["reward"], record["failure"]) == ("3", None, "model_unavailable")
    assert f"so it has no reward: {record['outage']}" in done.stderr and "Reward:" not in done.stderr


def test_json_with_a_schema_from_standard_input():
    with ModelServer([repl("FINAL(context)"), repl("FINAL(context.split())")]) as server:
        arguments = ["ask", "Words?", "--json", "--schema", '{"type": "array"}', "--base-url", server.base_url]
        record = json.loads(rlmenv(*arguments, "--price", "1,2", stdin="a b", RLMENV_MODEL="m").stdout)
    assert (record["final_answer"], record["output"], record["stop_reason"]) == ('["a", "b"]', ["a", "b"], "final")
    assert record["reward"] is None and record["usage"]["calls"] == 2 and record["usage"]["cost_usd"] > 0


def test_no_answer_is_status_one(notes):
    with ModelServer("Hm.") as server:
        done = ask(server, "q", notes, "--max-llm-calls", "2", "--quiet")
    assert (done.returncode, done.stdout) == (1, "")
    assert done.stderr == "rlmenv: no answer. --max-llm-calls exceeded: the budget of 2 model calls is spent.\n"


def test_follow_up_questions_keep_variables(notes):
    with ModelServer([repl("n = len(context)\nFINAL(n)"), repl("FINAL(n * 2)")]) as server:
        done = ask(server, "--interactive", notes, stdin="Length?\n\nDoubled?\n")
    assert (done.returncode, done.stdout) == (0, "13\n26\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.txt"], "missing.txt"),
        (["--model", "openai:gpt-x"], "OPENAI_API_KEY"),
        (["--max-iterations", "0"], "--max-iterations"),
        (["--schema", "{nope"], "--schema is not valid JSON"),
    ],
)
def test_bad_usage_is_one_line_and_status_two(arguments, message, tmp_path):
    done = rlmenv("ask", "q", *arguments, stdin="text", cwd=tmp_path)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and message in done.stderr


def test_a_rejected_key_is_one_line_and_never_shown(notes):
    with ModelServer(Response("Incorrect key sk-very-secret-key", status=401)) as server:
        done = ask(server, "q", notes, "--quiet", "--json", OPENAI_API_KEY="sk-very-secret-key")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "very-secret" not in done.stdout + done.stderr
    assert json.loads(done.stdout)["stop_reason"] == "error"


def test_an_unreachable_endpoint_is_one_line(notes):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unlistening.getsockname()[1]}"
        done = rlmenv("ask", "q", notes, "--model", "m", "--base-url", f"http://{address}/v1", "--quiet")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and address in done.stderr


def test_ctrl_c_cancels_the_tree_and_leaves_no_process(notes):
    waiting = threading.Event()

    async def reply(request):
        if is_subcall(request.messages):
            waiting.set()
            await asyncio.sleep(100)
        return repl("rlm_query_batched(['kid'] * 3)" if "Task: root" in request.prompt else "llm_query('hang')")

    with ModelServer(reply) as server:
        command = [*COMMAND, "ask", "root", notes, "--model", "m", "--base-url", server.base_url]
        process = subprocess.Popen(command, env=clean_environment(), stderr=subprocess.PIPE, start_new_session=True)
        assert waiting.wait(60)
        family = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal.SIGINT)
        stderr = process.communicate(timeout=30)[1]
    assert process.returncode == 130 and b"Traceback" not in stderr and len(family) >= 3
    assert [p for p in psutil.wait_procs(family, timeout=10)[1] if p.status() != psutil.STATUS_ZOMBIE] == []


def test_the_live_view_shows_the_run_and_defuses_escapes(notes):
    notes.write_text(ESCAPES)

    def reply(request):
        if is_subcall(request.messages):
            return Response("ok", delay_s=0.8)
        return repl("print(context)\nllm_batch(['a', 'b'])\nFINAL(context)")

    screen, terminal = pty.openpty()
    with ModelServer(reply) as server:
        command = [*COMMAND, "ask", "The task", notes, "--model", "m", "--base-url", server.base_url]
        environment = clean_environment(TERM="xterm", COLUMNS="120", NO_COLOR="1")
        process = subprocess.Popen(command, env=environment, stdout=terminal, stderr=terminal)
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):  # Linux ends it with EIO.
            while chunk := output.read(65536):
                shown += chunk
    assert process.wait() == 0
    for expected in (b"The task", b"sub-calls 0/2", b"/2,000", b"llm_batch", b"\\x1b[2J[bold]plain[/bold]"):
        assert expected in shown
    assert b"\x1b]0;" not in shown and b"\x1b[2J" not in shown


RUBRIC_FILE = """
from pathlib import Path
from rlmenv import REPLRubric

Path(__file__).with_name("imported").touch()
print("loading")

def length(action, observation):
    print("scoring")
    return len(observation.metadata["final_answer"]) / 4

def broken(action, observation):
    raise KeyError("column")

rubric = REPLRubric(outcome=length)
"""


def test_a_rubric_scores_with_no_expected_answer_and_a_resume_takes_it_only_from_the_user(notes, tmp_path):
    (tmp_path / "mine.py").write_text(RUBRIC_FILE)
    rubric, trace = ["--rubric", f"{tmp_path}/mine.py:rubric"], tmp_path / "run.jsonl"
    with ModelServer([repl("1 / 0"), repl("FINAL('abc')")]) as server:
        done = ask(server, "q", notes, *rubric, "--trace", trace, "--json")
        record = json.loads(done.stdout)
        assert (record["reward"], record["total_reward"], record["scores"]["outcome"]) == (0.75, 0.7, 0.75)
        assert (
            record["judge_usage"]["calls"] == 0 and "Reward: 0.75\n" in done.stderr and "outcome: 0.75" in done.stderr
        )

        (tmp_path / "imported").unlink()
        done = ask(server, "--resume", trace, "--expect", "abc", "--json")
        assert json.loads(done.stdout)["reward"] is None and " ".join(rubric) in done.stderr
        assert not (tmp_path / "imported").exists()
        assert json.loads(ask(server, "--resume", trace, *rubric, "--json").stdout)["reward"] == 0.75


def test_a_rubric_that_raises_or_has_nothing_to_compare_with_says_so(notes, tmp_path):
    (tmp_path / "mine.py").write_text(RUBRIC_FILE)
    with ModelServer(repl("FINAL(3)")) as server:
        done = ask(server, "q", notes, "--rubric", f"{tmp_path}/mine.py:broken", "--quiet")
        assert (done.returncode, "KeyError" in done.stderr, "Traceback" in done.stderr) == (1, True, False)
        done = ask(server, "q", notes, "--rubric", "NumericRubric", "--quiet")
        assert (done.returncode, done.stdout) == (0, "3\n") and "It may need --expect" in done.stderr
