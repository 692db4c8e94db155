"""Load each context once for the episodes that share it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from rlmenv.episode.context import ContextShape
from rlmenv.tasks import TaskSpec
from rlmenv.trace.contexts import context_sha256

_MOST_IDLE = 8
_MOST_IDLE_CHARACTERS = 100_000_000


@dataclass(frozen=True, slots=True)
class Context:
    value: Any = field(repr=False)
    length: int
    sha256: str

    @classmethod
    def of(cls, task: TaskSpec) -> "Context":
        value = task.load_context()
        return cls(value, ContextShape.of(value, 0).length, context_sha256(value))


@dataclass
class _Entry:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    users: int = 0
    context: Context | None = None


class ContextCache:
    """Holds the contexts in use, and the last few that were."""

    def __init__(self) -> None:
        self._in_use: dict[str, _Entry] = {}
        self._idle: dict[str, Context] = {}

    @contextlib.asynccontextmanager
    async def holding(self, key: str, load: Callable[[], Awaitable[Context]]) -> AsyncIterator[Context]:
        if (entry := self._in_use.get(key)) is None:
            entry = self._in_use[key] = _Entry(context=self._idle.pop(key, None))
        entry.users += 1
        try:
            async with entry.lock:
                entry.context = entry.context or await load()
            yield entry.context
        finally:
            entry.users -= 1
            if not entry.users:
                del self._in_use[key]
                if entry.context is not None:
                    self._keep(key, entry.context)

    def _keep(self, key: str, context: Context) -> None:
        idle = self._idle
        idle[key] = context
        while len(idle) > _MOST_IDLE or sum(kept.length for kept in idle.values()) > _MOST_IDLE_CHARACTERS:
            del idle[next(iter(idle))]
