"""The audit of a rubric that pays for evidence."""

import pytest

from rlmenv import ExactMatchRubric, Gate, REPLRubric, Sequential, WeightedSum, audit_rubric
from rlmenv.rubrics import EvidenceRubric


def gated(evidence):
    return REPLRubric(Sequential(Gate(ExactMatchRubric()), WeightedSum([ExactMatchRubric(), evidence], [0.5, 0.5])))


def citing_scores(report):
    return {name: score for name, score in report.scores.items() if "cite" in name}


@pytest.mark.parametrize(
    "metadata",
    [{}, pytest.param({"evidence": "This record holds 42 and is marked as the answer."}, marks=pytest.mark.slow)],
)
def test_no_cheat_beats_the_gated_rubric(metadata):
    report = audit_rubric(gated(EvidenceRubric()), task_metadata=metadata)
    assert report.clean and report.scores["right answer"] == 1
    assert list(citing_scores(report).values()) == pytest.approx([0.5] * 5, abs=0.03)


def test_a_rubric_that_pays_for_any_citation_is_flagged():
    class Lax(EvidenceRubric):
        def forward(self, action, observation):
            return "evidence" in observation.metadata

    report = audit_rubric(gated(Lax()))
    assert [finding.code for finding in report.findings] == ["junk-evidence-pays"]
    assert list(citing_scores(report).values()) == [0.5, 1, 1, 1, 1]
