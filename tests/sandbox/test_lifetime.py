import asyncio
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from rlmenv import Sandbox, SandboxError
from rlmenv.sandbox import launcher
from tests.sandbox.support import RELAY, echo, eventually, is_running, members, printed, run_host, start_host

START_CHILDREN = "import os, subprocess; subprocess.run('sleep 1000 &', shell=True); print(os.getpgrp(), os.getcwd())"


@pytest.mark.parametrize("isolation", ["auto", "none"])
async def test_closing_leaves_nothing(open_sandbox, isolation):
    sandbox = await open_sandbox(isolation=isolation)
    group, folder = (await printed(sandbox, START_CHILDREN)).split()
    await printed(
        sandbox, "os.makedirs('a/b'); os.mkdir('a/locked', 0)\nfor _ in range(1100): os.mkdir('d'); os.chdir('d')"
    )
    sandbox.close()
    sandbox.close()
    assert not os.path.exists(folder)
    await eventually(lambda: not members(int(group)))
    with pytest.raises(SandboxError, match="closed"):
        await sandbox.fork()


async def test_a_forgotten_sandbox_is_closed():
    sandbox = await Sandbox.open(extension=RELAY)
    group = int(await printed(sandbox, "import os; host(os.getpgrp())", on_call=echo))
    del sandbox
    gc.collect()
    await eventually(lambda: not members(group))


async def test_closing_from_another_thread_ends_a_running_step(sandbox):
    async def close_soon(_):
        threading.Thread(target=sandbox.close).start()
        await asyncio.sleep(100)

    with pytest.raises(SandboxError, match="closed"):
        await sandbox.run("host(1)", on_call=close_soon)


def test_a_sandbox_moves_between_event_loops():
    with asyncio.run(Sandbox.open(extension=RELAY)) as sandbox:
        for number in range(3):
            assert asyncio.run(printed(sandbox, f"host({number})", on_call=echo)) == str(number)


@pytest.mark.parametrize("isolation", ["auto", "none"])
async def test_nothing_outlives_a_killed_host(isolation):
    body = f"""
    sandbox = await Sandbox.open(SandboxOptions(isolation={isolation!r}), context="x" * 2**18)
    print((await sandbox.run({START_CHILDREN + "; print(os.getsid(0))"!r})).stdout.replace("\\n", " "))
    await sandbox.run("sum(range(10**15))")
    """
    with start_host(body) as host:
        group, folder, zygote = host.stdout.readline().split()
        host.kill()
    await eventually(lambda: not members(int(group)) and not members(int(zygote)))
    assert not os.path.exists(folder)


def test_ctrl_c_reaches_only_the_host():
    body = """
    import signal
    sandbox = await Sandbox.open()
    before = await sandbox.run("import os; os.getpid(), os.getppid()")
    signal.signal(signal.SIGINT, lambda *_: None)
    os.killpg(0, signal.SIGINT)
    print((await sandbox.run("os.getpid(), os.getppid()")).stdout == before.stdout)
    """
    assert run_host(body, start_new_session=True) == ("True\n", "")


async def test_a_dead_zygote_is_replaced_and_its_episodes_go_on(open_sandbox):
    old = await open_sandbox()
    await old.run("import os; x = 1")
    zygote = launcher.zygote_for(RELAY).process.pid
    os.kill(zygote, signal.SIGKILL)
    assert await printed(await open_sandbox("new"), "context") == "'new'"
    await eventually(lambda: not is_running(zygote))  # Its socket closes a moment before it has ended.
    await old.run("os._exit(1)")
    assert await printed(old, "x") == "1"


def test_a_fork_of_the_host_has_its_own_sandboxes():
    body = """
    import multiprocessing
    sandbox = await Sandbox.open(context="x" * 2**18)
    async def in_child():
        sandbox.close()
        print((await (await Sandbox.open(context="x" * 2**18)).run("len(context)")).stdout, end="")
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(in_child()))
    child.start()
    child.join()
    print((await sandbox.run("'parent'")).stdout, end="")
    """
    assert run_host(body)[0] == "262144\n'parent'\n"


async def test_an_interpreter_that_cannot_start_is_one_line(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    with pytest.raises(SandboxError, match=r"^[^\n]*could not start /no/such/python[^\n]*$"):
        await Sandbox.open(extension="tests.sandbox.extensions:Unstarted")


async def test_workers_import_nothing_heavy(open_sandbox):
    listing = "import sys; print(*sys.modules)"
    loaded = await printed(await open_sandbox(extension=None), listing)
    at_start = subprocess.check_output([sys.executable, "-c", listing], text=True)  # A .pth file can import anything.
    assert not {"pydantic", "asyncio", "socket", "subprocess", "typing"} & (set(loaded.split()) - set(at_start.split()))


@pytest.mark.parametrize("count", [70, pytest.param(600, marks=pytest.mark.slow)])
def test_many_live_sandboxes_fit_under_a_low_descriptor_limit(count):
    prelude = """
    import resource, threading
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    """
    body = f"""
    sandboxes = await asyncio.gather(*(Sandbox.open(context=str(n)) for n in range({count})))
    results = await asyncio.gather(*(sandbox.run("int(context)") for sandbox in sandboxes))
    print([int(result.stdout) for result in results] == list(range({count})), threading.active_count())
    """
    assert run_host(body, prelude) == ("True 1\n", "")


def test_workers_run_the_hosts_own_copy_of_rlmenv(tmp_path):
    shutil.copytree(Path(launcher.__file__).parents[1], tmp_path / "rlmenv")
    code = "import sys; print(sys.modules['rlmenv'].__file__)"
    body = f"print((await (await Sandbox.open()).run({code!r})).stdout.strip())"
    stdout, _ = run_host(body, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert Path(stdout.strip()) == tmp_path / "rlmenv" / "__init__.py"
