"""Finding and ending the processes of a family: a sandbox and its forks, which share one process group.

Code may not leave its group, so the branches of a family are told apart by a tag that every child inherits: the
soft value of RLIMIT_LOCKS, a limit that Linux keeps but no longer enforces.
"""

from __future__ import annotations

import contextlib
import os
import resource
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

_RLIMIT_LOCKS = 10
_SIGKILL = 9
_REMOVAL_ATTEMPTS = 5


def worker_tag(branch: int) -> int:
    """The tag of a branch's worker and of all that its cells start."""
    return 2 * branch


def checkpoint_tag(branch: int) -> int:
    return 2 * branch + 1


def set_tag(tag: int) -> None:
    if sys.platform == "linux":
        resource.setrlimit(_RLIMIT_LOCKS, (tag, resource.getrlimit(_RLIMIT_LOCKS)[1]))


def tagged(group: int, tags: Collection[int]) -> list[int]:
    """The processes of `group` that carry one of `tags`. Empty where there is no /proc."""
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()] if os.path.isdir("/proc") else []
    return [pid for pid in pids if is_member(pid, group) and _tag_of(pid) in tags]


def _tag_of(pid: int) -> int | None:
    soft_limit = _read(pid, "limits").partition("Max file locks")[2].lstrip().partition(" ")[0]
    return int(soft_limit) if soft_limit.isdigit() else None


def is_member(pid: int, group: int) -> bool:
    try:
        return pid > 0 and os.getpgid(pid) == group
    except (OSError, OverflowError):
        return False


def start_time(pid: int) -> str:
    """What tells this process from a later one with the same number. Empty once it is gone."""
    return "".join(_read(pid, "stat").rpartition(")")[2].split()[19:20])


def end_family(group: int, started: str, folder: str | None) -> None:
    """Kill the group whose leader began at `started`, and remove its scratch folder if that is on the host's disk."""
    if start_time(group) in ("", started):  # Otherwise the group has ended, and its number has passed on.
        with contextlib.suppress(OSError):
            os.killpg(group, _SIGKILL)
    if folder is not None:
        remove_folder(folder)


def remove_folder(folder: str) -> None:
    import shutil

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


def _read(pid: int, name: str) -> str:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read(4096).decode("latin-1")
    except OSError:
        return ""
