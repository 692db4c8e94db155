"""This module keeps a conversation as one sequence of token ids, of which only the model's own are learned."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from rlmenv.llm.messages import ChatEncoder, alternate
from rlmenv.types import Message

_IGNORED = -100  # The label that transformers leaves out of the loss.


class Transcript:
    """A transcript records an episode's token ids, turn by turn.

    A reply keeps its ids, because encoding its text again could give others, which the model never chose.

    Attributes:
        prompt_ids: The prompt of the first turn.
        completion_ids: Every reply, and whatever came between two of them.
        mask: For each completion id, 1 if the model wrote it and 0 if the environment or the template did.
        logprobs: For each completion id, its log-probability when it was sampled, or 0.0.
    """

    def __init__(self, encoder: ChatEncoder, end_tokens: Sequence[int]) -> None:
        self._encoder = encoder
        self._end_tokens = end_tokens
        self.prompt_ids: list[int] = []
        self.completion_ids: list[int] = []
        self.mask: list[int] = []
        self.logprobs: list[float] = []

    def prompt_for(self, messages: Sequence[Message]) -> list[int]:
        """Return the ids that ask for the next reply. After the first turn, `messages` end with a reply's feedback."""
        if not self.prompt_ids:
            return self._encoder.encode(alternate(messages))
        between = self._after_reply(messages[-1])
        is_closed = self.completion_ids[-1:] == between[:1] and between[0] in self._end_tokens
        return self.prompt_ids + self.completion_ids + between[is_closed:]

    def add(self, prompt: list[int], reply: list[int], logprobs: Sequence[float] | None = None) -> None:
        """Record the reply to what `prompt_for` gave."""
        self.prompt_ids = self.prompt_ids or prompt
        between = prompt[len(self.prompt_ids) + len(self.completion_ids) :]
        self.completion_ids += between + reply
        self.mask += [0] * len(between) + [1] * len(reply)
        self.logprobs += [0.0] * len(between) + list(logprobs or [0.0] * len(reply))

    def closing_token(self) -> int:
        """Return the id with which the chat template ends a reply."""
        first = self._after_reply({"role": "user", "content": "Go on."})[0]
        return first if first in self._end_tokens else self._end_tokens[0]

    def _after_reply(self, feedback: Message) -> list[int]:
        """What the template puts between a reply and the next: the ending shared by two that differ in the reply."""
        opening = {"role": "user", "content": "Begin."}
        one, other = (
            self._encoder.encode(alternate([opening, {"role": "assistant", "content": reply}, feedback]))
            for reply in ("yes", "no")
        )
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(reversed(one), reversed(other), strict=False))
        return [token for token, _ in pairs][::-1]


def labelled_ids(chat: list[Message], transcript: Transcript, tokenizer: Any) -> dict[str, list[int]]:
    """Encode a conversation in the ids that a rollout would have, with labels on the assistant's turns alone."""
    chat = alternate(chat)
    for position, message in enumerate(chat):
        if message["role"] == "assistant":
            reply = tokenizer(message["content"], add_special_tokens=False, split_special_tokens=True).input_ids
            transcript.add(transcript.prompt_for(chat[:position]), [*reply, transcript.closing_token()])
    ids = transcript.prompt_ids + transcript.completion_ids
    mask = [0] * len(transcript.prompt_ids) + transcript.mask
    return {"input_ids": ids, "labels": [token if own else _IGNORED for token, own in zip(ids, mask, strict=True)]}
