"""The evidence that a run has cited. The host checks each quotation, since a cell could forge a check of its own."""

import asyncio
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.context.quotations import locate
from rlmenv.episode.tools import raise_in_cell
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


class CellCitations:
    """The receiver of one cell's `cite` requests. Searching is the host's work, so `limit_s` bounds all of it."""

    def __init__(self, citations: Citations, limit_s: float) -> None:
        self._citations = citations
        self._left_s = limit_s
        self._lock = asyncio.Lock()

    async def __call__(self, request: dict[str, Any]) -> dict[str, Any]:
        quote, source = request.get("quote"), request.get("source")
        if not isinstance(quote, str) or not isinstance(source, str | None):
            return raise_in_cell(TypeError("cite takes the quotation as a str, and perhaps its source's key as a str."))
        async with self._lock:
            if self._left_s <= 0:
                return raise_in_cell(TimeoutError("This cell's citations have used up its time. Cite fewer passages."))
            started = time.monotonic()
            try:
                evidence = await in_thread(self._citations.check, quote, source)
            except ValueError as error:
                return raise_in_cell(error)
            finally:
                self._left_s -= time.monotonic() - started
        self._citations.add([evidence])
        return {"value": evidence.place}
