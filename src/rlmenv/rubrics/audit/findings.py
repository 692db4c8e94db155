"""The faults that an audit looks for, in a rubric's shape and in its scores."""

from collections.abc import Iterator
from dataclasses import dataclass

from rlmenv.rubrics.audit.probes import Probe, Trial, is_judge
from rlmenv.rubrics.base import Rubric
from rlmenv.rubrics.score import ScoreStatus

# Of the gap between a wrong answer and the right one. An F1 score rightly leaves a long list a little.
_HARMLESS_LIST_SHARE = 0.25
_HARMLESS_WRONG_SHARE = 0.5


@dataclass(frozen=True, slots=True)
class Finding:
    """One fault. `code` is stable, for scripts; `message` says what happens and what to do."""

    code: str
    message: str


def find_faults(rubric: Rubric, probes: list[Probe]) -> list[Finding]:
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
    if is_judge(rubric) and getattr(rubric, "on_error", "raise") != "raise":
        yield Finding(
            "outage-is-a-reward",
            f"{path or rubric._rubric_label} turns an outage into its default_score, so right answers may be punished. "
            'Use on_error="raise", or drop the episodes that have failed_scores.',
        )
