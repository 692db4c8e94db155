"""`rlmenv mcp`, started by the SDK's client as an agent's host would start it."""

import base64
import json
import signal
import subprocess
import sys

import pytest
from mcp import StdioServerParameters
from mcp.client.stdio import stdio_client

from tests.server.agent_tools.support import connected
from tests.support.command import COMMAND, clean_environment, rlmenv
from tests.support.model_server import ModelServer, Response
from tests.support.scripts import repl


async def test_an_agent_gets_a_persistent_repl_over_stdio(tmp_path):
    (tmp_path / "log.txt").write_text("one\ntwo\n")
    arguments = [*COMMAND[1:], "mcp", "log.txt", "--step-timeout", "20"]
    command = StdioServerParameters(command=COMMAND[0], args=arguments, cwd=tmp_path, env=clean_environment())
    with (tmp_path / "stderr").open("w") as errors:
        async with connected(stdio_client(command, errors)) as (session, instructions):

            async def run(code):
                return (await session.call_tool("run_python", {"code": code})).content[0].text

            assert "a str of 8 characters" in instructions
            assert "may run for 20 s" in (await session.list_tools()).tools[0].description
            await run("lines = context.split()\nFINAL(len(lines))")
            assert await run("import os\n_ = os.write(1, b'not JSON\\n')") == "not JSON"
            assert "EOFError" in await run("input()")  # A cell cannot read the protocol's messages.
            assert await run("lines") == "['one', 'two']"
    assert "Traceback" not in (tmp_path / "stderr").read_text()


def test_a_host_of_the_older_protocol_is_served_and_ctrl_c_ends_the_wait_for_more():
    with subprocess.Popen([*COMMAND, "mcp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def send(**message):
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"] if "id" in message else None

        hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "host", "version": "1"}}
        assert send(id=1, method="initialize", params=hello)["protocolVersion"] == "2025-06-18"
        send(method="notifications/initialized")
        result = send(id=2, method="tools/call", params={"name": "run_python", "arguments": {"code": "6 * 7"}})
        assert result == {"content": [{"type": "text", "text": "42"}], "isError": False}
        server.send_signal(signal.SIGINT)
        assert server.wait(60) == -signal.SIGINT


def test_standard_input_cannot_be_the_context():
    result = rlmenv("mcp", "-")
    assert (result.returncode, "carries the protocol" in result.stderr) == (2, True)


def test_building_the_endpoint_does_not_import_the_sdk():
    code = "import sys, rlmenv; rlmenv.create_repl_app(); print('mcp' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"


async def test_an_agent_is_told_of_every_file_and_gets_images_as_images(tmp_path):
    picture = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR\0\0\0\1\0\0\0\1" + bytes(range(256))
    (tmp_path / "data").mkdir()
    for name, content in {"a.txt": b"text", "logo.png": picture, ".env": b"KEY=1"}.items():
        (tmp_path / "data" / name).write_bytes(content)
    arguments = [*COMMAND[1:], "mcp", "data", "--out", "got"]
    command = StdioServerParameters(command=COMMAND[0], args=arguments, cwd=tmp_path, env=clean_environment())
    async with connected(stdio_client(command, sys.__stderr__)) as (session, _):
        described = (await session.call_tool("describe_context", {})).content[0].text
        assert "(image): logo.png" in described and "secrets): .env" in described
        code = "import shutil\nfor name in 'a.txt', 'logo.png':\n    shutil.copy('input/' + name, 'output')"
        text, image = (await session.call_tool("run_python", {"code": code})).model_dump(by_alias=True)["content"]
        assert (image["mimeType"], base64.b64decode(image["data"])) == ("image/png", picture)
        assert f"Saved: {tmp_path / 'got' / 'a.txt'}" in text["text"]
        assert len((await session.call_tool("run_python", {"code": "1"})).content) == 1


@pytest.mark.slow
async def test_ask_delivers_its_files_once(tmp_path):
    with ModelServer(repl("open('output/a.csv', 'w').write('1')\nFINAL('Done.')")) as model:
        arguments = [*COMMAND[1:], "mcp", "--model", "m", "--base-url", model.base_url, "--out", "got"]
        command = StdioServerParameters(command=COMMAND[0], args=arguments, cwd=tmp_path, env=clean_environment())
        async with connected(stdio_client(command, sys.__stderr__)) as (session, _):
            await session.call_tool("run_python", {"code": "0"})
            answer = (await session.call_tool("ask", {"question": "Make a table."})).content[0].text
            assert answer == f"Done.\n\nSaved: {tmp_path / 'got' / 'a.csv'}"
            assert (await session.call_tool("run_python", {"code": "1"})).content[0].text == "1"


@pytest.mark.slow
async def test_ask_keeps_to_the_turns_and_the_sessions_dollars(tmp_path):
    (tmp_path / "limits.toml").write_text("max_cost_usd = 0.2\n")
    with ModelServer(Response(repl("pass"), input_tokens=0, output_tokens=1000)) as model:
        flags = ["--max-iterations", "1", "--config", "limits.toml", "--price", "0,100", "--max-tokens", "1000"]
        arguments = [*COMMAND[1:], "mcp", "--model", "m", "--base-url", model.base_url, *flags]
        command = StdioServerParameters(command=COMMAND[0], args=arguments, cwd=tmp_path, env=clean_environment())
        async with connected(stdio_client(command, sys.__stderr__)) as (session, _):
            said = [(await session.call_tool("ask", {"question": "Go."})).content[0].text for _ in range(2)]
    assert ("max_iterations" in said[0], "max_cost_usd" in said[1], len(model.requests)) == (True, True, 2)
