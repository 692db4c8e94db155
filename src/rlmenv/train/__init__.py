"""This package trains models on the REPL, with adapters for TRL, distillation data and a whole recipe.

Importing it loads no torch.
"""

from rlmenv.train.distillation import Exported, export_traces
from rlmenv.train.environments import REPLTools, REPLToolsFactory
from rlmenv.train.outcomes import Outcome
from rlmenv.train.pipeline import StageResult, TrainResult, train
from rlmenv.train.recipe import TrainOptions
from rlmenv.train.server_sampler import ServerSampler
from rlmenv.train.trl_rollouts import RLMRollouts

__all__ = [
    "Exported",
    "Outcome",
    "REPLTools",
    "REPLToolsFactory",
    "RLMRollouts",
    "ServerSampler",
    "StageResult",
    "TrainOptions",
    "TrainResult",
    "export_traces",
    "train",
]
