"""Turn a conversation into a local model's tokens, keeping what the messages say as plain text."""

import copy
import re
import secrets
from collections.abc import Sequence
from typing import Any

from rlmenv.llm.base import flatten
from rlmenv.llm.messages import fold_system
from rlmenv.types import Message


class ChatEncoder:
    """Applies the chat template. Text such as `<|im_end|>` inside a message cannot end it or open another."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        specials = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._specials = sorted({*specials, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, self._specials)) or "(?!)")
        self._mark = secrets.token_hex(16)
        # Its own copy: the option is a switch on the tokenizer, and several threads encode at once.
        self._plain = _splitting_special_tokens(tokenizer)
        self._takes_system = self._template_takes_system()

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """The prompt for `messages`, whose roles already alternate."""
        masked = [{**message, "content": self._special.sub(self._mask, message["content"])} for message in messages]
        tokens: list[int] = []
        for position, piece in enumerate(self._render(masked).split(self._mark)):
            if position % 2:
                tokens += self._plain(self._specials[int(piece)], add_special_tokens=False, verbose=False).input_ids
            elif piece:
                needs_start = position == 0 and not self._tokenizer.chat_template
                tokens += self._tokenizer(piece, add_special_tokens=needs_start, verbose=False).input_ids
        return tokens

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _mask(self, special: re.Match[str]) -> str:
        return f"{self._mark}{self._specials.index(special[0])}{self._mark}"

    def _render(self, messages: list[Message]) -> str:
        if not self._tokenizer.chat_template:
            return flatten(messages)
        if not self._takes_system:
            messages = fold_system(messages)
        return self._apply_template(messages)

    def _apply_template(self, messages: list[Message]) -> str:
        return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))

    def _template_takes_system(self) -> bool:
        probe = [{"role": "system", "content": self._mark}, {"role": "user", "content": "Hello."}]
        try:
            return self._mark in self._apply_template(probe)
        except Exception:  # Templates refuse a role by raising whatever they like.
            return False


def _splitting_special_tokens(tokenizer: Any) -> Any:
    plain = copy.deepcopy(tokenizer)
    plain.split_special_tokens = True
    return plain
