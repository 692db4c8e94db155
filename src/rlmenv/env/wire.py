"""What a server and its clients agree on: OpenEnv's error codes, and how values and contexts travel."""

import ipaddress
import json
from enum import StrEnum
from typing import Any

import pydantic_core

from rlmenv import context
from rlmenv.concurrency import in_thread

MAX_MESSAGE_BYTES = 320 * 2**20
"""Room for a 50 MB context even if JSON spells every byte with six."""
MAX_CONTEXT_BYTES = 2**30
LARGE = 100_000
"""From this many characters on, a context is uploaded once and left out of `state`, and JSON is read on a thread."""


class ErrorCode(StrEnum):
    INVALID_JSON = "INVALID_JSON"
    UNKNOWN_TYPE = "UNKNOWN_TYPE"
    VALIDATION_ERROR = "VALIDATION_ERROR"
    EXECUTION_ERROR = "EXECUTION_ERROR"
    CAPACITY_REACHED = "CAPACITY_REACHED"
    FACTORY_ERROR = "FACTORY_ERROR"
    SESSION_ERROR = "SESSION_ERROR"


class Feature(StrEnum):
    """What a server can do beyond OpenEnv's protocol. It lists these in its answer to `hello`."""

    STEP_TIMEOUT = "step_timeout"
    TAGGED_VALUES = "tagged_values"
    UPLOAD = "upload"
    FORK = "fork"


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def encode(message: Any) -> str:
    try:
        return pydantic_core.to_json(message, inf_nan_mode="null", fallback=context.from_array).decode()
    except ValueError:  # UTF-8 has no form for a lone surrogate, but a JSON escape has.
        return json.dumps(
            message, default=lambda value: pydantic_core.to_jsonable_python(value, fallback=context.from_array)
        )


async def decode(text: str | bytes) -> Any:
    """Raises `ValueError` for anything that is not JSON."""
    return decode_blocking(text) if len(text) < LARGE else await in_thread(decode_blocking, text)


def is_large(value: Any) -> bool:
    """Whether `value` takes about `LARGE` characters or more. It looks no further than that."""
    room, pending = LARGE, [value]
    while pending and room > 0:
        item = pending.pop()
        room -= len(item) if isinstance(item, str | dict | list | tuple) else 4
        if room > 0 and isinstance(item, dict | list | tuple):
            pending += [*item, *item.values()] if isinstance(item, dict) else item
    return room <= 0


def fingerprint(text: str) -> tuple[str, int]:
    return context.fingerprint(context.text_pieces(text))


tagged, decode_blocking = context.WIRE_JSON.tag, context.WIRE_JSON.loads
