"""Attention state kept between a local model's calls, so that a new turn pays only for its new tokens."""

import copy
from dataclasses import dataclass
from typing import Any

_KEPT_CONVERSATION_TOKENS = 8192
_SHORTEST_PREFIX_WORTH_COPYING = 32


@dataclass(eq=False, slots=True)
class _Entry:
    tokens: list[int]
    prompt_length: int
    state: Any


class PrefixCache:
    """Recent conversations' states, and one slot for all lone prompts, so that no number of those evicts a root's."""

    def __init__(self, kept_tokens: int = _KEPT_CONVERSATION_TOKENS) -> None:
        self._kept_tokens = kept_tokens
        self._conversations: list[_Entry] = []
        self._lone: list[_Entry] = []

    def take(self, prompt: list[int]) -> tuple[Any, int]:
        """A state that the caller may extend, and how many of `prompt`'s tokens it covers; or `(None, 0)`."""
        matches = [(_shared_length(entry.tokens, prompt), entry) for entry in self._conversations + self._lone]
        if not matches:
            return None, 0
        shared, entry = max(matches, key=lambda match: match[0])
        if shared >= entry.prompt_length:
            # The next turn of the same conversation: nothing else will want the old state.
            (self._lone if entry in self._lone else self._conversations).remove(entry)
            state = entry.state
        elif shared >= _SHORTEST_PREFIX_WORTH_COPYING:
            state = copy.deepcopy(entry.state)
        else:
            return None, 0
        shared = min(shared, len(prompt) - 1)  # The last token must run, to predict the next.
        if surplus := len(entry.tokens) - shared:
            try:
                state.crop(-surplus)
            except (RuntimeError, ValueError, NotImplementedError, AttributeError):
                return None, 0  # Recurrent layers and full sliding windows cannot be rewound.
        return state, shared

    def keep(self, tokens: list[int], prompt_length: int, state: Any, *, conversation: bool) -> None:
        """Remember the `state` that covers `tokens`, of which the first `prompt_length` were the prompt."""
        entry = _Entry(tokens, prompt_length, state)
        if not conversation:
            self._lone = [entry]
            return
        self._conversations.append(entry)
        while len(self._conversations) > 1 and sum(len(e.tokens) for e in self._conversations) > self._kept_tokens:
            del self._conversations[0]


def _shared_length(first: list[int], second: list[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
