"""This module turns results and errors into what a client is sent, over any transport."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import ValidationError
from starlette.responses import Response

from rlmenv.errors import ConfigError, EpisodeError, InputError, RLMEnvError, describe
from rlmenv.protocol import ErrorCode, decode, encode
from rlmenv.text import excerpt, one_line, printable

_MAX_MESSAGE_CHARACTERS = 4000
_STATUS = {ErrorCode.INVALID_JSON: 400, ErrorCode.CAPACITY_REACHED: 503, ErrorCode.FACTORY_ERROR: 500}

_log = logging.getLogger("rlmenv.server")


class RequestError(RLMEnvError):
    """The server turns a request down, with one of OpenEnv's codes and that code's extra fields."""

    def __init__(self, code: ErrorCode, message: str, *, status: int | None = None, **details: Any) -> None:
        super().__init__(message)
        self.code = code
        self.status = status or _STATUS.get(code, 422)
        self.details = details

    @classmethod
    def invalid(cls, message: str) -> "RequestError":
        """Make the error for a request of the wrong form."""
        return cls(ErrorCode.VALIDATION_ERROR, message)

    @classmethod
    def of_validation(cls, what: str, found: Sequence[Mapping[str, Any]]) -> "RequestError":
        """Make the error for pydantic's findings. The offending input is left out: it may be huge, or a secret."""
        errors = [
            {"type": item["type"], "loc": [_short(part) for part in item["loc"]], "msg": item["msg"]}
            for item in found[:10]
        ]
        problems = "; ".join(f"{'.'.join(map(str, item['loc']))}: {item['msg']}" for item in errors)
        return cls(ErrorCode.VALIDATION_ERROR, f"Invalid {what}: {problems}.", errors=errors)


async def decoded(raw: str | bytes) -> Any:
    """Read a client's JSON, or raise a `RequestError`."""
    try:
        return await decode(raw)
    except ValueError as error:
        raise RequestError(ErrorCode.INVALID_JSON, f"Invalid JSON: {error}") from None


def validated(model: Any, data: object, what: str) -> Any:
    """Return `data` as a pydantic `model`, or raise a `RequestError` that calls it `what`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise RequestError.of_validation(what, error.errors(include_url=False, include_input=False)) from None


def as_data(model: Any, **options: Any) -> dict[str, Any]:
    """Return a pydantic model, a mapping or `None` as a dict."""
    return dict(model.model_dump(**options) if hasattr(model, "model_dump") else model or {})


def json_response(content: Any, status: int = 200) -> Response:
    """Make an HTTP response whose body is encoded as a socket's message would be."""
    return Response(encode(content), status, media_type="application/json")


def error_data(error: BaseException, secret: object = None) -> dict[str, Any]:
    """Describe an error with OpenEnv's `message` and `code`, and what our client needs to raise the same type.

    `secret` is blanked out wherever it appears.
    """
    if isinstance(error, RequestError):
        return {"message": _clean(str(error), secret), "code": error.code, **error.details}
    if not isinstance(error, RLMEnvError):
        _log.warning("The environment raised %s", printable(_clean(describe(error), secret)))
    return {
        "message": _clean(str(error) or type(error).__name__, secret),
        "code": ErrorCode.EXECUTION_ERROR,
        "types": type_names(error),
        "notes": [_clean(str(note), secret) for note in getattr(error, "__notes__", ())],
    }


def openai_error(status: int, message: str, code: str) -> dict[str, Any]:
    """Make the body of an error in the shape that OpenAI's clients read."""
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def type_names(error: BaseException) -> list[str]:
    """Name an error's class and its bases, from which our client rebuilds it."""
    return [kind.__name__ for kind in type(error).__mro__[:-2]]


def http_status(error: BaseException) -> int:
    """Return the HTTP status for an error."""
    if isinstance(error, RequestError):
        return error.status
    if isinstance(error, EpisodeError):
        return 409
    return 422 if isinstance(error, ConfigError | InputError) else 500


def _clean(text: str, secret: object) -> str:
    if isinstance(secret, str) and secret.strip():
        text = text.replace(secret.strip(), "[token]")
    return excerpt(text, _MAX_MESSAGE_CHARACTERS)


def _short(part: int | str) -> int | str:
    return one_line(part) if isinstance(part, str) else part
