"""Against the real `openenv` package, in both directions. Importing it takes several seconds."""

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rlmenv import (
    CapacityError,
    EnvClient,
    REPLAction,
    REPLEnv,
    REPLEnvironment,
    REPLObservation,
    REPLRubric,
    ServerError,
    __version__,
    create_app,
)
from tests.server.support import Add, Counter, Total, ask, http, say, socket_to
from tests.support.serving import serve_command

pytestmark = pytest.mark.slow


async def test_openenvs_client_plays_an_episode(serve):
    from openenv.core.generic_client import GenericEnvClient

    url = serve(max_sessions=1, token="t")
    async with GenericEnvClient(url, headers={"Authorization": "Bearer t"}) as client:
        assert (await client.reset(context="abc", expected_answer="3")).observation["context_length"] == 3
        with pytest.raises(RuntimeError, match="VALIDATION_ERROR"):
            await client.step({"cell": "1"})
        step = await client.step({"code": "FINAL(len(context))"})
        assert (step.reward, step.done, step.metadata["scores"]["outcome"]) == (1.0, True, 1.0)
        assert (await client.state())["final_answer"] == "3"
        with pytest.raises(RuntimeError, match=r"MAX_CONCURRENT_ENVS.*CAPACITY_REACHED"):
            async with GenericEnvClient(url, headers={"Authorization": "Bearer t"}) as second:
                await second.reset()


def test_openenvs_validator_passes_both_apps(repl_url, counter_url):
    from openenv.cli._validation import validate_running_environment

    for url in (repl_url, counter_url):
        assert validate_running_environment(url, timeout_s=60)["summary"]["failed_criteria"] == []


def test_openenv_reads_our_manifest():
    from openenv.validation.parsers.openenv_yaml import OpenEnvYamlParser

    manifest = OpenEnvYamlParser().parse(Path(__file__).parents[2])
    assert (manifest.version, manifest.reward.range) == (__version__, (REPLRubric().failure_reward, 1.0))


def test_both_servers_answer_alike(serve):
    from openenv.core.env_server import create_app as their_create_app

    def answers(make):
        url = serve(make(Counter, Add, Total, max_concurrent_envs=1))
        statuses = [http("POST", f"{url}/step", json={"action": {}, "timeout_s": t}).status_code for t in (0, "x")]
        with socket_to(url) as holder:
            ask(holder, "reset")
            with socket_to(url, "/mcp") as late:
                refusal = json.loads(late.recv(60))["error"]
        return statuses, refusal["code"], refusal["data"], sorted(http("GET", f"{url}/schema").json())

    assert answers(create_app) == answers(their_create_app)


def test_a_bad_action_names_its_cause_on_openenvs_server(serve):
    from openenv.core.env_server import create_app as their_create_app

    with EnvClient(serve(their_create_app(Counter, Add, Total))).sync() as client:
        with pytest.raises(ServerError, match="amount: Input should be a valid integer"):
            client.step({"amount": "many"})
        assert client.step({"amount": 2}).reward == 1.0


@pytest.mark.slow
def test_openenv_validate_passes_rlmenv_serve():
    with serve_command() as server:
        command = [sys.executable, "-m", "openenv.cli.__main__", "validate", "--url", server.url, "--timeout", "60"]
        assert "Verdict: PASS" in subprocess.check_output(command, text=True)


def test_our_environment_and_client_work_with_openenvs_server(serve):
    from openenv.core.env_server import create_app as their_create_app

    url = serve(their_create_app(REPLEnvironment, REPLAction, REPLObservation, max_concurrent_envs=1))
    assert http("GET", f"{url}/metadata").json()["name"] == "repl_env"
    with REPLEnv(url).sync() as env:
        env.reset("x" * 200_000, expected_answer=200_000)
        for extension in (env.fork, lambda: env.execute("1", timeout_s=1)):
            with pytest.raises(ServerError, match="has no"):
                extension()
        with pytest.raises(CapacityError):
            REPLEnv(url).sync().connect()
        step = env.execute("FINAL(len(context))")
        assert (step.reward, step.observation.metadata["stop_reason"], env.state().iteration) == (1.0, "final", 1)


def test_we_serve_openenvs_environments_and_their_tools(serve):
    from fastmcp import FastMCP
    from openenv.core.env_server import Observation, State
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation

    def double(x: int) -> int:
        return 2 * x

    class Doubler(MCPEnvironment):
        SUPPORTS_CONCURRENT_SESSIONS = True
        state = State()

        def __init__(self):
            super().__init__(FastMCP("doubler", tools=[double]))

        def reset(self, **kwargs):
            return Observation(reward=0.5)

        def _step_impl(self, action, timeout_s=None, **kwargs):
            return Observation()

        def list_splits(self):
            return ["dev"]

    url = serve(create_app(Doubler, CallToolAction, CallToolObservation))
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "double", "arguments": {"x": 4}}}
    assert http("POST", f"{url}/mcp", json=call).json()["result"]["data"] == 8
    assert http("GET", f"{url}/doubler/splits").json() == [{"name": "dev", "type": "validation"}]
    with socket_to(url, "/mcp") as bare, socket_to(url) as socket, EnvClient(url).sync() as client:
        assert say(bare, call | {"method": "tools/list"})["result"]["tools"][0]["name"] == "double"
        assert ask(socket, "mcp", **call)["result"]["data"] == 8
        assert client.reset().reward == 0.5
        assert client.step({"type": "list_tools"}).observation["tools"][0]["name"] == "double"
        doubled = client.step(CallToolAction(tool_name="double", arguments={"x": 5}))
        assert doubled.observation["result"]["data"] == 10


async def test_an_environments_tools_keep_their_state_for_a_session(serve):
    from fastmcp import Context, FastMCP
    from openenv.core.env_server import Action, Observation, State
    from openenv.core.env_server.mcp_environment import MCPEnvironment
    from openenv.core.env_server.mcp_types import CallToolAction
    from openenv.core.mcp_client import MCPToolClient

    ended = threading.Event()

    @contextlib.asynccontextmanager
    async def lifespan(_):
        try:
            yield {"calls": []}
        finally:
            ended.set()

    def count(ctx: Context) -> int:
        ctx.lifespan_context["calls"].append(1)
        return len(ctx.lifespan_context["calls"])

    class Tally(MCPEnvironment):
        state = State()

        def __init__(self):
            super().__init__(FastMCP("tally", tools=[count], lifespan=lifespan))

        def reset(self):
            return Observation()

        def _step_impl(self, action, timeout_s=None):
            return Observation()

    async with MCPToolClient(serve(create_app(Tally, Action, Observation, max_concurrent_envs=1))) as client:
        assert [await client.call_tool("count") for _ in range(2)] == [1, 2]
        assert (await client.step(CallToolAction(tool_name="count"))).observation.result["data"] == 3
        assert not ended.is_set()
    assert ended.wait(60)


def test_tools_that_do_not_start_are_reported_and_free_their_slot(serve):
    made = []

    class Toolless(Counter):
        async def step_async(self, action):
            return Total()

        def mcp_session(self):
            made.append(self)
            raise OSError("no tools")

    url = serve(create_app(Toolless, Add, Total, max_concurrent_envs=1))
    for _ in range(2):
        with pytest.raises(ServerError, match=r"tools did not start.*no tools"):
            EnvClient(url).sync().connect()
    assert [env.closed.is_set() for env in made] == [True, True]


async def test_an_environment_with_no_mcp_client_offers_its_tools_as_steps(serve):
    from openenv.core.env_server import mcp_types as types
    from openenv.core.mcp_client import MCPToolClient

    class Echo(Counter):
        def step(self, action):
            if isinstance(action, types.ListToolsAction):
                return types.ListToolsObservation(tools=[types.Tool(name="echo", description="", input_schema={})])
            return types.CallToolObservation(tool_name=action.tool_name, result=action.arguments, reward=0.5)

    async with MCPToolClient(serve(create_app(Echo, types.CallToolAction, types.CallToolObservation))) as client:
        assert [tool.name for tool in await client.list_tools()] == ["echo"]
        reply = await client.call_tool("echo", word="hi")
        assert (reply["result"], reply["reward"]) == ({"word": "hi"}, 0.5)
