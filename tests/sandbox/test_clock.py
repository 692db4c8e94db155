"""A step's clock runs while any of its code is busy, and stands still while it only waits."""

import asyncio
import time

import pytest

from rlmenv import CellStatus, LocalREPLEnv
from tests.sandbox.support import printed

PRELUDE = """
import os, resource, signal, subprocess, threading, time
def spin(seconds=1000):
    end = time.monotonic() + seconds
    while time.monotonic() < end: pass
def in_thread(work):
    threading.Thread(target=work, daemon=True).start()
def in_process(work):
    if os.fork() == 0:
        work()
        os._exit(0)
def short_lived_processes():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        in_process(lambda: spin(0.01))
        time.sleep(0.01)
"""
BUSY = {
    "the main thread": "in_thread(lambda: host(1000)); spin()",
    "the main thread, beside short calls": "in_thread(lambda: [host(0.012) for _ in range(10**6)]); spin()",
    "another thread": "in_thread(spin); host(1000)",
    "a subprocess": "subprocess.Popen('while :; do :; done', shell=True); host(1000)",
    "a subprocess's thread": "in_process(lambda: (in_thread(spin), time.sleep(1000))); host(1000)",
    "processes that nothing reaps": "in_process(short_lived_processes); host(1000)",
    "a process with a false tag": "in_process(lambda: (resource.setrlimit(10, (1, -1)), spin())); host(1000)",
}


@pytest.mark.parametrize("code", BUSY.values(), ids=BUSY)
async def test_an_open_call_does_not_stop_the_clock_for(sandbox, code):
    await printed(sandbox, PRELUDE)
    assert (await sandbox.run(code, on_call=asyncio.sleep, timeout_s=0.1)).status is CellStatus.TIMEOUT


async def test_waiting_is_free_beside_idle_code_and_a_busy_fork(sandbox):
    await printed(sandbox, PRELUDE)
    with await sandbox.fork() as branch:
        await printed(branch, "in_process(spin)")
        await printed(sandbox, "subprocess.Popen(['sleep', '1000']); from concurrent.futures import *")
        await printed(sandbox, "pool = ThreadPoolExecutor(8)")
        code = "len(list(pool.map(host, [0.3] * 24)))"
        assert await printed(sandbox, code, on_call=asyncio.sleep, timeout_s=0.5) == "24"


def test_a_loop_of_calls_that_are_slow_to_refuse_meets_the_limit():
    code = """
for calls in range(200):
    try:
        rlm_query("q", output_type={"anyOf": [{"type": "string"}] * 300 + [{"type": 1}]})
    except ValueError:
        pass
"""
    with LocalREPLEnv(llm_query_fn=str, step_timeout_s=0.3) as env:
        env.reset()
        assert "timed out" in env.execute(code).observation.result.exception


def test_an_async_tool_that_computes_is_waited_for():
    async def crunch():
        end = time.thread_time() + 0.6
        while time.thread_time() < end:
            pass

    with LocalREPLEnv(tools=[crunch], step_timeout_s=0.4) as env:
        env.reset()
        assert env.execute("crunch(); import time; time.sleep(0.05)").observation.result.success
