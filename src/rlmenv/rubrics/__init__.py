"""Rubrics are rewards built as trees of small parts. They work alone, and with any environment.

`tree.py` lists the core's modules.
"""

from rlmenv.rubrics.accepted import AllOfRubric, AnyOfRubric, FinalNumberRubric
from rlmenv.rubrics.base import HookHandle, Rubric, as_rubric
from rlmenv.rubrics.checklist import ChecklistJudge
from rlmenv.rubrics.choice import ChoiceRubric
from rlmenv.rubrics.containers import Gate, RubricDict, RubricList, Sequential, WeightedSum
from rlmenv.rubrics.cost import CostPenalty
from rlmenv.rubrics.equal_math import MathRubric
from rlmenv.rubrics.evidence import EvidenceRubric
from rlmenv.rubrics.judge import LLMJudge
from rlmenv.rubrics.oolong import OolongRubric
from rlmenv.rubrics.oolong_official import OolongOfficialRubric
from rlmenv.rubrics.outcomes import (
    CustomMetricRubric,
    ExactMatchRubric,
    FuzzyMatchRubric,
    NumericRubric,
    OutcomeRubric,
    SetF1Rubric,
    TokenF1Rubric,
)
from rlmenv.rubrics.repl import CodeExecutionRubric, REPLRubric
from rlmenv.rubrics.score import Score, ScoreError, ScoreStatus, failed, skipped
from rlmenv.rubrics.task import TaskInfo
from rlmenv.rubrics.trajectory import ExponentialDiscountingTrajectoryRubric, TrajectoryRubric

__all__ = [
    "AllOfRubric",
    "AnyOfRubric",
    "ChecklistJudge",
    "ChoiceRubric",
    "CodeExecutionRubric",
    "CostPenalty",
    "CustomMetricRubric",
    "EvidenceRubric",
    "ExactMatchRubric",
    "ExponentialDiscountingTrajectoryRubric",
    "FinalNumberRubric",
    "FuzzyMatchRubric",
    "Gate",
    "HookHandle",
    "LLMJudge",
    "MathRubric",
    "NumericRubric",
    "OolongOfficialRubric",
    "OolongRubric",
    "OutcomeRubric",
    "REPLRubric",
    "Rubric",
    "RubricDict",
    "RubricList",
    "Score",
    "ScoreError",
    "ScoreStatus",
    "Sequential",
    "SetF1Rubric",
    "TaskInfo",
    "TokenF1Rubric",
    "TrajectoryRubric",
    "WeightedSum",
    "as_rubric",
    "failed",
    "skipped",
]
