"""A run's messages: all of them for the record, and the part that the model still sees."""

from collections.abc import Iterable

from rlmenv.llm.base import Reply
from rlmenv.text import excerpt
from rlmenv.trace.events import CallFinished, CallStarted
from rlmenv.types import Message

_TEMPLATE_TOKENS = 8  # What a chat template may add around a reply when it is sent back.


def assistant_message(text: str) -> Message:
    """A reply as it is sent back. Some providers refuse an empty message."""
    return {"role": "assistant", "content": text if text.strip() else "(empty reply)"}


class History:
    """Roles always alternate, and no message is empty."""

    def __init__(self) -> None:
        self.transcript: list[Message] = []
        self.visible: list[Message] = []
        self.preamble_length = 0
        self.kept_messages = 0
        self.kept_tokens = 0

    def begin(self, preamble: list[Message]) -> None:
        self.transcript, self.visible, self.preamble_length = list(preamble), list(preamble), len(preamble)

    def say(self, text: str) -> None:
        """Add a user message. It joins one that a failed or stopped turn left unanswered."""
        for messages in (self.transcript, self.visible):
            earlier = messages.pop()["content"] + "\n\n" if messages[-1]["role"] == "user" else ""
            messages.append({"role": "user", "content": earlier + text})

    def hear(self, reply: Reply) -> None:
        message = assistant_message(reply.text)
        self.transcript.append(message)
        self.visible.append(message)
        self.kept_messages = len(self.visible)
        self.kept_tokens = reply.input_tokens + reply.output_tokens + _TEMPLATE_TOKENS

    def shorten_last(self, size: int) -> bool:
        """Show the model only `size` bytes of the last message. Returns whether it was any longer."""
        text = self.visible[-1]["content"]
        limit = size
        while len((shorter := excerpt(text, limit)).encode(errors="replace")) > size:
            limit = limit * 3 // 4
        self.visible[-1] = {"role": "user", "content": shorter}
        return shorter != text

    def restore(self, turns: Iterable[tuple[CallStarted, CallFinished | None]]) -> None:
        """Add recorded turns, as the model saw them."""
        for call, reply in turns:
            self.visible = self.visible[: call.kept_messages] + call.new_messages
            self.kept_messages, self.kept_tokens = 0, 0
            if not self.transcript:
                self.transcript, self.preamble_length = self.visible[:-1], len(self.visible) - 1
            elif self.transcript[-1].get("role") == "user":
                self.transcript.pop()
            self.transcript += self.visible[-1:]
            if reply is not None:
                self.hear(Reply(reply.text, reply.usage.input_tokens, reply.usage.output_tokens))

    def replace_turns(self, messages: list[Message]) -> None:
        """Show the model `messages` in place of everything after the preamble."""
        self.visible = self.visible[: self.preamble_length] + messages
        self.kept_messages = self.kept_tokens = 0
