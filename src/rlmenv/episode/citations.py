"""The evidence that a run has cited. The host checks each quotation, since a cell could forge a check of its own."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from rlmenv.context.quotations import locate
from rlmenv.types import Evidence

MAX_CITATIONS = 1000


@dataclass(frozen=True)
class Citations:
    """The passages that one run and its descendants have cited, in order and each once.

    `context` is always the root's, because a parent can write whatever it likes into a child's.
    """

    context: Any = field(repr=False)
    name: str | None = None
    parent: "Citations | None" = None
    found: list[Evidence] = field(default_factory=list)

    def check(self, quote: str, source: str | None) -> Evidence:
        """Find a quotation, or raise `ValueError`. This reads the whole context, so async code calls it on a thread."""
        if len(self.found) >= MAX_CITATIONS:
            raise ValueError(f"A run may cite {MAX_CITATIONS:,} passages, and this one has.")
        return locate(self.context, quote, source, self.name)

    def add(self, evidence: Iterable[Evidence]) -> None:
        """Record passages here and in every ancestor."""
        new = [each for each in dict.fromkeys(evidence) if each not in self.found]
        self.found.extend(new[: MAX_CITATIONS - len(self.found)])
        if self.parent is not None:
            self.parent.add(new)

    def child(self) -> "Citations":
        """Begin the citations of a child run."""
        return Citations(self.context, self.name, self)

    def branch(self) -> "Citations":
        """Give a copy that grows on its own from here."""
        return replace(self, found=list(self.found))
