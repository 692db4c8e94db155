"""Score an episode's steps, and find out whose doing it is when the rubric fails on one."""

import copy
import json
import logging
from dataclasses import dataclass, replace
from typing import Any

from rlmenv.errors import FailureKind, ModelError, describe
from rlmenv.failures import Failure, kind_of
from rlmenv.rubrics import Rubric, Score, ScoreStatus
from rlmenv.rubrics.judge_base import Judge
from rlmenv.rubrics.repl import FAILURE_REWARD
from rlmenv.rubrics.scoring import explain, raised_in
from rlmenv.rubrics.task import TaskInfo
from rlmenv.text import one_line
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation, Usage

_log = logging.getLogger("rlmenv")


@dataclass(frozen=True)
class _Attempt:
    """One call of a rubric. If it gave no real score, `problem` says why, and `component` says where."""

    reward: float = 0.0
    score: Score | None = None
    problem: str | None = None
    component: str = ""
    error: Exception | None = None


class Scorer:
    """The scorer of one episode, live or recorded. It works on its own clone of `rubric`.

    Attributes:
        total_reward: The sum of the steps' rewards so far.
        judge_usage: What the rubric's judges have spent so far.
        outage: The first failure of the rubric that was not the policy's doing.
    """

    def __init__(self, rubric: Rubric, task: TaskInfo) -> None:
        self._task = task
        self.rubric = self._ready(rubric)
        self.total_reward = 0.0
        self.judge_usage = Usage()
        self.outage: Failure | None = None

    def fork(self) -> "Scorer":
        """Make a branch with its own rubric state."""
        branch = copy.copy(self)
        branch.rubric = self.rubric.clone()
        return branch

    async def score(self, action: REPLAction, observation: REPLObservation) -> Score:
        """Score one step, and put the reward in `observation`. This raises what the rubric raises for any policy."""
        # A forfeited ending keeps the penalties of the steps before it. A clone for every step would cost too much.
        before = self.rubric.clone() if observation.done else self.rubric
        attempt = await self._attempt(self.rubric, action, observation)
        if attempt.problem and await self._fails_only_on(attempt, before, action, observation):
            observation.metadata["forfeit"] = one_line(attempt.problem, 400)
            attempt = await self._forfeit(attempt, before, observation)
        if attempt.error is not None:
            raise attempt.error
        if attempt.problem and self.outage is None:
            self.outage = Failure(FailureKind.RUBRIC, attempt.problem)
        assert attempt.score is not None
        self.total_reward += attempt.reward
        observation.reward = attempt.reward
        observation.metadata.update(attempt.score.as_metadata())
        if self.judge_usage.calls:
            observation.metadata["judge_usage"] = self.judge_usage.to_dict()
        if observation.done:
            observation.metadata["total_reward"] = self.total_reward
        return attempt.score

    async def _fails_only_on(
        self, failed: _Attempt, before: Rubric, action: REPLAction, observation: REPLObservation
    ) -> bool:
        """Whether the rubric can score an honest step in this one's place, and then fails on this one again."""
        if observation.done:
            answer = _as_answer(self._task.expected_answer)
            honest = REPLAction.submitting(answer), _in_place_of(observation, CodeBlockResult(), answer)
        else:
            honest = REPLAction(code="print(1)"), _in_place_of(observation, CodeBlockResult(stdout="1\n"), None)
        fresh = self._ready(self.rubric)
        part = dict(fresh.named_rubrics()).get(failed.component, fresh)
        # A judge is asked directly, since a gate before it may stop the honest step and so hide that it is down.
        tried = part if isinstance(part, Judge) or isinstance(failed.error, ModelError) else fresh
        if (await self._attempt(tried, *honest)).problem:
            if failed.error is not None and observation.done:
                failed.error.add_note(
                    f"The rubric fails on the stand-in answer {one_line(answer)!r} too, so this is not counted as the "
                    "policy's loss. If the answer's form is the cause, catch that and return a score."
                )
            return False
        return (await self._attempt(before.clone(), action, observation)).problem is not None

    async def _forfeit(self, failed: _Attempt, before: Rubric, observation: REPLObservation) -> _Attempt:
        """Give a step that cannot be scored the reward of a failed one with no answer, and never more than 0."""
        _log.warning("The rubric cannot score what the policy did, so that counts as a failure: %s", failed.problem)
        nothing = _in_place_of(observation, CodeBlockResult(success=False), None)
        judged_by = before if observation.done else self._ready(self.rubric)
        priced = await self._attempt(judged_by, REPLAction(), nothing)
        if priced.problem or priced.score is None:
            priced = _Attempt(FAILURE_REWARD, Score(self.rubric._rubric_label, FAILURE_REWARD))
        assert priced.score is not None
        reward = min(priced.reward, failed.reward, 0.0)
        return _Attempt(reward, replace(priced.score, value=reward, status=ScoreStatus.SCORED, reason=failed.problem))

    async def _attempt(self, rubric: Rubric, action: REPLAction, observation: REPLObservation) -> _Attempt:
        try:
            reward, score = await explain(rubric, action, observation)
        except Exception as error:
            if kind_of(error).is_permanent:
                raise
            return _Attempt(problem=describe(error), component=raised_in(error), error=error)
        self.judge_usage += score.usage
        for name, reason in score.as_metadata().get("failed_scores", {}).items():
            return _Attempt(reward, score, f"The rubric's component {name} failed: {reason}", name)
        return _Attempt(reward, score)

    def _ready(self, rubric: Rubric) -> Rubric:
        """A clone of `rubric` that is at the start of this episode."""
        clone = rubric.clone()
        clone.reset()
        clone.set_task_info(self._task)
        clone.set_expected(self._task.expected_answer)
        return clone


def _as_answer(expected: Any) -> str:
    """An answer that any sound rubric can read. "0" is a text, a number and JSON at once."""
    if expected is None:
        return "0"
    try:
        return json.dumps(expected) if isinstance(expected, list | dict) else str(expected)
    except (TypeError, ValueError):
        return str(expected)


def _in_place_of(observation: REPLObservation, result: CodeBlockResult, answer: str | None) -> REPLObservation:
    """The same step, with nothing in it that the policy wrote."""
    metadata = observation.metadata | {"final_answer": answer}
    metadata.pop("evidence", None)
    return observation.model_copy(update={"result": result, "available_variables": [], "metadata": metadata})
