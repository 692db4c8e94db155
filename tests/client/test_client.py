"""The client's own behaviour. `tests/env` runs the REPL's whole suite through it."""

import asyncio
import datetime
import enum
import gc
import json
import socket as sockets
import subprocess
import sys
import threading
import time

import numpy
import pydantic
import pytest

from rlmenv import (
    ConfigError,
    EnvClient,
    EpisodeError,
    LocalREPLEnv,
    REPLEnv,
    ServerError,
    SessionLostError,
    create_app,
    create_repl_app,
)
from rlmenv.client import session_socket
from tests.server.support import Add, Counter, Total, metric
from tests.support.serving import serving, wait_until


@pytest.fixture(scope="module")
def url():
    with serving(create_repl_app()) as url:
        yield url


def test_local_and_remote_episodes_are_equal(url):
    def play(env):
        steps = [env.reset({"a": ["é", 1.5]}, "Sum.", expected_answer=("x", 1), seed=1, episode_id="e")]
        steps += [env.execute(code) for code in ("import random; x = random.random(); x", "1 / 0", "FINAL(('x', 1))")]
        for step in steps:
            step.observation.result.execution_time = 0.0
        return steps, env.state().model_dump(exclude={"total_execution_time"})

    with LocalREPLEnv() as local, REPLEnv(url).sync() as remote:
        assert play(local) == play(remote)


def test_one_client_works_across_event_loops_and_blocking_calls(url):
    env = REPLEnv(url.removeprefix("http://") + "/")
    asyncio.run(env.reset("abc"))
    asyncio.run(env.execute("x = 1"))
    with env.sync() as blocking:
        assert blocking.get_variable("x").observation.result.stdout == "1\n"
    with pytest.raises(TypeError, match=r"\.sync\(\)"), env:
        pass


async def test_calls_made_together_each_get_their_own_reply(url):
    async with REPLEnv(url) as env:
        await env.reset()
        steps = await asyncio.gather(*(env.execute(str(number)) for number in range(8)))
        assert [step.observation.result.stdout for step in steps] == [f"{number}\n" for number in range(8)]


async def test_the_reply_to_an_abandoned_call_goes_to_no_other():
    running, release = threading.Event(), threading.Event()
    with serving(create_repl_app(tools={"wait": lambda: running.set() or release.wait()})) as url:
        async with REPLEnv(url) as env:
            await env.reset()
            abandoned = asyncio.create_task(env.execute("wait(); 'late'"))
            assert await asyncio.to_thread(running.wait, 60)
            abandoned.cancel()
            await asyncio.wait([abandoned])
            release.set()
            assert (await env.execute("'next'")).observation.result.stdout == "'next'\n"


def test_a_reply_that_is_too_late_names_the_setting():
    with serving(create_app(Counter, Add, Total)) as url, EnvClient(url, message_timeout_s=0.1).sync() as client:
        with pytest.raises(TimeoutError, match="message_timeout_s"):
            client.step({"hang": True})
        client.close()


def test_an_async_tool_may_use_a_blocking_client(url):
    async def remote_length(text):
        with REPLEnv(url).sync() as env:
            return env.reset(text).observation.context_length

    with LocalREPLEnv(tools=[remote_length]) as local:
        local.reset()
        assert local.execute("remote_length('four')").observation.result.stdout == "4\n"


@pytest.mark.parametrize("option", ["connect_timeout_s", "message_timeout_s", "max_message_size_mb"])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ConfigError, match=f"{option} must be"):
        REPLEnv(**{option: 0})


async def test_a_blocked_caller_keeps_its_session_even_where_pings_must_be_answered():
    with serving(create_app(Counter, Add, Total), ws_ping_interval=0.01, ws_ping_timeout=1.0) as url:
        async with EnvClient(url) as client:
            await client.reset(start=1)
            time.sleep(1.2)
            assert (await client.step(Add(amount=1))).observation["total"] == 2


def test_a_lost_session_stays_lost_until_connect(url):
    with REPLEnv(url, max_message_size_mb=0.005).sync() as env:
        env.reset("first")
        for call in (lambda: env.execute("print('x' * 8000)"), env.state, env.reset, lambda: env.execute("1")):
            with pytest.raises(SessionLostError, match=r"connect\(\)"):
                call()
        with pytest.raises(EpisodeError, match="reset"):
            env.connect().execute("1")


def test_a_frozen_server_is_given_up(monkeypatch):
    thaw = threading.Event()

    class Freezing(Counter):
        async def step_async(self, action):
            thaw.wait()
            return Total()

    monkeypatch.setattr(session_socket, "PING_INTERVAL_S", 0.05)
    with serving(create_app(Freezing, Add, Total)) as url:
        try:
            with pytest.raises(SessionLostError, match="answered nothing"), EnvClient(url).sync() as client:
                client.step({})
        finally:
            thaw.set()


def test_a_client_that_is_dropped_frees_its_session():
    with serving(create_app(Counter, Add, Total)) as url:
        EnvClient(url).sync().reset()
        wait_until(lambda: gc.collect() >= 0 and metric(url, "sessions_active") == 0)


def test_an_error_keeps_its_nearest_known_type_and_its_notes():
    class OutOfInkError(LookupError):
        pass

    def broken(action, observation):
        raise {"a": OutOfInkError, "b": Exception}[action.final_answer]("dry")

    with serving(create_repl_app(rubric=broken)) as url, REPLEnv(url).sync() as env:
        for answer, kind in (("a", LookupError), ("b", ServerError)):
            env.reset()
            with pytest.raises(kind, match="dry") as raised:
                env.submit_final_answer(answer)
            assert "could not be scored" in raised.value.__notes__[-1]


def test_a_python_output_type_travels_as_its_schema(url):
    class Row(pydantic.BaseModel):
        count: int

    with REPLEnv(url).sync() as env:
        env.reset(output_type=list[Row])
        assert [env.execute(f"FINAL([{{'count': {value}}}])").done for value in ("'x'", 1)] == [False, True]


def test_a_definition_that_is_used_twice_travels_in_both_places(url):
    class Colour(enum.StrEnum):
        RED = "red"

    class Flag(pydantic.BaseModel):
        top: Colour = pydantic.Field(description="The upper half.")
        rest: list[Colour]

    with REPLEnv(url).sync() as env:
        env.reset(output_type=list[Flag])
        answers = [[{"top": top, "rest": [rest]}] for top, rest in (("blue", "red"), ("red", "blue"), ("red", "red"))]
        assert [env.execute(f"FINAL({answer})").done for answer in answers] == [False, False, True]


def test_a_type_that_contains_itself_is_refused(url):
    class Tree(pydantic.BaseModel):
        children: list["Tree"]

    with pytest.raises(ConfigError, match="do not contain themselves"):
        REPLEnv(url).sync().reset(output_type=Tree)


def test_a_typed_answer_that_is_accepted_earns_what_it_would_locally(url):
    class Row(pydantic.BaseModel):
        count: int
        unit: str = "kg"
        tags: list[str] = pydantic.Field(default_factory=list)

    whole = {"unit": "kg", "count": 1, "tags": []}
    with REPLEnv(url).sync() as env:
        for expected in ([Row(count=1)], [{"count": 1}]):
            env.reset(output_type=list[Row], expected_answer=expected)
            for inexact in ({"count": 1, "tags": []}, {"count": 1, "unit": "kg"}, whole | {"note": ""}):
                assert "refused" in env.execute(f"FINAL([{inexact}])").observation.result.exception
            assert env.execute(f"FINAL([{whole}])").reward == 1.0


@pytest.mark.parametrize(
    "output_type", [tuple[int, str], set[int], datetime.date, dict[int, str], list[dict[float, int]]], ids=str
)
def test_a_type_whose_answers_need_converting_is_refused_with_its_stand_ins(url, output_type):
    with pytest.raises(ConfigError, match=r"cannot check output_type.*a list for a set"):
        REPLEnv(url).sync().reset(output_type=output_type)


@pytest.mark.parametrize(
    ("output_type", "answer"), [(tuple[int, ...], (2, 1)), (dict[str, bool], {"a": True}), (dict, {"a": [1]})], ids=str
)
def test_a_type_that_travels_gives_the_local_answer(url, output_type, answer):
    with LocalREPLEnv() as local, REPLEnv(url).sync() as remote:
        for env in (local, remote):
            env.reset(output_type=output_type, expected_answer=answer)
            last = env.execute(f"FINAL({answer})")
            assert (last.reward, last.metadata["final_answer"]) == (1.0, json.dumps(answer))


def test_an_expected_float32_is_the_number_that_it_prints_as(url):
    with REPLEnv(url).sync() as env:
        env.reset(expected_answer=numpy.float32(0.1))
        assert env.execute("FINAL(0.1)").reward == 1.0


def test_a_closed_client_opens_no_session_unasked():
    with serving(create_app(Counter, Add, Total)) as url:
        with EnvClient(url).sync() as client:
            client.reset(start=5)
        for call in (client.state, lambda: client.step({"amount": 1})):
            with pytest.raises(EpisodeError, match="was closed"):
                call()
        assert metric(url, "sessions_opened_total") == 1
        with client:
            assert client.step({"amount": 1}).observation["total"] == 1


@pytest.mark.parametrize("base_url", ["", "ftp://localhost", "http://user:secret@localhost", "http://localhost:port"])
def test_a_bad_url_fails_at_once(base_url):
    with pytest.raises(ConfigError, match="base_url") as raised:
        REPLEnv(base_url)
    assert "secret" not in str(raised.value)


def test_no_server_is_a_clear_error():
    with sockets.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="Is the server running"):
            REPLEnv(f"127.0.0.1:{ours.getsockname()[1]}").sync().reset()


@pytest.mark.slow
def test_a_forked_process_cannot_disturb_its_parents_session(url):
    program = """
import os, sys
from rlmenv import REPLEnv
from rlmenv.client import SessionLostError
with REPLEnv(sys.argv[1]).sync() as env:
    env.reset("parent")
    if os.fork() == 0:
        try:
            env.execute("FINAL('child')")
        except SessionLostError:
            env.close()
            print(env.reset("child").observation.context_preview, flush=True)
        os._exit(0)
    os.wait()
    print(env.execute("FINAL(context)").metadata["final_answer"])
"""
    assert subprocess.check_output([sys.executable, "-c", program, url], text=True, timeout=100) == "child\nparent\n"
