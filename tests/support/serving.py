"""Run a server on a loopback port: an app on a thread, or the real command in a process.

with serving(create_repl_app()) as url: ...
with serve_command("--max-sessions", 2, HF_TOKEN="...") as server: ... server.url, server.process, server.log()
"""

import asyncio
import contextlib
import re
import signal
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from rlmenv.server import Server, listen
from tests.support.command import COMMAND, clean_environment


def wait_until(condition, timeout_s=60):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.005)
    return value


class _PromptServer(Server):
    """Uvicorn looks for its exit ten times a second, which would add up to 0.1 s to each test."""

    async def main_loop(self):
        while not await self.on_tick(1):
            await asyncio.sleep(0.01)


@contextlib.contextmanager
def serving(app, port=0, **config):
    """Yields the base URL. `config` is uvicorn's."""
    server = _PromptServer(app, 0, **config)
    listener = listen("127.0.0.1", port)
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started or not thread.is_alive())
        assert server.started, "The server did not start."
        yield url
    finally:
        server.should_exit = True
        # The listener closes just after the sessions do. Uvicorn then pauses, which no test needs to wait for.
        wait_until(lambda: listener.fileno() == -1 or not thread.is_alive())


@dataclass
class Served:
    process: subprocess.Popen
    log_path: Path
    url: str = ""

    def log(self):
        return self.log_path.read_text()


@contextlib.contextmanager
def serve_command(*arguments, **environment):
    """Runs `rlmenv serve` on a free port."""
    inherited = {k: v for k, v in clean_environment().items() if not k.startswith(("REPL_", "LLM_", "MAX_CONC"))}
    with tempfile.NamedTemporaryFile() as log:
        command = [*COMMAND, "serve", "--port", "0", *map(str, arguments)]
        with subprocess.Popen(command, stdout=log, stderr=log, env=inherited | environment) as process:
            served = Served(process, Path(log.name))
            try:
                wait_until(lambda: "Serving on" in served.log() or process.poll() is not None)
                port = re.search(r"Serving on \S+:(\d+)", served.log())
                assert port, served.log()
                served.url = f"http://127.0.0.1:{port[1]}"
                yield served
            finally:
                process.send_signal(signal.SIGINT)
                try:
                    process.wait(30)
                finally:
                    process.kill()
