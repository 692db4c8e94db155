"""What a server and its clients agree on: OpenEnv's error codes, and how values and contexts travel."""

import contextlib
import hashlib
import ipaddress
import json
import math
from enum import StrEnum
from typing import Any

import pydantic_core

from rlmenv.concurrency import in_thread
from rlmenv.errors import InputError
from rlmenv.sandbox.contexts import text_pieces

MAX_MESSAGE_BYTES = 320 * 2**20
"""Room for a 50 MB context even if JSON spells every byte with six."""
MAX_CONTEXT_BYTES = 2**30
LARGE = 100_000
"""From this many characters on, a context is uploaded once and left out of `state`, and JSON is read on a thread."""

_MAX_DEPTH = 200
_TAG = "\0"
_REBUILD: dict[str, Any] = {_TAG + kind.__name__: kind for kind in (tuple, set, frozenset, dict, float)}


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
        return pydantic_core.to_json(message, inf_nan_mode="null", fallback=_from_array).decode()
    except ValueError:  # UTF-8 has no form for a lone surrogate, but a JSON escape has.
        return json.dumps(message, default=lambda value: pydantic_core.to_jsonable_python(value, fallback=_from_array))


async def decode(text: str | bytes) -> Any:
    """Raises `ValueError` for anything that is not JSON."""
    return decode_blocking(text) if len(text) < LARGE else await in_thread(decode_blocking, text)


def decode_blocking(text: str | bytes) -> Any:
    try:
        return _decoder.decode(text if isinstance(text, str) else text.decode("utf-8-sig", "surrogatepass"))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except (TypeError, OverflowError) as error:
        raise ValueError(f"it has a malformed tagged value: {error}") from None


def tagged(value: Any, depth: int = 0) -> Any:
    """`value` as JSON data from which `decode` rebuilds its tuples, sets, NaNs and keys that are not text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {_TAG + "float": str(float(value))}
    if depth > _MAX_DEPTH:
        raise InputError(f"The value contains itself, or is nested more than {_MAX_DEPTH} levels deep.")
    depth += 1
    if isinstance(value, dict):
        if all(isinstance(key, str) and key not in _REBUILD for key in value):
            return {key: tagged(item, depth) for key, item in value.items()}
        return {_TAG + "dict": [[tagged(key, depth), tagged(item, depth)] for key, item in value.items()]}
    for kind in (list, tuple, set, frozenset):
        if isinstance(value, kind):
            items = [tagged(item, depth) for item in value]
            return items if kind is list else {_TAG + kind.__name__: items}
    plain = _from_array(value)
    if isinstance(plain, float):
        with contextlib.suppress(ValueError):  # A rubric reads float32's 0.1 as it prints, not as 0.10000000149.
            plain = float(str(value))
    return tagged(plain, depth)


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
    """The SHA-256 and the size of `text` in UTF-8."""
    digest, size = hashlib.sha256(), 0
    for piece in text_pieces(text):
        digest.update(piece)
        size += len(piece)
    return digest.hexdigest(), size


def _from_array(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise InputError(
            f"A value of type {type(value).__name__} cannot be sent. It must be text or JSON-like: "
            "dicts, lists, strings, numbers, booleans and None. Convert that value first."
        )
    return value.tolist()


def _untag(item: dict[str, Any]) -> Any:
    """Being Python, this also lets other threads run while a long document is parsed."""
    if len(item) == 1:
        ((key, value),) = item.items()
        if key in _REBUILD:
            return _REBUILD[key](value)
    return item


_decoder = json.JSONDecoder(object_hook=_untag)
