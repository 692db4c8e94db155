"""TRL's `environment_factory`: the REPL as two tools, in this process or on a server."""

import os
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

from rlmenv.client.repl import REPLEnv, SyncREPLEnv
from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.context import ContextCache
from rlmenv.env.local import LocalREPLEnv
from rlmenv.episode.episode import Ending
from rlmenv.errors import ConfigError, EpisodeError, InputError, describe
from rlmenv.inputs import load_context
from rlmenv.options import Count, check
from rlmenv.rlm.messages import format_observations
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.outcomes import LogMetric, Outcome, log_outcomes, unscored
from rlmenv.types import REPLAction, REPLObservation, StepResult

SYSTEM_PROMPT = "The task is about `context`, a variable in a Python REPL. Explore it with code, then give the answer."

_ENDED = "The episode is over. Make no more calls."


class REPLToolsFactory:
    """An `environment_factory` for TRL's `GRPOTrainer`, with its `reward_funcs` (`log_scores`) and `dataset()`.

    `tasks` is a `TaskSet`, or a source for `load_tasks`, of which a family's train split is used. With `base_url` the
    episodes run on that server, which scores them, and `options` are `REPLEnv`'s. Otherwise they are `LocalREPLEnv`'s,
    and the rubric is each task's own unless they name one.
    """

    def __init__(
        self,
        tasks: TaskSet | str | os.PathLike[str] | None = None,
        *,
        base_url: str | None = None,
        max_iterations: int = 8,
        **options: Any,
    ) -> None:
        self.tasks = tasks if isinstance(tasks, TaskSet | None) else load_tasks(tasks, split="train")
        check("max_iterations", max_iterations, Count)
        self._base_url, self._max_iterations, self._options = base_url, max_iterations, options
        self._made: weakref.WeakSet[REPLTools] = weakref.WeakSet()
        self._contexts = ContextCache(max_entries=1)  # A group's rows come one after another.
        self._connect(None).close()  # A bad option fails here, not after the model has loaded.

    def __call__(self) -> "REPLTools":
        """Make one environment. It holds nothing until its `reset`."""
        tools = REPLTools(self._start)
        self._made.add(tools)
        return tools

    def dataset(self) -> Any:
        """Make a dataset with one row for each task: the chat's opening, and the task's id."""
        if self.tasks is None:
            raise ConfigError("This factory has no tasks. Give it some, or make a dataset of your own.")
        prompt = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": ""}]
        return dataset_of([{"prompt": prompt, "task_id": task.id} for task in self.tasks])

    def log_scores(self, environments: Sequence[Any], log_metric: LogMetric, **_: Any) -> list[float | None]:
        """Log the rubric's components. As a reward function, this adds nothing to the reward."""
        outcomes = [tools._finish() if isinstance(tools, REPLTools) else None for tools in environments]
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

    def _start(self, row: dict[str, Any]) -> tuple[LocalREPLEnv | SyncREPLEnv, REPLObservation]:
        task, arguments = self._task_in(row)
        env = self._connect(task)
        try:
            return env, env.reset(**arguments, max_iterations=self._max_iterations).observation
        except BaseException:
            env.close()
            raise

    def _connect(self, task: TaskSpec | None) -> LocalREPLEnv | SyncREPLEnv:
        if self._base_url is not None:
            return REPLEnv(self._base_url, **self._options).sync()
        rubric = self._options.get("rubric")
        return LocalREPLEnv(**self._options | {"rubric": task.rubric() if rubric is None and task else rubric})

    def _task_in(self, row: dict[str, Any]) -> tuple[TaskSpec | None, dict[str, Any]]:
        """The row's task, if it is one of ours, and the arguments of `reset`."""
        task_id, path = row.get("task_id"), row.get("context_file")
        if task_id is not None and self.tasks is not None:
            task = self.tasks.get(task_id)
            context = self._load(task.context_key, task.load_context)
            return task, {"context": context, "task_prompt": task.task_prompt, "expected_answer": task.expected_answer}
        if task_id is not None and path is None and self._base_url is not None:
            return None, {"task_id": task_id}
        if path is None or not row.get("task_prompt"):
            raise InputError(
                "A row needs `context_file` and `task_prompt`, or a `task_id` from the tasks of the factory or of its "
                f"server. This one has: {', '.join(name for name, value in row.items() if value is not None)}."
            )
        context = self._load(("file", path), partial(load_context, path))
        return None, {name: row.get(name) for name in ("task_prompt", "expected_answer")} | {"context": context}

    def _load(self, key: Hashable, load: Callable[[], Any]) -> Any:
        return run_blocking(self._contexts.load(key, partial(in_thread, load)))


class REPLTools:
    """One of TRL's pooled environments, as `REPLToolsFactory` makes them.

    TRL makes a tool of every public method but `reset` and `get_reward`.
    It holds a sandbox, or a server's session, only from `reset` until the episode ends.
    """

    def __init__(self, start: Callable[[dict[str, Any]], tuple[LocalREPLEnv | SyncREPLEnv, REPLObservation]]) -> None:
        self._start = start
        self._env: LocalREPLEnv | SyncREPLEnv | None = None
        self._outcome: Outcome | None = None
        self._name = ""
        self._turns = 0

    def reset(self, **row: Any) -> str:
        """Start the row's episode. TRL appends the result to the prompt."""
        self._release()
        self._outcome, self._name, self._turns = None, str(row.get("task_id") or row.get("context_file")), 0
        self._env, first = self._start(row)
        return f"`context` has {first.context_length:,} characters.\nTask: {first.metadata['task_prompt']}"

    def run_python(self, code: str) -> str:
        """Run Python in the REPL and see its output. Calling FINAL(value) in it gives your answer.

        Args:
            code: The code.
        """
        if not isinstance(code, str):
            raise TypeError("code must be a string.")
        return self._take_turn(REPLAction(code=code))

    def final_answer(self, answer: str) -> str:
        """Give your answer.

        Args:
            answer: The answer alone.
        """
        return self._take_turn(REPLAction.submitting(answer))

    def get_reward(self) -> float | None:
        """Give the rubric's value for the last step, or `None` if the episode could not be scored."""
        return self._finish().reward

    def _take_turn(self, action: REPLAction) -> str:
        self._turns += self._env is not None
        return self._step(action)

    def _step(self, action: REPLAction) -> str:
        if self._env is None:
            return _ENDED
        try:
            step = self._env.step(action)
        except Exception as error:  # TRL would show it to the model and go on, to a reward that blames the model.
            self._outcome = unscored(self._name, describe(error))
        else:
            if not step.done:
                return format_observations([step.observation])
            self._outcome = self._outcome_of(step)
        self._release()
        return _ENDED

    def _finish(self) -> Outcome:
        # TRL has no way to end an episode. Empty steps run it out, so that the rubric prices the missing answer.
        while self._env is not None:
            self._step(REPLAction())
        if self._outcome is None:
            raise EpisodeError("This environment has no episode to score. Call reset() first.")
        return self._outcome

    def _outcome_of(self, last: StepResult[REPLObservation]) -> Outcome:
        ending, metadata = Ending.of(last.observation), last.observation.metadata
        if ending.reward is None:
            return unscored(self._name, ending.outage.message if ending.outage else None)
        answered = metadata.get("final_answer") is not None
        return Outcome(ending.reward, metadata.get("scores") or {}, answered, self._turns)

    def _release(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()
