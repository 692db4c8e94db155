"""This module forks, finds and ends a sandbox's processes. The host imports it too.

A sandbox and its forks share one process group, which code may not leave, and each has a number in that group. Their
processes are told apart by a tag that every child inherits. The tag is the soft value of RLIMIT_LOCKS, a limit that
Linux keeps but does not enforce.
"""

from __future__ import annotations

import _thread
import contextlib
import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection

FIRST_SANDBOX = 0
"""This is the number of the sandbox that starts a group. Its forks count up from it."""

_RLIMIT_LOCKS = 10
_SCHEDULER_CLOCK = 2  # With a pid, this makes the id that `clock_getcpuclockid` gives. `time` lacks that call.
_SIGKILL = 9
_REMOVAL_ATTEMPTS = 5

_waits: dict[int, Callable[[], object]] = {}  # By thread, since a cell's thread may fork at the same moment.


def fork_and_wait(wait: Callable[[], object]) -> int:
    """Fork, and have the child call `wait` before Python's other fork handlers run.

    Most checkpoints never wake. Those handlers would make each one copy about half a megabyte of shared pages, which
    is a tenth of all that a live episode costs.
    """
    thread = _thread.get_ident()
    _waits[thread] = wait
    try:
        return os.fork()
    finally:
        del _waits[thread]


def install_fork_handler() -> None:
    """Register the handler behind `fork_and_wait`. Handlers run in order, so the zygote does this before all else."""

    def wait_if_asked() -> None:
        if (wait := _waits.get(_thread.get_ident())) is not None:
            wait()

    os.register_at_fork(after_in_child=wait_if_asked)


def reap(children: list[int]) -> list[int]:
    """Collect those of `children` that have ended, and return the others."""
    alive = []
    for pid in children:
        with contextlib.suppress(ChildProcessError):
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                alive.append(pid)
    return alive


def worker_tag(number: int) -> int:
    """Return the tag of a sandbox's worker, and of all that its cells start."""
    return 2 * number


def checkpoint_tag(number: int) -> int:
    return 2 * number + 1


def set_tag(tag: int) -> None:
    if sys.platform == "linux":
        resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def find_tagged(group: int, tags: Collection[int]) -> list[int]:
    """List the processes of `group` that carry one of `tags`. The list is empty where there is no /proc."""
    return [pid for pid in _members(group) if _tag_of(pid) in tags]


def find_others(group: int, tags: Collection[int]) -> list[int]:
    """List the processes of `group` that carry none of `tags`. Code can change its own tag, but cannot leave."""
    return [pid for pid in _members(group) if not tags or _tag_of(pid) not in tags]


def is_running(pid: int) -> bool:
    """Tell whether any thread of this process has a core, or is waiting for one or for the disk."""
    states = (_read_proc(pid, f"task/{thread}/stat").rpartition(")")[2][1:2] for thread in _ids_in(f"/proc/{pid}/task"))
    return any(state in ("R", "D") for state in states)


def processor_time(pid: int) -> float:
    """Return the seconds that all the threads of a process have run, or 0 where that cannot be known."""
    try:
        return time.clock_gettime(~pid << 3 | _SCHEDULER_CLOCK) if sys.platform == "linux" and pid > 0 else 0.0
    except (OSError, OverflowError):
        return 0.0


def is_member(pid: int, group: int) -> bool:
    try:
        return pid > 0 and os.getpgid(pid) == group
    except (OSError, OverflowError):
        return False


def start_time(pid: int) -> str:
    """Return what tells this process from a later one with the same pid. It is empty once the process is gone."""
    return "".join(_read_proc(pid, "stat").rpartition(")")[2].split()[19:20])


def signal_group(group: int, started: str, signum: int) -> None:
    """Signal the group whose leader began at `started`."""
    if start_time(group) in ("", started):  # Otherwise the group has ended, and another process has its id.
        with contextlib.suppress(OSError):
            os.killpg(group, signum)


def end_group(group: int, started: str, folder: str | None) -> None:
    """Kill the group whose leader began at `started`, and remove its scratch folder if that is on the host's disk."""
    signal_group(group, started, _SIGKILL)
    if folder is not None:
        remove_folder(folder)


def remove_folder(folder: str) -> None:
    """Remove a scratch folder, whatever the code that ran there did to it."""
    import shutil  # Most workers never need it.

    for attempt in range(_REMOVAL_ATTEMPTS):
        try:
            shutil.rmtree(folder)
            return
        except (OSError, RecursionError):  # A dying process still writes, or code locked or nested its folders.
            if not os.path.lexists(folder):
                return
            time.sleep(0.005 * attempt)
            for tool, *flags in (("chmod", "-R", "u+rwX"), ("rm", "-rf")):
                with contextlib.suppress(OSError):
                    os.waitpid(os.posix_spawn(f"/bin/{tool}", [tool, *flags, folder], {}), 0)


def _members(group: int) -> list[int]:
    return [pid for pid in _ids_in("/proc") if is_member(pid, group)]


def _ids_in(folder: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(folder) if name.isdigit()]
    except OSError:
        return []


def _tag_of(pid: int) -> int | None:
    soft_limit = _read_proc(pid, "limits").partition("Max file locks")[2].lstrip().partition(" ")[0]
    return int(soft_limit) if soft_limit.isdigit() else None


def _read_proc(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096).decode("latin-1")
    except OSError:
        return ""
