"""This package trains models on the REPL, with rollouts for any trainer, adapters, and a whole recipe.

Importing it loads no torch.
"""

from rlmenv.train.distillation import Exported, export_traces
from rlmenv.train.environments import REPLTools, REPLToolsFactory
from rlmenv.train.outcomes import Outcome
from rlmenv.train.pipeline import StageResult, TrainResult, train
from rlmenv.train.recipe import TrainOptions
from rlmenv.train.rollouts import roll_out, roll_out_branches
from rlmenv.train.server_sampler import ServerSampler
from rlmenv.train.transformers_sampler import TransformersSampler
from rlmenv.train.trl_rollouts import RLMRollouts
from rlmenv.train.types import Rollout, Sample, TokenSampler, TokenSequence

__all__ = [
    "Exported",
    "Outcome",
    "REPLTools",
    "REPLToolsFactory",
    "RLMRollouts",
    "Rollout",
    "Sample",
    "ServerSampler",
    "StageResult",
    "TokenSampler",
    "TokenSequence",
    "TrainOptions",
    "TrainResult",
    "TransformersSampler",
    "export_traces",
    "roll_out",
    "roll_out_branches",
    "train",
]
