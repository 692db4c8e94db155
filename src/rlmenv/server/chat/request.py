"""This module reads a chat request, and turns its conversation into a context and a task."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from rlmenv.episode.answer_types import AnswerType
from rlmenv.episode.episode import Task
from rlmenv.errors import InputError
from rlmenv.inputs import Inputs
from rlmenv.text import excerpt, one_line

_SHOWN_WHOLE = 4000  # The task quotes only the two ends of a longer message.
_ONLY_A_QUESTION = 500  # A longer message may hold data, which code must be able to reach.
_RECENT_MESSAGES = 4
_SHOWN_OF_RECENT = 600
_SHOWN_LINES = 8
_GAP = "[... This message is too long to show. All of it is {}, whose two ends are these. ...]"


class _Part(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None

    @property
    def is_text(self) -> bool:
        return self.type in ("text", "refusal")

    def as_text(self) -> str:
        return (self.text or self.refusal or "") if self.is_text else f"[{one_line(self.type)} left out]"


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Part] | None = None

    @property
    def parts(self) -> list[_Part]:
        return self.content if isinstance(self.content, list) else [_Part(type="text", text=self.content)]

    def text(self) -> str:
        return "\n\n".join(part.as_text() for part in self.parts).replace("\r\n", "\n")


class _NamedSchema(BaseModel):
    definition: dict[str, Any] = Field(default={}, alias="schema")


class _ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def answer_type(self) -> AnswerType | None:
        if self.type != "json_schema":
            return AnswerType({"type": "object"}) if self.type == "json_object" else None
        if self.json_schema is None:
            raise InputError('A response_format of type json_schema needs "json_schema": {"schema": ...}.')
        return AnswerType.of_response_format(self.json_schema.definition)


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The fields of a request that matter here. Others, such as `temperature`, are the operator's to set."""

    model: str | None = None
    messages: list[_Message]
    response_format: _ResponseFormat | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    seed: int | None = None
    n: int | None = None
    tool_choice: Any = None

    def as_task(self, files: Inputs) -> tuple[Task, Inputs]:
        """Give the task, and the operator's `files` with the messages added. This blocks on a long conversation."""
        if self.n not in (None, 1):
            raise InputError("This server gives one answer to a request. Leave out n, and send several requests.")
        if self.tool_choice not in (None, "none", "auto"):
            raise InputError("This server never calls a client's tools. Leave out tool_choice, or use response_format.")
        answer_type = self.response_format.answer_type() if self.response_format else None
        self._require_question()
        width = len(str(len(self.messages)))
        messages = [
            _KeyedMessage(f"messages/{number:0{width}}-{message.role}", message.role, text)
            for number, message in enumerate(self.messages, 1)
            if (text := message.text()).strip()
        ]
        last = next(message for message in reversed(messages) if message.role == "user")
        texts = {message.key: message.text for message in messages if _is_data(message, last)}
        inputs = _with_messages(files, texts if texts or files.files else {last.key: last.text})
        prompt = _prompt(messages, last, is_keyed=isinstance(inputs.context, dict))
        if answer_type and (fields := answer_type.json_schema.get("properties")):
            # Given the schema alone, a small model goes on submitting the bare value.
            prompt += f"\nSubmit a dict, as in FINAL({{{', '.join(f'{name!r}: ...' for name in fields)}}})."
        return Task(inputs.context, prompt, answer_type=answer_type, context_name=inputs.name), inputs

    def _require_question(self) -> None:
        """Only the last user message must be all text. Apps send the earlier ones again, whatever they hold."""
        last = next((message for message in reversed(self.messages) if message.role == "user"), _Message(role="user"))
        if other := next((part.type for part in last.parts if not part.is_text), None):
            raise InputError(
                f"This server reads only text, and the message has a part of type {one_line(other)!r}. "
                "Paste the text, or ask the operator to add the file with --files."
            )
        if not last.text().strip():
            raise InputError("There is no question. End with a message that has the role 'user' and some text.")


class _KeyedMessage(NamedTuple):
    """A message that has text, with its key in the context."""

    key: str
    role: str
    text: str

    @property
    def is_instruction(self) -> bool:
        return self.role in ("system", "developer")


def _is_data(message: _KeyedMessage, last: _KeyedMessage) -> bool:
    """Say whether a message belongs in the context. A bare question or instruction would be counted with the data."""
    if message is last:
        return len(message.text) > _ONLY_A_QUESTION
    return len(message.text) > _SHOWN_WHOLE or not message.is_instruction


def _with_messages(files: Inputs, texts: dict[str, str]) -> Inputs:
    """As with files, one text is a string and several are a dict."""
    if not texts:
        return files
    loaded = files.context if isinstance(files.context, dict) else {files.key: files.context} if files.context else {}
    if taken := [key for key in texts if key in loaded]:
        raise InputError(f"One of the server's files has the name of a message, {taken[0]!r}. It must be renamed.")
    both = loaded | texts
    return replace(files, context=both if len(both) > 1 else next(iter(both.values())), name=None, key=None)


def _prompt(messages: Sequence[_KeyedMessage], last: _KeyedMessage, *, is_keyed: bool) -> str:
    """Write the task. The last user message ends it, since a small model answers whichever question it read last."""

    def quoted(message: _KeyedMessage) -> str:
        if len(text := message.text.strip()) <= _SHOWN_WHOLE:
            return text
        head, tail = text[: _SHOWN_WHOLE // 2], text[-_SHOWN_WHOLE // 2 :]
        if message is last:
            head, tail = _before_the_paste(head), _before_the_paste(tail[::-1])[::-1]
        return "\n".join([head, _GAP.format(f"context[{message.key!r}]" if is_keyed else "`context`"), tail])

    parts = []
    if others := [message for message in messages if message is not last and not message.is_instruction]:
        recent = (f"{each.role}: {excerpt(each.text, _SHOWN_OF_RECENT)}" for each in others[-_RECENT_MESSAGES:])
        parts.append("\n".join(["Go on with a chat, which is in `context`. These were its latest messages:", *recent]))
    if instructions := [quoted(message) for message in messages if message.is_instruction]:
        parts.append("Follow these instructions:\n" + excerpt("\n".join(instructions), 2 * _SHOWN_WHOLE))
    return "\n\n".join([*parts, "Now answer this message:\n" * bool(parts) + quoted(last)])


def _before_the_paste(end: str) -> str:
    """Keep where a question can be in one end of a message: its whole paragraphs, and a few lines of the next.

    A small model that is shown more of a log answers from those lines alone.
    """
    paragraphs, gap, rest = end.rpartition("\n\n")
    return paragraphs + gap + "\n".join(rest.split("\n")[:_SHOWN_LINES])
