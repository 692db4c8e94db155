"""Context holders: processes that keep one copy of a large context for all the workers forked from them."""

import hashlib
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from rlmenv.concurrency import in_thread
from rlmenv.sandbox import contexts
from rlmenv.sandbox.launcher import Forker, anonymous_file, zygote_for

MIN_SHARED_SIZE = 2**17
"""A smaller context costs less to copy than a holder costs to start."""
MAX_HELD_BYTES = 2**31
MAX_HOLDERS = 16


@dataclass(frozen=True)
class Source:
    """Where a worker is forked from, and the context that it must still be sent, if any."""

    forker: Forker
    context: dict[str, str] = field(default_factory=dict)


@dataclass(eq=False)
class _Holder:
    forker: Forker
    extension: str | None
    key: str | bytes
    """The text itself, or the digest of any other value."""
    size: int
    used_at: float = field(default_factory=time.monotonic)


_holders: list[_Holder] = []
_lock = threading.Lock()


async def source_of(context: object, extension: str | None) -> Source:
    zygote = zygote_for(extension)
    if context is contexts.NO_CONTEXT:
        return Source(zygote)
    if not isinstance(context, str):
        return await in_thread(_source_of_value, context, extension)
    contexts.require_size(len(context), "characters")
    if len(context) < MIN_SHARED_SIZE:
        return Source(zygote, {"text": context})
    for holder in _holders:
        if holder.key is context and holder.extension == extension and not holder.forker.has_hung_up:
            holder.used_at = time.monotonic()
            return Source(holder.forker)
    return await in_thread(_hold, context, contexts.text_pieces(context), sys.getsizeof(context), extension)


def release_contexts() -> None:
    """Drop every shared context. Live sandboxes keep theirs."""
    with _lock:
        while _holders:
            _holders.pop().forker.close()


def _source_of_value(value: object, extension: str | None) -> Source:
    pieces = contexts.value_pieces(value)
    size = sum(map(len, pieces))
    if size < MIN_SHARED_SIZE:
        return Source(zygote_for(extension), {"value": b"".join(pieces).decode("latin-1")})
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return _hold(digest.digest(), pieces, 4 * size, extension)  # Python objects take several times their encoding.


def _hold(key: str | bytes, pieces: Iterable[bytes], size: int, extension: str | None) -> Source:
    with _lock:
        _keep([holder for holder in _holders if holder.forker.is_alive()])
        holder = next((held for held in _holders if held.extension == extension and _same(held.key, key)), None)
        if holder is None:
            _make_room(size)
            holder = _Holder(
                _start("text" if isinstance(key, str) else "value", pieces, extension), extension, key, size
            )
            _holders.append(holder)
        holder.key, holder.used_at = key, time.monotonic()  # This object is the likeliest to come again.
        return Source(holder.forker)


def _same(one: str | bytes, other: str | bytes) -> bool:
    if isinstance(one, str) and isinstance(other, str):
        return one is other or contexts.same_text(one, other)
    return type(one) is type(other) and one == other


def _make_room(size: int) -> None:
    kept = sorted(_holders, key=lambda holder: holder.used_at)
    while kept and (len(kept) >= MAX_HOLDERS or size + sum(holder.size for holder in kept) > MAX_HELD_BYTES):
        del kept[0]
    _keep(kept)


def _keep(kept: list[_Holder]) -> None:
    for holder in _holders:
        if holder not in kept:
            holder.forker.close()
    _holders[:] = kept


def _start(kind: str, pieces: Iterable[bytes], extension: str | None) -> Forker:
    """The context travels in a file that only the holder reads, so it never enters the zygote's memory."""
    with open(anonymous_file(), "wb") as file:
        for piece in pieces:
            file.write(piece)
        file.flush()
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                zygote_for(extension).request(("hold", kind), [theirs.fileno(), file.fileno()])
            except BaseException:
                ours.close()
                raise
    return Forker(ours)


def _forget_holders() -> None:
    global _lock
    _lock = threading.Lock()
    while _holders:
        _holders.pop().forker.abandon()


os.register_at_fork(after_in_child=_forget_holders)
