"""This module loads each context once for all the episodes that share it."""

import contextlib
import math
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from cachetools import LRUCache

from rlmenv.concurrency import Limiter, in_thread
from rlmenv.context.hashing import context_sha256
from rlmenv.context.shape import ContextShape
from rlmenv.context.size import require_size

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class LoadedContext:
    """A loaded context carries its length and its `context_sha256`, so that a cache's users compute them once."""

    value: Any = field(repr=False)
    length: int
    sha256: str

    @classmethod
    def of(cls, value: Any) -> Self:
        """Measure and hash a context. This reads all of it, so async code calls it on a thread."""
        sha256 = context_sha256(value)  # This comes first, since it refuses a value that is too large.
        return cls(value, ContextShape.of(value, 0).length, sha256)


class _Entry(NamedTuple):
    context: Any
    size: int


@dataclass
class _InUse:
    entry: _Entry | None
    users: int = 0
    loading: Limiter = field(default_factory=lambda: Limiter(1))


class ContextCache:
    """A cache holds one copy of each context that is in use, whatever its size, and the latest ones that were.

    It holds whatever the loader returns: a context, or a `LoadedContext`. Any thread and any event loop may use it.

    Args:
        capacity: The most bytes of memory kept for later use. A context that is larger than this is kept alone.
        max_entries: The most contexts kept for later use.
    """

    def __init__(self, capacity: int = 100_000_000, max_entries: int = 8) -> None:
        self.capacity = capacity
        self.max_entries = max_entries
        self._kept: LRUCache[Hashable, _Entry] = LRUCache(math.inf, getsizeof=lambda entry: entry.size)
        self._in_use: dict[Hashable, _InUse] = {}
        self._lock = threading.Lock()

    @property
    def size(self) -> int:
        """This is the memory, in bytes, of the contexts that are kept for later use."""
        return int(self._kept.currsize)

    @contextlib.asynccontextmanager
    async def holding(self, key: Hashable, load: Callable[[], Awaitable[T]]) -> AsyncIterator[T]:
        """Hold the context named `key` for the length of the block, and call `load` only if it is missing.

        Callers that arrive together wait for one load. If it fails or is cancelled, the next caller tries its own.
        """
        with self._lock:
            use = self._in_use.setdefault(key, _InUse(self._kept.get(key)))
            use.users += 1
        try:
            async with use.loading:
                use.entry = use.entry or await _measured(await load())
            yield use.entry.context
        finally:
            with self._lock:
                use.users -= 1
                if not use.users:
                    del self._in_use[key]
                    if use.entry is not None:
                        self._keep(key, use.entry)

    async def load(self, key: Hashable, load: Callable[[], Awaitable[T]]) -> T:
        """Return the context named `key`, as `holding` does, but leave it free to be evicted."""
        async with self.holding(key, load) as context:
            return context

    async def add(self, key: Hashable, context: T) -> T:
        """Keep a context that is already loaded, and return the cache's copy, which may be an earlier one."""

        async def given() -> T:
            return context

        return await self.load(key, given)

    def get(self, key: Hashable) -> Any:
        """Return the context named `key`, or `None` if it is not loaded."""
        with self._lock:
            entry = self._kept.get(key) or (self._in_use[key].entry if key in self._in_use else None)
        return None if entry is None else entry.context

    def clear(self) -> None:
        """Drop every context that is not in use."""
        with self._lock:
            self._kept.clear()

    def _keep(self, key: Hashable, entry: _Entry) -> None:
        # `LRUCache` has one bound of its own, and refuses an item that is past it.
        self._kept[key] = entry
        while len(self._kept) > 1 and (self.size > self.capacity or len(self._kept) > self.max_entries):
            self._kept.popitem()

    def __reduce__(self) -> tuple[type[Self], tuple[int, int]]:
        return type(self), (self.capacity, self.max_entries)  # A copy of the cache's owner starts with an empty one.


async def _measured(context: Any) -> _Entry:
    value = context.value if isinstance(context, LoadedContext) else context
    return _Entry(context, sys.getsizeof(value) if isinstance(value, str) else await in_thread(_memory_of, value))


def _memory_of(value: Any) -> int:
    require_size(value)
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        total += sys.getsizeof(item)
        if isinstance(item, dict):
            pending += item.values()
            pending += item
        elif isinstance(item, list | tuple):
            pending += item
    return total
