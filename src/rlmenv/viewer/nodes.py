"""One step of a run, as the page shows it."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlmenv.text import one_line
from rlmenv.types import Usage

Kind = Literal["run", "turn", "call", "cell", "tool", "subcall", "notice"]
Status = Literal["ok", "failed", "unfinished"]
Tone = Literal["plain", "answer", "error"]

_NO_USAGE = Usage()
_PREVIEW_LENGTH = 140


@dataclass(slots=True)
class Text:
    title: str
    text: str
    tone: Tone = "plain"
    folded: bool = False


@dataclass(slots=True, eq=False)
class Node:
    """`own_end` and `own_usage` are those of the step itself. `end` and `usage` take in its descendants."""

    id: str
    kind: Kind
    label: str
    start: float
    status: Status = "unfinished"
    preview: str = ""
    own_end: float = 0.0
    end: float = 0.0
    own_usage: Usage = _NO_USAGE
    usage: Usage = _NO_USAGE
    facts: dict[str, str] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)
    score: dict[str, Any] | None = None
    children: list["Node"] = field(default_factory=list)

    def add(self, title: str, text: str | None, tone: Tone = "plain", *, folded: bool = False) -> None:
        if text:
            self.texts.append(Text(title, text, tone, folded))

    def summarise(self, text: str | None) -> None:
        """Show the start of `text` beside the label, if there is any."""
        self.preview = one_line(text or "", _PREVIEW_LENGTH) or self.preview

    def finish(self, time: float, error: str | None = None) -> None:
        self.own_end, self.status = time, "ok"
        if error is not None:
            self.fail(error)

    def fail(self, error: str) -> None:
        self.status = "failed"
        self.summarise(error)
        if not any(text.tone == "error" and text.text in error for text in self.texts):
            self.texts.insert(0, Text("Error", error, "error"))
