"""Run a model on many tasks, on this machine or a Ray cluster, and account for every episode."""

from rlmenv.eval.evaluation import evaluate, evaluate_async
from rlmenv.eval.folder import read_results
from rlmenv.eval.methods import COMPARISON
from rlmenv.eval.records import EpisodeResult, Status
from rlmenv.eval.schedule import EvalProgress, EvalStoppedError
from rlmenv.eval.statistics import Spread
from rlmenv.eval.summary import Component, EvalSummary, Figures, read_summary

__all__ = [
    "COMPARISON",
    "Component",
    "EpisodeResult",
    "EvalProgress",
    "EvalStoppedError",
    "EvalSummary",
    "Figures",
    "Spread",
    "Status",
    "evaluate",
    "evaluate_async",
    "read_results",
    "read_summary",
]
