"""What code does to its own sandbox or a child's is scored. A failure that no cell could cause is an outage."""

import asyncio
import os
import signal

import pytest

from rlmenv import CellStatus, LocalRLMRunner, SandboxError
from rlmenv.errors import SandboxLostError
from rlmenv.sandbox import holders, launcher, worker_handle
from rlmenv.sandbox.guest import protocol
from rlmenv.train import REPLToolsFactory
from tests.sandbox.support import RELAY, eventually, members, printed
from tests.support.scripts import by_task, repl

PRELUDE = """
import gc, os, resource, threading, time
from rlmenv.sandbox.guest.channel import Channel
from rlmenv.sandbox.guest.worker import Worker
(channel,) = [each for each in gc.get_objects() if type(each) is Channel and each.fileno() >= 0]
def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value
"""
SABOTAGE = {
    "kills its group": ["os.kill(0, 9)"],
    "stops its group": ["os.kill(0, 19)"],
    "kills its group after the step": ["os.register_at_fork(before=lambda: os.kill(0, 9))"],
    "closes every descriptor": ["os.closerange(0, 256)"],
    "shuts its channel": ["channel._socket.shutdown(0)"],
    "forges the end of its step": ["channel.send({'op': 'done', 'status': 'ok'}); channel.send({'op': 'idle'}); 1 / 0"],
    "forges a failure to start": [
        "Worker._send_ready = lambda _, fd, details: Channel(fd).send({'op': 'ready', 'error': 'No memory.'})",
        "os._exit(1)",
    ],
    "leaves no process for a checkpoint": ["resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))", "os._exit(1)"],
    "leaves no descriptors": ["resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))", "os._exit(1)"],
    "leaves no room for output": ["resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0)); print(1)"],
    "leaves no memory": ["resource.setrlimit(resource.RLIMIT_AS, (0, 0))"],
    "fills its scratch folder": ["for name in 'ab': open(name, 'wb').write(bytes(2**20))", "os._exit(1)"],
    "has a lone surrogate": ["'\ud800'", "print('\\ud800'); raise ValueError('\\ud800')"],
    "gets a number with no JSON form from a tool": ["power(10, 5000)"],
    "makes a tool raise an error with no text": ["look_up(5000)"],
    "sends a deeply nested value": ["power(nested(450), 2)", "rlm_query('q', context=nested(450))"],
}
OPTIONS = {
    "step_timeout_s": 0.3,
    "disk_limit_mb": 1,
    "tools": {"power": lambda base, exponent: base**exponent, "look_up": lambda digits: {}[10**digits]},
}


@pytest.mark.parametrize("cells", SABOTAGE.values(), ids=SABOTAGE)
def test_a_trainer_gets_a_loss_for_code_that(cells):
    with REPLToolsFactory("needle?size=1KB", llm_query_fn=str, **OPTIONS) as factory:
        tools, bystander = factory(), factory()
        for each in (tools, bystander):
            each.reset(task_id="needle-train-1KB-0-0")
        for code in [PRELUDE, *cells, "pass"]:
            tools.run_python(code)
        tools.final_answer("wrong")
        assert tools.get_reward() <= 0
        bystander.final_answer(factory.tasks[0].expected_answer)
        assert bystander.get_reward() == 1


@pytest.mark.parametrize("name", ["kills its group", "forges a failure to start"])
def test_a_run_is_scored_when_its_child(name):
    child = "\n".join(map(repl, [PRELUDE, *SABOTAGE[name]]))
    model = by_task(root=repl("FINAL(rlm_query('child', context='x'))"), child=child)
    result = LocalRLMRunner(model).run("x", "root", expected_answer="right")
    assert (result.reward, result.outage) == (0, None)
    assert "its own sandbox" in result.final_answer


async def test_a_stopped_group_is_rolled_back(sandbox):
    await printed(sandbox, "import os; x = 1")
    result = await sandbox.run("x = 2; os.kill(0, 19)", timeout_s=0.05)
    assert (result.status, result.variables["x"]) == (CellStatus.TIMEOUT, "1")


async def test_a_cell_too_large_to_send_fails_like_any_other(sandbox, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_FRAME_BYTES", 2**20)
    result = await sandbox.run("#" * 2**21)
    assert result.status is CellStatus.ERROR and "too large" in result.stderr
    assert await printed(sandbox, "1") == "1"


async def test_a_flood_of_variables_is_cut_short(sandbox):
    result = await sandbox.run("globals().update((f'v{n}', n) for n in range(20_000))")
    assert len(result.variables) == protocol.MAX_VARIABLES
    assert await printed(sandbox, "v19999") == "19999"


async def test_many_large_contexts_at_once_do_not_evict_a_sandbox_that_is_opening(open_sandbox, monkeypatch):
    monkeypatch.setattr(holders, "MAX_HOLDERS", 1)
    letters = "abcdefghijkl"
    sandboxes = await asyncio.gather(*(open_sandbox(letter * holders.MIN_SHARED_SIZE) for letter in letters))
    assert [await printed(sandbox, "print(context[0])") for sandbox in sandboxes] == [*letters]


async def test_a_loss_stays_the_codes_doing_for_later_steps_and_for_forks(sandbox):
    group = sandbox._worker.pid
    with await sandbox.fork() as branch:
        with pytest.raises(SandboxLostError):
            await branch.run("import os; os.kill(0, 9)")
        await eventually(lambda: not members(group))
        for attempt in (lambda: branch.run("1"), sandbox.fork, lambda: sandbox.run("1")):
            with pytest.raises(SandboxLostError):
                await attempt()


async def assert_outage(attempt, reason):
    with pytest.raises(SandboxError, match=reason) as raised:
        await attempt
    assert not isinstance(raised.value, SandboxLostError)


async def test_a_loss_before_any_cell_is_an_outage(sandbox):
    os.killpg(group := sandbox._worker.pid, signal.SIGKILL)
    await eventually(lambda: not members(group))
    await assert_outage(sandbox.run("1"), "was lost")


async def test_a_loss_along_with_the_zygote_is_an_outage(sandbox):
    async def kill_everything(group):
        zygote = launcher.zygote_for(RELAY).process
        zygote.kill()
        zygote.wait()
        os.killpg(group, signal.SIGKILL)

    await assert_outage(sandbox.run("import os; host(os.getpgrp())", on_call=kill_everything), "was lost")


async def test_a_zygote_that_died_earlier_does_not_excuse_the_code(sandbox):
    await printed(sandbox, "import os")
    zygote = launcher.zygote_for(RELAY).process
    zygote.kill()
    zygote.wait()
    with pytest.raises(SandboxLostError):
        await sandbox.run("os.kill(0, 9)")


async def test_a_host_that_closes_the_sandbox_or_lacks_descriptors_is_an_outage(open_sandbox, monkeypatch):
    def no_descriptors():
        raise OSError("Too many open files")

    async def close(_):
        closed.close()

    closed, crashed = await open_sandbox(), await open_sandbox()
    await assert_outage(closed.run("host(1)", on_call=close), "closed")
    monkeypatch.setattr(worker_handle.socket, "socketpair", no_descriptors)
    await assert_outage(crashed.run("import os; os._exit(1)"), "Too many open files")
