"""This package trains models on the REPL, with rollouts for any trainer, adapters, and a whole recipe.

Importing it loads no torch.
"""

import importlib
from typing import TYPE_CHECKING

from rlmenv.train.dependencies import require_train_extra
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

if TYPE_CHECKING:
    from rlmenv.train.trl_async import AsyncRLMTrainer as AsyncRLMTrainer
    from rlmenv.train.trl_trainer import RLMTrainer as RLMTrainer

# These subclass TRL's trainers, so they load on first use. They are not in `__all__`, which needs no extra.
_TRAINERS = {"AsyncRLMTrainer": "trl_async", "RLMTrainer": "trl_trainer"}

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


def __getattr__(name: str) -> object:
    if name not in _TRAINERS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_train_extra()
    return getattr(importlib.import_module(f"{__name__}.{_TRAINERS[name]}"), name)
