"""The head and tail that a trace keeps of a text that a cell sent. In full, those would repeat the input many times."""

import re
from collections.abc import Iterable

from rlmenv.trace.credentials import HIDDEN
from rlmenv.trace.events import CallStarted, Event, Purpose, RunStarted

KEPT_AT_EACH_END = 1000

_GAP = re.compile(r"\n\[\.\.\. (\d[\d,]{0,19}) characters omitted(?:, \d+ hidden)? \.\.\.\]\n")


def shortened(text: str) -> str:
    """Give what a trace keeps of `text`, whose credentials are hidden already.

    The gap counts the credentials in the text, so the same text with one of them in the open has another excerpt.
    """
    if (omitted := len(text) - 2 * KEPT_AT_EACH_END) <= 0:
        return text
    hidden = f", {count} hidden" if (count := text.count(HIDDEN)) else ""
    return f"{text[:KEPT_AT_EACH_END]}\n[... {omitted:,} characters omitted{hidden} ...]\n{text[-KEPT_AT_EACH_END:]}"


def omitted_from(kept: str) -> int:
    """Count the characters that `shortened` left out of this text."""
    gap = _GAP.fullmatch(kept[KEPT_AT_EACH_END:-KEPT_AT_EACH_END])
    return int(gap[1].replace(",", "")) if gap else 0


def excerpts_in(events: Iterable[Event]) -> dict[str, str]:
    """Give each sub-call's prompt and each child's context that a trace has only in part, by its event's id."""
    kept = {}
    for event in events:
        match event:
            case CallStarted(purpose=Purpose.SUBCALL, new_messages=[{"content": str(text)}, *_]):
                kept[event.id] = text
            case RunStarted(context=str(text)):
                kept[event.id] = text
    return {id: text for id, text in kept.items() if omitted_from(text)}
