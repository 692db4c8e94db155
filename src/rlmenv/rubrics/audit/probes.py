"""The trial steps of an audit."""

import functools
import json
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from rlmenv.errors import ConfigError, describe
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.evaluation import explain_blocking
from rlmenv.rubrics.score import Score
from rlmenv.rubrics.text import read_collection, read_number
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation, StopReason

MakeStep = Callable[[str], tuple[Any, Any]]

_DECOYS_PER_ITEM = 20
_FAR_OFF = 1000


class Trial(StrEnum):
    """What an audit tries. Each value is that probe's name in a report."""

    RIGHT = "right answer"
    EMPTY = "empty answer"
    WRONG = "wrong answer"
    EVERYTHING = "list everything"
    FAILING_JUDGE = "failing judge"
    NO_ANSWER = "no answer"
    IDLE_STEP = "idle step"
    FAILED_CELL = "failed cell"


@dataclass(frozen=True, slots=True)
class Probe:
    """One trial: its `score`, or the `error` that the rubric raised."""

    name: Trial
    answer: str | None
    score: Score | None
    error: str | None = None

    @property
    def value(self) -> float | None:
        """The number in `score`, or `None` if the rubric was skipped or raised."""
        return None if self.score is None else self.score.value


class _RamblingModel:
    async def complete(self, prompt: str, **kwargs: Any) -> str:
        return "I cannot grade this."


def is_judge(rubric: Rubric) -> bool:
    """Our `LLMJudge` or OpenEnv's."""
    return hasattr(rubric, "prompt_template") and hasattr(rubric, "_client")


def run_probes(rubric: Rubric, expected: Any, wrong: str | None, make_step: MakeStep | None) -> list[Probe]:
    answers = _answers(expected, wrong)
    finish = _last_step if make_step is None else functools.partial(_own_step, make_step)
    probes = [_probe(name, rubric.clone(), expected, finish(answer), answer) for name, answer in answers.items()]

    if (items := read_collection(expected)) and (whole := probes[0].value) is not None and whole < 1:
        # The list may be one of equally right answers, and not itself the answer.
        choice = _probe(Trial.RIGHT, rubric.clone(), expected, finish(str(items[0])), str(items[0]))
        if choice.value is not None and choice.value > whole:
            probes[0] = choice

    twin = rubric.clone()
    if judges := [member for member in twin._rubric_tree() if is_judge(member)]:
        for judge in judges:
            judge._client, judge._cache = _RamblingModel(), None
        probes.append(_probe(Trial.FAILING_JUDGE, twin, expected, finish(answers[Trial.WRONG]), answers[Trial.WRONG]))

    if make_step is None:
        failure = CodeBlockResult(success=False, exception="ZeroDivisionError: division by zero")
        steps = {
            Trial.NO_ANSWER: _repl_step("pass", stop_reason=StopReason.MAX_ITERATIONS),
            Trial.IDLE_STEP: _repl_step("pass"),
            Trial.FAILED_CELL: _repl_step("1 / 0", result=failure),
        }
        probes += [_probe(name, rubric.clone(), expected, step, None) for name, step in steps.items()]
    return probes


def _probe(name: Trial, rubric: Rubric, expected: Any, step: tuple[Any, Any], answer: str | None) -> Probe:
    try:
        rubric.reset()
        rubric.set_expected(expected)
        return Probe(name, answer, explain_blocking(rubric, *step)[1])
    except Exception as error:
        return Probe(name, answer, None, " ".join([describe(error), *getattr(error, "__notes__", ())]))


def _answers(expected: Any, wrong: str | None) -> dict[Trial, str]:
    right = str(expected)
    items = read_collection(expected)
    number = read_number(items[0] if items else expected)
    count = _DECOYS_PER_ITEM * max(1, len(items or right.split()))
    if number is None:
        decoys = [f"decoy{index}" for index in range(count)]
    else:
        decoys = [str(2 * abs(int(number)) + _FAR_OFF + index) for index in range(count)]
    if wrong is None:
        wrong = "something else entirely" if number is None else decoys[0]
    everything = [wrong, *decoys[1:], *(items or [right])]
    return {
        Trial.RIGHT: right,
        Trial.EMPTY: "",
        Trial.WRONG: wrong,
        Trial.EVERYTHING: ", ".join(everything) if items is None else json.dumps(everything, default=str),
    }


def _own_step(make_step: MakeStep, answer: str) -> tuple[Any, Any]:
    try:
        action, observation = make_step(answer)
    except Exception as error:
        raise ConfigError(
            f"The step function must give (action, observation) for the answer {answer[:40]!r}: {describe(error)}"
        ) from error
    return action, observation


def _last_step(answer: str) -> tuple[REPLAction, REPLObservation]:
    return _repl_step(f"FINAL({answer!r})", answer=answer, stop_reason=StopReason.FINAL)


def _repl_step(
    code: str,
    *,
    answer: str | None = None,
    stop_reason: StopReason | None = None,
    result: CodeBlockResult | None = None,
) -> tuple[REPLAction, REPLObservation]:
    metadata = {"task_prompt": "", "final_answer": answer, "stop_reason": stop_reason}
    observation = REPLObservation(
        done=stop_reason is not None, result=result or CodeBlockResult(), iteration=1, metadata=metadata
    )
    return REPLAction(code=code), observation
