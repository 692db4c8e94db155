"""Rewards that are known only when the episode ends."""

from abc import abstractmethod
from inspect import isawaitable
from typing import Any, ClassVar

from rlmenv.concurrency import is_async
from rlmenv.rubrics import settings
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.calls import field_of, wait
from rlmenv.rubrics.score import bad_score, to_finite

Step = tuple[Any, Any]


class TrajectoryRubric(Rubric):
    """Collect each `(action, observation)`. Give `intermediate_reward` until the last step, then the whole's score."""

    _rubric_settings: ClassVar[dict[str, settings.Check]] = {"intermediate_reward": settings.finite}

    def __init__(self, intermediate_reward: float = 0.0) -> None:
        self.intermediate_reward = intermediate_reward
        self._trajectory: list[Step] = []

    @abstractmethod
    def score_trajectory(self, trajectory: list[Step]) -> Any:
        """The score of a finished episode. May be async."""

    @abstractmethod
    def compute_step_rewards(self) -> list[float]:
        """Share out the credit: one reward for each step so far."""

    @property
    def trajectory(self) -> list[Step]:
        """A copy of the steps so far."""
        return list(self._trajectory)

    def forward(self, action: Any, observation: Any) -> Any:
        self._trajectory.append((action, observation))
        if field_of(observation, "done"):
            return self.score_trajectory(self._trajectory)
        return self.intermediate_reward

    def reset(self) -> None:
        self._trajectory = []

    def _has_async_forward(self) -> bool:
        return is_async(self.forward) or is_async(self.score_trajectory)


class ExponentialDiscountingTrajectoryRubric(TrajectoryRubric):
    """Step `t` of `T` gets `gamma ** (T - 1 - t)` times the final score. Write `score_trajectory`."""

    _rubric_settings: ClassVar = {**TrajectoryRubric._rubric_settings, "gamma": settings.fraction}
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
        if isawaitable(result):
            result = wait(result)
        if (final := to_finite(result)) is None:
            raise bad_score(f"{self._rubric_label}.score_trajectory", result)
        return [final * self.gamma**distance for distance in reversed(range(len(self._trajectory)))]
