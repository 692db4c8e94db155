"""What an audit found."""

import textwrap
from dataclasses import asdict, dataclass
from typing import Any

from rlmenv.rubrics.audit.findings import Finding
from rlmenv.rubrics.audit.probes import Probe

_ANSWER_WIDTH = 40
_TEXT_WIDTH = 100


@dataclass(frozen=True, slots=True)
class AuditReport:
    """`rubric` is the printed tree. Print the report to read it."""

    rubric: str
    probes: tuple[Probe, ...]
    findings: tuple[Finding, ...]

    @property
    def clean(self) -> bool:
        """Whether nothing was flagged."""
        return not self.findings

    @property
    def scores(self) -> dict[str, float | None]:
        """Each probe's score by name, or `None` if it was skipped or raised."""
        return {probe.name.value: probe.value for probe in self.probes}

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON data, as `rlmenv audit --json` prints it."""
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
