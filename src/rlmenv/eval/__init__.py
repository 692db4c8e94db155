"""Run a model on many tasks, on this machine or a Ray cluster, and account for every episode."""

from rlmenv.eval.evaluation import evaluate, evaluate_async
from rlmenv.eval.folder import read_results
from rlmenv.eval.methods import COMPARISON
from rlmenv.eval.records import EpisodeResult, Status
from rlmenv.eval.schedule import EvalProgress, EvalStoppedError
from rlmenv.eval.summary import EvalSummary, read_summary

__all__ = [
    "COMPARISON",
    "EpisodeResult",
    "EvalProgress",
    "EvalStoppedError",
    "EvalSummary",
    "Status",
    "evaluate",
    "evaluate_async",
    "read_results",
    "read_summary",
]
