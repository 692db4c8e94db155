"""What a chat template does around a reply. Templates state none of it, so it is read from small conversations."""

import json
from collections.abc import Container, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from cachetools import LRUCache

from rlmenv.errors import ConfigError
from rlmenv.llm.markup import THINKING_FORMS
from rlmenv.llm.messages import ChatEncoder, alternate
from rlmenv.llm.reasoning import open_thought
from rlmenv.types import Message

_OPENING: list[Message] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Begin."}]
_FEEDBACK: Message = {"role": "user", "content": "Go on."}

_made: LRUCache[tuple[int, str], "ChatFormat"] = LRUCache(4)


class ChatFormat(ChatEncoder):
    """An encoder that can also continue a sampled reply, and write a reply as the model should."""

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        super().__init__(tokenizer, variables)
        # A prompt is encoded for the window, for the budget and for the sampler, one right after another.
        self._encode_turns = lru_cache(8)(lambda turns: ChatEncoder.encode(self, list(map(dict, turns))))

    def encode(self, messages: Sequence[Message]) -> list[int]:
        return list(self._encode_turns(tuple(tuple(message.items()) for message in messages)))

    @classmethod
    def of(cls, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> "ChatFormat":
        """Give the format of a tokenizer. Making one copies the tokenizer, which takes longer than a short episode."""
        key = id(tokenizer), json.dumps([tokenizer.chat_template, variables or {}], default=repr)
        return _made.get(key) or _made.setdefault(key, cls(tokenizer, variables))

    def is_special(self, token: int) -> bool:
        """Say whether a token is one of the template's own, which no text shows."""
        return token in self._hidden

    def can_continue(self, reply: Sequence[int]) -> bool:
        """Say whether a later prompt would begin with the ids of this call, up to the end of its `reply`.

        It would not if the template drops a thought's opening, or ends earlier replies with another token.
        """
        return self._keeps_prompt and not (reply and self.is_special(reply[-1]) and not self._closed_by(reply))

    def after_reply(self, reply: Sequence[int], feedback: Message) -> list[int]:
        """Give the ids between a sampled reply and the next one, less the end tokens that the reply has already."""
        return self._between_replies(feedback)[self._closed_by(reply) :]

    def reply_ids(self, text: str, end_tokens: Sequence[int]) -> list[int]:
        """Give the ids with which the model would answer `text` after a prompt, with no thinking, and then stop."""
        before, after = self._around_reply
        header = before.rstrip(" ")  # A space belongs to the token of the word after it.
        body = self._plain(before[len(header) :] + text, add_special_tokens=False, verbose=False).input_ids
        ending = _up_to(self._markup(after), end_tokens) or _up_to(self._closing, end_tokens) or end_tokens[:1]
        return [*self._markup(header), *body, *ending]

    @cached_property
    def _keeps_prompt(self) -> bool:
        earlier = self.encode(_OPENING)
        return self._with_reply("yes", _FEEDBACK)[: len(earlier)] == earlier

    @cached_property
    def _closing(self) -> list[int]:
        """The special tokens that follow a reply in the history."""
        return list(takewhile(self.is_special, self._between_replies(_FEEDBACK)))

    def _closed_by(self, reply: Sequence[int]) -> int:
        """How many of those tokens a reply ends with."""
        sizes = range(1, len(self._closing) + 1)
        return max((size for size in sizes if list(reply[-size:]) == self._closing[:size]), default=0)

    def _between_replies(self, feedback: Message) -> list[int]:
        """The ending that two prompts share, if they differ only in the last reply."""
        one, other = (reversed(self._with_reply(text, feedback)) for text in ("yes", "no"))
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        return [token for token, _ in pairs][::-1]

    @cached_property
    def _around_reply(self) -> tuple[str, str]:
        """What the template writes between a prompt and a last reply, and after that reply."""
        if not self._tokenizer.chat_template:
            return "", ""
        prompt, chat = self._apply_template(_OPENING[1:]), [*_OPENING[1:], {"role": "assistant", "content": self._mark}]
        whole = self._tokenizer.apply_chat_template(chat, tokenize=False, **self._variables)
        head, is_shown, after = whole.partition(self._mark)
        if not is_shown:
            raise ConfigError("The model's chat template leaves out messages that are plain text. Train a text model.")
        before = head.removeprefix(prompt) if head.startswith(prompt) else ""
        if thought := open_thought(prompt + before):  # Some templates open a thought that only the model closes.
            before += next(form.marks[1] for form in THINKING_FORMS if form.header.match(thought)) + "\n\n"
        return before, after

    def _markup(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False).input_ids)

    def _with_reply(self, text: str, feedback: Message) -> list[int]:
        return self.encode(alternate([*_OPENING, {"role": "assistant", "content": text}, feedback]))


def _up_to(ids: list[int], ends: Container[int]) -> list[int]:
    """The ids up to the first of `ends`, or none if there is no such id."""
    return next((ids[: position + 1] for position, token in enumerate(ids) if token in ends), [])
