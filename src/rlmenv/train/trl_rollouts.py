"""TRL's `rollout_func`: the real model loop, with the model under training as its client."""

import os
from collections.abc import Sequence
from functools import partial
from random import Random
from typing import Any

from rlmenv.concurrency import gather_or_cancel, run_blocking
from rlmenv.errors import ConfigError, InputError
from rlmenv.options import Count, check
from rlmenv.tasks import TaskSet, load_tasks
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.outcomes import LogMetric, Outcome, UnscoredShare, log_outcomes
from rlmenv.train.policy import Policy
from rlmenv.train.rollouts import RolloutPlayer
from rlmenv.train.transformers_sampler import TransformersSampler
from rlmenv.train.types import Rollout, TokenSequence

_PLAIN_SAMPLING: dict[str, Any] = {
    "use_vllm": False,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "generation_kwargs": {},
    "chat_template_kwargs": {},
}


class RLMRollouts:
    """A `rollout_func` for TRL's `GRPOTrainer`, with its `reward_funcs` (`reward`) and `dataset()`.

    `tasks` is a `TaskSet`, or a source for `load_tasks`, of which a family's train split is used. `max_tokens` bounds
    one reply, and `batch_size` the replies sampled at once. With `step_rewards`, an episode's reward is the sum of
    its steps' rewards, and not the last one. `options` are those of `LocalRLMRunner`; the rubric is each task's own
    unless they name one.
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
        **options: Any,
    ) -> None:
        check("batch_size", batch_size, Count)
        self.tasks = tasks if isinstance(tasks, TaskSet) else load_tasks(tasks, split="train")
        options = {"max_iterations": max_iterations, "max_llm_calls": max_llm_calls, **options}
        self._player = RolloutPlayer(max_tokens=max_tokens, step_rewards=step_rewards, **options)
        self._player.require_hidden(self.tasks)
        self._batch_size = batch_size
        self._unscored = UnscoredShare()

    def dataset(self) -> Any:
        """Make a dataset with a row for each task. TRL hands a `rollout_func` only prompts, so each is a task's id."""
        return dataset_of([{"prompt": task.id} for task in self.tasks])

    def __call__(self, prompts: Sequence[str], trainer: Any) -> dict[str, list[Any]]:
        """Play one episode for each prompt with the trainer's model."""
        import torch
        from trl.models.utils import unwrap_model_for_generation

        _require_supported(trainer)
        arguments = trainer.args
        tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
        seed = int(torch.randint(2**62, ()))  # From the stream that a checkpoint restores.
        with unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as model:
            was_training = model.training
            try:
                settings = {"temperature": arguments.temperature, "batch_size": self._batch_size, "seed": seed}
                with TransformersSampler(model.eval(), tokenizer, **settings) as sampler:
                    policy = Policy(sampler, tokenizer)
                    rollouts = self._play(prompts, policy, seed, arguments.max_completion_length)
            finally:
                model.train(was_training)
        return trl_columns(rollouts, policy.end_tokens[0])

    def reward(self, outcome: Sequence[Outcome], log_metric: LogMetric, **_: Any) -> list[float | None]:
        """Give each episode's reward, or `None` for one that could not be scored, and log the components."""
        log_outcomes(outcome, log_metric)
        for ending in outcome:
            self._unscored.add(ending)
        return [ending.reward for ending in outcome]

    def _play(
        self, task_ids: Sequence[str], policy: Policy, seed: int = 0, max_completion_length: int | None = None
    ) -> list[Rollout]:
        """Play an episode for each id, all at once. Raises if every one of them fails."""
        if not all(isinstance(task_id, str) for task_id in task_ids):
            raise InputError("Each prompt must be a task's id. Give GRPOTrainer train_dataset=rollouts.dataset().")
        tasks, seeds = [self.tasks.get(task_id) for task_id in task_ids], Random(seed)
        play = partial(self._player.play, policy=policy, one_sequence=True, max_completion_length=max_completion_length)
        rollouts = run_blocking(gather_or_cancel(play(task, seed=seeds.getrandbits(32)) for task in tasks))
        errors = [rollout.error for rollout in rollouts if rollout.error is not None]
        if errors and len(errors) == len(rollouts):
            raise errors[0]
        return rollouts


def _require_supported(trainer: Any) -> None:
    """Refuse the settings that TRL would pass over, or misapply, in silence."""
    arguments = trainer.args
    if changed := [name for name, plain in _PLAIN_SAMPLING.items() if getattr(arguments, name) not in (plain, None)]:
        raise ConfigError(f"RLMRollouts samples by temperature alone. Leave {', '.join(changed)} out of GRPOConfig.")
    if arguments.mask_truncated_completions:
        raise ConfigError(
            "TRL takes a reply that ends at its code block for a truncated one, and would learn from none. "
            "Leave mask_truncated_completions out of GRPOConfig."
        )
    if trainer.tools:
        raise ConfigError(
            "With tools or an environment_factory, TRL would train on the REPL's output too. "
            "Leave them out of GRPOTrainer, and give RLMRollouts any tools."
        )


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
