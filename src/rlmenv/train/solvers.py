"""This module writes the warm start's conversations, by running scripted solvers through the real loop and sandbox.

A solver is given a run's messages and nothing else, as a model is.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT_BARE
from rlmenv.runner.runner import LocalRLMRunner
from rlmenv.tasks import TaskSpec
from rlmenv.types import Message

SCRIPTED = "scripted"

_KEY = r"([a-z]+-[a-z]+-\d{4})"
_ATTRIBUTE = r"(access code|serial number|ticket number|locker number)"
_LEVEL = r"\b(DEBUG|INFO|WARN|ERROR)\b"
_SERVICE = r"the (\w+) service|(?:service|from) (\w+)"
_USER = r"\b(u\d{6})\b"


class _UnreadableError(Exception):
    """The question is not worded as this solver expects."""


def _find(pattern: str, text: str) -> str:
    if (match := re.search(pattern, text)) is None:
        raise _UnreadableError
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
    """Write the next turn of a run that has the bare prompt. A question that it cannot read gets no code."""
    question, *outputs = [message["content"] for message in messages if message["role"] == "user"]
    try:
        return f"```python\n{SOLVERS[family](question, outputs)}\n```"
    except _UnreadableError:
        return "I cannot tell."


def scripted_conversations(tasks: Iterable[TaskSpec]) -> Iterator[dict[str, Any]]:
    """Yield a chat row, with `model` set to "scripted", for each task on which its solver earns the full reward."""
    for task in tasks:
        solver = partial(scripted_reply, _solvable_family(task))
        runner = LocalRLMRunner(solver, system_prompt=RLM_SYSTEM_PROMPT_BARE, max_iterations=2, rubric=task.rubric())
        result = runner.run(task.load_context(), task.task_prompt, expected_answer=task.expected_answer, seed=0)
        if result.reward == 1.0:
            yield {"messages": result.messages, "model": SCRIPTED, "reward": result.reward, "task_id": task.id}


def _solvable_family(task: TaskSpec) -> str:
    """Return the task's family, if a scripted solver knows it."""
    if (family := task.metadata.get("family")) not in SOLVERS:
        raise ConfigError(
            f"No scripted solver knows the task {task.id!r}: they cover the families {', '.join(SOLVERS)}. "
            "Give --data FILE, made by `rlmenv export`, or skip the warm start with --warm-start-episodes 0."
        )
    return str(family)
