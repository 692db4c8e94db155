"""End an environment's episode for an agent that has stopped without an answer."""

from rlmenv.env.repl_environment import REPLEnvironment
from rlmenv.types import REPLObservation, StopReason


async def give_up(env: REPLEnvironment) -> REPLObservation:
    """Score the episode as one that has used up its steps. The rubric is called once, and not for each step left."""
    episode = env._live()
    episode._require_idle()
    return await episode.give_up(StopReason.MAX_ITERATIONS, episode.max_iterations)
