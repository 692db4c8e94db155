"""What an episode is asked to do."""

from dataclasses import dataclass, field
from typing import Any

from rlmenv.episode.schema import AnswerType
from rlmenv.errors import InputError


@dataclass(frozen=True)
class Task:
    """Of these, only `context` ever enters the sandbox."""

    context: Any = field(repr=False)
    prompt: str | None = None
    expected_answer: Any = field(default=None, repr=False)
    answer_type: AnswerType | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str | None):
            raise InputError(f"task_prompt must be text, not a {type(self.prompt).__name__}. The data is `context`.")
        if self.answer_type is not None and self.expected_answer is not None:
            object.__setattr__(self, "expected_answer", self.answer_type.as_expected(self.expected_answer))
