"""Shortening and defusing text from users and models, and writing counts and costs."""

import re
from collections.abc import Iterable
from decimal import Decimal

# C0 and C1 controls other than tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def excerpt(text: str, limit: int) -> str:
    """At most `limit` characters of `text`, from its head and tail, and the count of those left out."""
    if len(text) <= limit:
        return text
    tail = limit // 2
    return f"{text[: limit - tail]}\n[... {len(text) - limit:,} characters omitted ...]\n{text[len(text) - tail :]}"


def one_line(text: str, limit: int = 80) -> str:
    """The start of `text`, on one line."""
    line = " ".join(text[: limit * 4].split())
    return line if len(line) <= limit and len(text) <= limit * 4 else line[: limit - 3] + "..."


def dollars(amount: float | None) -> str:
    """An amount of money, with three significant digits if it is under a dollar, so that it never reads as 0."""
    if amount is None:
        return "unknown"
    if amount >= 1:
        return f"${amount:,.2f}"
    whole, _, decimals = f"{Decimal(f'{amount:.3g}'):f}".partition(".")
    return f"${whole}.{decimals:0<2}" if amount else "$0"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun, as in "1 task" or "2 tasks"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def encodable(text: str) -> str:
    """`text` with each lone surrogate, which UTF-8 cannot hold, spelt out as an escape."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """`text` with everything that a terminal would obey spelt out as an escape."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def problem_at(path: Iterable[object], message: str) -> str:
    """A validator's message on one short line, after the keys and indexes that lead to the value at fault."""
    place = one_line(".".join(map(str, path)), 300)
    return (f"at {place}, " if place else "") + one_line(message, 300)
