"""The contexts that sessions share."""

import asyncio
import sys
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.env.wire import fingerprint

_MAX_ENTRIES = 4096


class ContextStore:
    """The most recently used contexts, within `capacity` bytes. A live episode keeps its own regardless."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.size = 0
        self._kept: OrderedDict[str, tuple[Any, int]] = OrderedDict()
        self._loading: dict[str, asyncio.Task[Any]] = {}

    def get(self, reference: str) -> Any:
        if reference not in self._kept:
            return None
        self._kept.move_to_end(reference)
        return self._kept[reference][0]

    async def keep(self, reference: str, context: Any) -> Any:
        """Gives the kept copy. One that would fill the store is kept alone."""
        size = sys.getsizeof(context) if isinstance(context, str) else await in_thread(_bytes_held, context)
        if reference not in self._kept:
            while self._kept and (self.size + size > self.capacity or len(self._kept) >= _MAX_ENTRIES):
                self.size -= self._kept.popitem(last=False)[1][1]
            self._kept[reference] = context, size
            self.size += size
        return self.get(reference)

    async def shared(self, text: str) -> Any:
        """The kept copy of a context that came whole, so that a group of sessions holds one between them."""
        digest, size = await in_thread(fingerprint, text)
        return text if size > self.capacity else await self.keep(f"text:{digest}", text)

    async def loaded(self, reference: str, load: Callable[[], Any]) -> Any:
        """The context that `load` gives. Sessions that ask together wait for one call."""
        if reference in self._kept:
            return self.get(reference)
        if reference not in self._loading:
            self._loading[reference] = asyncio.create_task(self._load(reference, load))
        return await asyncio.shield(self._loading[reference])

    async def _load(self, reference: str, load: Callable[[], Any]) -> Any:
        try:
            return await self.keep(reference, await in_thread(load))
        finally:
            del self._loading[reference]


def _bytes_held(value: Any) -> int:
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
