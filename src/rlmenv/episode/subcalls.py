"""What an episode needs from whoever answers its sub-calls."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rlmenv.episode.context import as_text
from rlmenv.episode.schema import AnswerType


@dataclass(frozen=True, slots=True)
class Subcall:
    """One prompt from a cell. `recursive` asks for a child run, which gets `context` unless that is `None`."""

    id: str
    parent: str
    prompt: str
    model: str | None = None
    recursive: bool = False
    context: Any = None
    answer_type: AnswerType | None = None

    def as_plain_prompt(self, *, with_context: bool = True) -> str:
        """The whole request, for a model that has no REPL."""
        parts = [self.prompt]
        if with_context and self.context is not None:
            parts.append(as_text(self.context))
        if self.answer_type is not None:
            parts.append(f"{self.answer_type.instruction()} Reply with that JSON value alone.")
        return "\n\n".join(parts)


class CutReply(str):
    """A sub-call's reply that the token limit ended."""

    __slots__ = ()


class SubcallHandler(Protocol):
    async def __call__(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        """One result for each call, in order: text, a typed JSON value, or a `SubcallError`."""
