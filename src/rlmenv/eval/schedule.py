"""Keep so many episodes in flight, and record each as it ends."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from rlmenv.concurrency import gather_or_cancel
from rlmenv.errors import RLMEnvError
from rlmenv.eval.plan import Job, Plan
from rlmenv.eval.results import EpisodeResult, ResultsFolder, Status

_MOST_ERRORS_IN_A_ROW = 10


class EvalStoppedError(RLMEnvError):
    """An evaluation stopped early, because ten episodes failed in a row or the cluster had no node."""


@dataclass(frozen=True, slots=True)
class EvalProgress:
    """The progress of a whole evaluation, earlier runs included. `latest` is `None` in the first report."""

    total: int
    done: int = 0
    errors: int = 0
    scored: int = 0
    reward_sum: float = 0.0
    latest: EpisodeResult | None = None

    def _after(self, result: EpisodeResult) -> "EvalProgress":
        return EvalProgress(
            self.total,
            self.done + 1,
            self.errors + (result.status is Status.ERROR),
            self.scored + (result.status is Status.SCORED),
            self.reward_sum + (result.reward or 0.0),
            result,
        )


class Schedule:
    """The episodes of a plan that its folder lacks. Episodes that ended in an error count as lacking."""

    def __init__(self, plan: Plan, folder: ResultsFolder, on_progress: Callable[[EvalProgress], object] | None) -> None:
        self._plan = plan
        self._folder = folder
        self._on_progress = on_progress or (lambda progress: None)
        self._failed_before: set[tuple[int, str, int]] = set()
        self._errors_in_a_row = 0
        progress = EvalProgress(len(plan))
        for result in folder.records():
            if result.status is Status.ERROR:
                self._failed_before.add(result.key)
            else:
                plan.mark_done(*result.key)
                progress = progress._after(result)
        self._progress = replace(progress, latest=None)

    @property
    def remaining(self) -> int:
        """The number of episodes that have yet to end."""
        return self._progress.total - self._progress.done

    async def run(self, play: Callable[[Job], Awaitable[EpisodeResult]], concurrency: int) -> None:
        """Play the episodes, and store each result."""
        jobs = self._plan.missing()

        async def work() -> None:
            for job in jobs:
                self._record(await play(job))

        self._on_progress(self._progress)
        await gather_or_cancel(work() for _ in range(min(concurrency, self.remaining)))

    def _record(self, result: EpisodeResult) -> None:
        self._folder.append(result)
        self._progress = self._progress._after(result)
        self._on_progress(self._progress)
        if result.status is not Status.ERROR:
            self._errors_in_a_row = 0
        elif result.key not in self._failed_before:  # Or tasks that always fail would bar the way to those after them.
            self._errors_in_a_row += 1
        if self._errors_in_a_row >= _MOST_ERRORS_IN_A_ROW and self.remaining:
            raise EvalStoppedError(
                f"The evaluation stopped after {_MOST_ERRORS_IN_A_ROW} errors in a row. The last: {result.error}"
            )
