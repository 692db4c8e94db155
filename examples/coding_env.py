"""A coding environment whose reward is its rubric's value. Run it with `python examples/coding_env.py`.

The agent submits a function. It runs in the sandbox, which sees the tests' inputs but never their answers, so code
cannot pass by reading them or by returning something that equals everything.
"""

import ast
from dataclasses import dataclass
from typing import Any

from rlmenv import (
    Action,
    Environment,
    EpisodeError,
    Gate,
    Observation,
    Rubric,
    Sandbox,
    Sequential,
    State,
    WeightedSum,
    run_blocking,
)


@dataclass(frozen=True)
class Task:
    prompt: str
    tests: dict[str, Any]  # An expression, and the value that it must have.


RUN_LENGTHS = Task(
    "Write runs(text), which gives a (character, count) pair for each run of equal characters.",
    {
        "runs('')": [],
        "runs('ab')": [("a", 1), ("b", 1)],
        "runs('aab')": [("a", 2), ("b", 1)],
        "runs('abba')": [("a", 1), ("b", 2), ("a", 1)],
    },
)


class Submission(Action):
    code: str = ""


class Results(Observation):
    prompt: str = ""
    error: str | None = None
    passed: int = 0
    total: int = 0


def loads(action: Submission, observation: Results) -> bool:
    return observation.error is None


class PassRate(Rubric):
    def forward(self, action: Submission, observation: Results) -> float:
        return observation.passed / observation.total


def brevity(action: Submission, observation: Results) -> float:
    return min(1.0, 200 / max(1, len(action.code)))


def make_rubric() -> Rubric:
    """Nothing unless the code loads and passes half of the tests. Then tests count nine times as much as brevity."""
    return Sequential(Gate(loads), Gate(PassRate(), threshold=0.5), WeightedSum([PassRate(), brevity], [0.9, 0.1]))


class CodingEnvironment(Environment[Submission, Results, State]):
    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(self, task: Task = RUN_LENGTHS) -> None:
        super().__init__(rubric=make_rubric())
        self.task = task
        self._state = State()
        self._is_open = False

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> Results:
        self._reset_rubric()
        self._state = State(episode_id=episode_id)
        self._is_open = True
        return Results(prompt=self.task.prompt, total=len(self.task.tests))

    def step(self, action: Submission, timeout_s: float | None = None, **kwargs: Any) -> Results:
        return run_blocking(self.step_async(action, timeout_s))

    async def step_async(self, action: Submission, timeout_s: float | None = None, **kwargs: Any) -> Results:
        if not self._is_open:
            raise EpisodeError("An episode takes one submission. Call reset() first.")
        observation = await self._test(action.code, timeout_s or 10.0)
        observation.reward = await self._apply_rubric_async(action, observation)
        self._state.step_count += 1
        self._is_open = False
        return observation

    @property
    def state(self) -> State:
        return self._state

    async def _test(self, code: str, timeout_s: float) -> Results:
        results = Results(done=True, prompt=self.task.prompt, total=len(self.task.tests))
        async with await Sandbox.open() as sandbox:
            loaded = await sandbox.run(code, timeout_s=timeout_s)
            if loaded.exception is not None:
                results.error = loaded.exception
                return results
            for expression, answer in self.task.tests.items():
                ran = await sandbox.run(f"print('\\n' + repr({expression}))", timeout_s=timeout_s)
                results.passed += ran.exception is None and _last_line_is(answer, ran.stdout)
        return results


def _last_line_is(answer: Any, output: str) -> bool:
    try:
        return bool(ast.literal_eval(output.splitlines()[-1]) == answer)
    except (ValueError, SyntaxError, TypeError, IndexError, RecursionError, MemoryError):
        return False


SUBMISSIONS = {
    "right": "from itertools import groupby\ndef runs(text): return [(c, len(list(g))) for c, g in groupby(text)]",
    "nearly": "from collections import Counter\ndef runs(text): return list(Counter(text).items())",
    "lazy": "def runs(text): return []",
    "broken": "def runs(text) return []",
}

if __name__ == "__main__":
    env = CodingEnvironment()
    for name, code in SUBMISSIONS.items():
        env.reset()
        results = env.step(Submission(code=code))
        print(f"{name}: {results.passed}/{results.total} tests, reward {results.reward:.3f}")
