"""This module writes the warm start's conversations, by running scripted solvers through the real loop and sandbox.

A solver is given a run's messages and nothing else, as a model is. Its sub-calls about a labelled text are answered
from the file that the text came from.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT_BARE
from rlmenv.runner.runner import LocalRLMRunner
from rlmenv.sandbox.limits import Isolation, SandboxOptions
from rlmenv.tasks import TaskSpec
from rlmenv.tasks.families.registry import GeneratedContext
from rlmenv.tasks.files import LabelledFile
from rlmenv.types import Message

SCRIPTED = "scripted"

_KEY = r"([a-z]+-[a-z]+-\d{4})"
_ATTRIBUTE = r"(access code|serial number|ticket number|locker number)"
_LEVEL = r"\b(DEBUG|INFO|WARN|ERROR)\b"
_SERVICE = r"the (\w+) service|(?:service|from) (\w+)"
_USER = r"\b(u\d{6})\b"
_QUOTED = r'"[^"]*"'
_TEXT_FIELD = "\nText: "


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


def _labels(question: str, outputs: Sequence[str]) -> str:
    """Split the context into rows, keep those that the question is about, and have a sub-call label each."""
    labels, asked = _find(r"not show: (.*)\. Every line counts", question), _find(r"is repeated\. (.*)", question)
    condition = ""
    if "common" in asked or asked.startswith("Find the label"):
        answer = f"FINAL({'max' if 'most' in asked else 'min'}(labels, key=found.count))"
    elif "user's number" in asked:
        answer = f"users = [row[1][6:] for row, label in zip(rows, found) if label == {_find(_QUOTED, asked)}]\n"
        answer += "FINAL(max(users, key=users.count))"
    else:
        answer = f"FINAL(found.count({_find(_QUOTED, asked)}))"
        if subject := re.search(r"(?:user|is) (\d{5})\b|\b(\d{4}-\d\d)\b", asked):
            condition = f' if "User: {subject[1]}" in line' if subject[1] else f' if "Date: {subject[2]}" in line'
    return (
        f"labels = [{labels}]\n"
        f'rows = [line.split(" || ") for line in context.splitlines(){condition}]\n'
        'found = llm_query_batched([f"Labels: {labels}\\n{row[2]}" for row in rows])\n'
        f"{answer}"
    )


SOLVERS: dict[str, Callable[[str, Sequence[str]], str]] = {
    "needle": _needle,
    "multihop": _multihop,
    "count": _count,
    "aggregate": _aggregate,
    "labels": _labels,
}


def scripted_reply(family: str, messages: Sequence[Message]) -> str:
    """Write the next turn of a run that has the bare prompt. A question that it cannot read gets no code."""
    question, *outputs = [message["content"] for message in messages if message["role"] == "user"]
    try:
        return f"```python\n{SOLVERS[family](question, outputs)}\n```"
    except _UnreadableError:
        return "I cannot tell."


def scripted_conversations(
    tasks: Iterable[TaskSpec], max_llm_calls: int | None = None, isolation: Isolation = SandboxOptions.isolation
) -> Iterator[dict[str, Any]]:
    """Yield chat rows, with `model` set to "scripted", for each task on which its solver earns the full reward.

    A task gives a row for the root, and one for each of its sub-calls that no earlier task made. A solver that
    takes more than `max_llm_calls` raises, since the model would be taught what it is not allowed to do.
    """
    taught: set[str] = set()
    for task in tasks:
        if (solved := _solve(task, max_llm_calls, isolation)) is None:
            continue
        root, subcalls = solved
        new = [_exchange(prompt, reply) for prompt, reply in subcalls.items() if prompt not in taught]
        taught.update(subcalls)
        for messages in (root, *new):
            yield {"messages": messages, "model": SCRIPTED, "reward": 1.0, "task_id": task.id}


def _solve(
    task: TaskSpec, max_llm_calls: int | None, isolation: Isolation
) -> tuple[list[Message], dict[str, str]] | None:
    """Give the root's messages and each sub-call's reply, if they earn the full reward."""
    family, subcalls = _solvable_family(task), {}

    async def reply(messages: Sequence[Message]) -> str:
        if messages[0]["role"] == "system":
            return scripted_reply(family, messages)
        source, prompt = task.context_source, messages[0]["content"]
        assert isinstance(source, GeneratedContext) and source.params.labelled is not None
        subcalls[prompt] = _label_of_each_text(source.params.labelled).get(prompt.partition(_TEXT_FIELD)[2], "")
        return subcalls[prompt]

    runner = LocalRLMRunner(
        reply, system_prompt=RLM_SYSTEM_PROMPT_BARE, max_iterations=2, rubric=task.rubric(), isolation=isolation
    )
    result = runner.run(task.load_context(), task.task_prompt, expected_answer=task.expected_answer, seed=0)
    if max_llm_calls is not None and result.usage.calls > max_llm_calls:
        raise ConfigError(
            f"The scripted solver takes {result.usage.calls:,} model calls for {task.id}, and --max-llm-calls is "
            f"{max_llm_calls:,}. Raise that, or lower --train-size. Each line of a context takes one call."
        )
    # Sorted, so that the order in which concurrent calls arrived cannot change the data.
    return (result.messages, dict(sorted(subcalls.items()))) if result.reward == 1.0 else None


def _exchange(prompt: str, reply: str) -> list[Message]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]


@lru_cache(maxsize=1)
def _label_of_each_text(file: LabelledFile) -> dict[str, str]:
    return {text: label for label, texts in file.read().items() for text in texts}


def _solvable_family(task: TaskSpec) -> str:
    """Return the task's family, if a scripted solver knows it."""
    if (family := task.metadata.get("family")) not in SOLVERS:
        raise ConfigError(
            f"No scripted solver knows the task {task.id!r}: they cover the families {', '.join(SOLVERS)}. "
            "Give --data FILE, made by `rlmenv export`, or skip the warm start with --warm-start-episodes 0."
        )
    return str(family)
