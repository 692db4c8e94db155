"""Rubrics are rewards built as trees of small parts. They work alone, and with any environment.

`tree.py` lists the core's modules.
"""

from rlmenv.rubrics.base import HookHandle, Rubric, as_rubric
from rlmenv.rubrics.containers import Gate, RubricDict, RubricList, Sequential, WeightedSum
from rlmenv.rubrics.judge import LLMJudge
from rlmenv.rubrics.oolong import OolongRubric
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
    "CodeExecutionRubric",
    "CustomMetricRubric",
    "ExactMatchRubric",
    "ExponentialDiscountingTrajectoryRubric",
    "FuzzyMatchRubric",
    "Gate",
    "HookHandle",
    "LLMJudge",
    "NumericRubric",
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
