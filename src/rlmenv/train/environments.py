"""TRL's `environment_factory`: the REPL as two tools, in this process or on a server."""

import os
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeAlias

from rlmenv.client.errors import MessageTooLargeError, ReplyTimeoutError
from rlmenv.client.repl import REPLEnv, SyncREPLEnv
from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.context import ContextCache
from rlmenv.env.local import LocalREPLEnv
from rlmenv.episode.episode import Ending
from rlmenv.errors import ConfigError, EpisodeError, FailureKind, InputError, ModelAccessError
from rlmenv.failures import Failure
from rlmenv.options import Count, check
from rlmenv.rlm.messages import format_observations
from rlmenv.rubrics import Rubric
from rlmenv.sandbox.limits import SandboxOptions
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.tasks import TaskSet, load_tasks
from rlmenv.text import encodable
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.outcomes import LogMetric, Outcome, UnscoredShare, log_outcomes, unscored
from rlmenv.train.rows import task_in
from rlmenv.train.step_rewards import RewardChoice
from rlmenv.types import REPLAction, REPLObservation, StepResult

SYSTEM_PROMPT = "The task is about `context`, a variable in a Python REPL. Explore it with code, then give the answer."

_ENDED = "The episode is over. Make no more calls."
_MAX_CODE_CHARACTERS = 10_000_000  # However it is escaped, such a cell fits in a message to a sandbox or a server.
_HONEST_STEP = REPLAction(code="llm_query('Reply with OK.')", is_final=True, final_answer="0")

_Env: TypeAlias = LocalREPLEnv | SyncREPLEnv


class REPLToolsFactory:
    """An `environment_factory` for TRL's `GRPOTrainer`, with its `reward_funcs` (`log_scores`) and `dataset()`.

    `tasks` is a `TaskSet`, or a source for `load_tasks`, of which a family's train split is used. With `base_url` the
    episodes run on that server, which scores them, and `options` are `REPLEnv`'s. Otherwise they are `LocalREPLEnv`'s,
    and the rubric is each task's own unless they name one. With `step_rewards`, an episode's reward is the sum of its
    steps' rewards, and not the last one. It can be pickled, as `AsyncGRPOTrainer` requires, if its options can.
    """

    def __init__(
        self,
        tasks: TaskSet | str | os.PathLike[str] | None = None,
        *,
        base_url: str | None = None,
        max_iterations: int = 8,
        step_rewards: bool = False,
        **options: Any,
    ) -> None:
        self.tasks = tasks if isinstance(tasks, TaskSet | None) else load_tasks(tasks, split="train")
        check("max_iterations", max_iterations, Count)
        self._base_url, self._max_iterations, self._options = base_url, max_iterations, options
        self._made: weakref.WeakSet[REPLTools] = weakref.WeakSet()
        self._contexts = ContextCache(max_entries=1)  # A group's rows come one after another.
        self._connect(None).close()  # A bad option fails here, not after the model has loaded.
        if base_url is None:
            sandbox = SandboxOptions(readable_paths=options.get("readable_paths", ()))
            require_out_of_reach(sandbox, self.tasks.files if self.tasks else ())
        self._rewards = RewardChoice(step_rewards, options.get("rubric"))
        self._unscored = UnscoredShare()
        self._permanent_errors: list[Exception] = []

    def __call__(self) -> "REPLTools":
        """Make one environment. It holds nothing until its `reset`."""
        tools = REPLTools(self)
        self._made.add(tools)
        return tools

    def dataset(self) -> Any:
        """Make a dataset with one row for each task: the chat's opening, and the task's id."""
        if self.tasks is None:
            raise ConfigError("This factory has no tasks. Give it some, or make a dataset of your own.")
        prompt = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": ""}]
        return dataset_of([{"prompt": prompt, "task_id": task.id} for task in self.tasks])

    def log_scores(self, environments: Sequence[Any], log_metric: LogMetric, **_: Any) -> list[float | None]:
        """Log the rubric's components. As a reward function, this adds nothing to the reward.

        It raises an error that would fail every episode, such as a rejected key.
        """
        outcomes = [tools._finish() if isinstance(tools, REPLTools) else None for tools in environments]
        self._stop_at_permanent_errors(at_least=1)
        log_outcomes([outcome for outcome in outcomes if outcome], log_metric)
        return [None if outcome is None or outcome.reward is None else 0.0 for outcome in outcomes]

    def close(self) -> None:
        """End any episode that is still open, as after an error in the middle of a step."""
        for tools in list(self._made):
            tools._release()
        self._contexts.clear()

    def __enter__(self) -> "REPLToolsFactory":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the open episodes and their errors, which belong to this process."""
        return vars(self) | {"_made": None, "_permanent_errors": []}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _made=weakref.WeakSet())

    def _start(self, row: dict[str, Any]) -> tuple[_Env, REPLObservation]:
        on_server = self._base_url is not None and self.tasks is None and row.get("context_file") is None
        if on_server and row.get("task_id") is not None:
            rubric, arguments = None, {"task_id": row["task_id"]}
        else:
            task = task_in(row, self.tasks)
            context = run_blocking(self._contexts.load(task.context_key, partial(in_thread, task.load_context)))
            rubric, arguments = task.rubric, {"context": context, "task_info": task.info}
        env = self._connect(rubric)
        try:
            return env, env.reset(**arguments, max_iterations=self._max_iterations).observation
        except BaseException:
            env.close()
            raise

    def _connect(self, tasks_rubric: Rubric | None) -> _Env:
        if self._base_url is not None:
            return REPLEnv(self._base_url, **self._options).sync()
        rubric = self._options.get("rubric")
        return LocalREPLEnv(**self._options | {"rubric": tasks_rubric if rubric is None else rubric})

    def _stop_at_permanent_errors(self, *, at_least: int) -> None:
        """TRL shows a tool's error to the model and goes on, so one that no episode can escape is raised later."""
        if len(errors := self._permanent_errors) >= at_least:
            self._permanent_errors = []
            raise errors[0]


class REPLTools:
    """One of TRL's pooled environments, as `REPLToolsFactory` makes them.

    TRL makes a tool of every public method but `reset` and `get_reward`.
    It holds a sandbox, or a server's session, only from `reset` until the episode ends.
    """

    def __init__(self, factory: REPLToolsFactory) -> None:
        self._factory = factory
        self._env: _Env | None = None
        self._outcome: Outcome | None = None
        self._row: dict[str, Any] = {}
        self._earlier_rewards: list[float] = []
        self._turns = 0

    def reset(self, **row: Any) -> str:
        """Start the row's episode. TRL appends the result to the prompt."""
        self._release()
        self._outcome, self._row, self._earlier_rewards, self._turns = None, row, [], 0
        self._factory._stop_at_permanent_errors(at_least=2)  # For a trainer that was not given `log_scores`.
        self._env, first = self._factory._start(row)
        return f"`context` has {first.context_length:,} characters.\nTask: {first.metadata['task_prompt']}"

    def run_python(self, code: str) -> str:
        """Run Python in the REPL and see its output. Calling FINAL(value) in it gives your answer.

        Args:
            code: The code.
        """
        if not isinstance(code, str):
            raise TypeError("code must be a string.")
        if len(code) > _MAX_CODE_CHARACTERS:
            raise ValueError(f"code may have {_MAX_CODE_CHARACTERS:,} characters, not {len(code):,}.")
        return self._take_turn(REPLAction(code=code))

    def final_answer(self, answer: str) -> str:
        """Give your answer.

        Args:
            answer: The answer alone.
        """
        return self._take_turn(REPLAction.submitting(answer))

    def get_reward(self) -> float | None:
        """Give the episode's reward, or `None` if the episode could not be scored."""
        return self._finish().reward

    def _take_turn(self, action: REPLAction) -> str:
        if self._env is None:
            return _ENDED
        self._turns += 1
        try:
            step = self._step(self._env, action)
        except Exception as error:  # TRL would show it to the model and go on, to a reward that blames the model.
            self._end(Ending(outage=Failure.of(error)))
            return _ENDED
        if step.done:
            self._end(Ending.of(step.observation), step.observation)
            return _ENDED
        self._earlier_rewards.append(step.reward or 0.0)
        return encodable(format_observations([step.observation]))  # A tokenizer raises on a lone surrogate.

    def _step(self, env: _Env, action: REPLAction) -> StepResult[REPLObservation]:
        try:
            return env.step(action)
        except (ReplyTimeoutError, MessageTooLargeError, InputError):
            self._release()
            return self._in_place_of_lost_step()

    def _in_place_of_lost_step(self) -> StepResult[REPLObservation]:
        """Score a step that was too slow or too large for the connection as the end of an episode with no answer.

        An honest step is tried first. If that fails too, the fault is the server's, its sub-model's or its rubric's.
        """
        self._env, _ = self._factory._start(self._row)
        if (honest := self._env.step(_HONEST_STEP)).observation.metadata.get("outage"):
            return honest
        self._release()
        self._env, _ = self._factory._start(self._row)
        return self._env.give_up()

    def _finish(self) -> Outcome:
        if self._env is not None:  # TRL has no way to end an episode.
            try:
                last = self._env.give_up().observation
            except Exception as error:
                self._end(Ending(outage=Failure.of(error)))
            else:
                self._end(Ending.of(last), last)
        if self._outcome is None:
            raise EpisodeError("This environment has no episode to score. Call reset() first.")
        return self._outcome

    def _end(self, ending: Ending, last: REPLObservation | None = None) -> None:
        self._release()
        factory, outage = self._factory, ending.outage
        if ending.reward is None or last is None:
            name = self._row.get("task_id") or self._row.get("context_file")
            self._outcome = unscored(str(name), outage.message if outage else None)
        else:
            reward = factory._rewards.choose(self._earlier_rewards, ending.reward)
            answered = last.metadata.get("final_answer") is not None
            self._outcome = Outcome(reward, last.metadata.get("scores") or {}, answered, self._turns)
        factory._unscored.add(self._outcome)
        if outage is not None and outage.kind.is_permanent:
            kind = ModelAccessError if outage.kind is FailureKind.MODEL_ACCESS else ConfigError
            factory._permanent_errors.append(outage.exception or kind(outage.message))

    def _release(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()
