"""This module defines what a wire format is given and must do, and reads JSON whose fields cannot be relied on."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlmenv.llm.base import Reply
from rlmenv.llm.images import Image
from rlmenv.llm.request_options import RequestOptions
from rlmenv.types import Message


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A request holds one call before it is put into an API's format.

    Attributes:
        extra: Fields that go into the body as they are: the client's `extra_body`, and the call's own.
        schema: The JSON Schema that the reply should follow.
        images: The pictures that go with the first user message.
    """

    messages: list[Message]
    model: str
    max_tokens: int
    temperature: float | None
    options: RequestOptions
    extra: Mapping[str, Any] = field(default_factory=dict)
    schema: dict[str, Any] | None = None
    images: Sequence[Image] = ()

    def messages_with(self, fields: Callable[[Sequence[Image], str], dict[str, Any]]) -> list[dict[str, Any]]:
        """Give the messages. The one that has images gets the `fields` that an API makes of those and of its text."""
        turns: list[dict[str, Any]] = list(self.messages)
        if self.images:
            first = next(index for index, turn in enumerate(turns) if turn["role"] == "user")
            turns[first] = turns[first] | fields(self.images, turns[first]["content"])
        return turns

    @property
    def texts(self) -> list[str]:
        """These are the texts that a policy may have written, and that a server may echo in an error."""
        return [*(message["content"] for message in self.messages), *(i.base64 for i in self.images), self.model]

    @property
    def sampling(self) -> dict[str, float]:
        """These are the sampling options that are set, under the names that every API uses."""
        return given(temperature=self.temperature, top_p=self.options.top_p)


class Api(Protocol):
    """An API is one wire format."""

    def url(self, base_url: str) -> str:
        """Give the address to which a request is posted."""

    def write(self, request: ChatRequest) -> dict[str, Any]:
        """Give the request's body."""

    def read(self, body: dict[str, Any], request: ChatRequest) -> Reply:
        """Give the reply as it was sent, with 0 for a missing count. Raise `AttemptError` if there is none."""


def given(**fields: Any) -> dict[str, Any]:
    """Give the fields that have a value. Strict servers refuse a null or an empty object that they do not know."""
    return {name: value for name, value in fields.items() if value is not None and value != {}}


def merged(body: Mapping[str, Any], extra: Mapping[str, Any]) -> dict[str, Any]:
    """Give `body` with `extra` laid over it. An object in both keeps the fields of both."""
    both = (name for name in extra if isinstance(body.get(name), dict) and isinstance(extra[name], dict))
    return {**body, **extra, **{name: merged(body[name], extra[name]) for name in both}}


def with_tool_calls(text: str, calls: object) -> str:
    """Write a reply's tool calls into its text. No tool was offered, but the run must see that code was meant."""
    markup = [_as_markup(as_object(call.get("function"))) for call in as_objects(calls)]
    return "\n".join(filter(None, [text, *markup]))


def _as_markup(function: dict[str, Any]) -> str:
    return f"<tool_call>{json.dumps({name: function.get(name) for name in ('name', 'arguments')})}</tool_call>"


# Every server has its own fields, and any may be missing or of another type. These readers accept all of that.


def as_object(value: object) -> dict[str, Any]:
    """Return `value` if it is a JSON object, else an empty one."""
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    """Return the JSON objects in `value`, if it is a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def as_text(content: object, key: str = "text") -> str:
    """Return content that came as a string, as a list of parts with their text under `key`, or as null."""
    if isinstance(content, str):
        return content
    return "".join(part[key] for part in as_objects(content) if isinstance(part.get(key), str))


def as_count(value: object) -> int:
    """Return `value` if it is a whole number above zero, else 0."""
    return value if isinstance(value, int) and not isinstance(value, bool) and value > 0 else 0


def as_amount(value: Any) -> float | None:
    """Return `value` as a finite number of at least zero, if it is one or spells one."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) and number >= 0 else None
