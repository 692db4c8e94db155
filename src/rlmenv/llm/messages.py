"""Put any conversation into the one shape that every chat template and API accepts."""

from collections.abc import Sequence

from rlmenv.errors import ConfigError
from rlmenv.types import Message

EMPTY_MESSAGE = "(empty)"
OPENING_MESSAGE = "Begin."
CLOSING_MESSAGE = "Continue."


def alternate(messages: Sequence[Message], default_system: str | None = None) -> list[Message]:
    """At most one system message, then turns that alternate from user to user, none of them empty.

    `default_system` serves where the conversation brings no system message of its own.
    """
    system: list[str] = []
    turns: list[Message] = []
    for message in messages:
        role, content = message["role"], _encodable(message["content"] or "")
        if role not in ("system", "user", "assistant"):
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
