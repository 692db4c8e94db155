"""This module reads the body of a provider's error, and tells the provider's own words from an echo of the request.

A policy writes the prompts, and many servers quote a prompt in their error. So a phrase counts as the provider's only
if the request did not contain it. An echo may be cut, escaped or respaced, so the two are compared by their letters and
digits alone.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_LONGEST_MESSAGE = 4000
_NOT_LETTER_OR_DIGIT = bytes(byte for byte in range(128) if not chr(byte).isalnum())


def phrases(*patterns: str) -> re.Pattern[str]:
    """Compile phrases for `ServerText.says`. Each begins a word, and not in an escape such as the `\\t` of an echo."""
    return re.compile(rf"(?<![\\a-z0-9])(?:{'|'.join(patterns)})", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class ServerText:
    """The `text` of an error, and the texts that were `sent` in the request which caused it."""

    text: str
    sent: Sequence[str]

    def says(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        """Give the first match that cannot be an echo."""
        matches = pattern.finditer(self.text, 0, _LONGEST_MESSAGE)
        return next((match for match in matches if _letters(match[0]) not in self._sent_letters), None)

    def opens_with(self, pattern: re.Pattern[str]) -> bool:
        """Say whether the text opens with a match, and is not just the request sent back.

        Unlike `says`, this holds where the request had those words too, as a history has after an earlier error.
        """
        opening, longest = pattern.match(self.text), max(self.sent, key=len, default="").strip()
        return opening is not None and not (opening[0] in longest and self.text.startswith(longest))

    @cached_property
    def _sent_letters(self) -> bytes:
        return b" ".join(map(_letters, self.sent))


@dataclass(frozen=True)
class ErrorBody:
    """What a provider's error holds.

    Attributes:
        message: The text for people, which may quote the request.
        codes: The names for programs, which never do.
    """

    message: str
    codes: tuple[str, ...] = ()

    @classmethod
    def read(cls, text: str) -> "ErrorBody":
        """Read a body, wherever this server puts its message and its codes."""
        try:
            body: Any = json.loads(text)
        except (ValueError, RecursionError):
            return cls(text[:_LONGEST_MESSAGE])
        if isinstance(body, list) and len(body) == 1:  # Google's endpoints may wrap the error in a list.
            body = body[0]
        codes: list[object] = []
        upstream = ""
        while isinstance(body, dict):
            # OpenAI has `code` and `type`, Anthropic `type` and `details.error_code`, and Google `details[].reason`.
            # Google also names each limit that was reached, in `details[].violations[].quotaId`.
            codes += [body.get("code"), body.get("type")]
            for detail in _objects(body.get("details")):
                codes += [detail.get("error_code"), detail.get("reason")]
                codes += [violation.get("quotaId") for violation in _objects(detail.get("violations"))]
            # OpenRouter puts its moderation's findings, and the error of the provider behind it, in `metadata`.
            if isinstance(metadata := body.get("metadata"), dict):
                codes += ["flagged_input"] if "flagged_input" in metadata else []
                upstream = f" {metadata['raw']}" if metadata.get("raw") else ""
            if not (inner := body.get("error") or body.get("message") or body.get("detail")):
                break
            body = inner
        message = (body if isinstance(body, str) else json.dumps(body)) + upstream
        return cls(message[:_LONGEST_MESSAGE], tuple(code for code in codes if isinstance(code, str)))


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]


def _letters(text: str) -> bytes:
    return text.encode("ascii", "ignore").lower().translate(None, _NOT_LETTER_OR_DIGIT)
