"""Check a recorded run without a model: run its code again, or score it again."""

from rlmenv.replay.running import Replay, replay_trace, replay_trace_async
from rlmenv.replay.scoring import Rescored, rescore_trace, rescore_trace_async
from rlmenv.rlm.rerun import Divergence

__all__ = [
    "Divergence",
    "Replay",
    "Rescored",
    "replay_trace",
    "replay_trace_async",
    "rescore_trace",
    "rescore_trace_async",
]
