"""All that goes over a recorded run again: resuming it, replaying its code, and scoring it anew.

The engine knows nothing of these. A resume wraps its model caller, its cells' host and its event sink.
"""

from rlmenv.replay.prompts import replay_prompts, replay_prompts_async
from rlmenv.replay.replaying import Divergence, Replay, replay_trace, replay_trace_async
from rlmenv.replay.rescoring import Rescored, rescore_trace, rescore_trace_async

__all__ = [
    "Divergence",
    "Replay",
    "Rescored",
    "replay_prompts",
    "replay_prompts_async",
    "replay_trace",
    "replay_trace_async",
    "rescore_trace",
    "rescore_trace_async",
]
