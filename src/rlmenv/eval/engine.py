"""An evaluation's hold on the runner's engine."""

from typing import Any

from rlmenv.rlm.conversation import Setup
from rlmenv.rlm.model import ModelLike
from rlmenv.rlm.recording import Recording
from rlmenv.rlm.runner import LocalRLMRunner
from rlmenv.trace.credentials import Credentials


def make_setup(model: ModelLike, runner_options: dict[str, Any]) -> Setup:
    """The runner's checked options and loaded clients. Each episode varies a copy, so models load once."""
    return LocalRLMRunner(model, **runner_options).setup()


def recording_of(setup: Setup, seed: int = 0) -> Recording:
    return Recording(setup.options, setup.model, setup.sub_model or setup.model, setup.rubric, seed)


def credentials_of(setup: Setup) -> Credentials:
    return Credentials(recording_of(setup).secrets())
