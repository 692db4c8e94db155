"""What only the in-process environment can show."""

import asyncio
import contextlib
import contextvars
import subprocess
import sys
import threading

import pytest

from rlmenv import (
    ConfigError,
    InputError,
    LocalREPLEnv,
    REPLAction,
    REPLEnvironment,
    Rubric,
    create_server_recursive_controller,
)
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


def test_an_async_rubric_may_start_a_task_when_it_gets_the_expected_answer():
    class Prefetching(Rubric):
        def set_expected(self, expected):
            self.fetched = asyncio.create_task(asyncio.sleep(0, expected))

        async def forward(self, action, observation):
            return await self.fetched

    with LocalREPLEnv(rubric=Prefetching()) as env:
        env.reset(context="text", expected_answer=0.5)
        assert env.execute("1").reward == 0.5


def test_a_callback_that_timed_out_can_take_no_more_steps():
    stopped = threading.Event()

    def endless(prompt):
        with LocalREPLEnv(max_iterations=10**9) as inner, contextlib.ExitStack() as leaving:
            leaving.callback(stopped.set)
            inner.reset()
            while True:
                inner.execute("import time; time.sleep(0.01)")

    with LocalREPLEnv(llm_query_fn=endless, call_timeout_s=0.2) as env:
        env.reset()
        assert "Error: " in env.execute("llm_query('x')").observation.result.stdout
    assert stopped.wait(30)


@pytest.mark.parametrize("call", ["llm_query('a')", "llm_batch(['a'])", "rlm_query('a')", "rlm_query_batched(['a'])"])
def test_an_outage_behind_a_controller_is_reported(call):
    def down(messages):
        raise ConnectionError("The provider is down.")

    controller = create_server_recursive_controller(down, max_depth=2, max_iterations=3)
    callbacks = controller.llm_query_fn, controller.llm_batch_fn, controller.rlm_query_fn, controller.rlm_batch_fn
    names = "llm_query_fn", "llm_batch_fn", "subcall_fn", "subcall_batch_fn"
    with LocalREPLEnv(**dict(zip(names, callbacks, strict=True))) as env:
        env.reset()
        assert "The provider is down." in env.execute(call).observation.metadata["outage"]


@pytest.mark.parametrize(("error", "is_outage"), [(KeyError("small"), False), (ConnectionError("down"), True)])
def test_a_named_models_failure_is_an_outage_unless_the_name_was_rejected(error, is_outage):
    def route(prompt, model):
        raise error

    with LocalREPLEnv(llm_query_fn=route) as env:
        env.reset()
        assert ("outage" in env.execute("llm_query('a', model='small')").observation.metadata) is is_outage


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
