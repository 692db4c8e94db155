"""Measure the memory of a process and its descendants, for the benchmarks that report it."""

import contextlib
import re
from pathlib import Path

import psutil

SHARED_AT_START = psutil.virtual_memory().shared


def memory_of(root):
    """Give the bytes of a process tree, with each page counted once.

    A page of a file in memory is in no process's share until one reads it, so the machine's growth in those counts.
    """
    total = psutil.virtual_memory().shared - SHARED_AT_START
    with contextlib.suppress(psutil.NoSuchProcess):
        command = root.cmdline()
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(OSError, psutil.Error):
                # Until it executes its program, a new child reports its parent's pages as its own.
                if process is root or process.cmdline() != command:
                    shares = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                    total += 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|File): +(\d+)", shares)))
    return total
