"""`rlmenv serve`, as a process."""

import json
import signal
import socket as sockets

import psutil
import pytest

from rlmenv import REPLEnv, SessionLostError
from tests.server.support import ask, http, is_running, metric, socket_to
from tests.support.command import rlmenv
from tests.support.model_server import ModelServer
from tests.support.serving import serve_command, wait_until

pytestmark = pytest.mark.slow  # Each starts the command.


def test_settings_come_from_the_environment_and_sigterm_drains():
    settings = {"MAX_CONCURRENT_ENVS": "3", "REPL_MAX_ITERATIONS": "7", "REPL_CONTEXT_PREVIEW_LENGTH": "2"}
    settings |= {"REPL_MAX_OUTPUT_LENGTH": "100", "REPL_RLM_MAX_DEPTH": "2", "REPL_RLM_MAX_ITERATIONS": "3"}
    with serve_command("--drain-timeout", 100, **settings) as server, REPLEnv(server.url).sync() as env:
        with pytest.raises(ValueError, match="limit of 3"):
            env.reset(rlm_max_iterations=4)
        first = env.reset("abcdef", expected_answer="6", rlm_max_depth=2).observation
        assert (first.max_iterations, first.context_preview, metric(server.url, "sessions_max")) == (7, "ab", 3)
        assert "omitted" in env.execute("print('x' * 500)").observation.result.stdout
        family = psutil.Process(server.process.pid).children(recursive=True)

        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: http("GET", f"{server.url}/health").status_code == 503)
        for refused in (REPLEnv(server.url).sync().reset, env.reset):
            with pytest.raises(SessionLostError, match="shutting down"):
                refused()
        assert env.execute("FINAL(len(context))").reward == 1.0
        assert server.process.wait(60) == 0
        wait_until(lambda: not any(map(is_running, family)))
        assert "Traceback" not in server.log()


def test_another_address_needs_a_token_or_the_opt_out():
    result = rlmenv("serve", "--host", "0.0.0.0")
    assert (result.returncode, "--no-auth" in result.stderr) == (2, True)


@pytest.mark.parametrize("price", [None, "1,2"])
def test_a_cost_limit_with_no_price_is_pointed_out(price):
    with ModelServer(lambda request: "") as model:
        flags = ["--model", "m", "--base-url", model.base_url, "--max-cost-usd", 1]
        with serve_command(*flags, *(["--price", price] if price else [])) as server:
            assert http("GET", f"{server.url}/health").is_success
            assert ("set --price" in server.log()) == (price is None)


def test_a_port_in_use_is_one_line():
    with sockets.create_server(("127.0.0.1", 0)) as taken:
        result = rlmenv("serve", "--port", taken.getsockname()[1])
    assert (result.returncode, result.stderr.count("\n"), "--port" in result.stderr) == (2, 1, True)


def test_the_operators_model_answers_and_no_token_is_logged():
    with ModelServer(lambda request: f"{request.model} {request.headers['authorization']}") as model:
        secrets = {"RLMENV_TOKEN": "door-secret", "HF_TOKEN": "hf-secret"}
        with serve_command(LLM_MODEL="org/m", RLMENV_HF_BASE_URL=model.base_url, **secrets) as server:
            with REPLEnv(server.url, token="door-secret").sync() as env:
                env.reset(expected_answer="org/m Bearer hf-secret")
                assert env.execute("FINAL(llm_query('x'))").reward == 1.0
            assert http("POST", f"{server.url}/reset?token=door-secret").status_code == 401
            assert "org/m" in server.log() and "secret" not in server.log()


def test_a_vanished_clients_worker_is_ended_mid_step_and_the_drain_is_bounded():
    with serve_command("--step-timeout", 1000, "--drain-timeout", 0.2) as server, REPLEnv(server.url).sync() as idle:
        idle.reset()
        with socket_to(server.url) as socket:
            ask(socket, "reset")
            pid = ask(socket, "step", code="import os; os.getpid()")["observation"]["result"]["stdout"]
            worker = psutil.Process(int(pid))
            socket.send(json.dumps({"type": "step", "data": {"code": "while True: pass"}}))
            wait_until(lambda: worker.cpu_times().user > 0.1)
            socket.socket.shutdown(sockets.SHUT_RDWR)
            wait_until(lambda: not is_running(worker))
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        with pytest.raises(SessionLostError, match="shut down"):
            idle.execute("1")
