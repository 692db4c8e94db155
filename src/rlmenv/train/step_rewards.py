"""Choose the reward that a trainer gets, and warn if that leaves out step rewards which the user's rubric gives."""

import warnings
from typing import Any

from rlmenv.options import check
from rlmenv.rubrics import CodeExecutionRubric, REPLRubric, Rubric, as_rubric
from rlmenv.rubrics.settings import Flag

_DEFAULT_PROCESS = CodeExecutionRubric()
_IGNORED = (
    "The rubric rewards steps before the last, as a process rubric does, but training uses only the last step's "
    "reward and ignores those. To train on the sum of all steps, pass step_rewards=True (--step-rewards)."
)


class RewardChoice:
    """The choice between an episode's last reward and the sum of all its steps' rewards."""

    def __init__(self, step_rewards: bool, rubric: Any) -> None:
        check("step_rewards", step_rewards, Flag)
        self.sums_steps = step_rewards
        self._has_warned = False
        if rubric is not None and _has_own_process(as_rubric(rubric)):
            self._warn()

    def note_earlier(self, earlier: list[float]) -> None:
        """Take note of the rewards of steps before the last."""
        # A plain function, or a server's rubric, shows only by its numbers that it scores steps.
        if set(earlier) - {_DEFAULT_PROCESS.success_reward, _DEFAULT_PROCESS.error_penalty}:
            self._warn()

    def choose(self, earlier: list[float], last: float) -> float:
        """Give an episode's reward, from those of its steps. A server of version 0.1.0 sends no total."""
        self.note_earlier(earlier)
        if not self.sums_steps:
            return last
        total = 0.0
        for reward in (*earlier, last):  # As the environment adds them. From Python 3.12 on, `sum` rounds otherwise.
            total += reward
        return total

    def _warn(self) -> None:
        if not (self.sums_steps or self._has_warned):
            self._has_warned = True
            warnings.warn(_IGNORED, stacklevel=2)


def _has_own_process(rubric: Rubric) -> bool:
    processes = [part.process for part in (rubric, *rubric.rubrics()) if isinstance(part, REPLRubric)]
    return any(
        type(process) is not CodeExecutionRubric or process.state_dict() != _DEFAULT_PROCESS.state_dict()
        for process in processes
    )
