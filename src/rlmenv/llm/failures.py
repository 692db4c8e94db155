"""Read a failed call: whether it will pass, how long to wait, and what to tell the user."""

import contextlib
import email.utils
import json
import math
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass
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


class Kind(Enum):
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
_ACCOUNTS: dict[Kind, tuple[type[ModelError], str, str]] = {
    Kind.UNREACHABLE: (ModelUnavailableError, "cannot be reached", "Check the base URL and that the server is up."),
    Kind.GARBLED: (ModelUnavailableError, "did not send a chat reply", "Check that the base URL is a model API's."),
    Kind.BUSY: (ModelUnavailableError, "is busy or failing", "Try again later, or with fewer calls at once."),
    Kind.TIMEOUT: (ModelTimeoutError, "did not reply in time", "Try again, or raise the client's `timeout_s`."),
    Kind.KEY: (ModelAccessError, "rejected the key", "{key_advice}"),
    Kind.QUOTA: (ModelAccessError, "says that the quota is spent", "Add credit, or use another key or model."),
    Kind.NOT_FOUND: (ModelAccessError, "does not offer {model}", "Check the model's name and the base URL."),
    Kind.WINDOW: (ContextWindowError, "says that the prompt is too long for {model}", "Send less text."),
    Kind.REFUSED: (ModelError, "refused a call to {model}", "Change the prompt or the client's options."),
    Kind.WITHHELD: (ModelError, "refused to give the reply of {model}", "Change the prompt, or use another model."),
}


@dataclass(eq=False)
class Failure(Exception):
    """One failed attempt. `detail` is the server's own text: it may hold a key, so only `to_error` shows it."""

    kind: Kind
    detail: str
    status: int | None = None
    retry_after_s: float | None = None
    should_retry: bool | None = None  # The server's own word, which both SDKs obey.

    @classmethod
    def from_response(cls, status: int, text: str, headers: Mapping[str, str]) -> "Failure":
        text = text[:_LONGEST_BODY_READ]
        retry_after_s = _retry_after(headers)
        detail = f"it redirects to {headers['location']}" if "location" in headers else _message(text)
        should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
        return cls(_kind(status, text, retry_after_s), detail, status, retry_after_s, should_retry)

    @property
    def may_pass(self) -> bool:
        if self.should_retry is not None:
            return self.should_retry
        return self.kind in (Kind.BUSY, Kind.UNREACHABLE, Kind.GARBLED)

    def to_error(self, *, endpoint: str, model: str, key_advice: str, secrets: list[str]) -> ModelError:
        error, event, fix = _ACCOUNTS[self.kind]
        detail = self.detail
        for secret in secrets:
            detail = detail.replace(secret, "[hidden]")
        detail = " ".join("".join(c if c.isprintable() else " " for c in detail).split())[:_LONGEST_DETAIL].rstrip(".")
        facts = [f"HTTP {self.status}" if self.status else "", detail]
        if self.retry_after_s:
            facts.append(f"it asks for a wait of {self.retry_after_s:g} s")
        names = {"model": repr(model), "key_advice": key_advice}
        return error(f"{endpoint} {event.format(**names)} ({'; '.join(filter(None, facts))}). {fix.format(**names)}")


def _kind(status: int, text: str, retry_after_s: float | None) -> Kind:
    # Some providers word a per-minute limit as a quota, but then say when to come back.
    over_quota = "exceeded your current quota" in text and retry_after_s is None and "retry" not in text.lower()
    if status == 402 or over_quota or _QUOTA.search(text):
        return Kind.QUOTA
    if status == 403 and "flagged" in text:
        return Kind.REFUSED  # Moderation objects to this prompt only.
    if status in (401, 403, 407) or _KEY.search(text):
        return Kind.KEY
    if status == 413 or _WINDOW.search(text):
        return Kind.WINDOW
    if status < 400 or status in (404, 405, 410, 501) or _MODEL.search(text):
        return Kind.NOT_FOUND
    return Kind.BUSY if status in (408, 409, 425, 429) or status >= 500 else Kind.REFUSED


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
