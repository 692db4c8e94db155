"""What only the in-process environment can show."""

import asyncio
import contextvars
import subprocess
import sys

import pytest

from rlmenv import ConfigError, InputError, LocalREPLEnv, REPLAction, REPLEnvironment, Rubric
from tests.support.scripts import repl


def test_options_read_and_set_by_their_flat_names():
    env = REPLEnvironment(step_timeout_s=3)
    assert (env.max_iterations, env.max_output_length, env.context_preview_length) == (30, 8192, 500)
    env.max_iterations = 4
    assert (env.reset().max_iterations, env.step_timeout_s, env.SUPPORTS_CONCURRENT_SESSIONS) == (4, 3, True)
    env.close()
    with pytest.raises(RuntimeError):
        _ = env.state


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step_timeout": 1}, TypeError, "Did you mean 'step_timeout_s'"),
        ({"max_depth": 2}, TypeError, "rlm_max_depth"),
        ({"max_cost_usd": 10**400}, ConfigError, "finite number"),
        ({"max_llm_calls": -1}, ConfigError, "max_llm_calls"),
        ({"llm_query_fn": "gpt"}, ConfigError, "llm_query_fn must be a function"),
        ({"tools": [lambda: 1]}, ConfigError, "needs a public Python name"),
        ({"tools": {"FINAL": len}}, ConfigError, "is taken"),
    ],
)
def test_bad_options_fail_at_once(options, error, message):
    with pytest.raises(error, match=message):
        LocalREPLEnv(**options)


def test_a_context_with_no_json_form_is_refused():
    with LocalREPLEnv() as env, pytest.raises(InputError, match="object"):
        env.reset(context={"a": object()})


def test_a_hosted_model_with_no_token_fails_at_reset(monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    with LocalREPLEnv() as env, pytest.raises(ConfigError, match="HF_TOKEN"):
        env.reset(llm_model="org/model")


async def test_blocking_and_async_calls_mix_inside_a_running_loop():
    env = REPLEnvironment(llm_query_fn=str.upper)
    env.reset(context="abc")
    assert (await env.step_async(REPLAction(code="x = llm_query(context)"))).result.success
    assert env.step(REPLAction(code="llm_query(x + 'd')")).result.stdout == "'ABCD'\n"
    env.close()


async def test_concurrent_episodes_keep_their_own_rewards():
    async def play(number):
        env = REPLEnvironment()
        await env.reset_async(context=str(number), expected_answer=str(number - number % 2))
        observation = await env.step_async(REPLAction(code="FINAL(context)"))
        env.close()
        return observation.reward

    assert await asyncio.gather(*map(play, range(12))) == [1.0, 0.0] * 6


def test_a_callback_may_use_another_environment():
    def ask(prompt):
        with LocalREPLEnv() as inner:
            inner.reset(context=prompt)
            return inner.execute("print(len(context), end='')").observation.result.stdout

    with LocalREPLEnv(llm_query_fn=ask) as env:
        env.reset()
        assert env.execute("llm_query('four')").observation.result.stdout == "'4'\n"


def test_a_rubric_that_raises_is_an_error_and_keeps_the_answer():
    def broken(action, observation):
        raise ZeroDivisionError

    with LocalREPLEnv(rubric=broken) as env:
        env.reset()
        with pytest.raises(ZeroDivisionError) as raised:
            env.submit_final_answer("paid for")
        assert "paid for" in raised.value.__notes__[-1]
        assert env.state().final_answer == "paid for"


def test_each_episode_and_fork_scores_with_its_own_clone():
    class Steps(Rubric):
        def __init__(self):
            super().__init__()
            self.seen = []

        def forward(self, action, observation):
            self.seen.append(action.code)
            return len(self.seen)

    given = Steps()
    with LocalREPLEnv(rubric=given) as env:
        env.reset()
        env.execute("1")
        with env.fork() as branch:
            assert [branch.execute("2").reward, branch.execute("3").reward, env.execute("4").reward] == [2, 3, 2]
            assert (env.rubric.seen, branch.rubric.seen, given.seen) == (["1", "4"], ["1", "2", "3"], [])
        env.reset()
        assert env.execute("5").reward == 1


def test_a_local_reset_may_raise_the_depth():
    with LocalREPLEnv(sub_model=lambda messages: repl("FINAL(len(context))") if messages[1:] else "plain") as env:
        env.reset(rlm_max_depth=2)
        assert env.execute("rlm_query('How long?', context='12345')").observation.result.stdout == "'5'\n"


def test_a_subclass_may_use_the_event_loop_from_its_first_line():
    class Patient(REPLEnvironment):
        async def step_async(self, action, timeout_s=None):
            return await asyncio.wait_for(asyncio.create_task(super().step_async(action)), 30)

    env = Patient()
    env.reset()
    assert env.step(REPLAction(code="6 * 7")).result.stdout == "42\n"
    env.close()


def test_a_blocking_step_keeps_the_callers_context_variables():
    user = contextvars.ContextVar("user")
    user.set("ada")
    with LocalREPLEnv(llm_query_fn=lambda prompt: user.get(), rubric=lambda *_: len(user.get())) as env:
        env.reset()
        step = env.execute("llm_query('Who?')")
    assert (step.observation.result.stdout, step.reward) == ("'ada'\n", 3)


@pytest.mark.parametrize("delay_s", [0.1, 0.6], ids=["on the caller's thread", "on the engine's"])
def test_ctrl_c_stops_a_step_and_the_episode_goes_on(delay_s):
    script = f"""
import os, signal, threading
from rlmenv import LocalREPLEnv
signal.signal(signal.SIGINT, signal.default_int_handler)
with LocalREPLEnv() as env:
    env.reset()
    env.execute("x = 1")
    threading.Timer({delay_s}, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        env.execute("x = 2\\nwhile True: pass")
    except KeyboardInterrupt:
        print(env.execute("x").observation.result.stdout, end="")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("1\n", "")
