"""The base of every environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel

from rlmenv.concurrency import in_thread
from rlmenv.rubrics import Rubric, Score, as_rubric
from rlmenv.rubrics.propagation import reset_async
from rlmenv.rubrics.scoring import explain, explain_blocking

Act = TypeVar("Act")
Obs = TypeVar("Obs")
St = TypeVar("St")


class EnvironmentMetadata(BaseModel):
    """The description that an environment gives its clients."""

    name: str
    description: str
    readme_content: str | None = None
    version: str | None = None
    author: str | None = None
    documentation_url: str | None = None


class Environment(ABC, Generic[Act, Obs, St]):
    """The base class of environments.

    Write `reset`, `step` and `state`. Call `_reset_rubric` in the first and `_apply_rubric` in the second.

    Attributes:
        transform: What `_apply_transform` passes an observation through.
        rubric: The reward as it was given: a `Rubric`, a plain function or one of OpenEnv's rubrics.
        SUPPORTS_CONCURRENT_SESSIONS: Whether instances share nothing, so that a server may run several at once.
    """

    SUPPORTS_CONCURRENT_SESSIONS: ClassVar[bool] = False

    transform: Callable[[Obs], Obs] | None = None
    rubric: Any = None

    def __init__(self, transform: Callable[[Obs], Obs] | None = None, rubric: Any = None) -> None:
        if rubric is not None:
            as_rubric(rubric)  # Fail here, rather than at the first step.
        self.transform = transform
        self.rubric = rubric

    @abstractmethod
    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Obs:
        """Start an episode and give its first observation."""

    @abstractmethod
    def step(self, action: Act, timeout_s: float | None = None, **kwargs: Any) -> Obs:
        """Take one action and give what followed."""

    @property
    @abstractmethod
    def state(self) -> St:
        """The episode so far."""

    async def reset_async(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Obs:
        """Run `reset` on a thread, so that it does not block the event loop."""
        return await in_thread(self.reset, **_given(seed=seed, episode_id=episode_id), **kwargs)

    async def step_async(self, action: Act, timeout_s: float | None = None, **kwargs: Any) -> Obs:
        """Run `step` on a thread, so that it does not block the event loop."""
        return await in_thread(self.step, action, **_given(timeout_s=timeout_s), **kwargs)

    def close(self) -> None:
        """Release what the environment holds."""

    def get_metadata(self) -> EnvironmentMetadata:
        """Describe the environment for a server's `/metadata` route."""
        name = type(self).__name__
        return EnvironmentMetadata(name=name, description=f"{name} environment", version="1.0.0")

    def _apply_transform(self, observation: Obs) -> Obs:
        """Give the observation after `transform`, if there is one."""
        return observation if self.transform is None else self.transform(observation)

    def _apply_rubric(self, action: Act, observation: Obs) -> float:
        """Give the rubric's reward, or 0.0 with no rubric, and add its components to `observation.metadata`."""
        if (rubric := self._rubric_object()) is None:
            return 0.0
        return _report(observation, *explain_blocking(rubric, action, observation))

    async def _apply_rubric_async(self, action: Act, observation: Obs) -> float:
        """Score as `_apply_rubric` does, for async code."""
        if (rubric := self._rubric_object()) is None:
            return 0.0
        return _report(observation, *await explain(rubric, action, observation))

    def _reset_rubric(self) -> None:
        """Clear what the rubric remembers of the last episode."""
        if (rubric := self._rubric_object()) is not None:
            rubric.reset()

    async def _reset_rubric_async(self) -> None:
        """Reset the rubric as `_reset_rubric` does, but await its `reset_async` if it has one."""
        if (rubric := self._rubric_object()) is not None:
            await reset_async(rubric)

    def _rubric_object(self) -> Rubric | None:
        return None if self.rubric is None else as_rubric(self.rubric)


def _given(**options: Any) -> dict[str, Any]:
    """Only the options that are set, so that a subclass may leave out those that it has no use for."""
    return {name: value for name, value in options.items() if value is not None}


def _report(observation: object, reward: float, score: Score) -> float:
    metadata = getattr(observation, "metadata", None)
    if isinstance(metadata, dict):
        metadata.pop("failed_scores", None)
        metadata.pop("unscored", None)
        metadata.update(score.as_metadata())
    return reward
