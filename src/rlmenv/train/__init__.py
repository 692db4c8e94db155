"""Train models on the REPL: adapters for TRL, distillation data, and a whole recipe. Importing this loads no torch."""

from rlmenv.train.distillation import Exported, export_traces
from rlmenv.train.environments import REPLTools, REPLToolsFactory
from rlmenv.train.options import TrainOptions
from rlmenv.train.outcomes import Outcome
from rlmenv.train.pipeline import TrainResult, train
from rlmenv.train.rollouts import RLMRollouts
from rlmenv.train.testing import StageResult

__all__ = [
    "Exported",
    "Outcome",
    "REPLTools",
    "REPLToolsFactory",
    "RLMRollouts",
    "StageResult",
    "TrainOptions",
    "TrainResult",
    "export_traces",
    "train",
]
