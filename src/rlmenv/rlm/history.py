"""A run's messages: all of them for the record, and the part that the model still sees."""

import copy

from rlmenv.llm.base import Reply
from rlmenv.rlm.calls import ModelCall
from rlmenv.rlm.scope import Scope
from rlmenv.text import excerpt
from rlmenv.trace.events import Purpose
from rlmenv.types import Message

_TEMPLATE_TOKENS = 8  # What a chat template may add around a reply when it is sent back.


def assistant_message(text: str) -> Message:
    """Give a reply as it is sent back to the model. Some providers refuse an empty message."""
    return {"role": "assistant", "content": text if text.strip() else "(empty reply)"}


class History:
    """The messages of a conversation. Roles always alternate, and no message is empty.

    Attributes:
        transcript: Every message, whole.
        visible: The messages that the model is sent. The first `preamble_length` are never shortened.
        kept_messages: How many of those the model has seen as they are. They took `kept_tokens`.
    """

    def __init__(self) -> None:
        self.transcript: list[Message] = []
        self.visible: list[Message] = []
        self.preamble_length = 0
        self.kept_messages = 0
        self.kept_tokens = 0

    @property
    def has_reply(self) -> bool:
        """Whether the model has replied yet."""
        return len(self.transcript) > self.preamble_length + 1

    def branch(self) -> "History":
        """Give a copy that grows on its own from here."""
        branch = copy.copy(self)
        branch.transcript, branch.visible = list(self.transcript), list(self.visible)
        return branch

    def begin(self, preamble: list[Message]) -> None:
        """Start with the system prompt and any worked examples."""
        self.transcript, self.visible, self.preamble_length = list(preamble), list(preamble), len(preamble)

    def add_user(self, text: str) -> None:
        """Add a user message. It joins one that a failed or stopped turn left unanswered."""
        for messages in (self.transcript, self.visible):
            earlier = messages.pop()["content"] + "\n\n" if messages[-1]["role"] == "user" else ""
            messages.append({"role": "user", "content": earlier + text})

    def add_reply(self, reply: Reply) -> None:
        """Add the model's reply."""
        message = assistant_message(reply.text)
        self.transcript.append(message)
        self.visible.append(message)
        self.kept_messages = len(self.visible)
        self.kept_tokens = reply.input_tokens + reply.output_tokens + _TEMPLATE_TOKENS
        if not reply.input_tokens:  # No model has counted these messages.
            self.kept_messages = self.kept_tokens = 0

    def as_call(self, scope: Scope, id: str, purpose: Purpose) -> ModelCall:
        """Give the call that sends the visible messages to the run's model."""
        kept = self.kept_messages, self.kept_tokens
        return ModelCall(id, scope.id, purpose, scope.model, list(self.visible), *kept, for_root=scope.parent is None)

    def shorten_last(self, size: int) -> bool:
        """Show the model only `size` bytes of the last message. Returns whether it was any longer."""
        text = self.visible[-1]["content"]
        limit = size
        while len((shorter := excerpt(text, limit)).encode(errors="replace")) > size:
            limit = limit * 3 // 4
        self.visible[-1] = {"role": "user", "content": shorter}
        return shorter != text

    def replace_turns(self, messages: list[Message]) -> None:
        """Show the model `messages` in place of everything after the preamble."""
        self.visible = self.visible[: self.preamble_length] + messages
        self.kept_messages = self.kept_tokens = 0
