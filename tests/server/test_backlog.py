"""Clients that send steps faster than their environment takes them."""

import json
import subprocess
import sys
import threading

import pytest

from rlmenv import EnvClient, create_app
from rlmenv.server import websocket
from tests.server.support import Add, Counter, Total, ask, metric, socket_to
from tests.support.serving import serving, wait_until

HANG = json.dumps({"type": "step", "data": {"hang": True}})
# It sends a step that hangs and then large ones, says when the server has stopped taking them, and waits for its fate.
FLOOD = """
import asyncio, json, sys
from websockets.asyncio.client import connect

async def main():
    socket = await connect(sys.argv[1], proxy=None, ping_interval=None)
    await socket.send(sys.argv[2])
    step, sent = json.dumps({"type": "step", "data": {"metadata": {"padding": "x" * 2**20}}}), 0
    try:
        for sent in range(1000):
            await asyncio.wait_for(socket.send(step), 0.5)
    except TimeoutError:
        print(sent, flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    socket.transport.abort()  # It closes the socket as `close()` does, with no reset, and the process lives on.
    await asyncio.to_thread(sys.stdin.readline)

asyncio.run(main())
"""


def large_step(size, **action):
    return json.dumps({"type": "step", "data": {"metadata": {"padding": "x" * size}, **action}})


@pytest.fixture
def counters():
    return []


@pytest.fixture
def url(counters):
    """The server's own pings are left out, since they too would find a closed socket in the end."""
    app = create_app(lambda: counters.append(Counter()) or counters[-1], Add, Total)
    with serving(app, ws_ping_interval=None) as address:
        yield address


@pytest.mark.parametrize(("count", "size"), [(20, 2**20), (5000, 1000)], ids=["large", "many"])
def test_a_close_behind_waiting_steps_is_answered_and_frees_the_session(url, counters, count, size):
    with socket_to(url) as socket:
        socket.send(HANG)
        sending = threading.Thread(target=lambda: [socket.send(large_step(size)) for _ in range(count)], daemon=True)
        sending.start()
        sending.join(10)
        assert not sending.is_alive()
    assert socket.close_code == 1000
    wait_until(lambda: metric(url, "sessions_active") == 0, 10)
    assert counters[-1].total == 0 and counters[-1].closed.is_set()


@pytest.mark.parametrize("fate", ["closes", "is killed"])
@pytest.mark.slow
def test_a_client_that_is_no_longer_read_frees_its_session_when_it(url, counters, fate):
    command = [sys.executable, "-c", FLOOD, url.replace("http", "ws") + "/ws", HANG]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        try:
            assert int(client.stdout.readline()) < 128  # MiB, with what the two kernels hold.
            assert metric(url, "sessions_active") == 1
            if fate == "closes":
                print(file=client.stdin, flush=True)
            else:
                client.kill()
            wait_until(lambda: metric(url, "sessions_active") == 0, 10)
            assert counters[-1].closed.is_set()
        finally:
            client.kill()


@pytest.mark.slow
def test_our_client_closes_behind_steps_that_timed_out(url, counters, monkeypatch):
    monkeypatch.setattr(websocket, "_MAX_WAITING_BYTES", 2**20)
    monkeypatch.setattr("rlmenv.client.session_socket._CLOSE_WAIT_S", 1000)
    with EnvClient(url).sync() as client:
        client.async_client._message_timeout_s = 0.1
        for action in [{"hang": True}] + [{"metadata": {"padding": "x" * 2**22}}] * 10:
            with pytest.raises(TimeoutError):
                client.step(action)
    wait_until(lambda: metric(url, "sessions_active") == 0, 10)
    assert counters[-1].closed.is_set()


def test_a_client_that_was_held_back_gets_every_reply_in_order(url, counters, monkeypatch):
    monkeypatch.setattr(websocket, "_MAX_WAITING_BYTES", 2**20)
    with socket_to(url) as socket:
        ask(socket, "reset")
        socket.send(HANG)
        sending = threading.Thread(target=lambda: [socket.send(large_step(2**20, amount=1)) for _ in range(30)])
        sending.start()
        sending.join(0.5)  # Long enough for the server to probe the socket a few times.
        counters[-1].closed.set()
        assert [json.loads(socket.recv(60))["data"]["observation"]["total"] for _ in range(31)] == list(range(31))
        sending.join()
