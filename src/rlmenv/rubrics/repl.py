"""These rubrics make up the REPL environment's default reward."""

from typing import Any, ClassVar

from rlmenv.rubrics.answers import field_of, final_answer
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.containers import Combinator, Rule
from rlmenv.rubrics.outcomes import ExactMatchRubric
from rlmenv.rubrics.settings import Finite

FAILURE_REWARD = -0.1


class CodeExecutionRubric(Rubric):
    """This rubric gives `error_penalty` for a cell that failed, and `success_reward` for one that ran."""

    _rubric_settings: ClassVar = {"success_reward": Finite, "error_penalty": Finite}

    def __init__(self, success_reward: float = 0.0, error_penalty: float = -0.05) -> None:
        self.success_reward = success_reward
        self.error_penalty = error_penalty

    def forward(self, action: Any, observation: Any) -> float:
        result = field_of(observation, "result")
        if result is None:
            return 0.0
        return self.success_reward if field_of(result, "success", True) else self.error_penalty


class REPLRubric(Combinator):
    """This rubric scores the last step of an episode with `outcome`, and every other step with `process`.

    A last step that has no answer gets `failure_reward`.
    """

    _rubric_settings: ClassVar = {"failure_reward": Finite}

    def __init__(self, outcome: Any = None, process: Any = None, failure_reward: float = FAILURE_REWARD) -> None:
        self.outcome = self._as_child(ExactMatchRubric() if outcome is None else outcome)
        self.process = self._as_child(CodeExecutionRubric() if process is None else process)
        self.failure_reward = failure_reward

    def _rule(self, observation: Any) -> Rule:
        is_last = field_of(observation, "done")
        if is_last and final_answer(observation) is None:
            return self.failure_reward
        [score] = yield (self.outcome if is_last else self.process,)
        return score
