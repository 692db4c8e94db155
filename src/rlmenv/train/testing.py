"""Test a model between the stages of training, with `rlmenv eval`'s engine and batched generation."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rlmenv.errors import RLMEnvError
from rlmenv.eval import evaluate, read_results, read_summary
from rlmenv.tasks import TaskSet
from rlmenv.train.models import load_for_testing
from rlmenv.train.options import TrainOptions
from rlmenv.train.policy import Policy
from rlmenv.train.sampling import Sampler

BASELINE = "truncated"

_BATCH_SIZE = 25
_BASELINE_BATCH_SIZE = 8
_MAX_LLM_CALLS = 32


@dataclass(frozen=True)
class StageResult:
    """How one stage's model did on one set of tasks.

    Attributes:
        stage: "before", "truncated" (the untrained model with no REPL), "warm_start" or "grpo".
        split: "test" or "unseen".
        tasks: How many were scored.
        mean_reward: `None` if none was.
        interval: The mean's 95% interval.
        by_family: The mean reward in each family.
    """

    stage: str
    split: str
    tasks: int
    mean_reward: float | None
    interval: tuple[float, float] | None
    by_family: dict[str, float]


def run_tests(
    stage: str, model: str, sets: Mapping[str, TaskSet], options: TrainOptions, folder: Path, say: Callable[[str], None]
) -> list[StageResult]:
    """Decode greedily on each set. Results that `folder` has already are kept, and the model loads only for others."""
    sampler, tested = None, []
    for split, tasks in sets.items():
        out = folder / f"{stage}-{split}"
        if not _is_complete(out):
            say(f"Testing {stage} on {len(tasks):,} {split} tasks")
            sampler = sampler or Sampler(*load_for_testing(model))
            sampler.name = stage  # Not a path, so that the run's folder can be moved.
            _evaluate(sampler, tasks, options, out, plain=stage == BASELINE)
        tested.append(_read(stage, split, tasks, out))
    return tested


def _is_complete(out: Path) -> bool:
    return (out / "summary.json").exists() and not ((summary := read_summary(out)).missing or summary.errors)


def _evaluate(sampler: Sampler, tasks: TaskSet, options: TrainOptions, out: Path, *, plain: bool) -> None:
    window = min(options.baseline_tokens, sampler.window or options.baseline_tokens)
    method: dict[str, Any] = {"methods": "plain", "context_window": window} if plain else {}
    batch_size = _BASELINE_BATCH_SIZE if plain else _BATCH_SIZE
    with Policy(sampler, max_tokens=options.max_tokens, batch_size=batch_size) as policy:
        summary = evaluate(
            tasks,
            policy,
            out=out,
            concurrency=2 * batch_size,
            max_iterations=options.max_iterations,
            max_llm_calls=_MAX_LLM_CALLS,
            seed=options.seed,
            **method,
        )
    if summary.errors:
        cause = next(iter(summary.error_messages))
        raise RLMEnvError(f"{summary.errors:,} test episodes failed ({cause}). Run the same command to try them again.")


def _read(stage: str, split: str, tasks: TaskSet, out: Path) -> StageResult:
    rewards = defaultdict(list)
    for result in read_results(out):
        if result.reward is not None and (family := tasks[result.position].metadata.get("family")):
            rewards[str(family)].append(result.reward)
    summary = read_summary(out)
    by_family = {family: statistics.fmean(values) for family, values in sorted(rewards.items())}
    return StageResult(stage, split, summary.tasks, summary.mean_reward, summary.interval, by_family)
