"""This module finds out whether the prompt caused an exception in a user's own function, client or backend.

It goes by the exception's type, and by the HTTP response that it carries, which is read as our own clients read one.
Types are known by name, since a user's SDK need not be installed here. An exception that shows nothing is an outage.
"""

import contextlib
import json
import re
import sys
import urllib.error
from collections.abc import AsyncIterator, Iterator, Sequence

from rlmenv.concurrency import in_thread
from rlmenv.errors import FailureKind, RLMEnvError
from rlmenv.failures import diagnosis_of, kind_of, set_diagnosis
from rlmenv.llm.base import estimate_tokens
from rlmenv.llm.error_bodies import ServerText, phrases
from rlmenv.llm.http_errors import AttemptError, says_too_long

LONG_PROMPT_TOKENS = 1024
"""A model that runs out of memory on fewer tokens than these is broken, whatever it was asked."""

# In turn: Python and requests, openai and anthropic, httpx (and so huggingface_hub), urllib, aiohttp.
_NO_CONNECTION = {
    *("ConnectionError", "TimeoutError", "Timeout"),
    "APIConnectionError",
    "TransportError",
    "URLError",
    "ClientConnectionError",
}
# The `parse` methods of openai raise these for a reply that was filtered, or cut off at the token limit.
_NO_WHOLE_REPLY = {"ContentFilterFinishReasonError", "LengthFinishReasonError"}
# OpenAI's codes for an option that the model does not take. That is the user's choice, and no prompt changes it.
_OPTION_CODES = {"unsupported_parameter", "unsupported_value", "unknown_parameter"}

_SPECIAL_TOKEN = re.compile("Encountered text corresponding to disallowed special token")  # tiktoken
_NO_MEMORY = phrases("CUDA out of memory", "MPS backend out of memory", "DefaultCPUAllocator")  # torch
_UNENCODABLE = re.compile("[\0\ud800-\udfff]")


@contextlib.asynccontextmanager
async def diagnosing(prompts: Sequence[str], model: str | None) -> AsyncIterator[None]:
    """Call `diagnose` on any exception from the block. The exception goes on as it is, for its owner to catch."""
    earlier = sys.exception()
    try:
        yield
    except Exception as error:
        await diagnose(error, prompts, model, earlier)
        raise


async def diagnose(
    error: Exception, prompts: Sequence[str], model: str | None, earlier: BaseException | None = None
) -> None:
    """Record on `error` what caused it, if that can be told, so that `kind_of` knows its owner.

    `earlier` is an exception that was being handled when the call began. Python chains it on, but it is no cause.
    """
    if not isinstance(error, RLMEnvError) and diagnosis_of(error) is None:
        set_diagnosis(error, await in_thread(_diagnosis, error, prompts, model, earlier))  # urllib reads its body late.


def is_out_of_memory(error: BaseException, prompts: Sequence[str] = ()) -> bool:
    """Say whether Python or torch found too little memory. On a CPU, torch raises a plain `RuntimeError`."""
    if _type_names(error) & {"MemoryError", "OutOfMemoryError"}:
        return True
    return isinstance(error, RuntimeError) and ServerText(str(error), prompts).says(_NO_MEMORY) is not None


def _diagnosis(
    error: BaseException, prompts: Sequence[str], model: str | None, earlier: BaseException | None
) -> FailureKind | None:
    """The outermost exception that shows anything decides, as it is the last thing that went wrong."""
    for link in _chain(error, earlier):
        if isinstance(link, BaseExceptionGroup):
            kinds = [_diagnosis(member, prompts, model, earlier) for member in link.exceptions]
            return next((kind for kind in kinds if kind is None or kind.is_outage), kinds[0])
        if isinstance(link, RLMEnvError):
            return diagnosis_of(link) if kind_of(link).is_permanent else kind_of(link)
        if response := _response_in(link):
            attempt = AttemptError.from_response(*response, {}, [*prompts, model or ""])
            return None if _OPTION_CODES.intersection(attempt.codes) else attempt.diagnosis
        if kind := _kind_by_type(link, prompts):
            return kind
    # No tokenizer or program takes these prompts, and each refuses them in its own way.
    is_unencodable = isinstance(error, ValueError | TypeError) and any(map(_UNENCODABLE.search, prompts))
    return FailureKind.REFUSED if is_unencodable or (prompts and not all(map(str.strip, prompts))) else None


def _kind_by_type(error: BaseException, prompts: Sequence[str]) -> FailureKind | None:
    if _type_names(error) & _NO_CONNECTION:
        return FailureKind.MODEL_UNAVAILABLE
    if _type_names(error) & _NO_WHOLE_REPLY:
        return FailureKind.REFUSED
    if isinstance(error, UnicodeEncodeError):  # It may as well be about a key or an address.
        text = error.object[error.start : error.end]
        return FailureKind.REFUSED if any(text in prompt for prompt in prompts) else None
    if isinstance(error, ValueError):  # Tokenizers and engines in the user's process have no type of their own.
        text_of_error = ServerText(str(error), prompts)
        if says_too_long(text_of_error):
            return FailureKind.CONTEXT_WINDOW
        return FailureKind.REFUSED if text_of_error.opens_with(_SPECIAL_TOKEN) else None
    if is_out_of_memory(error, prompts) and sum(map(estimate_tokens, prompts)) >= LONG_PROMPT_TOKENS:
        return FailureKind.CONTEXT_WINDOW
    return None


def _response_in(error: BaseException) -> tuple[int, str] | None:
    """The HTTP status and the body that an SDK's exception carries."""
    response = getattr(error, "response", None)
    # In turn: openai and anthropic, then httpx, requests and huggingface_hub, then urllib and aiohttp, then Google.
    statuses = [getattr(error, "status_code", None), getattr(response, "status_code", None)]
    statuses += [getattr(error, "status", None), getattr(error, "code", None) if response is not None else None]
    status = next((status for status in statuses if isinstance(status, int) and 400 <= status < 600), None)
    if isinstance(body := getattr(error, "body", None), dict):
        return status or 502, json.dumps(body, default=str)  # An error in the middle of a stream has no status.
    if status is None:
        return None
    with contextlib.suppress(Exception):  # The body may be unread, closed or missing, and each SDK raises its own type.
        if isinstance(error, urllib.error.HTTPError):
            return status, error.read().decode(errors="replace")
        if isinstance(text := getattr(response, "text", None), str) and text:
            return status, text
    return status, str(error)


def _chain(error: BaseException | None, earlier: BaseException | None) -> Iterator[BaseException]:
    seen = {id(earlier)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _type_names(error: BaseException) -> set[str]:
    return {cls.__name__ for cls in type(error).__mro__}
