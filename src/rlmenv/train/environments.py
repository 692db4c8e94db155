"""TRL's `environment_factory`: the REPL as two tools, in this process or on a server."""

import os
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlmenv.checks import require_count
from rlmenv.client.repl import REPLEnv, SyncREPLEnv
from rlmenv.env.local import LocalREPLEnv
from rlmenv.errors import ConfigError, EpisodeError, InputError, describe
from rlmenv.inputs import load_context
from rlmenv.rlm.messages import format_observations
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.train.extra import dataset_of
from rlmenv.train.outcomes import LogMetric, Outcome, log_outcomes, unscored
from rlmenv.types import REPLAction, REPLObservation, StepResult

SYSTEM_PROMPT = "The task is about `context`, a variable in a Python REPL. Explore it with code, then give the answer."

_ENDED = "The episode is over. Make no more calls."


class REPLToolsFactory:
    """Gives `GRPOTrainer` its `environment_factory` (this object), `reward_funcs` (`log_scores`) and `dataset()`.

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
        require_count("max_iterations", max_iterations)
        self._base_url, self._max_iterations, self._options = base_url, max_iterations, options
        self._made: weakref.WeakSet[REPLTools] = weakref.WeakSet()
        self._last_context: tuple[object, Any] = (None, None)
        self._connect(None).close()  # A bad option fails here, not after the model has loaded.

    def __call__(self) -> "REPLTools":
        """Make one environment. It holds nothing until its `reset`."""
        tools = REPLTools(self._start)
        self._made.add(tools)
        return tools

    def dataset(self) -> Any:
        """One row for each task: the chat's opening, and the task's id."""
        if self.tasks is None:
            raise ConfigError("This factory has no tasks. Give it some, or make a dataset of your own.")
        prompt = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": ""}]
        return dataset_of([{"prompt": prompt, "task_id": task.id} for task in self.tasks])

    def log_scores(self, environments: Sequence[Any], log_metric: LogMetric, **_: Any) -> list[float | None]:
        """A reward function that logs the rubric's components, and adds nothing to the reward."""
        outcomes = [tools._finish() if isinstance(tools, REPLTools) else None for tools in environments]
        log_outcomes([outcome for outcome in outcomes if outcome], log_metric)
        return [None if outcome is None or outcome.reward is None else 0.0 for outcome in outcomes]

    def close(self) -> None:
        """End any episode that is still open, as after an error in the middle of a step."""
        for tools in list(self._made):
            tools._release()
        self._last_context = (None, None)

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
            context = self._shared(task.context_key, task.load_context)
            return task, {"context": context, "task_prompt": task.task_prompt, "expected_answer": task.expected_answer}
        if task_id is not None and path is None and self._base_url is not None:
            return None, {"task_id": task_id}
        if path is None or not row.get("task_prompt"):
            raise InputError(
                "A row needs `context_file` and `task_prompt`, or a `task_id` from the tasks of the factory or of its "
                f"server. This one has: {', '.join(name for name, value in row.items() if value is not None)}."
            )
        context = self._shared(("file", path), partial(load_context, path))
        return None, {name: row.get(name) for name in ("task_prompt", "expected_answer")} | {"context": context}

    def _shared(self, key: object, load: Callable[[], Any]) -> Any:
        """A group's rows come one after another, so they load their context once and share it in the sandbox."""
        if self._last_context[0] != key:
            self._last_context = (key, load())
        return self._last_context[1]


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
        """The rubric's value for the last step, or `None` if the episode could not be scored."""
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
        metadata = last.observation.metadata
        scores, answered = metadata.get("scores") or {}, metadata.get("final_answer") is not None
        if outage := metadata.get("outage"):
            return unscored(self._name, f"A sub-call met an outage: {outage}")
        if failed := metadata.get("failed_scores"):
            return unscored(self._name, f"The rubric failed: {failed}")
        if last.reward is None or "unscored" in metadata:
            return unscored(self._name, "The rubric gave no score. Does the task have an expected answer?")
        return Outcome(last.reward, scores, answered, self._turns)

    def _release(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            env.close()
