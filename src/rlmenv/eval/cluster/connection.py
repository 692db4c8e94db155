"""Join a Ray cluster, or start one on this machine."""

import asyncio
import contextlib
import importlib
import logging
import os
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError, describe
from rlmenv.text import one_line

_LOCAL = "local"
_ALONE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # The second holds on Linux too.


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
    # The processes of a cluster that we start end with the thread that started them, so this one stays.
    with ThreadPoolExecutor(1, thread_name_prefix="rlmenv-ray") as thread:
        try:
            await asyncio.wrap_future(thread.submit(_join, ray, address or os.environ.get("RAY_ADDRESS") or _LOCAL))
            yield ray
        finally:
            await asyncio.wrap_future(thread.submit(ray.shutdown))


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Nodes that start within this listen on 127.0.0.1, and contact nothing beyond it.

    Ray has no option for either. Even with its dashboard and usage statistics off, it starts the dashboard's process,
    which asks the clouds' metadata addresses where it is running.
    """
    with (
        mock.patch.dict(os.environ, _ALONE),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.services.start_api_server", return_value=("", None)),
    ):
        yield


def _join(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == _LOCAL:
            with loopback_only():
                ray.init(_LOCAL, include_dashboard=False, **quiet)
        else:
            ray.init(address, **quiet)
    except Exception as error:
        raise ConfigError(
            f"Cannot use the Ray cluster at {address!r} ({one_line(describe(error), 200)}). "
            "Give the address that `ray start --head` printed."
        ) from error
