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
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

from rlmenv.errors import (
    AccountLimitError,
    ContextWindowError,
    FailureKind,
    ModelAccessError,
    ModelError,
    ModelTimeoutError,
    ModelUnavailableError,
)
from rlmenv.failures import kind_of, set_diagnosis
from rlmenv.llm.base import Reply, set_billed
from rlmenv.llm.error_bodies import ErrorBody, ServerText, phrases
from rlmenv.trace.credentials import hide

LONGEST_WAIT_S = 120.0
"""A server that asks for a longer wait than this has no limit by the minute, so the call fails at once."""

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
    "provided model identifier is invalid",  # Bedrock
    r"(invalid|unknown) model|not a valid model|model [`'\"]?[\w/:@-]+(\.[\w/:@-]+)*[`'\"]? (not found|does not exist)",
)
_OUTPUT_CODES = phrases("tool_use_failed|output_parse_failed")  # Groq, as a 400
_OUTPUT_OPENING = phrases("error parsing tool call")  # Ollama, as a 500 that quotes the model's output
_ACCOUNT_LIMIT = phrases(r"request too large for (model )?\S+ (in|on)")  # OpenAI's 429, and Groq's 413
_OVER_ACCOUNT = re.compile(r"Limit (\d{1,12}), Requested (\d{1,12})")
_INPUT_PER_MINUTE = phrases(r"of (\d[\d,]{0,15}) input tokens per minute")  # Anthropic's 429, whatever the call's size
_DAILY = phrases("(tokens|requests) per day")  # OpenAI, Groq and Bedrock
_DAILY_CODE = re.compile("PerDay")  # Google's quotaId
_FILTER = phrases(
    "invalid_prompt|(bio|cyber)_policy|content_policy_violation",  # The OpenAI SDK's error types
    r"content_filter\b",  # Azure
    "flagged_input",  # OpenRouter
)
_FLAGGED = phrases("((input|prompt) was )?flagged")
_WINDOW = phrases(
    "(maximum |available )?context[_ ](length|size|window|limit)",  # With OpenAI's and llama.cpp's codes
    "prompt is too long|input is too long|maximum model length|input token count|`inputs` tokens|too many input tokens",
    "request[_ ]too[_ ]large",  # Anthropic's 413
)
_WINDOW_OPENING = phrases(
    r"this (model|endpoint)'s maximum context length is \d+",  # OpenAI, vLLM and OpenRouter
    r"prompt is too long: \d+",  # Anthropic
    r"the (decoder )?prompt \(length \d+\) is longer than",  # vLLM's engine
    r"the input \(\d+ tokens\) is longer than",  # SGLang
    r"(the )?request (\(\d+ tokens\) )?exceeds the available context size",  # llama.cpp
    "the input length exceeds the context length",  # Ollama
    r"requested tokens \(\d+\) exceed context window",  # llama-cpp-python
    r"input length of \w+ is \d+, but `max_length`",  # transformers
)

# Honest prompts often have words such as "temperature", so the providers' whole phrases are known as well.
_UNSUPPORTED = phrases("(un)?support|unknown|unrecognized|unexpected|not permitted|not allowed|deprecated|extra")
_OPTION_REFUSED = (
    r"(unsupported (parameter|value)|does not support):? [`'\"]?{0}"
    r"|{0}[`'\"]?(: extra inputs| (role )?(is |are )?(not supported|deprecated))"
)
_TEMPERATURE, _SYSTEM, _LIMIT = "temperature", "system", "max_(completion_|output_)?tokens"
_OUT_OF_RANGE = re.compile(r"between|range|maximum|less than", re.I)
_REPLY_LIMIT = phrases(
    r"(?:at most |less than or equal to |maximum value (?:for \W?\w+\W? )?is |tokens: \d+ > "
    r"|cannot be greater than (?:max_model_len=|max_total_tokens=)+)`?(\d+)"  # The last is vLLM's.
)
_ONLY_RESPONSES = phrases(
    "only supported in v1/responses|not supported in the v1/chat/completions",  # OpenAI
    "chatCompletion operation does not work",  # Azure
)
# These come under any status: 404 from OpenRouter, 500 from llama.cpp and Ollama, and 400 from the rest.
_ABOUT_IMAGES = re.compile(r"(?<![a-z-])(images?|vision|multi-?modal)(?![a-z-])", re.IGNORECASE)
_BASE64 = re.compile(r"[A-Za-z0-9+/]{64,}=*")


class Cause(Enum):
    """A cause says why one attempt failed."""

    UNREACHABLE = auto()
    GARBLED = auto()
    OVERSIZED = auto()
    BUSY = auto()
    RATE_LIMIT = auto()
    TIMEOUT = auto()
    KEY = auto()
    QUOTA = auto()
    NOT_FOUND = auto()
    WINDOW = auto()
    ACCOUNT_LIMIT = auto()
    REFUSED = auto()
    SETUP = auto()
    BAD_OUTPUT = auto()
    WITHHELD = auto()
    IMAGE = auto()


# The error to raise, what happened, and the fix.
_ERRORS: dict[Cause, tuple[type[ModelError], str, str]] = {
    Cause.UNREACHABLE: (ModelUnavailableError, "cannot be reached", "Check the base URL and that the server is up."),
    Cause.GARBLED: (ModelUnavailableError, "did not send a chat reply", "Check that the base URL is a model API's."),
    Cause.BUSY: (ModelUnavailableError, "is busy or failing", "Try again later, or with fewer calls at once."),
    Cause.OVERSIZED: (ModelUnavailableError, "sent too large a reply", "Check that the base URL is a model API's."),
    Cause.RATE_LIMIT: (ModelUnavailableError, "keeps to its rate limit", "Try again later, or have the limit raised."),
    Cause.TIMEOUT: (ModelTimeoutError, "did not reply in time", "Try again, or raise timeout_s (--request-timeout)."),
    Cause.KEY: (ModelAccessError, "rejected the key", "{key_advice}"),
    Cause.QUOTA: (ModelAccessError, "says that the quota is spent", "Add credit, or use another key or model."),
    Cause.NOT_FOUND: (ModelAccessError, "does not offer {model}", "Check the model's name and the base URL."),
    Cause.WINDOW: (ContextWindowError, "says that the prompt is too long for {model}", "Send less text."),
    Cause.ACCOUNT_LIMIT: (
        AccountLimitError,
        "says that the account's tokens per minute for {model} do not allow one call of this size",
        "Have the account's limit raised, or set context_window (--context-window) below it.",
    ),
    Cause.SETUP: (ModelAccessError, "cannot call {model} as it is set up", ""),
    Cause.BAD_OUTPUT: (ModelError, "could not parse what {model} wrote", "Change the prompt, or use another model."),
    Cause.REFUSED: (ModelError, "refused a call to {model}", "Change the prompt or the client's options."),
    Cause.IMAGE: (ModelError, "did not take the images for {model}", "Check them, and that this model can see."),
    Cause.WITHHELD: (ModelError, "refused to give the reply of {model}", "Change the prompt, or use another model."),
}

# OpenAI's and Anthropic's errors keep to their codes, and the servers that copy those APIs mostly do.
_CODES = {
    Cause.QUOTA: _QUOTA,
    Cause.KEY: _KEY,
    Cause.NOT_FOUND: _MODEL,
    Cause.WINDOW: _WINDOW,
    Cause.WITHHELD: _FILTER,
    Cause.BAD_OUTPUT: _OUTPUT_CODES,
}


@dataclass(eq=False)
class AttemptError(Exception):
    """One attempt at a call failed. `detail` is the server's text, which may hold a key: only `to_error` shows it."""

    cause: Cause
    detail: str
    status: int | None = None
    retry_after_s: float | None = None
    should_retry: bool | None = None  # The server's own word, which both SDKs obey.
    codes: tuple[str, ...] = ()
    advice: str = ""  # The fix, where more is known of it than its cause says.
    withheld: Reply | None = None  # A reply that must not be used, and is billed all the same.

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
        words = ServerText(body.message, sent)
        cause = next(coded, None) or _cause(status, words, names_a_wait)
        is_soon = retry_after_s is not None and retry_after_s <= LONGEST_WAIT_S
        if (
            cause is Cause.RATE_LIMIT
            and not is_soon
            and (words.says(_DAILY) or any(map(_DAILY_CODE.search, body.codes)))
        ):
            cause = Cause.QUOTA
        return cls(cause, detail, status, retry_after_s, should_retry, body.codes)

    @property
    def diagnosis(self) -> FailureKind | None:
        """This is the failure's kind, or `None` if it may be the model's name that was rejected."""
        if self.cause in (Cause.NOT_FOUND, Cause.SETUP) or (self.cause is Cause.KEY and self.status == 403):
            return None
        return kind_of(_ERRORS[self.cause][0]())

    @property
    def is_transient(self) -> bool:
        """This is true if the same request may succeed later."""
        if self.should_retry is not None:
            return self.should_retry
        return self.cause in (Cause.BUSY, Cause.RATE_LIMIT, Cause.UNREACHABLE, Cause.GARBLED, Cause.BAD_OUTPUT)

    def with_images(self) -> "AttemptError":
        """Read this failure again for a request that had images. No echo of their bytes stays in it."""
        is_open = self.cause in (Cause.BUSY, Cause.NOT_FOUND, Cause.REFUSED)
        detail = _BASE64.sub("...", self.detail)
        return replace(
            self, detail=detail, cause=Cause.IMAGE if is_open and _ABOUT_IMAGES.search(detail) else self.cause
        )

    def shorter_limit(self, max_tokens: int) -> int:
        """Give a limit of the reply with which the call may fit after all, or 0. Some servers count it in full."""
        if self.cause is Cause.WINDOW and re.search(rf"\b{max_tokens}\b", self.detail):
            return max_tokens // 2
        if self.cause is Cause.ACCOUNT_LIMIT and (counts := _OVER_ACCOUNT.search(self.detail)):
            return max(0, min(max_tokens // 2, max_tokens - (int(counts[2]) - int(counts[1]))))
        return 0

    def has_limit_below(self, prompt_tokens: int) -> bool:
        """Say whether a rate limit names a number of tokens a minute that is less than this prompt alone."""
        limit = _INPUT_PER_MINUTE.search(self.detail) if self.cause is Cause.RATE_LIMIT else None
        return limit is not None and int(limit[1].replace(",", "")) < prompt_tokens

    def rejected_field(self, fields: Iterable[str], sent: Sequence[str]) -> str | None:
        """Give the first of a request's `fields` that the server names in its refusal."""
        text = ServerText(self.detail, sent)
        named = (name for name in fields if text.says(phrases(rf"{re.escape(name)}(?![a-z0-9])")))
        return next(named, None) if self.cause is Cause.REFUSED else None

    def to_error(self, *, endpoint: str, model: str, key_advice: str, secrets: list[str]) -> ModelError:
        """Make the one-line error that the caller sees, with `secrets` hidden."""
        error_type, event, fix = _ERRORS[self.cause]
        detail = hide(self.detail, secrets)
        detail = " ".join("".join(c if c.isprintable() else " " for c in detail).split())[:_LONGEST_DETAIL].rstrip(".")
        facts = [f"HTTP {self.status}" if self.status else "", detail]
        if self.retry_after_s:
            facts.append(f"it asks for a wait of {self.retry_after_s:g} s")
        names = {"model": repr(model), "key_advice": key_advice}
        what = f"{endpoint} {event.format(**names)} ({'; '.join(filter(None, facts))})"
        error = error_type(f"{what}. {self.advice or fix.format(**names)}")
        set_diagnosis(error, self.diagnosis)
        if self.withheld and self.withheld.input_tokens:
            set_billed(error, replace(self.withheld, text="", reasoning=""))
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
    needs_responses: bool = False

    def after(self, refusal: str, max_tokens: int, sent: Sequence[str] = ()) -> "RequestRules":
        """Return these rules, plus what `refusal` teaches. The reply's limit is renamed or lowered, never dropped.

        The rules outlast the episode, so a prompt in `sent` must not be able to write them.
        """
        text = ServerText(refusal, sent)
        if text.says(_ONLY_RESPONSES):
            return replace(self, needs_responses=True)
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
    if text.opens_with(_OUTPUT_OPENING):  # The rest is the model's own text.
        return Cause.BAD_OUTPUT
    if status in (413, 429) and (text.opens_with(_ACCOUNT_LIMIT) or text.says(_ACCOUNT_LIMIT)):
        return Cause.ACCOUNT_LIMIT
    if status >= 500 and status != 501:  # Some servers and gateways report a long prompt as their own failure.
        return Cause.WINDOW if says_too_long(text) else Cause.BUSY
    # Some providers word a per-minute limit as a quota, but then say when to come back.
    if status == 402 or text.says(_QUOTA) or (text.says(_OVER_QUOTA) and not names_a_wait):
        return Cause.QUOTA
    if status == 403 and text.says(_FLAGGED):
        return Cause.WITHHELD  # Moderation objects to this prompt only.
    if status in (401, 403, 407) or text.says(_KEY):
        return Cause.KEY
    if status == 429 and not text.opens_with(_WINDOW_OPENING):
        return Cause.RATE_LIMIT
    if status == 413 or says_too_long(text):
        return Cause.WINDOW
    if status < 400 or status in (404, 405, 410, 501) or text.says(_MODEL):
        return Cause.NOT_FOUND
    return Cause.BUSY if status in (408, 409, 425) else Cause.REFUSED


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, seconds_per_unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with contextlib.suppress(KeyError, ValueError):
            if math.isfinite(seconds := float(headers[name]) * seconds_per_unit):
                return max(seconds, 0.0)
    with contextlib.suppress(KeyError, ValueError, OverflowError):
        return max(math.ceil(email.utils.parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()), 0)
    return None
