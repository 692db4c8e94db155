"""Run a model on many tasks, on this machine or a Ray cluster, and account for every episode."""

from rlmenv.eval.comparison import Comparison, compare
from rlmenv.eval.evaluation import evaluate, evaluate_async
from rlmenv.eval.methods import COMPARISON
from rlmenv.eval.results import EpisodeResult, Status, read_results
from rlmenv.eval.schedule import EvalProgress, EvalStoppedError
from rlmenv.eval.summary import Component, EvalSummary, Figures, SizeGroup, Spread, read_summary

__all__ = [
    "COMPARISON",
    "Comparison",
    "Component",
    "EpisodeResult",
    "EvalProgress",
    "EvalStoppedError",
    "EvalSummary",
    "Figures",
    "SizeGroup",
    "Spread",
    "Status",
    "compare",
    "evaluate",
    "evaluate_async",
    "read_results",
    "read_summary",
]
