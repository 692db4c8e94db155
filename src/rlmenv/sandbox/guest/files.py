"""This module manages a worker's scratch folder and open files through rollbacks and forks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import stat
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

MAX_OPEN_FILES = 256
_F_GETPATH = 50  # macOS

_every_descriptor = select.poll()
for _fd in range(3, MAX_OPEN_FILES):
    _every_descriptor.register(_fd, select.POLLIN)


def offsets() -> dict[int, int]:
    """Return the position in every open file that has one."""
    found = {}
    for fd in [fd for fd, events in _every_descriptor.poll(0) if events == select.POLLIN]:  # Files are always ready.
        with contextlib.suppress(OSError):
            found[fd] = os.lseek(fd, 0, os.SEEK_CUR)
    return found


def rewind(positions: dict[int, int]) -> None:
    for fd, offset in positions.items():
        with contextlib.suppress(OSError):
            os.lseek(fd, offset, os.SEEK_SET)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder.rstrip('/')}/")


def ignore_metadata_changes(scratch: str) -> None:
    """Make `chmod` and `utime`, which seccomp refuses, do nothing in the scratch folder. `shutil.copy` calls them."""

    def lenient(change: Callable[..., None]) -> Callable[..., None]:
        def skip_in_scratch(path: Any, *args: Any, **kwargs: Any) -> None:
            try:
                change(path, *args, **kwargs)
            except PermissionError:
                real = os.fsdecode(_path_of(path) if isinstance(path, int) else os.path.realpath(path))
                if not (is_within(real, scratch) and os.path.exists(real)):
                    raise

        return skip_in_scratch

    os.chmod, os.utime = lenient(os.chmod), lenient(os.utime)


def folder_name(number: int) -> str:
    """Name a sandbox's own folder on its group's scratch volume."""
    return f"scratch-{number}"


def enter(folder: str) -> None:
    """Make `folder` the working, home and temporary folder."""
    os.chdir(folder)
    os.environ["HOME"] = os.environ["TMPDIR"] = folder
    if "tempfile" in sys.modules:
        sys.modules["tempfile"].tempdir = None  # type: ignore[attr-defined]


def move_to_copy(source: str, copy: str, positions: dict[int, int]) -> None:
    """Copy the scratch folder, and point the working folder and the open files at the copy."""

    def moved(path: str) -> str:
        return copy + path[len(source) :] if is_within(path, source) else path

    _copy_folder(source, copy)
    try:
        working = moved(os.getcwd())
    except OSError:
        working = copy
    enter(copy)
    with contextlib.suppress(OSError):
        os.chdir(working)
    for fd, offset in positions.items():
        with contextlib.suppress(OSError):
            _reopen(fd, offset, moved(_path_of(fd)), copy)


def _copy_folder(source: str, copy: str) -> None:
    os.mkdir(copy)
    for entry in os.scandir(source) if os.path.isdir(source) else ():
        target = os.path.join(copy, entry.name)
        if entry.is_symlink():
            os.symlink(os.readlink(entry), target)
        elif entry.is_dir():
            _copy_folder(entry.path, target)
        elif entry.is_file():
            with open(entry, "rb") as file:
                os.close(_copy_file(file.fileno(), target))


def _copy_file(fd: int, target: str) -> int:
    copy = os.open(target, os.O_RDWR | os.O_CREAT | os.O_EXCL, stat.S_IMODE(os.fstat(fd).st_mode))
    position = 0
    try:
        while data := os.pread(fd, 2**20, position):
            position += os.write(copy, data)
    except OSError:
        os.close(copy)
        raise
    return copy


def _reopen(fd: int, offset: int, path: str, scratch: str) -> None:
    """Give `fd` a position of its own, which a fork otherwise shares with its parent."""
    status = os.fstat(fd)
    if not stat.S_ISREG(status.st_mode):
        return
    if status.st_nlink:
        fresh = os.open(path, fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND))
    else:
        nameless = os.path.join(scratch, os.urandom(8).hex())
        fresh = _copy_file(fd, nameless)
        os.unlink(nameless)
    os.lseek(fresh, offset, os.SEEK_SET)
    os.dup2(fresh, fd, inheritable=os.get_inheritable(fd))
    os.close(fresh)


def _path_of(fd: int) -> str:
    if sys.platform == "darwin":
        return os.fsdecode(fcntl.fcntl(fd, _F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{fd}")
