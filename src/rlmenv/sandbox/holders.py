"""This module manages holders: processes that keep one copy of a large context for the workers forked from them.

Without holders, every episode would wait for its own copy of the context, and 64 episodes on 100 MB would take 6 GB.
"""

import contextlib
import fcntl
import os
import socket
import sys
import threading
import time
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field

from rlmenv import large_text
from rlmenv.concurrency import in_thread
from rlmenv.context import NO_CONTEXT, Fingerprint, fingerprint, require_size, same_text, text_pieces, value_pieces
from rlmenv.sandbox.launcher import ForkServer, anonymous_file, zygote_for

MIN_SHARED_SIZE = 2**17
"""A smaller context costs less to copy than a holder costs to start."""
MAX_HELD_BYTES = 2**31
MAX_HOLDERS = 16
_F_ADD_SEALS, _ALL_SEALS = 1033, 0xF


@dataclass(frozen=True)
class WorkerSource:
    """The process to fork a worker from, and the context to send the worker if that process does not hold it."""

    server: ForkServer
    context: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Holder:
    source: WorkerSource
    closer: "weakref.finalize[[], WorkerSource]"
    """It closes the holder when `source` is dropped, so one that is evicted still serves the sandboxes now opening."""
    extension: str | None
    key: str | Fingerprint
    """The text itself, or the fingerprint of any other value."""
    size: int
    used_at: float = field(default_factory=time.monotonic)


# This is a list and not a library's LRU, because a large text is matched piece by piece: hashing it would hold the GIL.
_holders: list[_Holder] = []
_lock = threading.Lock()


async def source_of(context: object, extension: str | None) -> WorkerSource:
    """Check `context`, and return the zygote if it is small or its holder if it is large."""
    zygote = zygote_for(extension)
    if context is NO_CONTEXT:
        return WorkerSource(zygote)
    if not isinstance(context, str):
        return await in_thread(_source_of_value, context, extension)
    require_size(context)
    if len(context) < MIN_SHARED_SIZE:
        return WorkerSource(zygote, {"text": context})
    for holder in _holders:  # The same object again needs no comparison, and so no thread.
        if holder.key is context and holder.extension == extension and not holder.source.server.has_hung_up:
            holder.used_at = time.monotonic()
            return holder.source
    return await in_thread(_hold, context, text_pieces(context), sys.getsizeof(context), extension)


def release_contexts() -> None:
    """Drop every shared context. Live sandboxes keep theirs."""
    with _lock:
        _holders.clear()


def _source_of_value(value: object, extension: str | None) -> WorkerSource:
    pieces = value_pieces(value)
    size = sum(map(len, pieces))
    if size < MIN_SHARED_SIZE:
        return WorkerSource(zygote_for(extension), {"value": b"".join(pieces).decode("latin-1")})
    return _hold(fingerprint(pieces), pieces, 4 * size, extension)  # Python objects take several times their encoding.


def _hold(key: str | Fingerprint, pieces: Iterable[bytes], size: int, extension: str | None) -> WorkerSource:
    """Find the holder of this context, or start one from `pieces`. `size` is the memory that it would take."""
    with _lock:
        _holders[:] = [holder for holder in _holders if holder.source.server.is_alive()]
        holder = next((held for held in _holders if held.extension == extension and _same(held.key, key)), None)
        if holder is None:
            _make_room(size)
            server = _start_holder(key, pieces, extension)
            source = WorkerSource(server)
            holder = _Holder(source, weakref.finalize(source, server.close), extension, key, size)
            _holders.append(holder)
        holder.key, holder.used_at = key, time.monotonic()  # This object is the likeliest to come again.
        return holder.source


def _same(one: str | Fingerprint, other: str | Fingerprint) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return one is other or same_text(one, other)
    return one == other


def _make_room(size: int) -> None:
    """Drop the least recently used holders until a new one of `size` bytes fits."""
    kept = sorted(_holders, key=lambda holder: holder.used_at)
    while kept and (len(kept) >= MAX_HOLDERS or size + sum(holder.size for holder in kept) > MAX_HELD_BYTES):
        del kept[0]
    _holders[:] = kept


def _start_holder(key: str | Fingerprint, pieces: Iterable[bytes], extension: str | None) -> ForkServer:
    """The context travels in a file that the zygote only passes on, so it never enters the zygote's memory."""
    with open(anonymous_file(), "wb") as file:
        form: tuple[str] | tuple[str, int, int] = ("text" if isinstance(key, str) else "value",)
        if isinstance(key, str) and large_text.can_share(key):
            form = ("shared", len(key), large_text.move_to_file(key, file.fileno()))
            with contextlib.suppress(OSError):  # The host's own text is now this file, so nothing may write to it.
                fcntl.fcntl(file, _F_ADD_SEALS, _ALL_SEALS)
        else:
            file.writelines(pieces)
            file.flush()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                zygote_for(extension).request(("hold", *form), [theirs.fileno(), file.fileno()])
            except BaseException:
                ours.close()
                raise
    return ForkServer(ours)


def _reset_after_fork() -> None:
    global _lock
    _lock = threading.Lock()
    while _holders:
        holder = _holders.pop()
        holder.closer.detach()
        holder.source.server.abandon()


os.register_at_fork(after_in_child=_reset_after_fork)
