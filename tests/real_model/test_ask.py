"""The whole chain on a real model. It is too small to be right reliably, so these check what it really did."""

import json

import pytest

from rlmenv import RLM_SYSTEM_PROMPT_COMPACT, LocalREPLEnv, LocalRLMRunner, extract_code_blocks, load_model
from rlmenv.trace.events import CallFinished, CellStarted
from tests.support.command import rlmenv

pytestmark = [pytest.mark.real_model, pytest.mark.timeout(900)]

MODEL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The gull saw the whale.\n\nThe tide rose.\n\n" * 30_000
QUESTION = 'How often does the text say "whale"?'


@pytest.fixture(scope="module")
def model():
    return load_model(MODEL, max_tokens=64)


def test_the_code_that_runs_is_the_models_own(model):
    events = []
    result = LocalRLMRunner(model, max_iterations=2, on_event=events.append).run(TEXT, QUESTION, expected_answer=30_000)
    written = [code for event in events if isinstance(event, CallFinished) for code in extract_code_blocks(event.text)]
    ran = [event.code for event in events if isinstance(event, CellStarted)]
    assert ran and ran[0] == written[0]
    assert result.messages[0]["content"] == RLM_SYSTEM_PROMPT_COMPACT
    assert result.reward == {"30000": 1.0, None: -0.1}.get(result.final_answer, 0.0)
    assert result.usage.cost_usd == 0 and 0 < result.usage.total_tokens < 5000


def test_subcalls_reach_the_model_and_one_past_its_window_does_not(model):
    with LocalREPLEnv(sub_model=model) as env:
        env.reset(context=TEXT)
        assert "Paris" in env.execute("llm_query('What is the capital of France?')").observation.result.stdout
        assert "holds 8,192" in env.execute("llm_query(context)").observation.result.stdout


def test_the_command_reports_a_real_run(model):
    arguments = ["--model", MODEL, "--max-iterations", "2", "--max-tokens", "64", "--expect", "30000", "--json"]
    done = rlmenv("ask", QUESTION, *arguments, stdin=TEXT)
    record = json.loads(done.stdout)
    assert done.returncode == (1 if record["final_answer"] is None else 0)
    assert record["reward"] == {"30000": 1.0, None: -0.1}.get(record["final_answer"], 0.0)
    assert "[q1.t1.c1] code" in done.stderr and 'Traceback (most recent call last):\n  File "/' not in done.stderr
