"""Join a Ray cluster, or start one on this machine."""

import contextlib
import importlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Iterator
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

from rlmenv.concurrency import WorkerThread, in_thread
from rlmenv.errors import ConfigError, describe, install_command
from rlmenv.text import one_line

_LOCAL, _AUTO = "local", "auto"
_ANSWER_WAIT_S = 10.0
_ALONE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # The second holds on Linux too.


@contextlib.asynccontextmanager
async def connect(address: str | None) -> AsyncIterator[Any]:
    """Connect, and give the `ray` module. A connection that the program already has is used, and left open."""
    try:
        ray = await in_thread(importlib.import_module, "ray")
    except ImportError:
        raise ConfigError(f"A cluster needs Ray. Run {install_command('ray')}.") from None
    if ray.is_initialized():
        yield ray
        return
    # The processes of a cluster that we start end with the thread that started them, so this one stays.
    thread = WorkerThread("rlmenv-ray")
    try:
        await thread.call(lambda: _join(ray, _chosen(address)))
        yield ray
    finally:
        try:
            await thread.call(ray.shutdown)
        finally:
            thread.stop()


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


def _chosen(address: str | None) -> str:
    """Ray lets `RAY_ADDRESS` replace "auto" too, and it may say "local"."""
    if address in (None, _AUTO):
        address = os.environ.get("RAY_ADDRESS") or address
    return address or _LOCAL


def _join(ray: Any, address: str) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    try:
        if address == _LOCAL:
            with loopback_only():
                ray.init(_LOCAL, include_dashboard=False, **quiet)
        else:
            _require_listener(ray, address)
            ray.init(address, **quiet)
    except Exception as error:
        raise ConfigError(f"Cannot use the Ray cluster at {address!r} {_cause_and_fix(ray, address, error)}") from error


def _require_listener(ray: Any, address: str) -> None:
    """Ray tries a dead address 20 times, for some 40 s each, and cannot be interrupted meanwhile."""
    if address == _AUTO or "://" in address:
        return
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.port is None:
        raise ValueError("it is not HOST:PORT")
    is_here = parts.hostname in ("localhost", "127.0.0.1", "::1")  # For these Ray dials the machine's own address.
    host = ray.util.get_node_ip_address() if is_here else parts.hostname
    socket.create_connection((host, parts.port), _ANSWER_WAIT_S).close()


def _cause_and_fix(ray: Any, address: str, error: Exception) -> str:
    if isinstance(error, getattr(ray.exceptions, "AuthenticationError", ())):  # Older releases have no tokens.
        return (
            "(its token is missing or wrong). Put what `ray get-auth-token` prints on the head node in "
            "~/.ray/auth_token, or set RAY_AUTH_MODE=disabled if the cluster has no token."
        )
    fix = "" if address == _LOCAL else " Run this on one of its nodes, with the address that `ray start` printed."
    return f"({one_line(describe(error), 300)}).{fix}"
