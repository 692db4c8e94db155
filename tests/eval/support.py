"""Tasks whose answer is the sum of their context's numbers, and models that can or cannot find it."""

import json
from dataclasses import dataclass

from rlmenv import InputError, TaskSpec
from rlmenv.eval import read_results
from tests.support.scripts import repl

SOLUTION = repl("FINAL(sum(map(int, context.split())))")


def write_tasks(folder, count=4, *, contexts=None, ids=None):
    rows = []
    for number in range(count):
        first = number % (contexts or count)
        rows.append(
            {
                "id": ids[number] if ids else f"t{number}",
                "task_prompt": f"Add up, number {number}.",
                "context": f"{first} 10 100",
                "expected_answer": str(first + 110),
            }
        )
    path = folder / "tasks.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@dataclass(frozen=True)
class Filler:
    """A context of so many characters. With `None`, it cannot be read."""

    size: int | None

    @property
    def key(self):
        return str(self.size)

    def load(self):
        if self.size is None:
            raise InputError("The file is gone.")
        return "x" * self.size


def sized_tasks(sizes):
    """Tasks that state no size, and whose answer is 1."""
    return [TaskSpec(f"t{number}", f"Add up, number {number}.", "1", Filler(size)) for number, size in enumerate(sizes)]


def number_of(messages):
    """Which task a conversation is about."""
    text = next(message["content"] for message in messages if "Add up, number " in message["content"])
    return int(text.split("Add up, number ")[1].split(".")[0])


async def solver(messages):
    return SOLUTION


async def solves_even_tasks(messages):
    return repl("FINAL('no idea')") if number_of(messages) % 2 else SOLUTION


def results_in(folder):
    return sorted(read_results(folder), key=lambda result: result.key)
