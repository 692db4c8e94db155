"""Find the faults that show in the way in which a rubric's tree is put together."""

from collections.abc import Iterator

from rlmenv.audit.report import Finding, Probe
from rlmenv.rubrics import Rubric


def faults_in_structure(rubric: Rubric, probes: list[Probe]) -> Iterator[Finding]:
    """Give the findings for every part of the tree."""
    yield from _repeated_steps(rubric)
    for path, member in [("", rubric), *rubric.named_rubrics()]:
        for check in (_gate_in_sum, _missed_steps, _hidden_outage):
            yield from check(path, member)
        yield from _dropped_penalty(path, member, probes)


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
    if hasattr(rubric, "_client") and getattr(rubric, "on_error", "raise") != "raise":
        yield Finding(
            "outage-is-a-reward",
            f"{path or rubric._rubric_label} turns an outage into its default_score, so right answers may be punished. "
            'Use on_error="raise", or drop the episodes that have failed_scores.',
        )
