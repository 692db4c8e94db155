"""This module reads a hosted model's failed call: whether to retry it, how to reword it, and what to tell the user.

The SDKs' own retries are switched off, because they cannot tell a spent quota from a rate limit. Both arrive as status
429, and only the body shows that waiting will not help.

A failure is read by its codes, then by its status, and by its words only where those leave it open. Words that the
request itself contained decide nothing.
"""

import contextlib
import email.utils
import math
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from rlmenv.errors import (
    ContextWindowError,
    FailureKind,
    ModelAccessError,
    ModelError,
    ModelTimeoutError,
    ModelUnavailableError,
)
from rlmenv.failures import kind_of, set_diagnosis
from rlmenv.llm.error_bodies import ErrorBody, ServerText, phrases

_LONGEST_DETAIL = 300

# A phrase may hold no wildcard that could span the cut or an escape in an echo, or the echo would pass for new words.
_QUOTA = phrases(
    "insufficient[_ ](quota|credits|balance|funds)",  # OpenAI, and the servers that follow it
    "spend_limit_(reached|exceeded)|credit_balance_exhausted|billing_(error|not_active|hard_limit)",  # Both SDKs' types
    r"(your )?credit balance( is too low)?|reached your specified (\w+ ){0,3}usage limits",  # Anthropic, as a 400
    "included credits",  # Hugging Face
)
_OVER_QUOTA = phrases("exceeded your current quota")  # OpenAI and Google
_KEY = phrases(
    "(invalid|incorrect)[_ ]api[_ ]key( provided)?",  # OpenAI
    r"api key not valid(\. please pass)?|api_key_invalid",  # Google, as a 400
    "organization_on_hold",  # The Anthropic SDK's error types
)
_MODEL = phrases(
    "model_not_(found|supported)",  # OpenAI and Hugging Face
    "key_model_access_denied",  # LiteLLM
    r"(invalid|unknown) model|not a valid model|model [`'\"]?[\w/:@-]+(\.[\w/:@-]+)*[`'\"]? (not found|does not exist)",
)
_FILTER = phrases(
    "invalid_prompt|(bio|cyber)_policy|content_policy_violation",  # The OpenAI SDK's error types
    r"content_filter\b",  # Azure
    "flagged_input",  # OpenRouter
)
_FLAGGED = phrases("((input|prompt) was )?flagged")
_WINDOW = phrases(
    "(maximum |available )?context[_ ](length|size|window|limit)",  # With OpenAI's and llama.cpp's codes
    "prompt is too long|input is too long|maximum model length|input token count|`inputs` tokens|too many input tokens",
    "request[_ ]too[_ ]large",  # Anthropic's 413, and OpenAI's 429 for a prompt above a whole minute's tokens
)
_WINDOW_OPENING = phrases(
    r"this (model|endpoint)'s maximum context length is \d+",  # OpenAI, vLLM and OpenRouter
    r"request too large for \S+ (in|on)",  # OpenAI
    r"prompt is too long: \d+",  # Anthropic
    r"the (decoder )?prompt \(length \d+\) is longer than",  # vLLM's engine
    r"the input \(\d+ tokens\) is longer than",  # SGLang
    r"(the )?request (\(\d+ tokens\) )?exceeds the available context size",  # llama.cpp
    r"requested tokens \(\d+\) exceed context window",  # llama-cpp-python
    r"input length of \w+ is \d+, but `max_length`",  # transformers
)

# Honest prompts often have words such as "temperature", so the providers' whole phrases are known as well.
_UNSUPPORTED = phrases("(un)?support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated|extra")
_OPTION_REFUSED = (
    r"(unsupported (parameter|value)|does not support):? [`'\"]?{0}"
    r"|{0}[`'\"]?(: extra inputs| (role )?(is |are )?(not supported|deprecated))"
)
_TEMPERATURE, _SYSTEM, _LIMIT = "temperature", "system", "max_(completion_)?tokens"
_OUT_OF_RANGE = re.compile(r"between|range|maximum|less than", re.I)
_REPLY_LIMIT = phrases(r"(?:at most|less than or equal to|maximum value (?:for \W?\w+\W? )?is|tokens: \d+ >) `?(\d+)")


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

# OpenAI's and Anthropic's errors keep to their codes, and the servers that copy those APIs mostly do.
_CODES = {Cause.QUOTA: _QUOTA, Cause.KEY: _KEY, Cause.NOT_FOUND: _MODEL, Cause.WINDOW: _WINDOW, Cause.WITHHELD: _FILTER}


@dataclass(eq=False)
class AttemptError(Exception):
    """One attempt at a call failed. `detail` is the server's text, which may hold a key: only `to_error` shows it."""

    cause: Cause
    detail: str
    status: int | None = None
    retry_after_s: float | None = None
    should_retry: bool | None = None  # The server's own word, which both SDKs obey.
    codes: tuple[str, ...] = ()

    @classmethod
    def from_response(
        cls, status: int, text: str, headers: Mapping[str, str], sent: Sequence[str] = ()
    ) -> "AttemptError":
        """Read an HTTP error response. `sent` has the request's texts: its messages, and the model's name."""
        body, retry_after_s = ErrorBody.read(text), _retry_after(headers)
        detail = f"it redirects to {headers['location']}" if "location" in headers else body.message
        if text.lstrip().startswith("<"):
            detail = re.sub(r"<[^<>]*>", " ", detail)
        should_retry = {"true": True, "false": False}.get(headers.get("x-should-retry", ""))
        coded = (cause for cause, names in _CODES.items() if any(map(names.search, body.codes)))
        names_a_wait = retry_after_s is not None or "retry" in text.lower()
        cause = next(coded, None) or _cause(status, ServerText(body.message, sent), names_a_wait)
        return cls(cause, detail, status, retry_after_s, should_retry, body.codes)

    @property
    def diagnosis(self) -> FailureKind | None:
        """This is the failure's kind, or `None` if it may be the model's name that was rejected."""
        if self.cause is Cause.NOT_FOUND or (self.cause is Cause.KEY and self.status == 403):
            return None
        return kind_of(_ERRORS[self.cause][0]())

    @property
    def is_transient(self) -> bool:
        """This is true if the same request may succeed later."""
        if self.should_retry is not None:
            return self.should_retry
        return self.cause in (Cause.BUSY, Cause.UNREACHABLE, Cause.GARBLED)

    def to_error(self, *, endpoint: str, model: str, key_advice: str, secrets: list[str]) -> ModelError:
        """Make the one-line error that the caller sees, with `secrets` hidden."""
        error_type, event, fix = _ERRORS[self.cause]
        detail = self.detail
        for secret in secrets:
            detail = detail.replace(secret, "[hidden]")
        detail = " ".join("".join(c if c.isprintable() else " " for c in detail).split())[:_LONGEST_DETAIL].rstrip(".")
        facts = [f"HTTP {self.status}" if self.status else "", detail]
        if self.retry_after_s:
            facts.append(f"it asks for a wait of {self.retry_after_s:g} s")
        names = {"model": repr(model), "key_advice": key_advice}
        what = f"{endpoint} {event.format(**names)} ({'; '.join(filter(None, facts))})"
        error = error_type(f"{what}. {fix.format(**names)}")
        set_diagnosis(error, self.diagnosis)
        return error


@dataclass(frozen=True, slots=True)
class RequestRules:
    """These rules say what one model accepts in a request. They are learned from its refusals, each paid for once.

    Each field changes at most once, or only falls, so the learning ends.
    """

    takes_temperature: bool = True
    takes_system: bool = True
    limit_renamed: bool = False
    longest_reply: int | None = None

    def after(self, refusal: str, max_tokens: int, sent: Sequence[str] = ()) -> "RequestRules":
        """Return these rules, plus what `refusal` teaches. The reply's limit is renamed or lowered, never dropped.

        The rules outlast the episode, so a prompt in `sent` must not be able to write them.
        """
        text = ServerText(refusal, sent)
        names_temperature = text.says(phrases(_TEMPERATURE)) or _refuses(text, _TEMPERATURE)
        if names_temperature and not _OUT_OF_RANGE.search(refusal) and self.takes_temperature:
            return replace(self, takes_temperature=False)
        if re.search(_LIMIT, refusal) and (limit := text.says(_REPLY_LIMIT)):
            return replace(self, longest_reply=int(limit[1])) if 0 < int(limit[1]) < max_tokens else self
        if _refuses(text, _LIMIT):
            return replace(self, limit_renamed=True)
        return replace(self, takes_system=False) if _refuses(text, _SYSTEM) else self


def says_too_long(text: ServerText) -> bool:
    """Say whether a server or an engine reports, in its own words, a prompt that does not fit."""
    return text.opens_with(_WINDOW_OPENING) or text.says(_WINDOW) is not None


def _refuses(text: ServerText, option: str) -> bool:
    in_known_words = text.says(phrases(_OPTION_REFUSED.format(option)))
    return bool(in_known_words or (text.says(phrases(option)) and text.says(_UNSUPPORTED)))


def _cause(status: int, text: ServerText, names_a_wait: bool) -> Cause:
    """The cause of a failure whose codes do not give it."""
    if status >= 500 and status != 501:  # Some servers and gateways report a long prompt as their own failure.
        return Cause.WINDOW if says_too_long(text) else Cause.BUSY
    # Some providers word a per-minute limit as a quota, but then say when to come back.
    if status == 402 or text.says(_QUOTA) or (text.says(_OVER_QUOTA) and not names_a_wait):
        return Cause.QUOTA
    if status == 403 and text.says(_FLAGGED):
        return Cause.WITHHELD  # Moderation objects to this prompt only.
    if status in (401, 403, 407) or text.says(_KEY):
        return Cause.KEY
    if status == 413 or says_too_long(text):
        return Cause.WINDOW
    if status < 400 or status in (404, 405, 410, 501) or text.says(_MODEL):
        return Cause.NOT_FOUND
    return Cause.BUSY if status in (408, 409, 425, 429) else Cause.REFUSED


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * seconds_per_unit):
                return max(seconds, 0.0)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(math.ceil(email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()), 0)
    return None
