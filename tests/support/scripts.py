"""Scripted models and the shared case files."""

import json
from pathlib import Path

import pytest


def cases(name):
    rows = map(json.loads, (Path(__file__).parents[1] / "cases" / f"{name}.jsonl").read_text().splitlines())
    return [pytest.param(row, id=row["name"]) for row in rows]


def repl(code):
    return f"```repl\n{code}\n```"


def is_subcall(messages):
    return messages[0]["role"] == "user"


def task_of(messages):
    """The first line of the task in a run's opening message."""
    return messages[1]["content"].split("Task: ", 1)[1].splitlines()[0]


class Script:
    """A chat function: `replies` for turns, in order with the last repeating, and `subcall(prompt)` otherwise."""

    def __init__(self, *replies, subcall=lambda prompt: f"echo:{prompt}"):
        self.replies = replies
        self.subcall = subcall
        self.turns = []
        self.subcalls = []

    def __call__(self, messages):
        if is_subcall(messages):
            self.subcalls.append(messages[-1]["content"])
            return self.subcall(messages[-1]["content"])
        self.turns.append(messages)
        return self.replies[min(len(self.turns), len(self.replies)) - 1]

    def heard(self, turn):
        """The user message that came before this turn, counted from 0."""
        return self.turns[turn][-1]["content"]


def by_task(**replies):
    """A model that replies by the task's name, and echoes sub-calls."""
    return lambda messages: f"echo:{messages[-1]['content']}" if is_subcall(messages) else replies[task_of(messages)]
