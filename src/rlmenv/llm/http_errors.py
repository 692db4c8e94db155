"""This module reads a hosted model's failed call: whether to retry it, how to reword it, and what to tell the user.

The SDKs' own retries are switched off, because they cannot tell a spent quota from a rate limit. Both arrive as status
429, and only the server's text shows that waiting will not help.
"""

import contextlib
import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from rlmenv.errors import ContextWindowError, ModelAccessError, ModelError, ModelTimeoutError, ModelUnavailableError

_LONGEST_DETAIL = 300
_LONGEST_BODY_READ = 20_000

_QUOTA = re.compile(
    r"insufficient[_ ](quota|credits|balance|funds)|credit balance|billing_hard_limit|included credits"
    r"|reached your specified .{0,20}usage limits|spend_limit_(reached|exceeded)|credit_balance_exhausted"
    r"|billing_(error|not_active)",
    re.IGNORECASE,
)
_WINDOW = re.compile(
    r"context[_ ](length|size|window|limit)|prompt is too long|input is too long|maximum model length"
    r"|request[_ ]too[_ ]large|input token count|`inputs` tokens|too many input tokens",
    re.IGNORECASE,
)
_KEY = re.compile(r"(invalid|incorrect)[_ ]api[_ ]key|api key not valid|organization_on_hold", re.IGNORECASE)
_MODEL = re.compile(
    r"model_not_(found|supported)|(invalid|unknown) model|not a valid model|model \S+ (not found|does not exist)",
    re.IGNORECASE,
)
_UNSUPPORTED = re.compile(r"support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated|extra", re.I)
_OUT_OF_RANGE = re.compile(r"between|range|maximum|less than", re.I)
_REPLY_LIMIT = re.compile(r"(?:at most|less than or equal to|maximum value .{0,40}? is|\d >) `?(\d+)")


class Cause(Enum):
    """A cause says why one attempt failed."""

    UNREACHABLE = auto()
    GARBLED = auto()
    BUSY = auto()
    TIMEOUT = auto()
    KEY = auto()
    QUOTA = auto()
    NOT_FOUND = auto()
    WINDOW = auto()
    REFUSED = auto()
    WITHHELD = auto()


# The error to raise, what happened, and the fix.
_ERRORS: dict[Cause, tuple[type[ModelError], str, str]] = {
    Cause.UNREACHABLE: (ModelUnavailableError, "cannot be reached", "Check the base URL and that the server is up."),
    Cause.GARBLED: (ModelUnavailableError, "did not send a chat reply", "Check that the base URL is a model API's."),
    Cause.BUSY: (ModelUnavailableError, "is busy or failing", "Try again later, or with fewer calls at once."),
    Cause.TIMEOUT: (ModelTimeoutError, "did not reply in time", "Try again, or raise the client's `timeout_s`."),
    Cause.KEY: (ModelAccessError, "rejected the key", "{key_advice}"),
    Cause.QUOTA: (ModelAccessError, "says that the quota is spent", "Add credit, or use another key or model."),
    Cause.NOT_FOUND: (ModelAccessError, "does not offer {model}", "Check the model's name and the base URL."),
    Cause.WINDOW: (ContextWindowError, "says that the prompt is too long for {model}", "Send less text."),
    Cause.REFUSED: (ModelError, "refused a call to {model}", "Change the prompt or the client's options."),
    Cause.WITHHELD: (ModelError, "refused to give the reply of {model}", "Change the prompt, or use another model."),
}


@dataclass(eq=False)
class AttemptError(Exception):
    """One attempt at a call failed. `detail` is the server's text, which may hold a key: only `to_error` shows it."""

    cause: Cause
    detail: str
    status: int | None = None
    retry_after_s: float | None = None
    should_retry: bool | None = None  # The server's own word, which both SDKs obey.

    @classmethod
    def from_response(cls, status: int, text: str, headers: Mapping[str, str]) -> "AttemptError":
        """Read an HTTP error response."""
        text = text[:_LONGEST_BODY_READ]
        retry_after_s = _retry_after(headers)
        detail = f"it redirects to {headers['location']}" if "location" in headers else _message(text)
        should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
        return cls(_cause(status, text, retry_after_s), detail, status, retry_after_s, should_retry)

    @property
    def is_transient(self) -> bool:
        """This is true if the same request may succeed later."""
        if self.should_retry is not None:
            return self.should_retry
        return self.cause in (Cause.BUSY, Cause.UNREACHABLE, Cause.GARBLED)

    def to_error(self, *, endpoint: str, model: str, key_advice: str, secrets: list[str]) -> ModelError:
        """Make the one-line error that the caller sees, with `secrets` hidden."""
        error, event, fix = _ERRORS[self.cause]
        detail = self.detail
        for secret in secrets:
            detail = detail.replace(secret, "[hidden]")
        detail = " ".join("".join(c if c.isprintable() else " " for c in detail).split())[:_LONGEST_DETAIL].rstrip(".")
        facts = [f"HTTP {self.status}" if self.status else "", detail]
        if self.retry_after_s:
            facts.append(f"it asks for a wait of {self.retry_after_s:g} s")
        names = {"model": repr(model), "key_advice": key_advice}
        return error(f"{endpoint} {event.format(**names)} ({'; '.join(filter(None, facts))}). {fix.format(**names)}")


@dataclass(frozen=True, slots=True)
class RequestRules:
    """These rules say what one model accepts in a request. They are learned from its refusals, each paid for once.

    Each field changes at most once, or only falls, so the learning ends.
    """

    takes_temperature: bool = True
    takes_system: bool = True
    limit_renamed: bool = False
    longest_reply: int | None = None

    def after(self, refusal: str, max_tokens: int) -> "RequestRules":
        """Return these rules, plus what `refusal` teaches. The reply's limit is renamed or lowered, never dropped."""
        if "temperature" in refusal.lower() and not _OUT_OF_RANGE.search(refusal) and self.takes_temperature:
            return replace(self, takes_temperature=False)
        if re.search(r"max_(completion_)?tokens", refusal):
            if limit := _REPLY_LIMIT.search(refusal):
                return replace(self, longest_reply=int(limit[1])) if 0 < int(limit[1]) < max_tokens else self
            if _UNSUPPORTED.search(refusal):
                return replace(self, limit_renamed=True)
        if "system" in refusal.lower() and _UNSUPPORTED.search(refusal):
            return replace(self, takes_system=False)
        return self


def _cause(status: int, text: str, retry_after_s: float | None) -> Cause:
    # Some providers word a per-minute limit as a quota, but then say when to come back.
    over_quota = "exceeded your current quota" in text and retry_after_s is None and "retry" not in text.lower()
    if status == 402 or over_quota or _QUOTA.search(text):
        return Cause.QUOTA
    if status == 403 and "flagged" in text:
        return Cause.REFUSED  # Moderation objects to this prompt only.
    if status in (401, 403, 407) or _KEY.search(text):
        return Cause.KEY
    if status == 413 or _WINDOW.search(text):
        return Cause.WINDOW
    if status < 400 or status in (404, 405, 410, 501) or _MODEL.search(text):
        return Cause.NOT_FOUND
    return Cause.BUSY if status in (408, 409, 425, 429) or status >= 500 else Cause.REFUSED


def _message(text: str) -> str:
    """The message inside an error body, wherever this server puts it."""
    try:
        body: Any = json.loads(text)
    except (ValueError, RecursionError):
        return re.sub(r"<[^<>]*>", " ", text)
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return body if isinstance(body, str) else json.dumps(body)


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * seconds_per_unit):
                return max(seconds, 0.0)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(math.ceil(email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()), 0)
    return None
