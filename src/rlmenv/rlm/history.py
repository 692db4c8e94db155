"""A run's messages: all of them for the record, and the part that the model still sees."""

from rlmenv.llm.base import Reply
from rlmenv.types import Message

_TEMPLATE_TOKENS = 8  # What a chat template may add around a reply when it is sent back.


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
        message = {"role": "assistant", "content": reply.text if reply.text.strip() else "(empty reply)"}
        self.transcript.append(message)
        self.visible.append(message)
        self.kept_messages = len(self.visible)
        self.kept_tokens = reply.input_tokens + reply.output_tokens + _TEMPLATE_TOKENS

    def replace_turns(self, messages: list[Message]) -> None:
        """Show the model `messages` in place of everything after the preamble."""
        self.visible = self.visible[: self.preamble_length] + messages
        self.kept_messages = self.kept_tokens = 0
