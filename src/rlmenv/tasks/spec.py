"""One task, without the text of its context."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from rlmenv.rubrics import REPLRubric, Rubric
from rlmenv.tasks.metrics import METRICS, require_metric


class ContextSource(Protocol):
    """A small, picklable recipe for a context. Sources with equal keys load equal contexts."""

    @property
    def key(self) -> str:
        """Names the content, and changes when that does."""

    def load(self) -> Any:
        """The context: text, or a JSON value."""


@dataclass(frozen=True, slots=True)
class TaskSpec:
    """A question, its answer and how to score it. It is small and picklable: the context is loaded on demand.

    Attributes:
        id: Unique within its set.
        task_prompt: The question.
        expected_answer: Text or a JSON value.
        context_source: What loads the context.
        metric: A name in `METRICS`.
        metadata: Short facts about the task, such as its `size`.
    """

    id: str
    task_prompt: str
    expected_answer: Any = field(hash=False)
    context_source: ContextSource = field(hash=False)
    metric: str = "exact"
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        require_metric(self.metric)

    @property
    def context_key(self) -> str:
        """Equal for tasks that share a context. Reading it loads nothing."""
        return self.context_source.key

    def load_context(self) -> Any:
        """Generate or read the context, anew on each call: text, or a JSON value."""
        return self.context_source.load()

    def rubric(self) -> Rubric:
        """A new `REPLRubric` whose outcome is this task's metric. Give the episode `expected_answer` as well."""
        return REPLRubric(outcome=METRICS[self.metric]())
