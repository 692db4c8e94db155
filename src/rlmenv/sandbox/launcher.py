"""This module starts the zygote, the clean interpreter that every worker descends from, and sends it requests."""

import atexit
import contextlib
import importlib.util
import os
import resource
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Sequence

from rlmenv.errors import ConfigError, SandboxError
from rlmenv.sandbox.guest import linux
from rlmenv.sandbox.guest.protocol import Request, pack_request, send_fds

# The host's own rlmenv comes before an installed one, which may be another version.
_BOOTSTRAP = """
import sys
installed = sys.path[:]
packages = next((at for at, path in enumerate(installed) if path.endswith("-packages")), len(installed))
sys.path[packages:packages] = [root for root in sys.argv[2:] if root not in installed]
from rlmenv.sandbox.guest.processes import install_fork_handler
install_fork_handler()
from rlmenv.sandbox.guest.zygote import main
main(sys.argv[1], installed)
"""
_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # Replay needs sets to iterate in the same order.
    "PYTHONUTF8": "1",
    "PYTHONBREAKPOINT": "0",
    "LANG": "C.UTF-8",
    "MALLOC_ARENA_MAX": "1",  # Each further arena would take 64 MB of the memory limit.
    "OPENBLAS_NUM_THREADS": "1",  # Native thread pools do not survive a fork.
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "MPL_IGNORE_SYSTEM_FONTS": "1",  # They cannot be read, and looking for them prints an error.
}
_NEEDED_TO_START = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "PYTHONHOME")
_SEND_TIMEOUT_S = 30.0
_QUEUE_BYTES = 2**21
_EXIT_WAIT_S = 2.0
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_WANTED_DESCRIPTORS = 2**16


class ForkServer:
    """The host's handle on a process that forks workers on request: the zygote, or a context holder."""

    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(_SEND_TIMEOUT_S)
        with contextlib.suppress(OSError):  # A full queue blocks the event loop when hundreds start at once.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _QUEUE_BYTES)
        self._socket = sock
        self.has_hung_up = False
        self.on_close: Callable[[], None] = lambda: None
        self._lock = threading.RLock()  # A finalizer may send a request in the middle of another.

    def request(self, request: Request, fds: Sequence[int] = ()) -> None:
        """Send a request along with copies of `fds`. Raise `OSError` if the process is gone."""
        with self._lock:
            try:
                send_fds(self._socket, pack_request(request), fds)
            except ConnectionError:
                self.has_hung_up = True
                raise

    def is_alive(self) -> bool:
        try:
            self.request(("ping",))
        except OSError:
            return False
        return True

    def close(self) -> None:
        self.has_hung_up = True
        self.on_close()
        with self._lock:
            self._socket.close()

    def abandon(self) -> None:
        """Close this end only. It is for a fork of the host, where the process is the parent's and the lock stale."""
        self._lock = threading.RLock()
        self._socket.close()


class Zygote(ForkServer):
    """The host's handle on a zygote, which it starts with `extension` imported and almost no environment."""

    def __init__(self, extension: str | None) -> None:
        _allow_many_descriptors()
        roots = _import_roots(["rlmenv", *([extension] if extension else [])])
        environment = {name: os.environ[name] for name in _NEEDED_TO_START if name in os.environ}
        environment["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), "/usr/local/bin", "/usr/bin", "/bin"])
        flags = ["-P", *["-B"] * sys.dont_write_bytecode, *["-s"] * sys.flags.no_user_site]
        self._errors = open(anonymous_file(), "rb")  # noqa: SIM115
        ours, theirs = socket.socketpair()
        super().__init__(ours)
        with theirs:
            try:
                self.process = subprocess.Popen(
                    [sys.executable, *flags, "-c", _BOOTSTRAP, extension or "", *roots],
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=self._errors,
                    cwd="/",
                    env=environment | _ENVIRONMENT,
                    start_new_session=True,  # Ctrl-C at the terminal is for the host to handle.
                )
            except OSError as error:
                self.abandon()
                raise SandboxError(f"The sandbox could not start {sys.executable}: {error.strerror}.") from None

    def has_died(self) -> bool:
        return self.process.poll() is not None

    def last_error(self) -> str:
        """Return the last line on the zygote's stderr, which its children share until they capture their own."""
        try:
            fd = self._errors.fileno()
            tail = os.pread(fd, 1000, max(0, os.fstat(fd).st_size - 1000))
        except (OSError, ValueError):
            return ""
        return tail.decode(errors="replace").strip().rpartition("\n")[2]

    def close(self) -> None:
        """Hang up, which makes the zygote end every process group that it watches, and then itself."""
        super().close()
        self._errors.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_WAIT_S)

    def abandon(self) -> None:
        super().abandon()
        self._errors.close()


_zygotes: dict[str | None, Zygote] = {}
watched_groups: dict[Request, str | None] = {}
"""This maps each live process group to its extension, so that a zygote that replaces a dead one can be told."""
_lock = threading.RLock()


def zygote_for(extension: str | None) -> Zygote:
    """Return the running zygote that has `extension` imported, and start one if there is none."""
    with _lock:
        zygote = _zygotes.get(extension)
        if zygote is not None and not zygote.has_hung_up and not zygote.has_died():
            return zygote
        if zygote is not None:
            _zygotes.pop(extension).close()
        zygote = _zygotes[extension] = Zygote(extension)
        for group, its_extension in list(watched_groups.items()):
            if its_extension == extension:
                _notify_zygote(extension, ("watch", *group))
        return zygote


def running_zygote(extension: str | None) -> Zygote | None:
    zygote = _zygotes.get(extension)
    return None if zygote is None or zygote.has_died() else zygote


def last_error(extension: str | None) -> str:
    zygote = _zygotes.get(extension)
    return zygote.last_error() if zygote else ""


def watch(extension: str | None, group: int, started: str, folder: str | None) -> None:
    """Have the zygote end this process group if the host dies first."""
    watched_groups[group, started, folder] = extension
    _notify_zygote(extension, ("watch", group, started, folder))


def unwatch(group: int, started: str, folder: str | None) -> None:
    _notify_zygote(watched_groups.pop((group, started, folder), None), ("unwatch", group, started, folder))


def anonymous_file() -> int:
    """Return the descriptor of a new file that has no name."""
    with contextlib.suppress(OSError, AttributeError):  # Through the C library: conda's `os` has no `memfd_create`.
        return linux.call("memfd_create", b"rlmenv", _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    fd, path = tempfile.mkstemp(prefix="rlmenv-")
    os.unlink(path)
    return fd


def _notify_zygote(extension: str | None, request: Request) -> None:
    if (zygote := _zygotes.get(extension)) is not None:
        with contextlib.suppress(OSError):  # Its successor is told when it starts.
            zygote.request(request)


def _import_roots(targets: Iterable[str]) -> list[str]:
    """List the folders from which the host imports these modules, which the zygote may not have on its path."""
    roots = []
    for target in targets:
        package = target.partition(":")[0].partition(".")[0]
        spec = importlib.util.find_spec(package) if package else None
        if spec is None:
            raise ConfigError(f"The sandbox extension {target!r} cannot be found. Name it as 'package.module:Class'.")
        roots += [
            os.path.dirname(os.path.abspath(path)) for path in spec.submodule_search_locations or [spec.origin or ""]
        ]
    return roots


def _allow_many_descriptors() -> None:
    """Each sandbox holds two sockets, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _WANTED_DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


@atexit.register
def _close_zygotes() -> None:
    while _zygotes:
        _zygotes.popitem()[1].close()


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    watched_groups.clear()
    while _zygotes:
        zygote = _zygotes.popitem()[1]
        zygote.abandon()
        zygote.process.returncode = 0  # Not this process's child, so not its to wait for.


os.register_at_fork(after_in_child=_reset_after_fork)
