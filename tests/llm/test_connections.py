import asyncio
import copy
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from rlmenv import OpenAIClient
from tests.support.model_server import ModelServer


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


async def test_250_calls_are_in_flight_at_once(connect):
    everyone = asyncio.Barrier(250)

    async def script(request):
        await everyone.wait()
        return request.prompt

    prompts = [str(number) for number in range(250)]
    with ModelServer(script) as server:
        assert await asyncio.gather(*map(connect(server).complete, prompts)) == prompts


def test_one_client_serves_many_loops_and_leaves_no_connection(connect):
    with ModelServer(lambda request: request.prompt) as server, ThreadPoolExecutor(4) as threads:
        client = connect(server)
        assert list(threads.map(lambda prompt: asyncio.run(client.complete(prompt)), "abcdefgh")) == list("abcdefgh")
        assert eventually(lambda: server.open_connections == 0)


async def test_short_lived_clients_share_a_connection_but_not_a_key():
    with ModelServer() as server:
        for key in ("first", "second"):
            await OpenAIClient(server.base_url, None, "m", key).complete("hi")
        assert server.open_connections == 1
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer first", "Bearer second"]


async def test_a_silent_connection_is_kept_alive():
    with ModelServer() as server:
        await OpenAIClient(server.base_url, None, "m").complete("hi")
        [ours] = [each for each in psutil.Process().net_connections("tcp4") if each.raddr == ("127.0.0.1", server.port)]
        with socket.fromfd(ours.fd, ours.family, ours.type) as connection:
            assert connection.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
            assert connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 60


async def test_a_cancelled_call_stops_and_the_client_lives_on(connect):
    with ModelServer(delay_s=60) as server:
        client = connect(server)
        call = asyncio.create_task(client.complete("hi"))
        assert await asyncio.to_thread(eventually, lambda: server.requests)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        server.delay_s = 0
        assert await client.complete("hi") == "ok"


async def test_a_used_client_can_be_copied(connect):
    with ModelServer() as server:
        client = connect(server)
        await client.complete("hi")
        for twin in (copy.deepcopy(client), pickle.loads(pickle.dumps(client))):
            assert await twin.complete("hi") == "ok"


async def test_the_environments_proxy_is_used_unless_bypassed(monkeypatch):
    with ModelServer("by proxy") as proxy, ModelServer("direct") as first, ModelServer("direct") as second:
        monkeypatch.setenv("http_proxy", f"{proxy.endpoint}:{proxy.port}")
        monkeypatch.setenv("no_proxy", f"127.0.0.1:{second.port}")
        replies = [await OpenAIClient(server.base_url, None, "m").complete("hi") for server in (first, second)]
    assert replies == ["by proxy", "direct"]


def test_imports_are_lazy_and_loops_that_never_end_properly_exit_quietly():
    program = """
import asyncio, sys
from rlmenv.concurrency import run_blocking
from rlmenv import load_model
client = load_model("m", base_url=sys.argv[1])
assert not {"openai", "anthropic", "aiohttp", "torch", "transformers"} & set(sys.modules)
loops = [asyncio.new_event_loop() for _ in range(3)]
for number, loop in enumerate(loops):
    print(loop.run_until_complete(client.complete("hi")))
    if number == 0:
        loop.close()
print(run_blocking(client.complete("hi")))
loops[1].close()
"""
    with ModelServer() as server:
        run = subprocess.run([sys.executable, "-c", program, server.base_url], capture_output=True, text=True)
    assert (run.stderr, run.stdout, run.returncode) == ("", "ok\n" * 4, 0)
