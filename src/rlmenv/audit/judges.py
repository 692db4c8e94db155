"""Find the judges in a rubric, and give them scripted models that reply as a real one does on a bad day."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeAlias

from rlmenv.concurrency import is_async
from rlmenv.llm.function import FunctionClient
from rlmenv.rubrics import Rubric
from rlmenv.rubrics.tree import is_rubric, walk

JudgeModel: TypeAlias = Callable[[str], str]
"""A function from a judge's prompt to its model's reply."""


def rambling(prompt: str) -> str:
    """Reply with no verdict."""
    return "I cannot grade this."


def quoting(answer: str) -> JudgeModel:
    """Make a model that gives 0, but first quotes `answer` if it is shown it, as text or inside a cell's code."""

    def reply(prompt: str) -> str:
        shown = next((form for form in (answer, repr(answer)[1:-1]) if form in prompt), None)
        return "Score: 0" if shown is None else f'The answer was "{shown}", which is wrong.\nScore: 0'

    return reply


def clients_in(rubric: Rubric) -> list[tuple[Any, str]]:
    """List the model clients in the tree, each as the object that holds it and the attribute's name.

    A client is anything with `complete`, so this finds our judges, OpenEnv's and a user's own classes alike.
    """
    return [
        (judge, name)
        for judge in (getattr(member, "_foreign", member) for member in walk(rubric))
        for name, value in getattr(judge, "__dict__", {}).items()
        if not is_rubric(value) and callable(getattr(value, "complete", None))
    ]


def with_model(rubric: Rubric, model: JudgeModel) -> Rubric:
    """Make a clone of `rubric` in which `model` answers every judge."""
    twin = rubric.clone()
    asynchronous = FunctionClient(model, "judge", takes_prompt=True)
    blocking = SimpleNamespace(complete=lambda prompt, **kwargs: model(prompt))
    for judge, name in clients_in(twin):
        attributes = vars(judge)
        attributes[name] = asynchronous if is_async(attributes[name].complete) else blocking
        if "_cache" in getattr(judge, "shared_attributes", ()):  # The real judge must never be served these replies.
            attributes["_cache"] = None
    return twin
