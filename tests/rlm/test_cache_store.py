"""The cache's file: its privacy, its bound, and what it survives."""

import contextlib
import os
import random
import sqlite3
import subprocess
import sys

import pytest

from rlmenv import ConfigError
from rlmenv.rlm import cache_store
from rlmenv.rlm.cache_store import FILE_NAME, CacheStore

WRITER = """
import asyncio, resource, sys
from rlmenv.rlm.cache_store import CacheStore

async def main(folder, name, largest_file):
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(largest_file), -1))
    store = CacheStore(folder, 2**20)
    for number in range(150):
        await store.put({f"{name}{number}": bytes(range(256))})
    print(sum([await store.get(f"{name}{number}") is not None for number in range(150)]))

asyncio.run(main(*sys.argv[1:]))
"""


def writer(folder, name, largest_file=-1):
    command = [sys.executable, "-B", "-c", WRITER, folder, name, str(largest_file)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


async def test_only_its_owner_can_read_it(tmp_path):
    await CacheStore(tmp_path / "new", 2**20).put({"a": b"1"})
    modes = {file.stat().st_mode & 0o777 for file in (tmp_path / "new").glob("replies*")}
    assert (modes, (tmp_path / "new").stat().st_mode & 0o777) == ({0o600}, 0o700)


def test_a_folder_that_others_control_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    tmp_path.chmod(0o770)
    for path, problem in ((tmp_path, "chmod 700"), (tmp_path / "file", "is a file"), (tmp_path / "file/x", "be made")):
        with pytest.raises(ConfigError, match=problem):
            CacheStore(path, 1)
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(ConfigError, match="another user"):
        CacheStore(tmp_path, 1)


async def test_the_least_recently_used_entries_make_room(tmp_path):
    store, noise = CacheStore(tmp_path, 100_000), random.Random(0).randbytes
    for number in range(60):
        await store.put({str(number): noise(5000)})
        assert await store.get("0") and (tmp_path / FILE_NAME).stat().st_size <= 100_000
    await store.put({"huge": noise(100_000)})
    kept = [number for number in range(1, 60) if await store.get(str(number))]
    assert len(kept) > 10 and kept == list(range(kept[0], 60)) and await store.get("huge") is None


async def test_a_bound_below_an_empty_file_keeps_nothing(tmp_path):
    await (store := CacheStore(tmp_path, 1000)).put({"a": b"1"})
    assert await store.get("a") is None


@pytest.mark.parametrize(
    "damage", [lambda data: b"junk" * 99, lambda data: data[:5000], lambda data: data.replace(b"\xf0\xf1", b"\xf1\xf0")]
)
async def test_damage_is_a_miss_and_the_store_works_again(tmp_path, damage):
    value = bytes(range(256))
    await CacheStore(tmp_path, 2**20).put({"a": value})
    (tmp_path / FILE_NAME).write_bytes(damage((tmp_path / FILE_NAME).read_bytes()))
    store = CacheStore(tmp_path, 2**20)
    assert await store.get("a") is None
    await store.put({"a": value})
    assert await store.get("a") == value


async def test_a_lock_that_is_never_released_is_reported_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(cache_store, "LOCK_WAIT_S", 0.01)
    await (store := CacheStore(tmp_path, 2**20)).put({"a": b"1"})
    with contextlib.closing(sqlite3.connect(tmp_path / FILE_NAME)) as other:
        other.execute("BEGIN EXCLUSIVE")
        assert [await store.get("a"), await store.get("a")] == [None, None]
    assert await store.get("a") == b"1" and caplog.text.count("locked") == 1


def test_processes_share_a_store_and_one_that_cannot_write_goes_on(tmp_path):
    writers = [writer(tmp_path, "a"), writer(tmp_path, "b"), writer(tmp_path / "full", "c", 40_000)]
    first, second, (kept, warning) = (each.communicate() for each in writers)
    assert first == second == ("150\n", "")
    assert 0 < int(kept) < 150 and warning.count("paid for again") == 1
