"""Collect groups of rollouts from a server, in a plain loop that any OpenEnv trainer, such as torchforge, can use.

    rlmenv serve --tasks "count?split=train&size=1MB"
    python examples/remote_rollouts.py http://127.0.0.1:8000

Put your trainer's generator in place of `policy`, and send it the episodes with their advantages.
"""

import asyncio
import re
import statistics
import sys
from dataclasses import dataclass

from rlmenv import (
    RLM_SYSTEM_PROMPT,
    ExponentialDiscountingTrajectoryRubric,
    REPLEnv,
    extract_code_blocks,
    format_observations,
)

TASK_IDS = ["count-train-1MB-0-0", "count-train-1MB-0-1"]
GROUP_SIZE = 2


class Credit(ExponentialDiscountingTrajectoryRubric):
    """Shares the server's last reward out over the steps."""

    def score_trajectory(self, trajectory):
        _, last_observation = trajectory[-1]
        return last_observation.reward


@dataclass
class Episode:
    messages: list[dict[str, str]]
    reward: float
    step_rewards: list[float]


async def policy(messages, sample):
    """A scripted stand-in for a model. It looks at the log and then counts; odd samples forget the service."""
    question = messages[1]["content"]
    if len(messages) == 2:
        return "```repl\nprint(context[:200])\n```"
    level = re.search("DEBUG|INFO|WARN|ERROR", question)[0]
    service = re.search(r"the (\w+) service|(?:service|from) (\w+)", question)
    wanted = f"level={level} " + ("" if sample % 2 else f"service={service[service.lastindex]} ")
    return f"```repl\nFINAL(context.count({wanted!r}))\n```"


async def play(base_url, task_id, sample):
    """One episode. A failure of the server or its sub-model raises, so it never turns into a reward."""
    credit = Credit(gamma=0.9)
    async with REPLEnv(base_url) as env:
        step = await env.reset(task_id=task_id, max_iterations=6)  # The answer stays on the server.
        messages = [{"role": "system", "content": RLM_SYSTEM_PROMPT}]
        while not step.done:
            messages.append({"role": "user", "content": format_observations([step.observation])})
            reply = await policy(messages, sample)
            messages.append({"role": "assistant", "content": reply})
            code = "\n".join(extract_code_blocks(reply))
            step = await env.execute(code)
            credit(code, step.observation)
    for flag in ("outage", "failed_scores", "unscored"):
        if cause := step.observation.metadata.get(flag):
            raise RuntimeError(f"The reward of {task_id} does not count: {cause}")
    return Episode(messages, step.reward, credit.compute_step_rewards())


async def main(base_url):
    for task_id in TASK_IDS:
        group = await asyncio.gather(*(play(base_url, task_id, sample) for sample in range(GROUP_SIZE)))
        baseline = statistics.fmean(episode.reward for episode in group)
        for episode in group:
            advantage = episode.reward - baseline
            print(f"{task_id}: reward {episode.reward}, advantage {advantage:+}, by step {episode.step_rewards}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    asyncio.run(main(sys.argv[1]))
