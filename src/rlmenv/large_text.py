"""This module keeps one copy of a large `str` in memory, both while it is built and once two processes hold it.

Python has no way to do either, so it uses CPython's C API and `mmap`. Code in the sandbox imports it too.
"""

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterable
from ctypes import POINTER, c_int, c_long, c_size_t, c_ssize_t, c_uint32, c_void_p, py_object
from typing import Any

MIN_BUILT_IN_PLACE = 2**20
MIN_SHARED = 2**25  # Below this many characters, `malloc` may not give a text pages of its own.

# CPython stores every character of a text in as many bytes as its widest needs. These are the four kinds of text.
_ASCII = 0x7F
_WIDTHS = {_ASCII: 1, 0xFF: 1, 0xFFFF: 2, 0x10FFFF: 4}
_ASCII_HEADER, _OTHER_HEADER = "ab".__sizeof__() - 3, (chr(0xE9) * 2).__sizeof__() - 3
_MALLOC_HEADER = 16  # The GNU C library puts this much before a block that has its own pages.
_IS_MMAPPED = 2  # It sets this bit in the header's last word.
_PIECE = 2**16
_MAPPED_AT_ONCE = 2**22
_MAP_FIXED = 0x10


def _python(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


@functools.cache
def _libc(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.CFUNCTYPE(result, *arguments)((name, ctypes.CDLL(None)))


# A text may be changed only while nothing else refers to it, so until it is finished it is only an address.
_new = _python("PyUnicode_New", c_void_p, c_ssize_t, c_uint32)
_copy = _python("PyUnicode_CopyCharacters", c_ssize_t, c_void_p, c_ssize_t, py_object, c_ssize_t, c_ssize_t)
_resize = _python("PyUnicode_Resize", c_int, POINTER(c_void_p), c_ssize_t)
_release = _python("Py_DecRef", None, c_void_p)


def join(read: Callable[[], Iterable[str]], expected: int, max_bytes: int) -> str:
    """Give `"".join(read())`, which has about `expected` characters, without holding the pieces as well.

    A piece with wider characters than all before it makes this start again, since widening would need a second copy.
    Raises `MemoryError` as soon as it is plain that the text needs more than `max_bytes`.
    """
    if expected < MIN_BUILT_IN_PLACE:
        return "".join(read())
    widest, length = _ASCII, 0
    while length <= (longest := max_bytes // _WIDTHS[widest]):
        room, length = min(expected, longest), 0
        text = c_void_p(_new(room, widest))
        try:
            _prefer_huge_pages(text.value or 0, room * _WIDTHS[widest])
            for piece in read():
                start, length = length, length + len(piece)
                if (its_widest := _widest_in(piece)) > widest or length > longest:
                    widest = max(widest, its_widest)
                    break
                if length > room:
                    _resize(text, room := min(2 * length, longest))
                _copy(text, start, piece, 0, len(piece))
            else:
                _resize(text, length)
                return str(ctypes.cast(text, py_object).value)
        finally:
            _release(text)
    raise MemoryError


def can_share(text: str) -> bool:
    """Say whether a text has pages of its own, which go back to the system when it is freed.

    Even a large text has none if `malloc` found room for it in memory that the process had freed.
    """
    is_plain = sys.platform == "linux" and type(text) is str and len(text) >= MIN_SHARED
    starts_a_page = is_plain and id(text) % mmap.PAGESIZE == _MALLOC_HEADER
    return starts_a_page and bool(c_size_t.from_address(id(text) - ctypes.sizeof(c_size_t)).value & _IS_MMAPPED)


def move_to_file(text: str, fd: int) -> int:
    """Move the characters of a text that `can_share` to an empty file in memory, and give their kind for `from_file`.

    The text stays as it is. Its pages are replaced, a few at a time, by the file's, which hold the same bytes.
    """
    pieces = (text[at : at + _PIECE] for at in range(0, len(text), _PIECE))
    widest = _ASCII if text.isascii() else max(map(_widest_in, pieces))
    base, first, end = _layout(id(text), len(text), widest)
    os.lseek(fd, first, os.SEEK_SET)
    with open(fd, "wb", closefd=False) as file:
        for start in range(0, end, _MAPPED_AT_ONCE):
            low, high = max(start, first), min(start + _MAPPED_AT_ONCE, end)
            file.write(_memory(base, low, high))
            file.flush()
            _map_whole_pages(base, low, high, fd)
    return widest


def from_file(fd: int, length: int, widest: int) -> str:
    """Give the text that `move_to_file` moved, on the same pages. A write to them would change only a private copy."""
    address = _new(length, widest)
    base, first, end = _layout(address, length, widest)
    low, high = _map_whole_pages(base, first, end, fd) if base % mmap.PAGESIZE == 0 else (first, first)
    with open(fd, "rb", closefd=False) as file:
        for start, stop in ((first, low), (high, end)):
            file.seek(start)
            file.readinto(_memory(base, start, stop))
    text = str(ctypes.cast(address, py_object).value)
    _release(address)
    return text


def _widest_in(piece: str) -> int:
    """Tell a text's kind from its size. A new object is measured, since an old one may carry its UTF-8 as well."""
    if piece.isascii():
        return _ASCII
    width = ((piece + " ").__sizeof__() - _OTHER_HEADER) // (len(piece) + 2)
    return max(widest for widest in _WIDTHS if _WIDTHS[widest] == width)


def _layout(address: int, length: int, widest: int) -> tuple[int, int, int]:
    """Give the address at which a text's block starts, and the offsets in it between which the characters lie."""
    first = _MALLOC_HEADER + (_ASCII_HEADER if widest == _ASCII else _OTHER_HEADER)
    return address - _MALLOC_HEADER, first, first + length * _WIDTHS[widest]


def _memory(base: int, start: int, end: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * (end - start)).from_address(base + start)


def _map_whole_pages(base: int, start: int, end: int, fd: int) -> tuple[int, int]:
    """Put the file's pages in place of those that lie wholly between two offsets, and give their offsets."""
    low, high = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if low >= high:
        return start, start
    place = _libc("mmap", c_void_p, c_void_p, c_size_t, c_int, c_int, c_int, c_long)
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED
    return (low, high) if place(base + low, high - low, access, flags, fd, low) == base + low else (start, start)


def _prefer_huge_pages(address: int, size: int) -> None:
    """Pages of 2 MB spare most of the page faults of filling a text."""
    if sys.platform == "linux":
        advise = _libc("madvise", c_int, c_void_p, c_size_t, c_int)
        advise(address - address % mmap.PAGESIZE, size + mmap.PAGESIZE, mmap.MADV_HUGEPAGE)
