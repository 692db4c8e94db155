"""This module puts a conversation into the form that a model accepts: alternating turns, or a local model's tokens."""

import copy
import functools
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.llm.base import flatten
from rlmenv.llm.markup import markup_tokens
from rlmenv.types import Message

ROLES = ("system", "user", "assistant")
EMPTY_MESSAGE = "(empty)"
OPENING_MESSAGE = "Begin."
CLOSING_MESSAGE = "Continue."


def alternate(messages: Sequence[Message], default_system: str | None = None) -> list[Message]:
    """Rewrite a conversation into the one shape that every chat template and API accepts.

    That is at most one system message, then non-empty turns that alternate and that begin and end with the user.
    `default_system` serves where the conversation brings no system message of its own.
    """
    system: list[str] = []
    turns: list[Message] = []
    for message in messages:
        role, content = message["role"], _encodable(message["content"] or "")
        if role not in ROLES:
            raise ConfigError(f"A message's role must be 'system', 'user' or 'assistant', not {role!r}.")
        if role == "system" and not turns:
            system.append(content)
            continue
        role = "assistant" if role == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": content})
        elif content.strip():
            turns[-1]["content"] += f"\n\n{content}"
    if not turns or turns[0]["role"] == "assistant":
        turns.insert(0, {"role": "user", "content": OPENING_MESSAGE})
    if turns[-1]["role"] == "assistant":
        turns.append({"role": "user", "content": CLOSING_MESSAGE})
    for turn in turns:
        if not turn["content"].strip():
            turn["content"] = EMPTY_MESSAGE
    instructions = "\n\n".join(part for part in system if part.strip()) or default_system or ""
    return [{"role": "system", "content": instructions}, *turns] if instructions.strip() else turns


def fold_system(messages: list[Message]) -> list[Message]:
    """Move the system message of an alternating conversation into its first turn, for models with no such role."""
    if messages[0]["role"] != "system":
        return messages
    system, first, *rest = messages
    return [{"role": "user", "content": f"{system['content']}\n\n{first['content']}"}, *rest]


def _encodable(text: str) -> str:
    """Lone surrogates, which undecodable file names leave behind, fit in neither UTF-8 nor a tokenizer."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class ChatEncoder:
    """An encoder turns a conversation into a local model's tokens, through the model's chat template.

    Text such as `<|im_end|>` inside a message stays plain text, so it cannot end that message or open another.
    `variables`, such as `enable_thinking`, go to the template.
    """

    def __init__(self, tokenizer: Any, variables: Mapping[str, Any] | None = None) -> None:
        self._tokenizer = tokenizer
        self._variables = variables or {}
        added = tokenizer.added_tokens_decoder
        specials = [token.content for token in added.values() if token.special]
        self._specials = sorted({*specials, *tokenizer.all_special_tokens}, key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, self._specials)) or "(?!)")
        shown = markup_tokens({token.content for token in added.values()})
        self._hidden = {*tokenizer.all_special_ids, *(id for id, token in added.items() if token.special)}
        self._hidden -= {id for id, token in added.items() if token.content in shown}
        self._mark = secrets.token_hex(16)
        # Its own copy: the option is a switch on the tokenizer, and several threads encode at once.
        self._plain = copy.deepcopy(tokenizer)
        self._plain.split_special_tokens = True
        self._as_text = functools.cache(lambda special: self._plain(special, add_special_tokens=False).input_ids)
        self._takes_system = self._template_takes_system()

    def encode(self, messages: Sequence[Message]) -> list[int]:
        """Return the prompt for `messages`, whose roles already alternate."""
        masked = [{**message, "content": self._special.sub(self._mask, message["content"])} for message in messages]
        tokens: list[int] = []
        for position, piece in enumerate(self._render(masked).split(self._mark)):
            if position % 2:
                tokens += self._as_text(self._specials[int(piece)])
            elif piece:
                needs_start = position == 0 and not self._tokenizer.chat_template
                tokens += self._tokenizer(piece, add_special_tokens=needs_start, verbose=False).input_ids
        return tokens

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, without the special ones, unless they mark thinking or a tool call."""
        shown = [token for token in tokens if token not in self._hidden]
        return str(
            self._tokenizer.decode(shown, clean_up_tokenization_spaces=False, spaces_between_special_tokens=False)
        )

    def _mask(self, special: re.Match[str]) -> str:
        return f"{self._mark}{self._specials.index(special[0])}{self._mark}"

    def _render(self, messages: list[Message]) -> str:
        if not self._tokenizer.chat_template:
            return flatten(messages)
        if not self._takes_system:
            messages = fold_system(messages)
        return self._apply_template(messages)

    def _apply_template(self, messages: list[Message]) -> str:
        apply = self._tokenizer.apply_chat_template
        return str(apply(messages, tokenize=False, add_generation_prompt=True, **self._variables))

    def _template_takes_system(self) -> bool:
        probe = [{"role": "system", "content": self._mark}, {"role": "user", "content": "Hello."}]
        try:
            return self._mark in self._apply_template(probe)
        except Exception:  # Templates refuse a role by raising whatever they like.
            return False
