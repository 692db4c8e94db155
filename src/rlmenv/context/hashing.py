"""This module hashes contexts and other values.

Traces, run folders and released clients store these hashes, so the bytes that go into each one may not change.
"""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from rlmenv.context.encoding import TRACE_JSON, text_pieces


class Fingerprint(NamedTuple):
    """A fingerprint is the SHA-256 of some bytes, in hexadecimal, and their number."""

    sha256: str
    size: int


def fingerprint(pieces: Iterable[bytes]) -> Fingerprint:
    """Hash the bytes that `pieces` make up, such as those of `text_pieces` or `value_pieces`."""
    hasher, size = hashlib.sha256(), 0
    for piece in pieces:
        hasher.update(piece)
        size += len(piece)
    return Fingerprint(hasher.hexdigest(), size)


def context_sha256(context: Any) -> str:
    """Return the hash by which a trace knows its context.

    It is the SHA-256 of a text's UTF-8, or of `json:` followed by the stored JSON of any other value.
    """
    if isinstance(context, str):
        return fingerprint(text_pieces(context)).sha256
    return fingerprint([b"json:", json.dumps(TRACE_JSON.tag(context), separators=(",", ":")).encode()]).sha256


def digest(value: Any) -> str:
    """Return a short name that is the same for equal text or JSON values, on every platform."""
    return digest_all([value])


def digest_all(values: Iterable[Any]) -> str:
    """Return one short name for a sequence of text or JSON values."""
    return fingerprint(_delimited(values)).sha256[:32]


def _delimited(values: Iterable[Any]) -> Iterator[bytes]:
    for value in values:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        yield f"{isinstance(value, str)}:{len(text)}:".encode()
        yield from text_pieces(text)
