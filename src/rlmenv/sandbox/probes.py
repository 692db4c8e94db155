"""This module finds out which guards hold on this machine, by trying each on a target made for the purpose."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from rlmenv.sandbox.limits import Isolation, IsolationWarning, SandboxOptions
from rlmenv.sandbox.results import CellStatus
from rlmenv.sandbox.sandbox import Sandbox

_LANDLOCK = "Needs Linux 5.13+ with Landlock enabled, and seccomp (x86-64 or AArch64)."
_NAMESPACES = "Needs user namespaces. Default Docker and Ubuntu 24.04's AppArmor policy withhold them."

# Each guard's promise, what it needs, and statements that must all be refused.
_ATTEMPTS = {
    "files": (
        "Code reads only Python and readable_paths, and writes only its scratch folder",
        _LANDLOCK,
        [
            "open(context['file']).read()",
            "open(context['file'] + '.new', 'w')",
            "os.chmod(context['file'], 0o600)",
            "open(sys.modules['rlmenv'].__path__[0] + '/tasks/__init__.py').read()",
        ],
    ),
    "network": (
        "Code has no network",
        "Needs Linux with seccomp (x86-64 or AArch64).",
        ["socket.create_connection(('127.0.0.1', context['port']), 5)"],
    ),
    "signals": (
        "Code cannot signal or inspect other processes",
        _LANDLOCK,
        ["os.kill(context['pid'], 0)", "open(f\"/proc/{context['pid']}/environ\").read()"],
    ),
    "memory": ("Memory is bounded", "Needs Linux.", ["mmap.mmap(-1, 1024 * 2**20)"]),
    "disk": (
        "The scratch folder is bounded",
        _NAMESPACES,
        ["for name in 'abcdefgh': pathlib.Path(name).write_bytes(bytes(2**19))"],
    ),
    "processes": (
        "Processes and threads are bounded",
        _NAMESPACES,
        ["for _ in range(32): threading.Thread(target=time.sleep, args=[60]).start()"],
    ),
}
_REFUSED = """
import mmap, os, pathlib, socket, sys, threading, time
try:
    exec({attempt!r})
except (OSError, RuntimeError):
    print("refused")
"""


@dataclass(frozen=True)
class Finding:
    """A finding says whether one guard holds."""

    guard: str
    promise: str
    holds: bool
    advice: str = ""
    """What the guard needs, if it does not hold."""


async def check_sandbox(isolation: Isolation = "auto") -> list[Finding]:
    """Try every guard in a real sandbox. Raise `SandboxError` if none can start."""
    options = SandboxOptions(isolation=isolation, memory_limit_mb=256, max_processes=16, disk_limit_mb=2)
    findings = []
    with _canaries() as canaries, warnings.catch_warnings(action="ignore", category=IsolationWarning):
        for guard, (promise, needs, attempts) in _ATTEMPTS.items():
            with await Sandbox.open(options, context=canaries) as sandbox:
                results = [await sandbox.run(_REFUSED.format(attempt=attempt)) for attempt in attempts]
            holds = all(result.stdout == "refused\n" for result in results) and guard not in sandbox.missing_guards
            findings.append(Finding(guard, promise, holds, "" if holds else needs))
        return [*findings, *await _check_recovery(options)]


async def _check_recovery(options: SandboxOptions) -> list[Finding]:
    with await Sandbox.open(options) as sandbox:
        await sandbox.run("kept = 1")
        stopped = (await sandbox.run("while True: pass", timeout_s=0.1)).status is CellStatus.TIMEOUT
        await sandbox.run("import os; kept = 2; os._exit(1)")
        restored = (await sandbox.run("kept")).stdout == "1\n"
    return [
        Finding("time", "An endless loop is stopped", stopped),
        Finding("rollback", "Variables outlive a crash", restored),
    ]


@contextlib.contextmanager
def _canaries() -> Iterator[dict[str, object]]:
    """Make a file, a loopback listener and a process, all of which code must fail to reach."""
    with (
        tempfile.TemporaryDirectory(prefix="rlmenv-doctor-") as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
        subprocess.Popen([sys.executable, "-Ic", "import os; os.read(0, 1)"], stdin=subprocess.PIPE, env={}) as process,
    ):
        file = Path(folder, "canary")
        file.write_text("canary")
        yield {"file": str(file), "port": listener.getsockname()[1], "pid": process.pid}
