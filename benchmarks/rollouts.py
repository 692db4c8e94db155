"""The speed of `roll_out`, and the tokens that branching saves: `python -m benchmarks.rollouts`.

The sampler is a script that takes 1 s a call. The tokenizer, the chat template, the loop and the sandbox are real. It
exits with 1 if a reward is wrong, or if 256 rollouts take over 1.3 times the ideal.
"""

import asyncio
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

from transformers import AutoTokenizer

from rlmenv.tasks import TaskSpec, load_tasks
from rlmenv.train import Sample, roll_out, roll_out_branches

ROLLOUTS, WIDTH, DELAY_S, REPEATS, GROUP = 256, 64, 1.0, 3, 8
IDEAL_S = ROLLOUTS / WIDTH * 3 * DELAY_S  # A turn, a batch of sub-calls, and a turn.
MOST_OVER_IDEAL = 1.3

LOOK = "print(context[:200])"
ASK = "size = len(context) // 8\nreplies = llm_query_batched([context[n * size : (n + 1) * size] for n in range(8)])"
ANSWER = "FINAL(replies.count('yes'))"


class Script:
    """A sampler whose root writes `cells`, and which counts the tokens that it reads and writes."""

    def __init__(self, tokenizer: Any, cells: Sequence[str], delay_s: float = 0.0) -> None:
        self.tokens = 0
        self._end, self._delay_s = tokenizer.eos_token_id, delay_s
        self._replies = [tokenizer.encode(f"```repl\n{cell}\n```") for cell in cells]
        self._yes, self._root = tokenizer.encode("yes"), tokenizer.encode("<|im_start|>system\nYou answer a task")

    async def sample(self, prompt_ids: list[int], *, max_tokens: int, stop: Sequence[str]) -> Sample:
        await asyncio.sleep(self._delay_s)
        is_root = prompt_ids[: len(self._root)] == self._root
        ids = [*(self._replies[prompt_ids.count(self._end) // 2 - 1] if is_root else self._yes), self._end]
        self.tokens += len(prompt_ids) + len(ids)
        return Sample(ids, [0.0] * len(ids))


def eight_replies(action: Any, observation: Any) -> float:
    return float(observation.metadata["final_answer"] == "8")


async def time_rollouts(tokenizer: Any) -> float:
    tasks, slots = load_tasks("count", sizes="4KB", count=ROLLOUTS // GROUP), asyncio.Semaphore(WIDTH)
    sampler = Script(tokenizer, [ASK, ANSWER], DELAY_S)

    async def play(task: TaskSpec) -> None:
        async with slots:
            rollout = await roll_out(task, sampler, tokenizer, rubric=eight_replies)
        assert rollout.reward == 1 and len(rollout.sequences) == 9, rollout.outcome

    started = time.perf_counter()
    await asyncio.gather(*(play(task) for task in tasks for _ in range(GROUP)))
    return time.perf_counter() - started


async def count_tokens(tokenizer: Any, name: str, cells: Sequence[str]) -> None:
    [task], apart, forked = (
        load_tasks("count", sizes="40KB", count=1),
        Script(tokenizer, cells),
        Script(tokenizer, cells),
    )
    rollouts = [await roll_out(task, apart, tokenizer, rubric=eight_replies) for _ in range(GROUP)]
    rollouts += await roll_out_branches(task, forked, tokenizer, turn=2, count=GROUP, rubric=eight_replies)
    assert [rollout.reward for rollout in rollouts] == [1] * 2 * GROUP
    saved = 1 - forked.tokens / apart.tokens
    print(f"{name:<28} {apart.tokens:,} tokens apart, {forked.tokens:,} branched at turn 2: {saved:.0%} saved")


async def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    await count_tokens(tokenizer, "Sub-calls in turn 1 of 2", [ASK, ANSWER])
    await count_tokens(tokenizer, "Sub-calls in turn 2 of 3", [LOOK, ASK, ANSWER])
    times = [await time_rollouts(tokenizer) for _ in range(REPEATS)]
    ratio = statistics.median(times) / IDEAL_S
    print(f"{ROLLOUTS} rollouts: {statistics.median(times):.2f} s (from {min(times):.2f} to {max(times):.2f} s)")
    print(f"{'met' if ratio <= MOST_OVER_IDEAL else 'MISSED':<6} {ratio:.2f}x the ideal, at most {MOST_OVER_IDEAL}x")
    return int(ratio > MOST_OVER_IDEAL)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
