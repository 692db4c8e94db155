"""This module finds how much memory the machine and its cgroups allow, and the limits on inputs that follow."""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path


def largest_file() -> int:
    """Give the most bytes that one input may have by default. From a pipe or gzip, it is held twice for a moment."""
    return _share(3)


def largest_text() -> int:
    """Give the most bytes that a text may take in memory, where one copy serves every process."""
    return _share(2)


def largest_value() -> int:
    """Give the most bytes of any other context. It is copied three times, into objects that are larger still."""
    return min(_share(4), max(2**31, _share(10)))


def largest_document() -> int:
    """Give the most bytes that a document may have by default. Converting one takes many times its size."""
    return min(2**30, largest_value())


def _share(parts: int) -> int:
    return total_memory() // parts // 2**20 * 2**20


@functools.cache
def total_memory(root: Path = Path("/")) -> int:
    """Give the bytes of the machine, or of its container. Unlike those that are free, they are the same in each run."""
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for limit, _ in _cgroups(root))])


def available_memory(root: Path = Path("/")) -> int:
    """Give the bytes that this process could still use, under the machine's limit and its cgroups'."""
    try:
        free = _counters(root / "proc/meminfo")["MemAvailable:"] * 1024
    except (OSError, KeyError, ValueError):
        free = total_memory(root)
    return min([free, *(limit - used for limit, used in _cgroups(root))])


def _cgroups(root: Path) -> Iterator[tuple[int, int]]:
    """Yield the limit and the use of each cgroup that limits this process."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for _, controllers, group in memberships:
        if not controllers:
            mount, limit, used, prefix = "sys/fs/cgroup", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, prefix = "sys/fs/cgroup/memory", "total_"
            limit, used = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (root / mount / level for level in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # No such group here, or a limit of "max".
                stat = _counters(folder / "memory.stat") if (folder / "memory.stat").exists() else {}
                # Cached files count as used, but give way on demand.
                cached = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
                yield int((folder / limit).read_text()), int((folder / used).read_text()) - cached


def _counters(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
