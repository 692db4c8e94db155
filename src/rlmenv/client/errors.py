"""This module defines the client's errors, and rebuilds the environment's own errors from a server's replies."""

import builtins
import contextlib
from typing import Any

import rlmenv
from rlmenv.errors import RLMEnvError
from rlmenv.protocol import ErrorCode


class ServerError(RLMEnvError, RuntimeError):
    """The server refused a request, or its environment raised something with no type here. `code` is OpenEnv's."""

    def __init__(self, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.code = code


class CapacityError(ServerError):
    """Every session is in use. The same client may try again."""


class SessionLostError(ServerError):
    """The connection broke, or the server ended the session. Its episode is gone."""


class MessageTooLargeError(SessionLostError):
    """A request or a reply was past the size limit of whoever received it, which ended the session."""


class ReplyTimeoutError(TimeoutError):
    """No reply came within `message_timeout_s`."""


_BY_CODE = {ErrorCode.CAPACITY_REACHED.value: CapacityError, ErrorCode.SESSION_ERROR.value: SessionLostError}


def error_from(data: dict[str, Any]) -> Exception:
    """Build the error that a reply describes, as the nearest of its types that rlmenv or Python defines."""
    message, code = str(data.get("message", "The server gave no reason.")), str(data.get("code"))
    if data.get("errors") and message == "Invalid message":  # OpenEnv's server gives the cause only in that list.
        message += "".join(f"; {'.'.join(map(str, item['loc']))}: {item['msg']}" for item in data["errors"][:10])
    error = _rebuilt(data.get("types", ()), message) or _BY_CODE.get(code, ServerError)(message, code)
    for note in data.get("notes", ()):
        error.add_note(str(note))
    return error


def _rebuilt(names: list[str], message: str) -> Exception | None:
    for name in names:
        kind = getattr(rlmenv if name in dir(rlmenv) else builtins, name, None)
        if isinstance(kind, type) and issubclass(kind, Exception) and kind not in (Exception, StopIteration):
            with contextlib.suppress(TypeError):  # It takes more than a message.
                return kind(message)
    return None
