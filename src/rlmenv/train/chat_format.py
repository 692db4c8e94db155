"""What a chat template does around a reply. Templates state none of it, so it is read from small conversations."""

import json
from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from itertools import takewhile
from typing import Any

from cachetools import LRUCache

from rlmenv.llm.markup import THINKING_FORMS
from rlmenv.llm.messages import ChatEncoder, alternate
from rlmenv.llm.reasoning import open_thought
from rlmenv.types import Message

_OPENING: list[Message] = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Begin."}]
_FEEDBACK: Message = {"role": "user", "content": "Go on."}

_made: LRUCache[tuple[int, str], "ChatFormat"] = LRUCache(4)


class ChatFormat(ChatEncoder):
    """An encoder that can also continue a sampled reply, and write a reply as the model should."""

    @classmethod
    def of(cls, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> "ChatFormat":
        """Give the format of a tokenizer. Making one copies the tokenizer, which takes longer than a short episode."""
        key = id(tokenizer), json.dumps([tokenizer.chat_template, variables or {}], default=repr)
        return _made.get(key) or _made.setdefault(key, cls(tokenizer, variables))

    def is_special(self, token: int) -> bool:
        """Say whether a token is one of the template's own, which no text shows."""
        return token in self._hidden

    @cached_property
    def keeps_history(self) -> bool:
        """Whether a later prompt begins with the earlier one. It does not if a thought's opening is dropped."""
        earlier = self.encode(_OPENING)
        return self._with_reply("yes", _FEEDBACK)[: len(earlier)] == earlier

    def after_reply(self, reply: Sequence[int], feedback: Message) -> list[int]:
        """Give the ids between a sampled reply and the next one, less the end tokens that the reply has already."""
        one, other = (reversed(self._with_reply(text, feedback)) for text in ("yes", "no"))
        pairs = takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))
        between = [token for token, _ in pairs][::-1]
        ending = list(takewhile(self.is_special, between))
        written = max(size for size in range(len(ending) + 1) if not size or list(reply[-size:]) == ending[:size])
        return between[written:]

    def reply_ids(self, text: str, end_tokens: Sequence[int]) -> list[int]:
        """Give the ids with which the model would answer `text` after a prompt, with no thinking, and then stop."""
        before, after = self._around_reply
        body = self._plain(text, add_special_tokens=False, verbose=False).input_ids
        ending = _up_to(after, end_tokens) or _up_to(self.after_reply([], _FEEDBACK)[:1], end_tokens)
        return [*before, *body, *(ending or end_tokens[:1])]

    @cached_property
    def _around_reply(self) -> tuple[list[int], list[int]]:
        """The ids that the template writes between a prompt and a last reply, and after that reply."""
        if not self._tokenizer.chat_template:
            return [], []
        prompt, chat = self._apply_template(_OPENING[1:]), [*_OPENING[1:], {"role": "assistant", "content": self._mark}]
        whole = self._tokenizer.apply_chat_template(chat, tokenize=False, **self._variables)
        head, _, after = whole.partition(self._mark)
        before = head.removeprefix(prompt) if head.startswith(prompt) else ""
        if thought := open_thought(prompt + before):  # Some templates open a thought that only the model closes.
            before += next(form.marks[1] for form in THINKING_FORMS if form.header.match(thought)) + "\n\n"
        one, other = (self._tokenizer(text, add_special_tokens=False).input_ids for text in (before, after))
        return one, other

    def _with_reply(self, text: str, feedback: Message) -> list[int]:
        return self.encode(alternate([*_OPENING, {"role": "assistant", "content": text}, feedback]))


def _up_to(ids: list[int], ends: Container[int]) -> list[int]:
    """The ids up to the first of `ends`, or none if there is no such id."""
    return next((ids[: position + 1] for position, token in enumerate(ids) if token in ends), [])
