"""This module holds what a server and its clients agree on: error codes, features, size limits and message encoding."""

import ipaddress
import json
from enum import StrEnum
from functools import partial
from typing import Any

import pydantic_core

from rlmenv.concurrency import in_thread
from rlmenv.context import WIRE_JSON, from_array

MAX_MESSAGE_BYTES = 320 * 2**20
"""A message has room for a 50 MB context even if JSON spells every byte with six."""
MAX_UPLOAD_BYTES = 2**30
LARGE = 100_000
"""From this many characters on, a context is uploaded once and left out of `state`, and JSON is read on a thread."""
TOKEN_HEADER = "X-RLMEnv-Token"
"""This header carries the server's token when a proxy, such as a private Space's, takes `Authorization` for its own."""


class ErrorCode(StrEnum):
    """These are OpenEnv's codes for an `error` reply."""

    INVALID_JSON = "INVALID_JSON"
    UNKNOWN_TYPE = "UNKNOWN_TYPE"
    VALIDATION_ERROR = "VALIDATION_ERROR"
    EXECUTION_ERROR = "EXECUTION_ERROR"
    CAPACITY_REACHED = "CAPACITY_REACHED"
    FACTORY_ERROR = "FACTORY_ERROR"
    SESSION_ERROR = "SESSION_ERROR"


class Feature(StrEnum):
    """A feature is something that a server can do beyond OpenEnv's protocol. Its answer to `hello` lists them."""

    STEP_TIMEOUT = "step_timeout"
    TAGGED_VALUES = "tagged_values"
    UPLOAD = "upload"
    FORK = "fork"
    GIVE_UP = "give_up"
    TASK_INFO = "task_info"


def encode(message: Any) -> str:
    """Write a message as JSON. It may hold pydantic models, dates, enums and arrays."""
    try:
        return pydantic_core.to_json(message, inf_nan_mode="null", fallback=from_array).decode()
    except ValueError:  # UTF-8 has no form for a lone surrogate, but a JSON escape has.
        return json.dumps(message, default=partial(pydantic_core.to_jsonable_python, fallback=from_array))


async def decode(text: str | bytes) -> Any:
    """Read a message, with its tagged values. Raises `ValueError` for anything that is not JSON."""
    return WIRE_JSON.loads(text) if len(text) < LARGE else await in_thread(WIRE_JSON.loads, text)


def is_large(value: Any) -> bool:
    """Say whether `value` takes about `LARGE` characters or more, without looking further than that."""
    room, pending = LARGE, [value]
    while pending and room > 0:
        item = pending.pop()
        room -= len(item) if isinstance(item, str | dict | list | tuple) else 4
        if room > 0 and isinstance(item, dict | list | tuple):
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return room <= 0


def is_loopback(host: str) -> bool:
    """Say whether a host name or an IP address means this machine."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
