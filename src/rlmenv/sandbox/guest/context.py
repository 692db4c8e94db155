"""Rebuilding the context from what the host sent."""

from __future__ import annotations

import marshal
import mmap
import os

from rlmenv.sandbox.guest import kernel


def unpack(sent: dict[str, str]) -> dict[str, object]:
    """The variable for a context that is small enough to come in a message, if there is one."""
    if "value" in sent:
        return {"context": _join_parts(memoryview(sent["value"].encode("latin-1")))}
    return {"context": sent["text"]} if sent else {}


def load(kind: str, fd: int) -> object:
    """Read a large context and close its file."""
    with mmap.mmap(fd, 0, access=mmap.ACCESS_READ) as file, memoryview(file) as data:
        os.close(fd)
        if kind == "value":
            return _join_parts(data)
        text = str(data, "utf-8", "surrogatepass")
    kernel.use_huge_pages(id(text), text.__sizeof__())
    return text


def _join_parts(data: memoryview) -> object:
    parts, start = [], 0
    while start < len(data):
        end = start + 8 + int.from_bytes(data[start : start + 8], "big")
        parts.append(marshal.loads(data[start + 8 : end]))
        start = end
    value = parts[0]
    for part in parts[1:]:
        (value.update if isinstance(value, dict) else value.extend)(part)
    return value
