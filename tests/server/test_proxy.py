"""A server with a token, behind a proxy that takes `Authorization` for its own, as a private Space's does."""

import asyncio
import contextlib
import logging
import re

import pytest

from rlmenv import EnvClient, REPLEnv, create_app
from tests.server.support import Add, Counter, Total, http

SPACE = {"Authorization": "Bearer space-secret"}
BOTH = SPACE | {"X-RLMEnv-Token": "door-secret"}


@contextlib.asynccontextmanager
async def listening(answer):
    """Calls `answer(head, reader, writer)` with the first request of each connection, and yields the address."""

    async def accept(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            await answer(await reader.readuntil(b"\r\n\r\n"), reader, writer)

    server = await asyncio.start_server(accept, "127.0.0.1", 0)
    with contextlib.closing(server):
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def proxy_to(url):
    async def pipe(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(2**16):
                writer.write(data)

    async def answer(head, reader, writer):
        head, found = re.subn(rb"(?i)authorization: Bearer space-secret\r\n", b"", head)
        if not found:
            return writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        back, forth = await asyncio.open_connection("127.0.0.1", int(url.rpartition(":")[2]))
        forth.write(head)
        await asyncio.gather(pipe(reader, forth), pipe(back, writer))

    return listening(answer)


async def test_our_client_sends_both_tokens_and_so_does_its_fork(serve):
    async with proxy_to(serve(token="door-secret")) as url, REPLEnv(url, token="door-secret", headers=SPACE) as env:
        await env.reset("abc", expected_answer="3")
        async with await env.fork() as branch:
            assert (await branch.execute("FINAL(len(context))")).reward == 1.0


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"token": "door-secret"}, ConnectionError, "private Space"),
        ({"headers": SPACE}, PermissionError, "pass token="),
        ({"token": "wrong-secret", "headers": {"authorization": "Bearer space-secret"}}, PermissionError, "its token"),
    ],
)
async def test_a_refusal_says_which_token_is_missing_and_quotes_none(serve, caplog, options, error, advice):
    caplog.set_level(logging.INFO)
    async with proxy_to(serve(create_app(Counter, Add, Total, token="door-secret"))) as url:
        client = EnvClient(url, **options)
        with pytest.raises(error, match=advice) as refusal:
            await client.connect()
    assert "secret" not in f"{refusal.value} {vars(client)} {caplog.text}"


async def test_a_redirect_does_not_take_our_token_to_another_server():
    heads = []

    async def record(head, reader, writer):
        heads.append(head)

    async with listening(record) as other:

        async def redirect(head, reader, writer):
            writer.write(f"HTTP/1.1 302 Found\r\nLocation: ws{other[4:]}/ws\r\nContent-Length: 0\r\n\r\n".encode())

        async with listening(redirect) as url:
            with pytest.raises(ConnectionError, match="HTTP 302"):
                await EnvClient(url, token="door-secret", headers=SPACE).connect()
    assert heads == []


async def test_plain_http_and_mcp_send_the_second_header(serve):
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    async with proxy_to(serve(token="door-secret")) as url:
        for headers, status in ((BOTH, 200), (SPACE, 401), (SPACE | {"X-RLMEnv-Token": ""}, 401)):
            for path, body in (("sessions", None), ("mcp", call)):
                response = await asyncio.to_thread(http, "POST", f"{url}/{path}", json=body, headers=headers)
                assert response.status_code == status


@pytest.mark.slow
async def test_openenvs_client_sends_the_second_header(serve):
    from openenv.core.generic_client import GenericEnvClient

    app = create_app(Counter, Add, Total, token="door-secret")
    async with proxy_to(serve(app)) as url, GenericEnvClient(url, headers=BOTH) as client:
        await client.reset()
        assert (await client.step({"amount": 4})).reward == 2.0
