import os
import signal

import pytest

from rlmenv import CellStatus, SandboxError
from tests.sandbox.support import SWALLOWING_LOOP, echo, eventually, is_running, members, printed

TIMEOUT, MEMORY, CRASHED = CellStatus.TIMEOUT, CellStatus.MEMORY, CellStatus.CRASHED

FAULTS = {
    "endless loop": ("while True: pass", TIMEOUT, "timed out"),
    "loop that swallows interrupts": (SWALLOWING_LOOP, TIMEOUT, "timed out"),
    "catastrophic regex": ("import re; re.match('(a+)+$', 'a' * 99 + '!')", TIMEOUT, "timed out"),
    "hang in C": ("sum(range(10**15))", TIMEOUT, "timed out"),
    "long sleep": ("import time; time.sleep(1000)", TIMEOUT, "timed out"),
    "print flood": ("while True: print('x' * 1000)", TIMEOUT, "timed out"),
    "stopped process": ("os.kill(os.getpid(), 19)", TIMEOUT, "timed out"),
    "exit": ("os._exit(0)", CRASHED, "exited"),
    "abort": ("os.abort()", CRASHED, "Aborted"),
    "segfault": ("import ctypes; ctypes.string_at(0)", CRASHED, "Segmentation fault"),
    "signal to the whole group": ("os.kill(0, 15)", CRASHED, "exited"),
    "closed descriptors": ("os.closerange(3, 256)", CRASHED, "exited"),
    "exec": ("os.execv('/bin/sleep', ['sleep', '1000'])", CRASHED, "exited"),
    "exit with a child alive": ("import time\nif os.fork(): os._exit(0)\ntime.sleep(1000)", CRASHED, "exited"),
    "exhaustion that is caught": (
        "heap = []\ntry:\n  while 1: heap += [bytes(999)]\nexcept MemoryError: pass",
        MEMORY,
        "32 MB",
    ),
    "one huge allocation": ("bytearray(10**11)", MEMORY, "32 MB"),
    "slow exhaustion": ("heap = []\nwhile True: heap.append([0.5] * 20)", MEMORY, "32 MB"),
}


@pytest.mark.parametrize(("code", "status", "reason"), FAULTS.values(), ids=FAULTS)
async def test_a_fault_says_why_and_loses_no_earlier_variable(open_sandbox, code, status, reason):
    sandbox = await open_sandbox("text", memory_limit_mb=32)
    await sandbox.run("import os; squares = (n * n for n in range(9)); next(squares); add = lambda n: n + 1")
    result = await sandbox.run(code, timeout_s=0.1 if status is TIMEOUT else None)
    assert result.status is status
    assert reason in result.exception
    assert result.exception in result.stderr
    assert "rlmenv/sandbox" not in result.stderr
    assert {"squares", "add", "context"} <= set(result.variables)
    assert await printed(sandbox, "host([next(squares), add(1), context])", on_call=echo) == "[1, 2, 'text']"


async def test_an_interrupted_cell_keeps_its_progress(sandbox, monkeypatch):
    monkeypatch.setattr("rlmenv.sandbox.step.GRACE_S", 10)  # For a loaded machine.
    result = await sandbox.run("progress = 1\nwhile True: pass", timeout_s=0.5)
    assert (result.status, result.rolled_back, result.variables["progress"]) == (TIMEOUT, False, "1")
    assert 'File "<cell 1>", line 2' in result.stderr
    assert result.report is not None


async def test_a_lost_step_is_undone_but_its_output_is_kept(sandbox):
    await sandbox.run("import os; items = [1]")
    for _ in range(3):
        result = await sandbox.run("items.append(2); new = 1; print('so far'); os._exit(1)")
        assert (result.rolled_back, result.report, result.stdout) == (True, None, "so far\n")
        assert "new" not in result.variables
    assert await printed(sandbox, "items") == "[1]"


async def test_the_first_step_can_be_undone(open_sandbox):
    sandbox = await open_sandbox("text")
    assert (await sandbox.run("del context; import os; os._exit(1)")).rolled_back
    assert await printed(sandbox, "context") == "'text'"


async def test_random_state_and_file_positions_roll_back_but_files_do_not(open_sandbox):
    sandbox, twin = await open_sandbox(seed=1), await open_sandbox(seed=1)
    await sandbox.run("import os, random; file = open('a', 'w+b', buffering=0); file.write(b'abc'); file.seek(1)")
    await sandbox.run("file.read(); random.random(); open('b', 'w').close(); os._exit(1)")
    assert await printed(sandbox, "file.read(), sorted(os.listdir())") == "(b'bc', ['a', 'b'])"
    assert await printed(sandbox, "random.random()") == await printed(twin, "import random; random.random()")


async def test_a_used_thread_pool_works_after_a_rollback(sandbox):
    await sandbox.run("from concurrent.futures import *; pool = ThreadPoolExecutor(2); pool.submit(abs, 1).result()")
    await sandbox.run("import os; os._exit(1)")
    assert await printed(sandbox, "pool.submit(abs, -2).result()") == "2"


async def test_threads_of_a_timed_out_step_do_not_run_on(sandbox):
    await sandbox.run("import threading, time")
    code = "thread = threading.Thread(target=time.sleep, args=[1000]); thread.start(); thread.join()"
    assert (await sandbox.run(code, timeout_s=0.3)).rolled_back
    assert await printed(sandbox, "threading.active_count()") == "1"


async def test_a_fork_loop_is_bounded_and_cleared(open_sandbox):
    sandbox = await open_sandbox(max_processes=12, isolation="strict")
    group = int(await printed(sandbox, "import os, time; os.getpgrp()"))
    code = "while True:\n    try: os.fork()\n    except OSError: time.sleep(0.01)"
    assert (await sandbox.run(code, timeout_s=0.3)).status is TIMEOUT
    assert await printed(sandbox, "os.getpgrp()") == str(group)
    await eventually(lambda: len(members(group)) == 2)


async def test_a_checkpoint_is_made_even_when_cells_hold_every_process(open_sandbox):
    sandbox = await open_sandbox(max_processes=8)
    await sandbox.run("import os, subprocess\nfor x in range(20): subprocess.Popen(['sleep', '1000'])")
    assert (await sandbox.run("x = 'lost'; os._exit(1)")).rolled_back
    assert int(await printed(sandbox, "x")) < 8


async def test_a_checkpoint_is_made_even_when_cells_hold_every_descriptor(sandbox):
    result = await sandbox.run("import os; files = []\nwhile True: files.append(open(os.devnull))")
    assert "Too many open files" in result.exception
    for _ in range(5):
        assert (await sandbox.run("del files; os._exit(1)")).rolled_back
    assert await printed(sandbox, "len(files) > 200") == "True"


async def test_a_worker_killed_between_steps_is_replaced(sandbox):
    pid = int(await printed(sandbox, "import os; x = 1; os.getpid()"))
    (await sandbox.fork()).close()  # Forking waits for the checkpoint.
    os.kill(pid, signal.SIGKILL)
    await eventually(lambda: not is_running(pid))
    assert await printed(sandbox, "x") == "1"


async def test_a_step_that_breaks_its_own_checkpoint_is_undone_and_the_next_is_told(sandbox):
    await sandbox.run("import os; x = 1")
    await sandbox.run("x = 2; os.pipe = None")
    result = await sandbox.run("x")
    assert result.stdout == "1\n"
    assert "that step was rolled back" in result.stderr
    assert (await sandbox.run("x")).stderr == ""


async def test_losing_the_checkpoint_too_is_a_clear_error(sandbox):
    with pytest.raises(SandboxError, match="lost along with its variables"):
        await sandbox.run("import os; os.kill(0, 9)")
    with pytest.raises(SandboxError, match="closed"):
        await sandbox.run("1")


async def test_checkpoints_do_not_pile_up(sandbox):
    group = int(await printed(sandbox, "import os; os.getpgrp()"))
    for _ in range(30):
        await sandbox.run("1")
    await eventually(lambda: len(members(group)) == 2)
