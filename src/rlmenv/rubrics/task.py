"""What a rubric may know of the task that it scores."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TaskInfo:
    """The task that a rubric is scoring. It stays on the host, so the policy never sees it.

    Attributes:
        task_prompt: The question.
        expected_answer: The right answer, or `None` if there is none.
        metadata: Every other column of the task's row, or the `task_metadata` that the episode was given.
        id: The task's id, if it came from a task set.
        metric: The name of the task's own metric, if it came from a task set.
    """

    task_prompt: str | None = None
    expected_answer: Any = None
    metadata: Mapping[str, Any] = field(default_factory=dict)
    id: str | None = None
    metric: str | None = None
