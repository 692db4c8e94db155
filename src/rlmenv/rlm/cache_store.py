"""The file in which a cache keeps its entries. It is private, bounded in size, and shared safely between processes."""

import contextlib
import errno
import logging
import os
import sqlite3
import stat
import time
import weakref
import zlib
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from rlmenv.concurrency import WorkerThread
from rlmenv.errors import ConfigError

FILE_NAME = "replies-1.sqlite3"
LOCK_WAIT_S = 5.0

# Nothing waits for the disk. A power cut may therefore damage the file, which is then begun again.
_SETUP = """
PRAGMA auto_vacuum = FULL;
PRAGMA synchronous = OFF;
PRAGMA journal_mode = TRUNCATE;
CREATE TABLE IF NOT EXISTS entries (key TEXT PRIMARY KEY, used INTEGER, value BLOB);
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
"""
_SIZE = (
    "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size"
)
_DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)

_log = logging.getLogger(__name__)


class CacheStore:
    """A map from keys to bytes in a folder. It works on a thread of its own, and a failure there is only a miss."""

    def __init__(self, folder: str, max_bytes: int) -> None:
        self._file = _File(_private_folder(folder) / FILE_NAME, max_bytes)
        self._thread = WorkerThread("rlmenv-cache")
        weakref.finalize(self, _close, self._thread, self._file).atexit = False

    async def get(self, key: str) -> bytes | None:
        """Give the value of `key`, and mark it as just used."""
        return await self._thread.call(partial(self._file.get, key))

    async def put(self, entries: Mapping[str, bytes]) -> None:
        """Keep `entries`, and drop the least recently used ones that no longer fit."""
        await self._thread.call(partial(self._file.put, entries))


class _File:
    """The blocking side of a store. Values are compressed, which also gives each one a checksum."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path = path
        self._max_bytes = max_bytes
        self._connection: sqlite3.Connection | None = None
        self._has_warned = self._is_locked_out = False

    def get(self, key: str) -> bytes | None:
        value = None
        with self._ignoring_failures():
            database = self._connect()
            for (packed,) in database.execute(
                "SELECT CAST(value AS BLOB) FROM entries WHERE key = ?", [key]
            ).fetchall():
                with contextlib.suppress(zlib.error, TypeError):
                    value = zlib.decompress(packed)
                with database:
                    database.execute("UPDATE entries SET used = ? WHERE key = ?", [time.time_ns(), key])
        return value

    def put(self, entries: Mapping[str, bytes]) -> None:
        rows = [(key, time.time_ns(), zlib.compress(value)) for key, value in entries.items()]
        if sum(len(packed) for _, _, packed in rows) > self._max_bytes // 2:  # It would push out all the rest.
            return
        with self._ignoring_failures(), self._connect() as database:
            database.executemany("REPLACE INTO entries VALUES (?, ?, ?)", rows)
            while (excess := database.execute(_SIZE).fetchone()[0] - self._max_bytes) > 0:
                if not database.executemany("DELETE FROM entries WHERE key = ?", _oldest(database, excess)).rowcount:
                    break

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            with contextlib.suppress(FileExistsError):  # Closing a file that is in use would drop this process's locks.
                self._path.touch(0o600, exist_ok=False)
            wait_s = 0 if self._is_locked_out else LOCK_WAIT_S
            self._connection = sqlite3.connect(self._path, wait_s, isolation_level="IMMEDIATE")
            self._connection.executescript(_SETUP)
        return self._connection

    @contextlib.contextmanager
    def _ignoring_failures(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.close()
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            self._is_locked_out |= code == sqlite3.SQLITE_BUSY  # A stopped process must not delay every call.
            if code in _DAMAGED:
                with contextlib.suppress(OSError):
                    self._path.unlink()
            if not self._has_warned:
                self._has_warned = True
                outcome = "It was begun again" if code in _DAMAGED else "Some replies will be paid for again"
                _log.warning("The cache %s failed (%s). %s.", self._path, error, outcome)


def _oldest(database: sqlite3.Connection, size: int) -> list[tuple[str]]:
    """The keys of the least recently used entries that together take `size` bytes."""
    keys = []
    query = "SELECT key, 2 * length(key) + ifnull(length(value), 0) FROM entries ORDER BY used"  # An index has it too.
    with contextlib.closing(database.execute(query)) as rows:
        for key, length in rows:
            keys.append((key,))
            if (size := size - length) <= 0:
                break
    return keys


def _private_folder(name: str) -> Path:
    """Whoever can write to the folder can choose a child's code, so only its owner may."""
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    try:
        with contextlib.suppress(FileExistsError):
            folder.mkdir(0o700, parents=True)
            (folder / ".gitignore").write_text("*\n")  # This keeps it out of commits, and out of a folder's context.
        found = folder.stat()
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return folder
        raise ConfigError(f"The cache {folder} cannot be made ({error.strerror}). Choose another folder.") from None
    if not stat.S_ISDIR(found.st_mode):
        raise ConfigError(f"The cache {folder} is a file. Name a folder.")
    if found.st_uid != os.geteuid():
        raise ConfigError(f"The cache {folder} belongs to another user. Choose a folder of your own.")
    if found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise ConfigError(f"Others can write to the cache {folder}. Run chmod 700 on it, or name a new folder.")
    return folder


def _close(thread: WorkerThread, file: _File) -> None:
    thread.submit(file.close)
    thread.stop()
