import os

import pytest

from rlmenv import memory
from rlmenv.memory import available_memory, total_memory

GIB = 2**30


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 1_024_000),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": "max"}, 1_024_000),
        (
            {
                "proc/self/cgroup": "0::/parent/own",
                "sys/fs/cgroup/parent/own/memory.max": "max",
                "sys/fs/cgroup/parent/memory.max": "5000",
                "sys/fs/cgroup/parent/memory.current": "4000",
                "sys/fs/cgroup/parent/memory.stat": "anon 1500\ninactive_file 2500",
            },
            3500,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/container",
                "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
                "sys/fs/cgroup/memory/memory.usage_in_bytes": "1000",
            },
            4000,
        ),
    ],
)
def test_available_memory_obeys_cgroups(tmp_path, files, expected):
    for name, text in {"proc/meminfo": "MemTotal: 2000 kB\nMemAvailable: 1000 kB", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_memory(tmp_path) == expected
    is_limited = expected < 1_024_000
    assert total_memory(tmp_path) == (5000 if is_limited else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))


@pytest.mark.parametrize(("total", "limits"), [(3, (1, 1.5, 0.75)), (12, (4, 6, 2)), (120, (40, 60, 12))])
def test_the_limits_follow_the_memory(monkeypatch, total, limits):
    monkeypatch.setattr(memory, "total_memory", lambda: total * GIB)
    assert (memory.largest_file() / GIB, memory.largest_text() / GIB, memory.largest_value() / GIB) == limits
