"""Trajectory rubrics give rewards that are known only when the episode ends."""

from abc import abstractmethod
from inspect import isawaitable
from typing import Any, ClassVar

from rlmenv.concurrency import is_async
from rlmenv.rubrics.answers import field_of
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.score import bad_score, to_finite
from rlmenv.rubrics.settings import Finite, Share
from rlmenv.rubrics.user_code import resolve

Step = tuple[Any, Any]


class TrajectoryRubric(Rubric):
    """A trajectory rubric collects each `(action, observation)`, and scores them together at the last step.

    Every earlier step gets `intermediate_reward`.
    """

    _rubric_settings: ClassVar[dict[str, Any]] = {"intermediate_reward": Finite}

    def __init__(self, intermediate_reward: float = 0.0) -> None:
        self.intermediate_reward = intermediate_reward
        self._trajectory: list[Step] = []

    @abstractmethod
    def score_trajectory(self, trajectory: list[Step]) -> Any:
        """Return the score of a finished episode. This method may be async."""

    @abstractmethod
    def compute_step_rewards(self) -> list[float]:
        """Share out the credit: one reward for each step so far."""

    @property
    def trajectory(self) -> list[Step]:
        """This is a copy of the steps so far."""
        return list(self._trajectory)

    def forward(self, action: Any, observation: Any) -> Any:
        self._trajectory.append((action, observation))
        if field_of(observation, "done"):
            return self.score_trajectory(self._trajectory)
        return self.intermediate_reward

    def reset(self) -> None:
        self._trajectory = []

    def _has_async_forward(self) -> bool:
        return super()._has_async_forward() or is_async(self.score_trajectory)


class ExponentialDiscountingTrajectoryRubric(TrajectoryRubric):
    """This trajectory rubric shares out the final score, with less for earlier steps.

    Step `t` of `T` gets `gamma ** (T - 1 - t)` times that score. Write `score_trajectory`.
    """

    _rubric_settings: ClassVar = {**TrajectoryRubric._rubric_settings, "gamma": Share}
    _awaited_score: float | None = None

    def __init__(self, gamma: float = 0.99, intermediate_reward: float = 0.0) -> None:
        super().__init__(intermediate_reward)
        self.gamma = gamma

    def forward(self, action: Any, observation: Any) -> Any:
        self._awaited_score = None
        result = super().forward(action, observation)
        return self._remember(result) if isawaitable(result) else result

    async def _remember(self, pending: Any) -> Any:
        """A judge asked twice may answer differently, and the step rewards must agree with the final reward."""
        score = self._awaited_score = await pending
        return score

    def compute_step_rewards(self) -> list[float]:
        if not self._trajectory:
            return []
        result = self.score_trajectory(self._trajectory) if self._awaited_score is None else self._awaited_score
        result = resolve(result)
        if (final := to_finite(result)) is None:
            raise bad_score(f"{self._rubric_label}.score_trajectory", result)
        return [final * self.gamma**distance for distance in reversed(range(len(self._trajectory)))]
