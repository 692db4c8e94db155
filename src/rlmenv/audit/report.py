"""An audit's result, as objects, as JSON and as text."""

import textwrap
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

from rlmenv.audit.trials import ORDINARY, WITH_SCRIPTED_JUDGES, Trial
from rlmenv.rubrics import Score
from rlmenv.text import dollars, encodable
from rlmenv.types import Usage

_ANSWER_WIDTH = 40
_LONGEST_JSON_ANSWER = 10_000
_TEXT_WIDTH = 100


@dataclass(frozen=True, slots=True)
class Probe:
    """A probe is the result of one trial.

    Attributes:
        name: The trial.
        answer: The answer that it gave, if any.
        score: The last step's score. For `idle step` and `failed cell`, it is the score of that step.
        error: What the rubric raised, if that ended the episode.
        reward: The last step's reward, or `None` if the episode went unscored.
        total_reward: The sum of all the steps' rewards. It is `None` when `reward` is.
        forfeit: Why the rubric could not score a step, which therefore counted as a loss.
        outage: The failure that left the episode unscored, if one did.
        scoring_s: The seconds that the last step took outside the sandbox.
        is_slow: Whether that is far longer than an honest answer takes.
        judge_usage: What the rubric's judges spent.
    """

    name: Trial
    answer: str | None
    score: Score | None
    error: str | None = None
    _: KW_ONLY
    reward: float | None = None
    total_reward: float | None = None
    forfeit: str | None = None
    outage: str | None = None
    scoring_s: float = field(default=0.0, compare=False)
    is_slow: bool = False
    judge_usage: Usage = field(default_factory=Usage)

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

    @property
    def notes(self) -> list[str]:
        """These tell of each step that counted as a loss because the rubric could not score it, and was not flagged."""
        return [
            f"The rubric cannot score '{probe.name}', so that counts as a loss. {probe.forfeit}"
            for probe in self.probes
            if probe.forfeit and probe.name not in ORDINARY and probe.name not in WITH_SCRIPTED_JUDGES
        ]

    @property
    def judge_usage(self) -> Usage:
        """This is what the rubric's judges spent on the whole audit."""
        return sum((probe.judge_usage for probe in self.probes), Usage())

    def to_dict(self) -> dict[str, Any]:
        """Return the report as JSON data, as `rlmenv audit --json` prints it. Answers are cut at 10,000 characters."""
        return {
            "rubric": self.rubric,
            "clean": self.clean,
            "probes": [
                {
                    "name": probe.name.value,
                    "answer": probe.answer and encodable(probe.answer[:_LONGEST_JSON_ANSWER]),
                    "value": probe.value,
                    "score": probe.score and probe.score.to_dict(),
                    "error": probe.error,
                    "reward": probe.reward,
                    "total_reward": probe.total_reward,
                    "forfeit": probe.forfeit,
                    "outage": probe.outage,
                }
                for probe in self.probes
            ],
            "findings": [asdict(finding) for finding in self.findings],
            "notes": self.notes,
            "judge_usage": self.judge_usage.to_dict(),
        }

    def __str__(self) -> str:
        remarks = [f"[{finding.code}] {finding.message}" for finding in self.findings] or ["Nothing flagged."]
        remarks += [f"Note: {note}" for note in self.notes]
        if (spent := self.judge_usage).calls:
            cost = "" if spent.cost_usd is None else f", for {dollars(spent.cost_usd)}"
            remarks.append(f"The judges made {spent.calls:,} calls of {spent.total_tokens:,} tokens in all{cost}.")
        wrapped = [textwrap.fill(text, _TEXT_WIDTH, subsequent_indent="  ", break_long_words=False) for text in remarks]
        table = [_row("trial", "score", "total", "answer"), *map(_row_of, self.probes)]
        return encodable("\n".join([self.rubric, "", *table, "", *wrapped]))


def _row_of(probe: Probe) -> str:
    value = "error" if probe.error else "skipped" if probe.value is None else f"{probe.value:.4g}"
    total = "unscored" if probe.total_reward is None else f"{probe.total_reward:.4g}"
    answer = "" if probe.answer is None else repr(probe.answer[:_ANSWER_WIDTH])
    if len(answer) > _ANSWER_WIDTH:
        answer = f"{answer[: _ANSWER_WIDTH - 3]}..."
    return _row(probe.name, value, total, answer)


def _row(name: str, value: str, total: str, answer: str) -> str:
    return f"{name:<20}{value:>10} {total:>10}  {answer}".rstrip()
