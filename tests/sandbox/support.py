import asyncio
import contextlib
import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from rlmenv import CellStatus

RELAY = "tests.sandbox.extensions:Relay"
ROOT = Path(__file__).parents[2]

SWALLOWING_LOOP = """
import time
while True:
    try:
        time.sleep(100)
    except BaseException:
        pass
"""


async def printed(sandbox, code, **options):
    """The output of a cell that must succeed."""
    result = await sandbox.run(textwrap.dedent(code), **options)
    assert result.status is CellStatus.OK, result.stderr
    return result.stdout.strip()


async def echo(payload):
    return payload


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def members(group):
    found = []
    for pid in psutil.pids():
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == group and is_running(pid):
                found.append(pid)
    return found


async def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def start_host(body, prelude="", **popen):
    """Another Python process that runs `body` inside a coroutine."""
    script = "\n".join(
        [
            "import asyncio, os, sys, time",
            "from rlmenv import Sandbox, SandboxError, SandboxOptions",
            textwrap.dedent(prelude),
            "async def main():",
            textwrap.indent(textwrap.dedent(body), "    "),
            "asyncio.run(main())",
        ]
    )
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-uc", script], text=True, cwd=ROOT, **pipes, **popen)


def run_host(body, prelude="", **popen):
    host = start_host(body, prelude, **popen)
    stdout, stderr = host.communicate()
    assert host.returncode == 0, stderr
    return stdout, stderr
