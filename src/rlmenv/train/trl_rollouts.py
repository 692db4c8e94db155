"""TRL's `rollout_func`, which plays a batch of tasks with a trainer's policy."""

import os
from collections.abc import Callable, Collection, Sequence
from functools import partial
from random import Random
from typing import Any

from rlmenv.concurrency import gather_or_cancel, run_blocking
from rlmenv.errors import ConfigError, InputError
from rlmenv.llm.local import torch_seed
from rlmenv.options import Count, check
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.outcomes import LogMetric, Outcome, UnscoredShare, log_outcomes
from rlmenv.train.policy import Policy
from rlmenv.train.rollouts import RolloutPlayer
from rlmenv.train.types import KINDS, Kind, Rollout, TokenSequence


class RLMRollouts:
    """A `rollout_func` for `RLMTrainer` or TRL's `GRPOTrainer`, with its `reward_funcs` (`reward`) and `dataset()`.

    It can be pickled, as `AsyncRLMTrainer` requires, if its options can.

    Args:
        tasks: A `TaskSet`, or a source for `load_tasks`, of which a family's train split is used.
        max_iterations: The root's turns before the forced answer.
        max_llm_calls: The model calls of one episode.
        max_tokens: The longest reply.
        batch_size: The replies that are sampled at once, without vLLM.
        step_rewards: Whether an episode's reward is the sum of its steps' rewards, and not the last one.
        train_on: Which of `"root"`, `"child"` and `"subcall"` are trained. By default it is all that the trainer can
            train, which for a plain `GRPOTrainer` is the root.
        branch_at: The first turn that the episodes of a group do not share. By default they share none.
        **options: Those of `LocalRLMRunner`. The rubric is each task's own unless they name one.
    """

    def __init__(
        self,
        tasks: TaskSet | str | os.PathLike[str],
        *,
        max_iterations: int = 4,
        max_llm_calls: int | None = 32,
        max_tokens: int = 256,
        batch_size: int = 32,
        step_rewards: bool = False,
        train_on: Collection[Kind] | None = None,
        branch_at: int | None = None,
        **options: Any,
    ) -> None:
        check("batch_size", batch_size, Count)
        check("branch_at", branch_at, Count | None)
        self.tasks = tasks if isinstance(tasks, TaskSet) else load_tasks(tasks, split="train")
        options = {"max_iterations": max_iterations, "max_llm_calls": max_llm_calls, **options}
        kinds = KINDS if train_on is None else train_on
        self._player = RolloutPlayer(max_tokens=max_tokens, train_on=kinds, step_rewards=step_rewards, **options)
        self._player.require_hidden(self.tasks)
        self._batch_size, self._train_on, self._branch_at = batch_size, train_on, branch_at
        self._unscored = UnscoredShare()

    def dataset(self) -> Any:
        """Make a dataset with a row for each task. TRL hands a `rollout_func` only prompts, so each is a task's id."""
        return dataset_of([{"prompt": task.id} for task in self.tasks])

    def __call__(self, prompts: Sequence[str], trainer: Any) -> dict[str, list[Any]]:
        """Play one episode for each prompt with a plain `GRPOTrainer`'s policy, and give the root's sequence."""
        if self._branch_at is not None or set(self._train_on or ()) - {"root"}:
            raise ConfigError(
                "A plain GRPOTrainer takes one sequence for each episode, which is the root's from its first turn. "
                "Use rlmenv.train.RLMTrainer, or leave train_on and branch_at out."
            )
        return trl_columns(self._play_with(trainer, prompts, whole_tree=False), trainer.eos_token_ids[0])

    def reward(self, outcome: Sequence[Outcome], log_metric: LogMetric, **_: Any) -> list[float | None]:
        """Give each episode's reward, or `None` for one that could not be scored, and log the components."""
        log_outcomes(outcome, log_metric)
        for ending in outcome:
            self._unscored.add(ending)
        return [ending.reward for ending in outcome]

    def _play_with(self, trainer: Any, task_ids: Sequence[str], *, whole_tree: bool) -> list[Rollout]:
        """Play this process's share of a batch."""
        from accelerate.utils import gather_object

        from rlmenv.train.trl_sampling import policy_of, require_supported

        require_supported(trainer)
        seed = torch_seed()  # From the stream that a checkpoint restores.
        siblings = trainer.num_generations if self._branch_at and trainer.model.training else None
        with policy_of(trainer, batch_size=self._batch_size, seed=seed) as policy:
            limit = None if whole_tree else trainer.args.max_completion_length
            return self._play(
                task_ids, policy, seed, limit, whole_tree=whole_tree, siblings=siblings, gather=gather_object
            )

    def _play(
        self,
        task_ids: Sequence[str],
        policy: Policy,
        seed: int = 0,
        max_completion_length: int | None = None,
        *,
        whole_tree: bool = False,
        siblings: int | None = None,
        gather: Callable[[list[bool]], list[bool]] = list,
    ) -> list[Rollout]:
        """Play an episode for each id, all at once. With `siblings`, each run of so many ids is one task's branches.

        It raises if every episode fails. `gather` joins a list with those of the other processes, whose episodes count.
        """
        tasks, next_seed = [self._task(task_id) for task_id in task_ids], partial(Random(seed).getrandbits, 32)
        if siblings and self._branch_at:
            branch = partial(self._player.branch, policy=policy, turn=self._branch_at, count=siblings)
            groups = run_blocking(gather_or_cancel(branch(task, seed=next_seed()) for task in tasks[::siblings]))
            rollouts = [rollout for group in groups for rollout in group]
        else:
            play = partial(self._player.play, one_sequence=not whole_tree, max_completion_length=max_completion_length)
            rollouts = run_blocking(gather_or_cancel(play(task, policy, seed=next_seed()) for task in tasks))
        errors = [rollout.error for rollout in rollouts if rollout.error is not None]
        if all(gather([len(errors) == len(rollouts)])) and errors:
            raise errors[0]
        return rollouts

    def _task(self, prompt: object) -> TaskSpec:
        if not isinstance(prompt, str):
            raise InputError("Each prompt must be a task's id. Give the trainer train_dataset=rollouts.dataset().")
        return self.tasks.get(prompt)


def trl_columns(rollouts: Sequence[Rollout], filler: int) -> dict[str, list[Any]]:
    """Give what TRL takes from a `rollout_func`. It needs a token even of an episode that had no reply."""
    columns: dict[str, list[Any]] = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": []}
    for rollout in rollouts:
        root = next(iter(rollout.sequences), TokenSequence("root", "", 0, [filler] * 2, [0, 1], [0.0] * 2, 0.0))
        start = root.mask.index(1)
        columns["prompt_ids"].append(root.ids[:start])
        columns["completion_ids"].append(root.ids[start:])
        columns["logprobs"].append(root.logprobs[start:])
        # TRL counts a reward of None as 0 if another reward function gives a number, so such an episode is masked out.
        columns["env_mask"].append([own * bool(root.weight) for own in root.mask[start:]])
    return columns | {"outcome": [rollout.outcome for rollout in rollouts]}
