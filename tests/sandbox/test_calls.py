import asyncio
import time

import pytest

from rlmenv import CellStatus, ConfigError, SandboxError
from rlmenv.sandbox import step
from rlmenv.sandbox.guest import protocol
from tests.sandbox.support import echo, printed


async def test_the_extension_sees_the_cell(open_sandbox):
    sandbox = await open_sandbox("text", settings={"a": 1}, max_output_length=10)
    code = "print('x' * 99); 1 / 0"
    assert (await sandbox.run(code, payload=[1])).report == {
        "settings": {"a": 1},
        "has_context": True,
        "code": code,
        "filename": "<cell 1>",
        "payload": [1],
        "printed": 100,
    }


async def test_an_extension_that_cannot_start_is_one_line(open_sandbox):
    with pytest.raises(SandboxError, match=r"^[^\n]*could not start: ValueError: bad settings$"):
        await open_sandbox(settings="refuse")
    with pytest.raises(SandboxError, match=r"^[^\n]*could not start: ModuleNotFoundError[^\n]*$"):
        await open_sandbox(extension="tests.sandbox.absent:Relay")
    with pytest.raises(ConfigError, match="cannot be found"):
        await open_sandbox(extension="absent_package:Relay")


async def test_calls_from_many_threads_are_served_together(sandbox):
    barrier = asyncio.Barrier(100)

    async def double(number):
        await barrier.wait()
        return 2 * number

    code = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(100) as pool:
        print(list(pool.map(host, range(100))) == list(range(0, 200, 2)))
    """
    assert await printed(sandbox, code, on_call=double) == "True"


async def test_large_and_odd_payloads_arrive_whole(sandbox):
    code = "text = 'é\\ud800\\0' + 'x' * 20_000_000; host([text, None]) == [text, None]"
    assert await printed(sandbox, code, on_call=echo) == "True"


async def test_a_payload_past_the_bound_is_an_ordinary_error(sandbox, monkeypatch):
    async def too_much(_):
        return "x" * 2**22

    monkeypatch.setattr(protocol, "MAX_FRAME_BYTES", 2**21)
    assert "past the sandbox's limit" in (await sandbox.run("host(1)", on_call=too_much)).exception
    await sandbox.run("from rlmenv.sandbox.guest import protocol; protocol.MAX_FRAME_BYTES = 2**21")
    assert "past the sandbox's limit" in (await sandbox.run("host('x' * 2**22)", on_call=echo)).exception


async def test_open_calls_hold_a_bounded_share_of_the_hosts_memory(sandbox, monkeypatch):
    monkeypatch.setattr(step, "MAX_OPEN_CALL_BYTES", 1500)
    code = """
    from concurrent.futures import ThreadPoolExecutor, as_completed
    pool = ThreadPoolExecutor(2)
    next(as_completed([pool.submit(host, "x" * 1000) for _ in range(2)])).exception()
    """
    assert "fewer at a time" in await printed(sandbox, code, on_call=lambda _: asyncio.sleep(100))


async def test_waiting_for_the_host_does_not_count(sandbox):
    assert await printed(sandbox, "host(1.2)", on_call=lambda s: asyncio.sleep(s, "late"), timeout_s=1) == "'late'"


async def test_the_clock_runs_again_after_a_wait(sandbox):
    result = await sandbox.run("host(0.3)\nwhile True: pass", on_call=asyncio.sleep, timeout_s=0.2)
    assert result.status is CellStatus.TIMEOUT


@pytest.mark.parametrize("code", ["ask()", "[threading.Thread(target=ask).start() for _ in range(8)]; ask()"])
async def test_a_loop_of_instant_calls_meets_the_limit(sandbox, code):
    await sandbox.run("import threading\ndef ask():\n    while True: host(1)")
    assert (await sandbox.run(code, on_call=echo, timeout_s=0.2)).status is CellStatus.TIMEOUT
    assert await printed(sandbox, "host(2)", on_call=echo) == "2"


async def test_open_calls_are_cancelled_when_the_step_ends(sandbox):
    started, cancelled = asyncio.Event(), []

    async def handle(payload):
        if payload == "sync":
            return await started.wait()
        started.set()
        try:
            await asyncio.sleep(100)
        finally:
            cancelled.append(payload)

    code = """
    from concurrent.futures import ThreadPoolExecutor
    pending = ThreadPoolExecutor().submit(host, "hang")
    _ = host("sync")
    """
    await printed(sandbox, code, on_call=handle)
    assert cancelled == ["hang"]
    assert "The cell ended" in await printed(sandbox, "pending.exception()")


async def test_a_call_outside_a_cell_raises(sandbox):
    code = "import os\nif os.fork() == 0:\n    try: host(1)\n    except RuntimeError as e: print(e)\nelse: os.wait()"
    assert "only while a cell runs" in await printed(sandbox, code, on_call=echo)


async def test_a_failing_handler_stops_the_cell_and_propagates(sandbox):
    async def fail(_):
        raise LookupError("from the host")

    await sandbox.run("x = 1")
    with pytest.raises(LookupError, match="from the host"):
        await sandbox.run("x = 2\ntry: host(1)\nexcept BaseException: pass\nwhile True: pass", on_call=fail)
    assert await printed(sandbox, "x") == "1"


async def test_cancelling_stops_the_cell_and_keeps_the_sandbox(sandbox):
    running = asyncio.Event()

    async def note(_):
        running.set()

    await sandbox.run("x = 1")
    run = asyncio.create_task(sandbox.run("x = 2; print('lost'); host(1)\nwhile True: pass", on_call=note))
    await running.wait()
    with pytest.raises(SandboxError, match="still running"):
        await sandbox.run("1")
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert await printed(sandbox, "x") == "1"


async def test_cancelling_at_any_moment_never_loses_a_finished_step(sandbox):
    for turns in range(40):
        await sandbox.run(f"x = {turns}")
        run = asyncio.create_task(sandbox.run("y = 1"))
        for _ in range(turns):
            await asyncio.sleep(0)
        time.sleep(turns / 10_000)  # The worker moves on while the host has not looked.
        run.cancel()
        await asyncio.wait([run])
        await sandbox.run("import os; x = None; os._exit(1)")
        assert await printed(sandbox, "x") == str(turns)
