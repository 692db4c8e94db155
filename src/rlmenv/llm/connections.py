"""This module pools HTTP connections for each event loop, and closes them when that loop ends."""

import asyncio
import atexit
import contextlib
import functools
import importlib
import os
import weakref
from collections.abc import AsyncGenerator, Callable
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError

LARGEST_BODY_BYTES = 16 * 2**20
"""The bound on a response, once it is decompressed. It leaves room for a million tokens."""

_CALLS_STARTED_TOGETHER = 4
_EXIT_WAIT_S = 1.0

_pools: dict[asyncio.AbstractEventLoop, "Pool"] = {}


class Pool:
    """A pool holds one loop's connections. All clients share them, so a short-lived client leaves nothing open."""

    def __init__(self) -> None:
        self._http_client: Any = None
        self._imported: set[str] = set()
        self._clients: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._importing = asyncio.Lock()
        self._starting = asyncio.Semaphore(_CALLS_STARTED_TOGETHER)
        self._loop = asyncio.get_running_loop()
        self._process = os.getpid()
        self._lifetime = self._close_with_loop()

    @classmethod
    async def current(cls) -> "Pool":
        """Return the running loop's pool."""
        loop = asyncio.get_running_loop()
        if loop not in _pools:
            _pools[loop] = cls()
            await anext(_pools[loop]._lifetime)
            for pool in list(_pools.values()):
                if pool._loop.is_closed():
                    await pool._close()
        return _pools[loop]

    async def _close_with_loop(self) -> AsyncGenerator[None, None]:
        """asyncio has no hook for a loop's end, except that it closes the async generators still open."""
        try:
            yield
        finally:
            if _pools.pop(self._loop, None) is self and self._http_client is not None:
                await self._http_client.aclose()

    async def _close(self) -> None:
        """End the generator too, or its finalizer would wait for a loop that never runs again."""
        with contextlib.suppress(RuntimeError):  # Another thread is closing it.
            await self._lifetime.aclose()

    def close_at_exit(self) -> None:
        """Close a pool whose loop never ended properly, or aiohttp would complain on stderr."""
        if self._process != os.getpid():
            return
        with contextlib.suppress(RuntimeError, TimeoutError):
            if self._loop.is_running():
                asyncio.run_coroutine_threadsafe(self._close(), self._loop).result(_EXIT_WAIT_S)
            elif self._loop.is_closed():
                asyncio.run(self._close())
            else:
                self._loop.run_until_complete(self._close())

    async def sdk_client(self, owner: object, sdk_name: str, build: Callable[[Any, Any], Any]) -> Any:
        """Return `owner`'s SDK client on this loop, made once by `build(sdk_module, http_client)`."""
        if owner not in self._clients:
            async with self._importing:
                if sdk_name not in self._imported:
                    await in_thread(import_sdk, sdk_name)
                    self._imported.add(sdk_name)
                if self._http_client is None:
                    self._http_client = await in_thread(_new_http_client)
                if owner not in self._clients:
                    self._clients[owner] = build(import_sdk(sdk_name), self._http_client)
        return self._clients[owner]

    async def pace(self) -> None:
        """Start a burst of calls a few at a time. Otherwise all are built before the first is sent, wave after wave."""
        async with self._starting:
            await asyncio.sleep(0)


@atexit.register
def _close_remaining_pools() -> None:
    for pool in list(_pools.values()):
        pool.close_at_exit()


@functools.cache
def import_sdk(name: str) -> Any:
    """Import a package that is too slow to import before the first call."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(f"The {name} package cannot be imported ({error}). Run `pip install {name}`.") from error


def _new_http_client() -> Any:
    import_sdk("aiohttp")
    from rlmenv.llm.transport import DirectClient

    return DirectClient()
