"""This module is the main program of the zygote and of the holders, which fork on request and run no cell."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import gc
import importlib
import marshal
import mmap
import os
import random
import select
import sys

from rlmenv.sandbox.guest import interpreter, linux, processes
from rlmenv.sandbox.guest.channel import Channel
from rlmenv.sandbox.guest.confinement import Confinement
from rlmenv.sandbox.guest.protocol import REQUEST_BYTES, close_fds, join_parts, receive_fds
from rlmenv.sandbox.guest.worker import Worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_PRELOADED_MODULES = ("collections", "itertools", "functools", "math", "re", "string", "textwrap", "heapq", "bisect")
_THREAD_STACK_BYTES = 2**21  # Stacks count against the memory limit.
_HOST_CHECK_S = 1.0


class WorkerTemplate:
    """The part of a worker's start that the zygote does once for all of them, so that each opens in milliseconds."""

    def __init__(self, extension_name: str) -> None:
        for preloaded in _PRELOADED_MODULES:
            importlib.import_module(preloaded)
        module, _, name = extension_name.partition(":")
        self.extension_class = getattr(importlib.import_module(module), name) if extension_name else None
        self.confinement = Confinement()
        _thread.stack_size(_THREAD_STACK_BYTES)
        try:  # This builds the `ast` types, and imports what a traceback needs while there are descriptors to spare.
            interpreter.execute("unknown_name", "<cell 0>", {})
        except NameError as error:
            interpreter.explain(error)


def main(extension_name: str, installed_path: list[str]) -> None:
    """Run the zygote. It serves requests from the socket on its stdin, and cleans up once the host is gone."""
    sock = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    template = WorkerTemplate(extension_name)
    sys.path[:], sys.argv[:] = installed_path, [""]
    sys.dont_write_bytecode = True
    linux.adopt_orphans()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # The kernel then reaps children and adopted orphans.
    _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)  # A stopped process group gets this if the zygote has died.
    gc.collect()
    gc.freeze()  # A collection in a worker would otherwise copy every page that it shares.

    groups: set[tuple[int, str, str | None]] = set()
    try:
        for (op, *details), fds in _requests(sock, host=os.getppid()):
            if op == "spawn":
                _fork(sock, fds, _worker_main, template, {})
            elif op == "hold":
                _fork(sock, fds, _holder_main, template, *details)
            elif op == "watch":
                groups.add(tuple(details))
            elif op == "unwatch":
                groups.discard(tuple(details))
    finally:
        for group in groups:
            processes.end_group(*group)
    os.killpg(0, _signal.SIGKILL)  # The holders are in this group.


def _holder_main(fds: list[int], template: WorkerTemplate, kind: str, *layout: int) -> None:
    """Run a holder. `fds` are its socket and the file that has its context."""
    sock = _socket.socket(fileno=fds[0])
    gc.disable()
    variables = {"context": _load_context(kind, fds[1], *layout)}
    gc.freeze()
    gc.enable()
    for (op, *_), worker_fds in _requests(sock):
        if op == "spawn":
            _fork(sock, worker_fds, _worker_main, template, variables)


def _worker_main(fds: list[int], template: WorkerTemplate, variables: dict[str, Any]) -> None:
    """Run a worker. `fds` are its channel, its checkpoint's socket, stdout and stderr."""
    os.setpgid(0, 0)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    channel = Channel(fds[0])
    try:
        confine = channel.next_command()
        folder = os.path.realpath(confine["folder"])
        scratch, missing = template.confinement.apply(confine["options"], folder, confine["inputs"])
        worker = Worker(channel, fds, scratch, confine["options"]["max_output_length"])

        start = channel.next_command()  # A preforked worker waits here for its sandbox.
        if start["seed"] is not None:
            random.seed(start["seed"])
        if start["share_volume"]:
            worker.share_volume()
        worker.start(variables | _inline_context(start["context"]), template.extension_class, start["settings"])
    except Exception as error:
        channel.send({"op": "ready", "error": f"The sandbox's worker could not start: {type(error).__name__}: {error}"})
        return
    channel.send({"op": "ready", "pid": os.getpid(), "uses_folder": scratch == folder, "missing": missing})
    worker.serve()


def _requests(sock: _socket.socket, host: int | None = None) -> Iterator[tuple[Any, list[int]]]:
    """Yield requests until the host hangs up or dies. A copy of its socket may outlive it in one of its children."""
    while host is None or os.getppid() == host:
        if select.select([sock], [], [], None if host is None else _HOST_CHECK_S)[0]:
            data, fds = receive_fds(sock, REQUEST_BYTES)
            if len(data) < REQUEST_BYTES:
                return
            yield marshal.loads(data), fds


def _fork(sock: _socket.socket, fds: list[int], child_main: Callable[..., None], *arguments: object) -> None:
    try:
        is_child = os.fork() == 0
    except OSError as error:
        print(f"No process could be created: {error.strerror}.", file=sys.stderr, flush=True)
        is_child = False
    if not is_child:
        close_fds(fds)
        return
    try:
        sock.close()
        child_main(fds, *arguments)
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(0)


def _inline_context(sent: dict[str, str]) -> dict[str, object]:
    """Return the `context` variable if the context was small enough to come in a message, or else no variables."""
    if "value" in sent:
        return {"context": join_parts(memoryview(sent["value"].encode("latin-1")))}
    return {"context": sent["text"]} if sent else {}


def _load_context(kind: str, fd: int, *layout: int) -> object:
    """Read a large context, and close its file."""
    if kind == "shared":
        from rlmenv import large_text  # Few holders need it, and what the zygote imports slows every fork.

        text = large_text.from_file(fd, *layout)
        os.close(fd)
        return text
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as file, memoryview(file) as data:
        os.close(fd)
        if kind == "value":
            return join_parts(data)
        text = str(data, "utf-8", "surrogatepass")
    linux.use_huge_pages(id(text), text.__sizeof__())
    return text
