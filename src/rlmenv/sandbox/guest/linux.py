"""This module makes the Linux calls that `os` does not offer. The host imports it too."""

from __future__ import annotations

import ctypes
import errno
import os
import sys

IS_LINUX = sys.platform == "linux"

_PR_SET_CHILD_SUBREAPER = 36
_MADV_COLLAPSE = 25
_HUGE_PAGE = 2**21

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: int | bytes | None) -> int:
    """Call a C library function, raising `OSError` if it fails or this is not Linux."""
    if not IS_LINUX:
        raise OSError(errno.ENOSYS, f"{name} needs Linux")
    result: int = getattr(_libc, name)(*[ctypes.c_long(each) if isinstance(each, int) else each for each in arguments])
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def attempt(name: str, *arguments: int | bytes | None) -> bool:
    """Call a C library function, and return whether it succeeded."""
    try:
        call(name, *arguments)
    except OSError:
        return False
    return True


def address_of(data: bytes) -> int:
    return ctypes.cast(data, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends."""
    attempt("prctl", _PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def use_huge_pages(address: int, size: int) -> None:
    """Back a large object with 2 MB pages, where possible: a fork then has 512 times fewer of them to map."""
    start = -(-address // _HUGE_PAGE) * _HUGE_PAGE
    length = (address + size - start) // _HUGE_PAGE * _HUGE_PAGE
    if length > 0:
        attempt("madvise", start, length, _MADV_COLLAPSE)


def flush_c_streams() -> None:
    _libc.fflush(None)


def write_proc_file(name: str, value: str) -> None:
    fd = os.open(f"/proc/self/{name}", os.O_WRONLY)
    try:
        os.write(fd, value.encode())
    finally:
        os.close(fd)


def address_space_bytes() -> int:
    fd = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(fd, 100).split()[0]) * os.sysconf("SC_PAGE_SIZE")
    finally:
        os.close(fd)


def has_other_threads() -> bool:
    try:
        return len(os.listdir("/proc/self/task")) > 1
    except OSError:
        return False
