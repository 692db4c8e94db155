"""Warm-start data: the scripted solvers, run through the real loop and sandbox."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT_BARE
from rlmenv.rlm.runner import LocalRLMRunner
from rlmenv.tasks import TaskSpec
from rlmenv.train.solvers import SCRIPTED, SOLVERS, scripted_reply


def require_solver(task: TaskSpec) -> str:
    """The task's family, if a scripted solver knows it."""
    if (family := task.metadata.get("family")) not in SOLVERS:
        raise ConfigError(
            f"No scripted solver knows the task {task.id!r}: they cover the families {', '.join(SOLVERS)}. "
            "Give --data FILE, made by `rlmenv export`, or skip the warm start with --warm-start-episodes 0."
        )
    return str(family)


def scripted_conversations(tasks: Iterable[TaskSpec]) -> Iterator[dict[str, Any]]:
    """A chat row, with `model` set to "scripted", for each task on which its solver earns the full reward."""
    for task in tasks:
        solver = partial(scripted_reply, require_solver(task))
        runner = LocalRLMRunner(solver, system_prompt=RLM_SYSTEM_PROMPT_BARE, max_iterations=2, rubric=task.rubric())
        result = runner.run(task.load_context(), task.task_prompt, expected_answer=task.expected_answer, seed=0)
        if result.reward == 1.0:
            yield {"messages": result.messages, "model": SCRIPTED, "reward": result.reward, "task_id": task.id}
