"""The calls that a cell makes to the host, and the results that need not be paid for again."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

from rlmenv.context import as_text
from rlmenv.episode.answer_types import AnswerType
from rlmenv.errors import InputError
from rlmenv.llm.images import Image

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Subcall:
    """One prompt from a cell.

    Attributes:
        id: Its place in the tree, under the cell `parent`.
        model: The model that the cell named, if it named one.
        recursive: Whether it asks for a child run, which gets `context` unless that is `None`.
        key: Its `content_key`, if a trace is to record that.
        images: The pictures that go with the prompt.
        is_usable: What says whether the helper that asked can use a reply. A cache keeps no other.
    """

    id: str
    parent: str
    prompt: str
    model: str | None = None
    recursive: bool = False
    context: Any = None
    answer_type: AnswerType | None = None
    key: str | None = None
    images: tuple[Image, ...] = ()
    is_usable: Callable[[str], bool] | None = field(default=None, compare=False)

    def as_plain_prompt(self, *, with_context: bool = True) -> str:
        """Give the whole request as one text, for a model that has no REPL."""
        parts = [self.prompt]
        if with_context and self.context is not None:
            try:
                parts.append(as_text(self.context))
            except RecursionError:
                raise InputError("The context is nested too deeply to put in a prompt. Flatten it.") from None
        if self.answer_type is not None:
            parts.append(f"{self.answer_type.instruction()} Reply with that JSON value alone.")
        return "\n\n".join(parts)

    def content_key(self) -> str:
        """Give the hash that is equal for equal requests."""
        images = [image.info.sha256 for image in self.images]
        if self.model is None and self.context is None and self.answer_type is None and not (self.recursive or images):
            return content_key(self.prompt)
        schema = self.answer_type and self.answer_type.json_schema
        return content_key(self.prompt, self.model, self.recursive, self.context, schema, *images)


@dataclass(frozen=True, slots=True)
class ToolCall:
    """One call of a user's tool from a cell."""

    id: str
    parent: str
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


class TruncatedReply(str):
    """A sub-call's reply that the token limit ended."""

    __slots__ = ()


class SubcallHandler(Protocol):
    """What answers sub-calls."""

    async def __call__(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        """Give one result for each call, in order: text, a typed JSON value, or a `SubcallError`."""


class PaidResults(Generic[T]):
    """Results that were paid for already, by the content of their requests.

    Each is handed out once, so that a cell which asks the same thing twice gets its two replies.
    """

    def __init__(self, results: Iterable[tuple[str, T]] = ()) -> None:
        self._queues: defaultdict[str, deque[T]] = defaultdict(deque)
        for key, result in results:
            self.add(key, result)

    def add(self, key: str, result: T) -> None:
        """Keep a result, after any others for the same request."""
        self._queues[key].append(result)

    def take(self, key: str) -> T:
        """Hand out the oldest result for a request that is `in` here."""
        result = self._queues[key].popleft()
        if not self._queues[key]:
            del self._queues[key]
        return result

    def __contains__(self, key: str) -> bool:
        return key in self._queues

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[tuple[str, T]]:
        return ((key, result) for key, queue in self._queues.items() for result in queue)


def content_key(text: str, *details: Any) -> str:
    """Hash a request. Traces store this value, so it must not change."""
    digest = hashlib.sha256(json.dumps(details).encode() if details else b"[]")
    digest.update(text.encode("utf-8", "surrogatepass"))
    return digest.hexdigest()[:32]
