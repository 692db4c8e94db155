"""The wire format, for any environment."""

import json
import socket as sockets
import threading

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlmenv import ConfigError, create_app
from rlmenv.server import Server
from tests.server.support import Add, Counter, Total, ask, http, metric, say, socket_to
from tests.support.serving import wait_until

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(st.characters(), max_size=3), inner, max_size=3)
    ),
    max_leaves=5,
)
NAMES = "code context seed episode_id output_type llm_model max_iterations context_ref task_id metadata self \ud800"


def test_an_episode_on_the_socket(counter_url):
    with socket_to(counter_url) as socket:
        assert ask(socket, "reset", start=4, seed=1)["observation"]["total"] == 4
        seen = {"metadata": {"seen": True}}
        data = {"observation": {"total": 10, **seen}, "reward": 3.0, "done": True, **seen}
        assert say(socket, {"type": "step", "data": {"amount": 6}}) == {"type": "observation", "data": data}
        assert say(socket, {"type": "state"}) == {"type": "state", "data": {"episode_id": None, "step_count": 10}}
        socket.send('{"type": "close"}')
        assert list(socket) == []


@pytest.mark.parametrize(
    ("message", "code"),
    [
        ("{not json", "INVALID_JSON"),
        ("", "INVALID_JSON"),
        (b"\xff\x00", "INVALID_JSON"),
        ("[" * 200_000, "INVALID_JSON"),
        ("1" * 5000, "INVALID_JSON"),
        ('{"\\u0000dict": 5}', "INVALID_JSON"),
        ("[]", "VALIDATION_ERROR"),
        ("null", "VALIDATION_ERROR"),
        ({}, "UNKNOWN_TYPE"),
        ({"type": ["step"]}, "UNKNOWN_TYPE"),
        ({"type": "\ud800"}, "UNKNOWN_TYPE"),
        ({"type": "upload"}, "UNKNOWN_TYPE"),
        ({"type": "step"}, "VALIDATION_ERROR"),
        ({"type": "step", "data": 5}, "VALIDATION_ERROR"),
        ({"type": "step", "data": {"amount": "many"}}, "VALIDATION_ERROR"),
        ({"type": "step", "data": {"\ud800": 1}}, "VALIDATION_ERROR"),
        ({"type": "reset", "start": 1}, "VALIDATION_ERROR"),
        ({"type": "reset", "data": {"seed": "x"}}, "VALIDATION_ERROR"),
        ({"type": "step", "data": {"amount": -1}}, "EXECUTION_ERROR"),
        ({"type": "step", "data": {"amount": -2}}, "EXECUTION_ERROR"),
        ({"type": "step", "data": {"amount": -3}}, "EXECUTION_ERROR"),
        ({"type": "fork"}, "EXECUTION_ERROR"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_message_gets_its_code_and_the_episode_goes_on(counter_url, message, code):
    with socket_to(counter_url) as socket:
        ask(socket, "reset", start=3)
        reply = say(socket, message)
        assert (reply["type"], reply["data"]["code"]) == ("error", code)
        assert ask(socket, "step", amount=1)["observation"]["total"] == 4


def test_no_message_ends_a_repl_session(repl_url):
    with socket_to(repl_url) as socket:

        @given(
            st.sampled_from(["reset", "step", "upload", "mcp", "state"]),
            st.dictionaries(st.sampled_from(NAMES.split()), JSON, min_size=1, max_size=2),
        )
        def any_message_gets_a_reply(kind, data):
            assert say(socket, {"type": kind, "data": data})["type"] in ("observation", "state", "error", "mcp")

        any_message_gets_a_reply()
        ask(socket, "reset", context="é\ud800", task_prompt="\udfff", episode_id="\ud800")
        assert ask(socket, "step", code="FINAL(context)")["metadata"]["final_answer"] == "é\ud800"
        assert ask(socket, "state")["context"] == "é\ud800"


@pytest.mark.parametrize("padding", [0, 100_000])
def test_messages_sent_together_are_answered_in_order(counter_url, padding):
    with socket_to(counter_url, max_queue=None) as socket:
        for _ in range(30):
            socket.send('{"type": "step", "data": {"amount": 1}}' + " " * padding)
        assert [json.loads(socket.recv(60))["data"]["observation"]["total"] for _ in range(30)] == list(range(1, 31))


def test_http_without_a_session_has_a_fresh_environment_each_time(counter_url):
    assert http("POST", f"{counter_url}/reset").json()["observation"]["total"] == 0
    assert http("POST", f"{counter_url}/reset", json={"start": 5}).json()["observation"]["total"] == 5
    assert http("POST", f"{counter_url}/step", json={"action": {"amount": 2}, "timeout_s": 1}).json()["reward"] == 1.0
    assert http("GET", f"{counter_url}/state").json()["step_count"] == 0
    refused = http("POST", f"{counter_url}/step", json={"action": {"amount": "x"}})
    assert (refused.status_code, refused.json()["detail"][0]["loc"]) == (422, ["amount"])
    statuses = [http("POST", f"{counter_url}/step", content=body).status_code for body in ("{", "[]", "{}")]
    assert statuses == [400, 422, 422]


@pytest.mark.parametrize("path", ["/reset", "/mcp"])
def test_a_request_that_is_cut_off_is_no_fault_of_the_servers(serve, caplog, path):
    url = serve(create_app(Counter, Add, Total))
    with sockets.create_connection(("127.0.0.1", url.rpartition(":")[2])) as socket:
        socket.sendall(f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{{".encode())
    wait_until(lambda: "rlmenv_errors_total{" in http("GET", f"{url}/metrics").text or caplog.text)
    assert (caplog.text, metric(url, 'errors_total{code="VALIDATION_ERROR"}')) == ("", 1)


def test_http_holds_an_episode_in_a_session(repl_url):
    action = {"action": {"code": "FINAL(context)"}}
    assert "POST /sessions" in http("POST", f"{repl_url}/step", json=action).json()["detail"]
    session = http("POST", f"{repl_url}/sessions").json()
    http("POST", f"{repl_url}/reset", params=session, json={"context": "7", "expected_answer": 7})
    assert http("POST", f"{repl_url}/step", params=session, json=action).json()["reward"] == 1.0
    assert http("GET", f"{repl_url}/state", params=session).json()["final_answer"] == "7"
    assert http("DELETE", f"{repl_url}/sessions/{session['session_id']}").json()["closed"]
    assert http("GET", f"{repl_url}/state", params=session).status_code == 404


def test_the_server_describes_itself(counter_url):
    assert http("GET", f"{counter_url}/metadata").json()["name"] == "Counter"
    assert "amount" in http("GET", f"{counter_url}/schema").json()["action"]["properties"]
    assert "openapi.json" in http("GET", f"{counter_url}/docs").text
    assert http("GET", f"{counter_url}/list_environments").json() == ["Counter"]
    assert http("GET", f"{counter_url}/counter/splits").status_code == 501


def test_json_rpc_opens_and_closes_a_session_that_a_socket_can_join(counter_url):
    def rpc(method, **params):
        return http("POST", f"{counter_url}/mcp", json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params})

    session = rpc("openenv/session/create").json()["result"]
    for expected in (2, 4):
        with socket_to(counter_url, f"/ws?session_id={session['session_id']}") as socket:
            assert ask(socket, "step", amount=2)["observation"]["total"] == expected
            socket.send('{"type": "close"}')
            assert list(socket) == []
    assert rpc("tools/list", **session).json()["error"]["message"] == "Environment does not support MCP"
    assert rpc("openenv/session/close", **session).json()["result"]["closed"]
    assert [rpc(name, **session).json()["error"]["code"] for name in ("openenv/session/close", "x")] == [-32602, -32601]


def test_a_blocking_environment_stays_on_the_thread_that_made_it(serve):
    made = []
    url = serve(create_app(lambda: made.append(Counter()) or made[-1], Add, Total))
    with socket_to(url) as socket:
        assert [ask(socket, "step", amount=1)["reward"] for _ in range(3)] == [0.5] * 3
        assert len(made[-1].threads) == 1


def test_environments_that_ask_for_one_thread_all_get_the_same(serve):
    threads = []

    class Browser(Counter):
        REQUIRES_SINGLE_THREAD_EXECUTOR = True

        def close(self):
            threads.append(self.threads | {threading.get_ident()})

    url = serve(create_app(Browser, Add, Total))
    with socket_to(url) as first, socket_to(url) as second:
        assert [ask(socket, "step", amount=1)["reward"] for socket in (first, second)] == [0.5] * 2
        assert http("POST", f"{url}/step", json={"action": {}}).is_success
    wait_until(lambda: len(threads) == 3)
    assert len(set.union(*threads)) == 1


def test_an_idle_connection_is_kept_for_longer_than_an_agents_client_keeps_it():
    assert Server(create_app(Counter, Add, Total)).config.timeout_keep_alive > httpx.Limits().keepalive_expiry


def test_a_factory_that_fails_is_reported_and_frees_its_slot(serve):
    def broken():
        raise OSError("no disk")

    url = serve(create_app(broken, Add, Total, max_concurrent_envs=1))
    for _ in range(2):
        with socket_to(url) as socket:
            error = json.loads(socket.recv(60))["data"]
            assert (error["code"], error["factory_name"], "no disk" in error["message"]) == (
                "FACTORY_ERROR",
                "broken",
                True,
            )


def test_an_environment_must_say_that_it_is_concurrent(serve):
    class Lone(Counter):
        SUPPORTS_CONCURRENT_SESSIONS = False

    assert metric(serve(create_app(Lone, Add, Total)), "sessions_max") == 1
    with pytest.raises(ConfigError, match="SUPPORTS_CONCURRENT_SESSIONS"):
        create_app(Lone, Add, Total, max_concurrent_envs=2)
    with pytest.raises(TypeError, match="class or a factory"):
        create_app(Lone(), Add, Total)


def test_an_unknown_keyword_names_the_nearest():
    with pytest.raises(TypeError, match="Did you mean 'idle_timeout_s'"):
        create_app(Counter, Add, Total, idle_timeout=1)
