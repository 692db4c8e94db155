import asyncio
import gc
import os
import random
import signal
import tempfile

import psutil
import pytest

from rlmenv import Sandbox, SandboxOptions
from rlmenv.sandbox import holders, launcher, worker_handle
from tests.sandbox.support import RELAY, SWALLOWING_LOOP, echo, eventually, printed

CELLS = [
    "open('file', 'w').write(host(context[:9]))",
    "1 / 0",
    "x = None; os._exit(1)",
    "x = None; os.abort()",
    "x = None; bytearray(10**11)",
    "os.system('sleep 1000 &')",
]
HANGS = ["while True: pass", SWALLOWING_LOOP]


async def episode(rng):
    context = rng.choice(["small", str(rng.randrange(20)) * holders.MIN_SHARED_SIZE])
    options = SandboxOptions(isolation=rng.choice(["auto", "auto", "none"]))
    sandbox = await Sandbox.open(options, context=context, extension=RELAY)
    await sandbox.run("import os; x = 1")
    if rng.random() < 0.2:
        with sandbox:
            sandbox = await sandbox.fork()
    await sandbox.run(rng.choice(CELLS), on_call=echo)
    if rng.random() < 0.02:
        await sandbox.run(rng.choice(HANGS), timeout_s=0.02)
    if rng.random() < 0.05:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(sandbox.run(SWALLOWING_LOOP), rng.random() / 100)
    assert await printed(sandbox, "x") == "1"
    if rng.random() < 0.9:  # The rest are left to the garbage collector.
        sandbox.close()


async def soak(count, seed):
    numbers = iter(range(count))

    async def lane():
        for number in numbers:
            if number % 1000 == 500:
                os.kill(launcher.zygote_for(RELAY).process.pid, signal.SIGKILL)
            await episode(random.Random(f"{seed}-{number}"))

    await asyncio.gather(*(lane() for _ in range(8)))
    holders.release_contexts()
    worker_handle.discard_preforked()
    gc.collect()


@pytest.mark.parametrize("count", [100, pytest.param(5000, marks=[pytest.mark.slow, pytest.mark.timeout(900)])])
async def test_episodes_with_faults_leak_nothing(count, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    host, sessions = psutil.Process(), set()
    real_zygote_for = holders.zygote_for

    def note_session(extension):
        zygote = real_zygote_for(extension)
        sessions.add(zygote.process.pid)
        return zygote

    def strays():
        zygote = launcher.zygote_for(RELAY).process.pid
        return [pid for pid in psutil.pids() if pid != zygote and session_of(pid) in sessions]

    monkeypatch.setattr(holders, "zygote_for", note_session)
    await soak(count // 10, "warm-up")
    descriptors, memory = host.num_fds(), host.memory_info().rss
    await soak(count, "soak")

    await eventually(lambda: not strays())
    zygote = psutil.Process(launcher.zygote_for(RELAY).process.pid)
    assert host.num_fds() <= descriptors
    assert zygote.num_fds() <= 5
    assert not os.listdir(tmp_path)
    assert not launcher.watched_groups
    assert host.memory_info().rss - memory < 20 * 2**20
    assert zygote.memory_info().rss < 40 * 2**20


def session_of(pid):
    try:
        return None if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE else os.getsid(pid)
    except (psutil.NoSuchProcess, ProcessLookupError):
        return None
