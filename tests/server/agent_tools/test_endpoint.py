"""The endpoint behind a real socket, driven by the SDK's own client."""

import asyncio
import os
import re
import signal
import socket
import time
from contextlib import asynccontextmanager

import mcp
import psutil
import pytest
import uvicorn
from mcp.client.streamable_http import streamable_http_client

from rlmenv import ConfigError, ExactMatchRubric, InputError, create_repl_app
from tests.server.agent_tools.support import IS_VERSION_1, connected, http_client
from tests.server.support import is_running
from tests.support.scripts import Script, repl, task_of


@asynccontextmanager
async def serving(**options):
    """Serves on the test's own loop, which a test can then share events and a clock with."""
    app = create_repl_app(**{"max_sessions": 1} | options)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_config=None, ws="none"))
        server.config.load()
        server.lifespan = server.config.lifespan_class(server.config)
        async with app.router.lifespan_context(app):
            await server.startup([listener])
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
            finally:
                await server.shutdown()


@asynccontextmanager
async def agent(url, *, says_goodbye=True):
    async with (
        http_client() as http,
        connected(streamable_http_client(url, http_client=http, terminate_on_close=says_goodbye)) as (session, _),
    ):
        yield session


async def call(session, tool, *, fails=False, **arguments):
    result = await session.call_tool(tool, arguments)
    assert result.model_dump(by_alias=True)["isError"] is fails, result.content
    return result.content[0].text


async def run(session, code, *, fails=False):
    return await call(session, "run_python", code=code, fails=fails)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def processes():
    return {child.pid for child in psutil.Process().children(recursive=True) if is_running(child)}


async def worker_of(session):
    return int(await run(session, "import os\nos.getpid()"))


async def test_each_session_keeps_its_own_variables_over_the_operators_files(tmp_path):
    (tmp_path / "a.txt").write_bytes("alpha\r\nbêta\r\n".encode("utf-16"))
    (tmp_path / "b.txt").write_text("gamma")
    async with serving(files=[tmp_path], max_sessions=4) as url, agent(url) as first, agent(url) as second:
        assert await run(first, "words = context['a.txt'].split('\\n')") == "(no output)"
        assert await run(first, "words") == "['alpha', 'bêta', '']"
        assert "NameError" in await run(second, "words", fails=True)
        assert await call(first, "list_variables") == "words: ['alpha', 'bêta', '']"
        assert "no variables yet" in await call(second, "list_variables")
        description = await call(second, "describe_context")
        assert "2 files, 16 characters" in description and "'b.txt': 5 characters" in description
        assert await run(first, "open('input/b.txt').read()") == "'gamma'"
        (tmp_path / "later.txt").write_text("delta")
        assert "PermissionError" in await run(first, f"open({str(tmp_path / 'later.txt')!r}).read()", fails=True)
        assert "returns only images" in await run(first, "open('output/a.txt', 'w').write('x')")


async def test_no_ending_no_reset_and_no_reward_reaches_an_agent():
    rubric = ExactMatchRubric()
    rubric.set_expected("the-secret")
    options = {"max_iterations": 2, "rubric": rubric, "context": "an episode's", "task_prompt": "the-task"}
    async with serving(**options) as url, agent(url) as session:
        tools = (await session.list_tools()).tools
        assert [tool.name for tool in tools] == ["run_python", "describe_context", "list_variables"]
        assert "No tool is called 'reset'" in await call(session, "reset", fails=True)
        replies = [str(tools), await run(session, "count = 0")]
        for ending in ("FINAL('x')", "print('FINAL(x)')", "answer.update(content='x', ready=True)"):
            replies.append(await run(session, f"count += 1\n{ending}"))
            assert replies[-1].endswith("the REPL stays open. Give your user the answer: x")
        replies.append(await run(session, "SHOW_VARS()"))
        assert await run(session, "count, context") == "(3, '')"
        assert not any(word in text.lower() for text in replies for word in ("the-secret", "the-task", "reward"))


async def test_a_repl_outlives_bad_cells_and_bad_arguments():
    async with serving(max_output_length=300) as url, agent(url) as session:
        assert (await run(session, "kept = 7\nprint('before')\n1 / 0", fails=True)).startswith("before\nTraceback")
        await run(session, "import os\nos._exit(3)", fails=True)
        assert "'code' is a required property" in await call(session, "run_python", fails=True)
        assert "not of type 'string'" in await run(session, 5, fails=True)
        assert "'lines' was unexpected" in await call(session, "list_variables", lines=1, fails=True)
        assert len(await run(session, "print('x' * 100_000)")) < 400
        assert "\\ud800" in await run(session, "FINAL('\\ud800')")
        assert await run(session, "kept") == "7"


async def test_the_tool_gives_the_defaults_that_find_passages_has():
    async with serving() as url, agent(url) as session:
        told = re.search(r"top_k=(\d+), size=(\d+)", (await session.list_tools()).tools[0].description)
        assert await run(session, "find_passages.__defaults__") == f"({told[1]}, {told[2]})"


async def test_cells_sent_together_take_turns():
    async with serving() as url, agent(url) as session:
        await run(session, "count = 0")
        counts = await asyncio.gather(*(run(session, "count += 1\ncount") for _ in range(6)))
        assert sorted(counts) == list("123456")


async def test_a_cancelled_cell_is_rolled_back():
    started = asyncio.Event()

    async def begun():
        started.set()

    async with serving(tools=[begun]) as url, agent(url) as session:
        await run(session, "value = 'before'")
        stuck = asyncio.create_task(run(session, "value = 'after'\nbegun()\nimport time\ntime.sleep(600)"))
        await started.wait()
        if IS_VERSION_1:  # Its client does not tell the server when a call is cancelled.
            params = mcp.types.CancelledNotificationParams(requestId=session._request_id - 1)
            await session.send_notification(
                mcp.types.ClientNotification(mcp.types.CancelledNotification(params=params))
            )
            with pytest.raises(mcp.McpError, match="cancelled"):
                await stuck
        else:
            stuck.cancel()
        assert await run(session, "value") == "'before'"
        # One more round trip, since the client of mcp 2 raises if the cancelled call is answered while it closes.
        assert await run(session, "'time' in globals()") == "False"


async def test_a_lost_process_is_reported_and_replaced():
    async with serving() as url, agent(url) as session:
        group = int(await run(session, "import os\ngone = 1\nos.getpgrp()"))
        assert group in processes()
        os.killpg(group, signal.SIGKILL)  # The worker and its checkpoint at once.
        assert "lost along with its variables" in await run(session, "gone", fails=True)
        assert await run(session, "'gone' in globals()") == "False"


async def test_subcalls_use_the_operators_model_within_its_limit():
    options = {"llm_query_fn": lambda prompt, model=None: f"{model}: {prompt}", "max_llm_calls": 2}
    async with serving(allowed_models=["cheap"], **options) as url, agent(url) as session:
        assert "llm_query(prompt)" in (await session.list_tools()).tools[0].description
        assert (await run(session, "llm_query('hi', model='dear')")).startswith(("'Error: ", '"Error: '))
        assert await run(session, "llm_query('hi'), llm_query('hi', model='cheap')") == "('None: hi', 'cheap: hi')"
        assert "max_llm_calls" in await run(session, "llm_query('again')")


async def test_repls_are_bounded_and_end_with_their_sessions():
    async with serving() as url, agent(url) as waiting:
        async with agent(url) as holder:
            worker = await worker_of(holder)
            assert "--max-sessions" in await run(waiting, "1", fails=True)
        await until(lambda: worker not in processes())
        assert await run(waiting, "1") == "1"


async def test_a_vanished_agents_repl_is_reclaimed(monkeypatch):
    async with serving(idle_timeout_s=600) as url:
        async with agent(url, says_goodbye=False) as session:
            worker = await worker_of(session)
        assert worker in processes()
        monkeypatch.setattr(asyncio.get_running_loop(), "time", lambda: time.monotonic() + 601)
        await until(lambda: worker not in processes())


async def test_stopping_the_server_ends_every_repl():
    async with serving() as url:
        async with agent(url, says_goodbye=False) as session:
            worker = await worker_of(session)
        assert worker in processes()
    await until(lambda: worker not in processes())


async def test_requests_with_no_session_get_json_rpc_and_no_repl():
    run_code = {"id": 7, "method": "tools/call", "params": {"name": "run_python", "arguments": {"code": "1"}}}
    async with serving() as url, http_client() as http:
        for body, request_id in (({}, None), ([1], None), (run_code, 7)):
            reply = await http.post(url, json=body)
            assert (reply.status_code, reply.json()["jsonrpc"], reply.json()["id"]) == (200, "2.0", request_id)
            assert "Send initialize first" in reply.json()["error"]["message"]
        assert (await http.post(url, content=b"\xff{")).json()["error"]["code"] == -32700
        assert (await http.post(url, content=b" " * 1_100_000)).status_code == 413
        assert len((await http.post(url, json={"id": 1, "method": "tools/list"})).json()["result"]["tools"]) == 3
        assert (await http.post(url, json=run_code, headers={"Mcp-Session-Id": "old"})).status_code == 404
        assert (await http.post(url, content=b" " * 4_200_000, headers={"Mcp-Session-Id": "old"})).status_code == 413
        assert (await http.get(url)).status_code == 405
        async with agent(url) as session:
            assert await run(session, "1") == "1"  # The only REPL is still free.


def test_bad_settings_fail_before_serving(tmp_path):
    with pytest.raises(InputError, match=r"missing\.txt"):
        create_repl_app(files=[tmp_path / "missing.txt"])
    with pytest.raises(ConfigError, match="max_sessions"):
        create_repl_app(max_sessions=0)
    with pytest.raises(TypeError, match="step_timeout_s"):
        create_repl_app(step_timeout=1)


async def test_ask_answers_a_whole_question_from_the_sessions_budget(tmp_path):
    (tmp_path / "app.log").write_text("INFO up\nERROR disk full\n")
    model = Script(repl("lines = 'the run’s own'\ncite('disk full')\nFINAL(context.count('ERROR'))"))
    options = {"files": [tmp_path / "app.log"], "sub_model": model, "max_llm_calls": 2, "max_sessions": 2}
    async with serving(**options) as url, agent(url) as session:
        assert (await session.list_tools()).tools[-1].name == "ask"
        await run(session, "lines = 'mine'")
        assert "Input validation error" in await call(session, "ask", question=" ", fails=True)
        for _ in range(2):
            answer = await call(session, "ask", question="How many errors?")
            assert answer == "1\n\nCited (app.log, line 2): disk full"
        assert "max_llm_calls" in await call(session, "ask", question="And now?", fails=True)
        assert (await run(session, "lines"), task_of(model.turns[0])) == ("'mine'", "How many errors?")
