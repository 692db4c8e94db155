"""A run's events as plain lines, for logs and pipes."""

import textwrap
from collections.abc import Callable

from rlmenv.text import excerpt, one_line, printable
from rlmenv.trace import events as ev

_SHOWN_CHARACTERS = 2000
_SHOWN_FAILURES = 3


class PlainLog:
    """An event sink that describes a run through `write`, one block of lines at a time."""

    def __init__(self, write: Callable[[str], object]) -> None:
        self._write = write
        self._subcalls: dict[str | None, int] = {}
        self._failures: dict[str | None, int] = {}

    def __call__(self, event: ev.Event) -> None:
        if (text := self._describe(event)) is not None:
            self._write(printable(f"[{event.id}] {text}") + "\n")

    def _describe(self, event: ev.Event) -> str | None:
        match event:
            case ev.RunStarted():
                size = f"{event.context_type} of {event.context_length:,} characters"
                return f"{event.model} on a {size}: {one_line(event.task_prompt, 120)}"
            case ev.CallFinished(purpose=ev.Purpose.TURN, error=None) if "```" not in event.text:
                return _block("reply", event.text)
            case ev.CellStarted():
                return _block("code", event.code)
            case ev.SubcallsRequested():
                self._subcalls[event.id] = self._subcalls.get(event.id, 0) + event.count
                return f"{event.count:,} sub-calls" if event.count > 1 else None
            case ev.SubcallFailed():
                self._failures[event.parent] = self._failures.get(event.parent, 0) + 1
                return event.error if self._failures[event.parent] <= _SHOWN_FAILURES else None
            case ev.CellFinished():
                self._failures.pop(event.id, None)
                calls = f", {count:,} sub-calls" if (count := self._subcalls.pop(event.id, 0)) else ""
                return _block(f"output ({event.duration_s:.2f} s{calls})", event.stdout + event.stderr)
            case ev.HistoryCompacted():
                return f"history compacted from {event.tokens_before:,} to {event.tokens_after:,} tokens"
            case ev.RunFinished(parent=str()):
                return f"child ended ({event.stop_reason}): {one_line(event.final_answer or event.error or '')}"
        return None


def _block(title: str, body: str) -> str:
    return f"{title}\n" + textwrap.indent(excerpt(body.rstrip(), _SHOWN_CHARACTERS) or "(nothing)", "    ")
