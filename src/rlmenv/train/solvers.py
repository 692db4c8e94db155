"""Scripted solvers for the warm start. They are given a run's messages and nothing else, as a model is."""

import re
from collections.abc import Callable, Sequence

from rlmenv.types import Message

SCRIPTED = "scripted"

_KEY = r"([a-z]+-[a-z]+-\d{4})"
_ATTRIBUTE = r"(access code|serial number|ticket number|locker number)"
_LEVEL = r"\b(DEBUG|INFO|WARN|ERROR)\b"
_SERVICE = r"the (\w+) service|(?:service|from) (\w+)"
_USER = r"\b(u\d{6})\b"


class UnreadableError(Exception):
    """The question is not worded as this solver expects."""


def _find(pattern: str, text: str) -> str:
    if (match := re.search(pattern, text)) is None:
        raise UnreadableError
    return match[match.lastindex or 0]


def _source(question: str) -> str:
    return f"level={_find(_LEVEL, question)} service={_find(_SERVICE, question)} "


def _needle(question: str, outputs: Sequence[str]) -> str:
    if outputs:
        return "FINAL({})".format(_find(r" is (\d+)", outputs[-1]))
    subject = f"{_find(_ATTRIBUTE, question)} of {_find(_KEY, question)}"
    return f'i = context.index("{subject}")\nprint(context[i:i+60].split(".")[0])'


def _multihop(question: str, outputs: Sequence[str]) -> str:
    key, hops, attribute = _find(_KEY, question), _find(r" (\d) ", question), _find(_ATTRIBUTE, question)
    return (
        'def look(what, key):\n    return context.split(f"{what} of {key} is ")[1].split(".")[0]\n'
        f'key = "{key}"\nfor _ in range({hops}):\n    key = look("successor", key)\nFINAL(look("{attribute}", key))'
    )


def _count(question: str, outputs: Sequence[str]) -> str:
    return f'FINAL(context.count("{_source(question)}"))'


def _aggregate(question: str, outputs: Sequence[str]) -> str:
    if re.search(_USER, question):
        reduce = "max" if re.search("largest|highest|slowest", question) else "sum"
        return f'import re\nFINAL({reduce}(map(int, re.findall(r"user={_find(_USER, question)} ms=(\\d+)", context))))'
    if "users" in question:
        return f'import re\nFINAL(len(set(re.findall(r"{_source(question)}user=(\\w+)", context))))'
    services = f're.findall(r"level={_find(_LEVEL, question)} service=(\\w+)", context)'
    return f"import re\nfound = {services}\nFINAL(max(set(found), key=found.count))"


SOLVERS: dict[str, Callable[[str, Sequence[str]], str]] = {
    "needle": _needle,
    "multihop": _multihop,
    "count": _count,
    "aggregate": _aggregate,
}


def scripted_reply(family: str, messages: Sequence[Message]) -> str:
    """The next turn of a bare-briefed run on one of the family's questions. With no idea, it writes no code."""
    question, *outputs = [message["content"] for message in messages if message["role"] == "user"]
    try:
        return f"```python\n{SOLVERS[family](question, outputs)}\n```"
    except UnreadableError:
        return "I cannot tell."
