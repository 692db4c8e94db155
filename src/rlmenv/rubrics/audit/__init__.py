"""Try a rubric before training on it: score answers that a policy will find, and flag what can be gamed."""

from typing import Any

from rlmenv.errors import ConfigError
from rlmenv.rubrics.audit.findings import Finding, find_faults
from rlmenv.rubrics.audit.probes import MakeStep, Probe, run_probes
from rlmenv.rubrics.audit.report import AuditReport
from rlmenv.rubrics.base import as_rubric

__all__ = ["AuditReport", "Finding", "Probe", "audit_rubric"]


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
    probes = run_probes(tree, expected, wrong, make_step)
    return AuditReport(repr(tree), tuple(probes), tuple(find_faults(tree, probes)))
