"""What an evaluation's own records need from a runner's setup."""

from rlmenv.rlm.conversation import Setup
from rlmenv.rlm.recording import Recording
from rlmenv.trace.credentials import Credentials


def recording_of(setup: Setup, seed: int = 0) -> Recording:
    return Recording(setup.options, setup.model, setup.sub_model, setup.rubric, seed)


def credentials_of(setup: Setup) -> Credentials:
    return Credentials(recording_of(setup).secrets())
