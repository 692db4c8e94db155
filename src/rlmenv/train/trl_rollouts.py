"""TRL's `rollout_func`: the real model loop, with the model under training as its client."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random
from typing import Any

from rlmenv.concurrency import gather_or_cancel, in_thread, run_blocking
from rlmenv.context import ContextCache
from rlmenv.errors import ConfigError, ContextWindowError, InputError, ModelUnavailableError
from rlmenv.llm.base import LLMClient, Reply
from rlmenv.llm.generation import Sampler, reply_of
from rlmenv.options import Count, check
from rlmenv.rlm.models import resolve_client
from rlmenv.rubrics.score import ScoreError
from rlmenv.runner.conversation import play_for_reward
from rlmenv.runner.runner import make_setup
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.trace.events import Event, StepFinished
from rlmenv.train.dependencies import dataset_of
from rlmenv.train.outcomes import NO_SCORE, LogMetric, Outcome, UnscoredShare, log_outcomes, unscored
from rlmenv.train.policy import Policy
from rlmenv.train.step_rewards import RewardChoice
from rlmenv.train.transcript import Transcript
from rlmenv.types import Message

_PLAIN_SAMPLING: dict[str, Any] = {
    "use_vllm": False,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": None,
    "repetition_penalty": 1.0,
    "generation_kwargs": {},
    "chat_template_kwargs": {},
}


@dataclass(frozen=True)
class Rollout:
    """One episode: its ids, how it ended, and the failure that left it unscored, if one did."""

    transcript: Transcript
    outcome: Outcome
    error: Exception | None = None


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
        check("max_tokens", max_tokens, Count)
        check("batch_size", batch_size, Count)
        self.tasks = tasks if isinstance(tasks, TaskSet) else load_tasks(tasks, split="train")
        options = {"max_iterations": max_iterations, "max_llm_calls": max_llm_calls, **options}
        self._player = RolloutPlayer(
            self.tasks, options, max_tokens=max_tokens, batch_size=batch_size, step_rewards=step_rewards
        )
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
                sampler = Sampler(model.eval(), tokenizer, arguments.temperature)
                rollouts = self._player.play(prompts, sampler, seed, arguments.max_completion_length)
            finally:
                model.train(was_training)
        return trl_columns(rollouts, sampler.end_tokens[0])

    def reward(self, outcome: Sequence[Outcome], log_metric: LogMetric, **_: Any) -> list[float | None]:
        """Give each episode's reward, or `None` for one that could not be scored, and log the components."""
        log_outcomes(outcome, log_metric)
        for ending in outcome:
            self._unscored.add(ending)
        return [ending.reward for ending in outcome]


class RolloutPlayer:
    """The player of a batch of tasks with one sampler. It knows no trainer. `options` are those of `LocalRLMRunner`."""

    def __init__(
        self,
        tasks: TaskSet,
        options: Mapping[str, Any],
        *,
        max_tokens: int,
        batch_size: int,
        step_rewards: bool = False,
    ) -> None:
        if "trace" in options:
            raise ConfigError("Rollouts are not traced. Leave `trace` out, and watch them with `on_event`.")
        self._tasks, self._max_tokens, self._batch_size = tasks, max_tokens, batch_size
        self._options = dict(options)
        for name in ("rubric", "sub_model"):
            if self._options.get(name) is None:
                self._options.pop(name, None)
        if isinstance(sub_model := options.get("sub_model"), str):  # One client for all episodes, not one each.
            base_url = self._options.pop("base_url", None)
            self._options["sub_model"] = resolve_client(sub_model, "sub_model", base_url=base_url)
        setup = make_setup(LLMClient(), self._options)  # A bad option fails here, not after the model has loaded.
        require_out_of_reach(setup.options.episode.sandbox, tasks.files)
        self._rewards = RewardChoice(step_rewards, self._options.get("rubric"))

    def play(
        self, task_ids: Sequence[str], sampler: Sampler, seed: int = 0, max_completion_length: int | None = None
    ) -> list[Rollout]:
        """Play an episode for each id, all at once. Raises if every one of them fails."""
        if not all(isinstance(task_id, str) for task_id in task_ids):
            raise InputError("Each prompt must be a task's id. Give GRPOTrainer train_dataset=rollouts.dataset().")
        tasks = [self._tasks.get(task_id) for task_id in task_ids]
        with Policy(sampler, max_tokens=self._max_tokens, batch_size=self._batch_size, seed=seed) as policy:
            recorders = [_Recorder(policy, Random(f"{seed}/{n}"), max_completion_length) for n in range(len(tasks))]
            rollouts = run_blocking(self._play_all(tasks, recorders))
        errors = [rollout.error for rollout in rollouts if rollout.error is not None]
        if errors and len(errors) == len(rollouts):
            raise errors[0]
        return rollouts

    async def _play_all(self, tasks: list[TaskSpec], recorders: list["_Recorder"]) -> list[Rollout]:
        contexts = ContextCache()
        return await gather_or_cancel(self._play(*pair, contexts) for pair in zip(tasks, recorders, strict=True))

    async def _play(self, task: TaskSpec, recorder: "_Recorder", contexts: ContextCache) -> Rollout:
        setup = make_setup(recorder, {"rubric": task.rubric(), "sub_model": recorder.policy} | self._options)
        earlier: list[float] = []

        def note_reward(event: Event) -> None:  # A child's steps have no reward.
            if isinstance(event, StepFinished) and event.stop_reason is None and event.reward is not None:
                earlier.append(event.reward)

        setup = replace(setup, sinks=(*setup.sinks, note_reward))
        async with contexts.holding(task.context_key, partial(in_thread, task.load_context)) as context:
            question = task.as_task(context)
            result = await play_for_reward(setup, question, seed=recorder.random.getrandbits(32))
        if result.reward is None or result.score is None:
            error = result.exception or ScoreError(f"{task.id}: {result.outage or NO_SCORE}")
            return Rollout(recorder.transcript, unscored(task.id, result.outage), error)
        scores = {name: part.value for name, part in result.score.walk()}
        reward, answered = self._rewards.choose(earlier, result.reward), result.final_answer is not None
        return Rollout(recorder.transcript, Outcome(reward, scores, answered, result.iterations))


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
    transcripts = [rollout.transcript for rollout in rollouts]
    # TRL counts a reward of None as 0 if another reward function gives a number, so such an episode is masked out.
    masks = [[own * (rollout.error is None) for own in rollout.transcript.mask] for rollout in rollouts]
    return {
        "prompt_ids": [transcript.prompt_ids or [filler] for transcript in transcripts],
        "completion_ids": [transcript.completion_ids or [filler] for transcript in transcripts],
        "logprobs": [transcript.logprobs or [0.0] for transcript in transcripts],
        "env_mask": [mask or [0] for mask in masks],
        "outcome": [rollout.outcome for rollout in rollouts],
    }


class _Recorder(LLMClient):
    """The root model of one episode. It states no window, since compaction would rewrite the ids being recorded."""

    def __init__(self, policy: Policy, random: Random, max_completion_length: int | None) -> None:
        super().__init__("local")
        self.policy, self.random = policy, random
        self.transcript = Transcript(policy.sampler.encoder, policy.sampler.end_tokens)
        self.model, self.max_tokens, self.price = policy.model, policy.max_tokens, policy.price
        self.small, self.briefing = policy.small, policy.briefing
        self._max_completion_length = max_completion_length
        self._is_full = False

    async def chat(
        self,
        messages: Sequence[Message],
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
    ) -> Reply:
        prompt = self.transcript.prompt_for(messages)
        longest = min([max_tokens or self.policy.max_tokens, *self._room_after(prompt)])
        self._is_full |= longest < 1  # For good: the shorter history that the loop offers next is not the recorded one.
        if self._is_full:
            raise ContextWindowError("The episode has filled max_completion_length, or the model's window.")
        try:
            draw = await self.policy.draw(prompt, longest, stop, self.random)
        except ContextWindowError as error:  # The prompt fits the window, so it was memory that ran out.
            if not self.transcript.prompt_ids:  # The policy had no part in the first prompt.
                raise ModelUnavailableError(str(error)) from error
            self._is_full = True
            raise
        self.transcript.add(prompt, draw.ids, draw.logprobs)
        return reply_of(draw)

    def _room_after(self, prompt: list[int]) -> list[int]:
        opening = len(self.transcript.prompt_ids or prompt)
        ends = [self.policy.context_window, self._max_completion_length and opening + self._max_completion_length]
        return [end - len(prompt) for end in ends if end]
