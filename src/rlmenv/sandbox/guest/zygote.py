"""The zygote and the context holders, which fork on the host's request and run no cell themselves."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import gc
import importlib
import marshal
import os
import select
import sys

from rlmenv.sandbox import descriptors, groups
from rlmenv.sandbox.guest import context, kernel, requests, startup

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

_WARM_MODULES = ("collections", "itertools", "functools", "math", "re", "string", "textwrap", "heapq", "bisect")
_HOST_CHECK_S = 1.0


def main(extension_name: str, installed_path: list[str]) -> None:
    sock = _socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    for name in _WARM_MODULES:
        importlib.import_module(name)
    template = startup.Template(extension_name)
    sys.path[:], sys.argv[:] = installed_path, [""]
    sys.dont_write_bytecode = True
    kernel.adopt_orphans()
    _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
    _signal.signal(_signal.SIGCHLD, _signal.SIG_IGN)  # The kernel then reaps children and adopted orphans.
    _signal.signal(_signal.SIGHUP, _signal.SIG_IGN)  # A stopped family gets this if the zygote has died.
    gc.collect()
    gc.freeze()  # A collection in a worker would otherwise copy every page that it shares.

    families: set[tuple[int, str, str | None]] = set()
    try:
        for (op, *details), fds in _requests(sock, host=os.getppid()):
            if op == "spawn":
                _fork(sock, fds, startup.main, template, {})
            elif op == "hold":
                _fork(sock, fds, _hold, template, *details)
            elif op == "watch":
                families.add(tuple(details))
            elif op == "unwatch":
                families.discard(tuple(details))
    finally:
        for family in families:
            groups.end_family(*family)
    os.killpg(0, _signal.SIGKILL)  # The holders are in this group.


def _hold(fds: list[int], template: startup.Template, kind: str) -> None:
    sock = _socket.socket(fileno=fds[0])
    gc.disable()
    variables = {"context": context.load(kind, fds[1])}
    gc.freeze()
    gc.enable()
    for (op, *_), files in _requests(sock):
        if op == "spawn":
            _fork(sock, files, startup.main, template, variables)


def _requests(sock: _socket.socket, host: int | None = None) -> Iterator[tuple[Any, list[int]]]:
    """Requests, until the host hangs up or dies. (A copy of its socket may outlive it in one of its children.)"""
    while host is None or os.getppid() == host:
        if select.select([sock], [], [], None if host is None else _HOST_CHECK_S)[0]:
            data, fds = descriptors.receive(sock, requests.SIZE)
            if len(data) < requests.SIZE:
                return
            yield marshal.loads(data), fds


def _fork(sock: _socket.socket, fds: list[int], child_main: Callable[..., None], *arguments: object) -> None:
    try:
        is_child = os.fork() == 0
    except OSError as error:
        print(f"No process could be created: {error.strerror}.", file=sys.stderr, flush=True)
        is_child = False
    if not is_child:
        descriptors.close_all(fds)
        return
    try:
        sock.close()
        child_main(fds, *arguments)
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(0)
