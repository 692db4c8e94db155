"""Connections, pooled for each event loop and closed when that loop ends."""

import asyncio
import functools
import importlib
import weakref
from collections.abc import AsyncIterator, Callable
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError

_MAX_CONNECTIONS = 4096
_CONNECT_TIMEOUT_S = 10.0
_KEEP_ALIVE_S = 30.0
_CALLS_STARTED_TOGETHER = 8

_pools: dict[asyncio.AbstractEventLoop, "Pool"] = {}


class Pool:
    """One loop's connections. Every client on the loop shares them, so a short-lived client leaves nothing open."""

    def __init__(self) -> None:
        self._transports: dict[str, Any] = {}
        self._clients: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        self._importing = asyncio.Lock()
        self._starting = asyncio.Semaphore(_CALLS_STARTED_TOGETHER)
        self._lifetime = self._live(asyncio.get_running_loop())

    @classmethod
    async def current(cls) -> "Pool":
        loop = asyncio.get_running_loop()
        if loop not in _pools:
            for closed in [other for other in list(_pools) if other.is_closed()]:
                _pools.pop(closed, None)
            _pools[loop] = cls()
            await anext(_pools[loop]._lifetime)
        return _pools[loop]

    async def _live(self, loop: asyncio.AbstractEventLoop) -> AsyncIterator[None]:
        """asyncio has no hook for a loop's end, except that it closes the async generators still open."""
        try:
            yield
        finally:
            _pools.pop(loop, None)
            for transport in self._transports.values():
                await transport.aclose()

    async def sdk_client(self, owner: object, sdk_name: str, build: Callable[[Any, Any], Any]) -> Any:
        """`owner`'s SDK client on this loop, made once by `build(sdk_module, http_client)`."""
        if owner not in self._clients:
            async with self._importing:
                if sdk_name not in self._transports:
                    self._transports[sdk_name] = await in_thread(_http_client, sdk_name)
                if owner not in self._clients:
                    self._clients[owner] = build(import_sdk(sdk_name), self._transports[sdk_name])
        return self._clients[owner]

    async def take_turn(self) -> None:
        """Start a burst of calls a few at a time. Otherwise all are built before the first is sent, wave after wave."""
        async with self._starting:
            await asyncio.sleep(0)


@functools.cache
def import_sdk(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(f"The {name} package cannot be imported ({error}). Run `pip install {name}`.") from error


def _http_client(sdk_name: str) -> Any:
    """The SDK's aiohttp transport: its default one rescans the whole pool on every call."""
    sdk, httpx = import_sdk(sdk_name), import_sdk("httpx2")
    import_sdk("aiohttp")
    return sdk.DefaultAioHttpClient(
        limits=httpx.Limits(max_connections=_MAX_CONNECTIONS, keepalive_expiry=_KEEP_ALIVE_S),
        timeout=httpx.Timeout(None, connect=_CONNECT_TIMEOUT_S),
        follow_redirects=False,  # A prompt goes only where the user sent it.
    )
