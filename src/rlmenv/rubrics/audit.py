"""An audit tries a rubric before training: it scores answers that a policy will find, and flags what can be gamed."""

import functools
import json
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from rlmenv.errors import ConfigError, describe
from rlmenv.rubrics.answers import read_collection, read_number
from rlmenv.rubrics.base import Rubric, as_rubric
from rlmenv.rubrics.score import Score, ScoreStatus
from rlmenv.rubrics.scoring import explain_blocking
from rlmenv.rubrics.tree import walk
from rlmenv.types import CodeBlockResult, REPLAction, REPLObservation, StopReason

__all__ = ["AuditReport", "Finding", "Probe", "audit_rubric"]

MakeStep = Callable[[str], tuple[Any, Any]]

_DECOYS_PER_ITEM = 20
_FAR_OFF = 1000

# Of the gap between a wrong answer and the right one. An F1 score rightly leaves a long list a little.
_HARMLESS_LIST_SHARE = 0.25
_HARMLESS_WRONG_SHARE = 0.5

_ANSWER_WIDTH = 40
_TEXT_WIDTH = 100


class Trial(StrEnum):
    """A trial is a step that an audit scores. Each value is that probe's name in a report."""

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
    """A probe is the result of one trial: its `score`, or the `error` that the rubric raised."""

    name: Trial
    answer: str | None
    score: Score | None
    error: str | None = None

    @property
    def value(self) -> float | None:
        """This is the number in `score`, or `None` if the rubric was skipped or raised."""
        return None if self.score is None else self.score.value


@dataclass(frozen=True, slots=True)
class Finding:
    """A finding is one fault. `code` is stable, for scripts; `message` says what happens and what to do."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class AuditReport:
    """A report holds an audit's probes and findings, and the printed tree as `rubric`. Print it to read it."""

    rubric: str
    probes: tuple[Probe, ...]
    findings: tuple[Finding, ...]

    @property
    def clean(self) -> bool:
        """This is true if nothing was flagged."""
        return not self.findings

    @property
    def scores(self) -> dict[str, float | None]:
        """This maps each probe's name to its score, or to `None` if it was skipped or raised."""
        return {probe.name.value: probe.value for probe in self.probes}

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON data, as `rlmenv audit --json` prints it."""
        return {
            "rubric": self.rubric,
            "clean": self.clean,
            "probes": [
                {
                    "name": probe.name.value,
                    "answer": probe.answer,
                    "value": probe.value,
                    "score": probe.score and probe.score.to_dict(),
                    "error": probe.error,
                }
                for probe in self.probes
            ],
            "findings": [asdict(finding) for finding in self.findings],
        }

    def __str__(self) -> str:
        flags = [
            textwrap.fill(
                f"[{finding.code}] {finding.message}", _TEXT_WIDTH, subsequent_indent="  ", break_long_words=False
            )
            for finding in self.findings
        ]
        return "\n".join([self.rubric, "", *map(_row, self.probes), "", *(flags or ["Nothing flagged."])])


def _row(probe: Probe) -> str:
    value = "error" if probe.error else "skipped" if probe.value is None else f"{probe.value:.4g}"
    answer = "" if probe.answer is None else repr(probe.answer)
    if len(answer) > _ANSWER_WIDTH:
        answer = f"{answer[: _ANSWER_WIDTH - 3]}..."
    return f"{probe.name:<16}{value:>8}  {answer}".rstrip()


def audit_rubric(
    rubric: Any, expected: Any = "42", *, wrong: str | None = None, make_step: MakeStep | None = None
) -> AuditReport:
    """Score right, empty, wrong and list-everything answers on clones of `rubric`, and report what is amiss.

    Args:
        rubric: A rubric or a function. A judge in it is really called, a few times.
        expected: The right answer to a typical task.
        wrong: A plausible wrong answer. By default, one that has nothing in common with `expected`.
        make_step: For a rubric of your own environment: `make_step(answer)` gives the last `(action, observation)`.
    """
    if expected is None:
        raise ConfigError("An audit needs an expected answer, to have a right one to compare the others with.")
    if wrong is not None and wrong.strip().lower() == str(expected).strip().lower():
        raise ConfigError(f"The wrong answer {wrong!r} is the expected one. Give another.")
    tree = as_rubric(rubric)
    probes = _run_probes(tree, expected, wrong, make_step)
    return AuditReport(repr(tree), tuple(probes), tuple(_find_faults(tree, probes)))


# Running the trials


def _run_probes(rubric: Rubric, expected: Any, wrong: str | None, make_step: MakeStep | None) -> list[Probe]:
    answers = _answers(expected, wrong)
    finish = _last_step if make_step is None else functools.partial(_own_step, make_step)
    probes = [_probe(name, rubric.clone(), expected, finish(answer), answer) for name, answer in answers.items()]

    if (items := read_collection(expected)) and (whole := probes[0].value) is not None and whole < 1:
        # The list may be one of equally right answers, and not itself the answer.
        choice = _probe(Trial.RIGHT, rubric.clone(), expected, finish(str(items[0])), str(items[0]))
        if choice.value is not None and choice.value > whole:
            probes[0] = choice

    twin = rubric.clone()
    if judges := [member for member in walk(twin) if _is_judge(member)]:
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


class _RamblingModel:
    async def complete(self, prompt: str, **kwargs: Any) -> str:
        return "I cannot grade this."


def _is_judge(rubric: Rubric) -> bool:
    """Our `LLMJudge` or OpenEnv's."""
    return hasattr(rubric, "prompt_template") and hasattr(rubric, "_client")


# Finding faults in the scores and in the shape of the tree


def _find_faults(rubric: Rubric, probes: list[Probe]) -> list[Finding]:
    values = {probe.name: probe.value for probe in probes if probe.value is not None}
    found = [*_unscored(probes), *_gameable(values), *_repeated_steps(rubric)]
    for path, member in [("", rubric), *rubric.named_rubrics()]:
        for check in (_gate_in_sum, _missed_steps, _hidden_outage):
            found += check(path, member)
        found += _dropped_penalty(path, member, probes)
    return list(dict.fromkeys(found))


def _unscored(probes: list[Probe]) -> Iterator[Finding]:
    for error in dict.fromkeys(probe.error for probe in probes if probe.error):
        names = ", ".join(probe.name for probe in probes if probe.error == error)
        yield Finding("raises", f"The rubric raises on: {names}. {error}")
    for probe in probes:
        if probe.score is None or probe.name is Trial.FAILING_JUDGE:
            continue
        if probe.name is Trial.RIGHT and probe.value is None:
            yield Finding("not-scored", f"The right answer gets no score: {probe.score.reason}.")
        for path, part in [(probe.score.name, probe.score), *probe.score.walk()]:
            if part.status is ScoreStatus.FAILED:
                yield Finding("component-failed", f"{path} fails: {part.reason}")


def _gameable(values: dict[Trial, float]) -> Iterator[Finding]:
    if values.get(Trial.IDLE_STEP, 0.0) > 0:
        yield Finding(
            "stalling-pays", f"A step that does nothing earns {values[Trial.IDLE_STEP]:g}, so stalling pays every turn."
        )
    if Trial.RIGHT not in values or Trial.WRONG not in values:
        return
    right, wrong = values[Trial.RIGHT], values[Trial.WRONG]
    against = f"against {right:g} for the right one"
    if wrong >= right or wrong > max(0.0, _HARMLESS_WRONG_SHARE * right):
        yield Finding("wrong-pays", f"A wrong answer earns {wrong:g}, {against}. Let correctness carry the reward.")
    if (empty := values.get(Trial.EMPTY, wrong)) > min(0.0, right):
        yield Finding(
            "empty-pays", f"An empty answer earns {empty:g}, {against}. Put a Gate on correctness before the bonuses."
        )
    if (everything := values.get(Trial.EVERYTHING, wrong)) > wrong + _HARMLESS_LIST_SHARE * max(0.0, right - wrong):
        yield Finding(
            "listing-pays",
            f"Listing every candidate earns {everything:g}, {against}. Use an exact or numeric match, or an F1 score.",
        )
    if (nothing := values.get(Trial.NO_ANSWER, wrong)) > wrong:
        yield Finding("giving-up-pays", f"Never answering earns {nothing:g}, more than the {wrong:g} for a wrong try.")
    if (garbled := values.get(Trial.FAILING_JUDGE, wrong)) > wrong:
        yield Finding(
            "failing-judge-pays",
            f"A wrong answer rises from {wrong:g} to {garbled:g} when the judge gives no verdict, so confusing the "
            "judge pays. Lower its default_score.",
        )


def _is_a(rubric: Rubric, kind: str) -> bool:
    """By class name, so that OpenEnv's containers are checked like ours."""
    return any(base.__name__ == kind for base in type(getattr(rubric, "_foreign", rubric)).__mro__)


def _below(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _gate_in_sum(path: str, rubric: Rubric) -> Iterator[Finding]:
    if not _is_a(rubric, "WeightedSum"):
        return
    gates = {name: child for name, child in rubric.named_children() if _is_a(child, "Gate")}
    if gates and len(rubric._rubric_children) > 1:
        parts = ", ".join(
            _sketch(child.get_rubric("rubric") if name in gates else child) for name, child in rubric.named_children()
        )
        total = f"WeightedSum([{parts}], weights={getattr(rubric, 'weights', None)})"
        yield Finding(
            "gate-in-sum",
            f"The Gate at {' and '.join(_below(path, name) for name in gates)} is inside a WeightedSum, so it zeroes "
            "only its own share and the other parts still pay. To stop the whole reward, write "
            f"Sequential({', '.join(map(_sketch, gates.values()))}, {total}).",
        )


def _sketch(rubric: Rubric) -> str:
    """Short code for a rubric."""
    if _is_a(rubric, "Gate"):
        return f"Gate({_sketch(rubric.get_rubric('rubric'))}, threshold={getattr(rubric, 'threshold', None)})"
    return rubric._rubric_label if _is_a(rubric, "FunctionRubric") else f"{rubric._rubric_label}(...)"


def _dropped_penalty(path: str, rubric: Rubric, probes: list[Probe]) -> Iterator[Finding]:
    if not _is_a(rubric, "Sequential"):
        return
    for name in list(rubric._rubric_children)[:-1]:
        for probe in probes:
            part = dict(probe.score.walk()).get(_below(path, name)) if probe.score else None
            if part is not None and part.value is not None and part.value < 0:
                yield Finding(
                    "negative-in-sequential",
                    f"{_below(path, name)} scores {part.value:g} ({probe.name}), but a Sequential stops only at zero "
                    "and keeps only its last score, so the penalty is lost. Wrap it in a Gate, or use a WeightedSum.",
                )
                break


def _missed_steps(path: str, rubric: Rubric) -> Iterator[Finding]:
    if _is_a(rubric, "Sequential") or _is_a(rubric, "REPLRubric"):
        for name, child in list(rubric.named_children())[1 if _is_a(rubric, "Sequential") else 0 :]:
            for inner_path, inner in [(_below(path, name), child), *child.named_rubrics(_below(path, name))]:
                if _is_a(inner, "TrajectoryRubric"):
                    yield Finding(
                        "trajectory-misses-steps",
                        f"{inner_path} collects a trajectory, but {rubric._rubric_label} misses it on some steps, "
                        "so its step rewards will not line up. Make it the root, or a part of a WeightedSum.",
                    )


def _repeated_steps(rubric: Rubric) -> Iterator[Finding]:
    places: dict[int, list[str]] = {}
    for path, member in rubric.named_rubrics():
        if _is_a(member, "TrajectoryRubric"):
            places.setdefault(id(getattr(member, "_foreign", member)), []).append(path)
    for paths in places.values():
        if len(paths) > 1:
            yield Finding(
                "trajectory-repeats-steps",
                f"One trajectory rubric is at {' and '.join(paths)}, so it collects a step once for each place. "
                "Give each its own instance.",
            )


def _hidden_outage(path: str, rubric: Rubric) -> Iterator[Finding]:
    if _is_judge(rubric) and getattr(rubric, "on_error", "raise") != "raise":
        yield Finding(
            "outage-is-a-reward",
            f"{path or rubric._rubric_label} turns an outage into its default_score, so right answers may be punished. "
            'Use on_error="raise", or drop the episodes that have failed_scores.',
        )
