"""Capacity, and the life and end of a session."""

import asyncio
import json
import signal
import socket as sockets
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from rlmenv import (
    CapacityError,
    EnvClient,
    REPLAction,
    REPLEnv,
    REPLEnvironment,
    REPLObservation,
    SessionLostError,
    create_app,
)
from rlmenv.server import Server, create_repl_app, listen, sessions
from tests.server.support import Add, Counter, Total, agent_at, ask, http, metric, socket_to
from tests.support.serving import wait_until


async def test_the_default_capacity_holds_a_group_of_64_with_its_own_rewards(repl_url):
    group = [REPLEnv(repl_url) for _ in range(64)]
    await asyncio.gather(*(env.reset(str(n), expected_answer=n - n % 2) for n, env in enumerate(group)))
    assert metric(repl_url, "sessions_active") == 64
    steps = await asyncio.gather(*(env.execute("FINAL(context)") for env in group))
    assert [step.reward for step in steps] == [1, 0] * 32
    await asyncio.gather(*(env.close() for env in group))
    assert (metric(repl_url, "sessions_active"), metric(repl_url, "episodes_finished_total")) == (0, 64)


def test_at_capacity_the_error_names_the_setting_and_a_retry_works(serve):
    url = serve(max_sessions=1)
    first, second = REPLEnv(url).sync(), REPLEnv(url).sync()
    first.reset()
    for refused in (second.reset, first.fork):
        with pytest.raises(CapacityError, match=r"--max-sessions \(MAX_CONCURRENT_ENVS"):
            refused()
    assert http("GET", f"{url}/metadata").is_success and first.execute("1").observation.result.success
    first.close()
    assert not second.reset().done
    second.close()


def test_a_client_that_hangs_up_can_come_straight_back(serve):
    url = serve(create_app(Counter, Add, Total, max_concurrent_envs=1))
    for _ in range(10):
        with socket_to(url) as socket:
            assert ask(socket, "step", amount=2)["reward"] == 1.0


def test_a_vanished_client_is_reclaimed_mid_step_while_others_go_on(serve):
    running, cancelled = threading.Event(), threading.Event()

    async def block():
        running.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    url = serve(tools=[block])
    with socket_to(url) as stuck, REPLEnv(url).sync() as neighbour:
        ask(stuck, "reset")
        stuck.send(json.dumps({"type": "step", "data": {"code": "block()"}}))
        assert running.wait(60)
        neighbour.reset(expected_answer="1")
        assert (neighbour.execute("FINAL(1)").reward, http("GET", f"{url}/health").status_code) == (1.0, 200)
        stuck.socket.shutdown(sockets.SHUT_RDWR)
        assert cancelled.wait(60)
        wait_until(lambda: metric(url, "sessions_active") == 1)


def test_a_blocking_environment_that_is_stuck_is_closed_all_the_same(serve):
    made = []
    url = serve(create_app(lambda: made.append(Counter()) or made[-1], Add, Total))
    with socket_to(url) as stuck:
        stuck.send('{"type": "step", "data": {"hang": true}}')
        env = wait_until(lambda: next((env for env in made if env.hanging.is_set()), None))
        with socket_to(url) as neighbour:
            assert ask(neighbour, "step", amount=2)["reward"] == 1.0
        for _ in range(50):  # As a client does that times out and tries again.
            stuck.send('{"type": "state"}')
    assert env.closed.wait(60)


def test_what_an_abandoned_reset_takes_after_its_close_is_released(serve):
    began, closed, released = threading.Event(), threading.Event(), threading.Event()

    class Slow(Counter):
        container = False

        def reset(self):
            began.set()
            closed.wait()
            self.container = True
            return Total()

        def close(self):
            (released if self.container else closed).set()

    with socket_to(serve(create_app(Slow, Add, Total))) as socket:
        socket.send('{"type": "reset"}')
        assert began.wait(60)
    assert released.wait(60)


async def test_stuck_resets_of_a_subclass_hold_up_no_other(serve):
    together = asyncio.Barrier(6)

    class Waiting(REPLEnvironment):
        async def reset_async(self):
            await together.wait()
            return REPLObservation(iteration=7)

    url = serve(create_app(Waiting, REPLAction, REPLObservation))
    group = [REPLEnv(url, message_timeout_s=60) for _ in range(6)]
    assert [first.observation.iteration for first in await asyncio.gather(*(env.reset() for env in group))] == [7] * 6


def test_a_silent_session_is_reclaimed_and_its_client_is_told_why(serve):
    url = serve(create_app(Counter, Add, Total, idle_timeout_s=0.3))
    client = EnvClient(url).sync()
    with pytest.raises(SessionLostError, match="--idle-timeout"):
        client.connect()
        wait_until(lambda: metric(url, "sessions_active") == 0)
        client.state()
    client.close()


def test_a_fork_that_nobody_claims_is_reclaimed(serve, monkeypatch):
    url = serve()
    with socket_to(url) as socket:
        ask(socket, "reset")
        monkeypatch.setattr(sessions, "UNCLAIMED_TIMEOUT_S", 0.05)
        branch = ask(socket, "fork")["session_id"]
        wait_until(lambda: metric(url, "sessions_active") == 1)
        with socket_to(url, f"/ws?session_id={branch}") as late:
            assert json.loads(late.recv(60))["data"]["code"] == "SESSION_ERROR"


@pytest.mark.parametrize("second_signal", [False, True])
def test_an_agents_cell_is_drained_or_else_told_of_the_shutdown(caplog, second_signal):
    running, release = threading.Event(), threading.Event()
    server = Server(create_repl_app(tools={"wait": lambda: running.set() or release.wait()}), 100)
    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor() as threads:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        stopped = threads.submit(server.run, [listener])
        try:
            reply = threads.submit(agent_at(url), "wait(); 'finished'")
            assert running.wait(60)
            server.handle_exit(signal.SIGTERM, None)
            wait_until(lambda: http("GET", f"{url}/health").status_code == 503)
            server.handle_exit(signal.SIGTERM, None) if second_signal else release.set()
            assert ("shutting down" if second_signal else "finished") in reply.result(60)
        finally:
            release.set()
            server.handle_exit(signal.SIGINT, None)
        stopped.result(60)
    assert "Traceback" not in caplog.text
