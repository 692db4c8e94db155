"""Keep credentials out of a trace."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

HIDDEN = "[hidden]"

_VARIABLE_ENDINGS = ("_KEY", "_TOKEN", "_SECRET", "_PASSWORD")
_SHORTEST = 6
_CREDENTIAL_HEADER = re.compile(r"auth|key|token|secret|passw|cookie|session|signature|credential|jwt", re.IGNORECASE)
_IN_ERRORS = re.compile(
    r"""://[^/\s:@]*:([^/\s@]+)@ | \b(?:Bearer|Basic)\s+([\w.~+/=-]+) | \b((?:sk-|hf_|gsk_|AIza)[\w-]{8,})
    | (?:api[_-]?key|[?&]key|token|secret|password|[?&]sig(?:nature)?)["']?\s?[=:]\s?["']?([\w.~+/%-]+)""",
    re.IGNORECASE | re.VERBOSE,
)


class Credentials:
    """The secrets that a run knows of: its clients', the environment's, and any that an error gave away.

    One that could pass for a word, like the key `ollama`, is hidden in error texts only, so that data stays whole. So
    is each of `in_errors`, whatever it looks like.
    """

    def __init__(self, given: Iterable[str] = (), in_errors: Iterable[str] = ()) -> None:
        self._all = set(in_errors)
        self._distinctive: dict[str, bytes] = {}
        for secret in (*given, *(os.environ[name] for name in os.environ if name.endswith(_VARIABLE_ENDINGS))):
            self._add(secret.strip())

    def clean_error(self, text: str) -> str:
        """Hide every secret in an error. Those that it shows are remembered, since a cell may go on to print them."""
        for match in _IN_ERRORS.finditer(text):
            if _is_distinctive(secret := match[match.lastindex or 0].rstrip(".")):
                self._add(secret)
        return hide(text, self._all)

    def appear_in(self, line: bytes) -> bool:
        """Say whether a line of JSON holds a secret, and so needs `clean`."""
        return any(secret in line for secret in self._distinctive.values())

    def clean_text(self, text: str) -> str:
        """Hide the secrets in `text` that cannot be mistaken for data."""
        return hide(text, self._distinctive)

    def clean(self, value: Any) -> Any:
        """Apply `clean_text` to every text in JSON data."""
        if isinstance(value, str):
            return self.clean_text(value)
        if isinstance(value, dict):
            return {self.clean(key): self.clean(item) for key, item in value.items()}
        return [self.clean(item) for item in value] if isinstance(value, list) else value

    def _add(self, secret: str) -> None:
        if len(secret) >= _SHORTEST:
            # These are new collections, since another thread may be reading the old ones.
            self._all = self._all | {secret}
            if _is_distinctive(secret):
                self._distinctive = self._distinctive | {secret: json.dumps(secret)[1:-1].encode()}


def is_credential_header(name: str) -> bool:
    """Say whether a header's name marks its value as a key. Any other, such as a team's name, may be data too."""
    return _CREDENTIAL_HEADER.search(name) is not None


def same_but_for_secrets(recorded: str, text: str) -> bool:
    """Whether `text` is `recorded`, with anything at all wherever that has a secret hidden."""
    if HIDDEN not in recorded:
        return recorded == text
    first, *middle, last = recorded.split(HIDDEN)
    position = len(first)
    for part in middle:
        if (position := text.find(part, position)) < 0:
            return False
        position += len(part)
    return text.startswith(first) and text[position:].endswith(last)


def _is_distinctive(secret: str) -> bool:
    if not secret.isascii() or re.fullmatch(r"[\d.:-]*|\d{4}-\d\d-\d\d-\w+", secret):  # A count, a date or a version.
        return False
    return len(secret) >= 16 or (len(secret) >= 8 and not secret.replace("_", "").isalpha())


def hide(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret in `text`, the longest first. One too short to be a key would match ordinary words."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST:
            text = text.replace(secret, HIDDEN)
    return text
