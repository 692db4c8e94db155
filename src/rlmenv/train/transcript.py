"""A conversation as one sequence of token ids, in which only the model's own are to be learned."""

from collections.abc import Sequence
from itertools import takewhile

from rlmenv.llm.local_tokens import ChatEncoder
from rlmenv.llm.messages import alternate
from rlmenv.types import Message


class Transcript:
    """A reply keeps its ids: encoding its text again could give others, which the model never chose.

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
        """The ids that ask for the next reply. After the first turn, `messages` end with a reply and its feedback."""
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
        """The id with which the chat template ends a reply."""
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
