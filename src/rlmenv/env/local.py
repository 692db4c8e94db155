"""The REPL environment with a client's methods, in this process."""

import copy
from typing import Any

from rlmenv.env.repl_environment import REPLEnvironment
from rlmenv.types import REPLAction, REPLObservation, REPLState, StepResult


class LocalREPLEnv:
    """The REPL environment with a client's methods and no server. It takes the keywords of `REPLEnvironment`."""

    def __init__(self, **options: Any) -> None:
        self._env = REPLEnvironment(**options)

    @property
    def rubric(self) -> Any:
        """The clone of the rubric that scores the current episode."""
        return self._env.rubric

    def reset(
        self, context: Any = None, task_prompt: str | None = None, **overrides: Any
    ) -> StepResult[REPLObservation]:
        """Start an episode. The keywords are those of `REPLEnvironment.reset_async`."""
        return StepResult.of(self._env.reset(context=context, task_prompt=task_prompt, **overrides))

    def step(self, action: REPLAction, timeout_s: float | None = None) -> StepResult[REPLObservation]:
        """Take one action. `timeout_s` replaces `step_timeout_s` for it."""
        return StepResult.of(self._env.step(action, timeout_s))

    def execute(self, code: str, timeout_s: float | None = None) -> StepResult[REPLObservation]:
        """Run one cell."""
        return self.step(REPLAction(code=code), timeout_s)

    def submit_final_answer(self, answer: object) -> StepResult[REPLObservation]:
        """End the episode with this answer."""
        return self.step(REPLAction.submitting(answer))

    def give_up(self) -> StepResult[REPLObservation]:
        """End the episode with no answer. It is scored as if its steps had run out."""
        return StepResult.of(self._env.give_up())

    def get_variable(self, name: str) -> StepResult[REPLObservation]:
        """Take a step that prints the variable's `repr`."""
        return self.step(REPLAction.showing(name))

    def state(self) -> REPLState:
        """Describe the episode so far, without taking a step."""
        return self._env.state

    def list_variables(self) -> list[str]:
        """List the names in the REPL, helpers included, without taking a step."""
        return self.state().namespace_keys

    def fork(self) -> "LocalREPLEnv":
        """Branch the live episode, with its variables, counters and rubric state. The branch may outlive this one."""
        branch = copy.copy(self)
        branch._env = self._env.fork()
        return branch

    def close(self) -> None:
        """End the episode and its process. A later `reset` starts another."""
        self._env.close()

    def __enter__(self) -> "LocalREPLEnv":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
