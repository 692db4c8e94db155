"""Join a Ray cluster, or start one on this machine."""

import asyncio
import contextlib
import functools
import importlib
import logging
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError, describe
from rlmenv.text import one_line


@contextlib.asynccontextmanager
async def connect(address: str | None) -> AsyncIterator[Any]:
    """Gives the `ray` module. A connection that the program already has is used, and left open."""
    try:
        ray = await in_thread(importlib.import_module, "ray")
    except ImportError:
        raise ConfigError('A cluster needs Ray. Run `pip install ".[ray]"` in the rlmenv folder.') from None
    if ray.is_initialized():
        yield ray
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    # The processes of a cluster that we start end with the thread that started them, so this one stays.
    with ThreadPoolExecutor(1, thread_name_prefix="rlmenv-ray") as thread:

        async def call(function: Callable[[], Any]) -> None:
            await asyncio.wrap_future(thread.submit(function))

        try:
            await call(functools.partial(_join, ray, address))
            yield ray
        finally:
            await call(ray.shutdown)


def _join(ray: Any, address: str | None) -> None:
    own_cluster = {"include_dashboard": False} if address in (None, "local") else {}
    try:
        ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **own_cluster)
    except Exception as error:
        raise ConfigError(
            f"Cannot join the Ray cluster{f' at {address}' if address else ''} ({one_line(describe(error), 200)}). "
            "Check the address that `ray start --head` printed."
        ) from error
