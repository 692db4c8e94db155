"""This module plays rlmenv's tasks in the rollout process of TRL's `AsyncGRPOTrainer`. Importing it imports TRL."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import AsyncGRPOTrainer, AsyncRolloutLoop, Rollout, RolloutSample, TurnRecord

from rlmenv.concurrency import in_thread
from rlmenv.errors import ConfigError, ModelUnavailableError
from rlmenv.llm.generation import ModelTraits
from rlmenv.train.policy import Policy
from rlmenv.train.trl_rollouts import RLMRollouts
from rlmenv.train.types import Sample, TokenSequence

# TRL's `generate_one_turn` takes nothing but a prompt, so a call's own limits reach its request this way.
_limits: ContextVar[dict[str, Any]] = ContextVar("limits")


class RLMRolloutLoop(AsyncRolloutLoop):
    """The loop that `AsyncRLMTrainer` runs in its rollout process. Each rollout is an episode, with its whole tree."""

    chat_template_kwargs: Any

    def __init__(self, *args: Any, rollouts: RLMRollouts, traits: ModelTraits, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._rollouts, self.traits = rollouts, traits
        self.window: int | None = None
        self._weights: dict[str, list[float]] = {}

    async def setup(self) -> None:
        self.window = await in_thread(AsyncVLLMClient(self.vllm_server_url).get_max_model_len)

    async def generate_one(self, prompt: Any, tools: Any, group_id: int = 0) -> Rollout:
        sampler = _TurnSampler(self)
        policy = Policy(sampler, self.tokenizer, chat_template_kwargs=self.chat_template_kwargs)
        played = await self._rollouts._player.play(self._rollouts._task(prompt), policy)
        [reward] = self._rollouts.reward([played.outcome], self._log_mean)
        root = [token for each in played.sequences if each.kind == "root" for token in _sampled_ids(each)]
        completion = [{"role": "assistant", "content": str(self.tokenizer.decode(root, skip_special_tokens=True))}]
        trained = [sequence for sequence in played.sequences if sequence.weight]
        rollout = Rollout(completion, root, [sampler.record_of(sequence) for sequence in trained], reward=reward)
        if trained:
            self._weights[rollout.rollout_id] = [sequence.weight for sequence in trained]
        return rollout

    def _log_mean(self, name: str, value: float) -> None:
        if not math.isnan(value):
            self._push_metrics({name: (value, 1.0)})

    async def _post(self, path: str, payload: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        payload.get("sampling_params", payload).update(_limits.get({}))  # One of vLLM's two routes nests them.
        return await super()._post(path, payload, *args, **kwargs)

    async def _calculate_rewards(self, group: Any) -> Any:
        """Clear every reward of an unscored episode. TRL leaves it out of its group only if no function scored it."""
        rewards = await super()._calculate_rewards(group)
        rewards[:, [reward is None for reward in group.rollout_rewards]] = math.nan
        return rewards

    async def _score_group(self, group: Any) -> list[RolloutSample]:
        """Give a sample for each sequence, with its episode's advantage times its weight."""
        ids = [sequences[0].rollout_id for sequences in group.completions_sequences if sequences]
        weights = [weight for id in ids for weight in self._weights.pop(id)]
        samples = await super()._score_group(group)  # There are none if the group's rewards are equal.
        for sample, weight in zip(samples, weights, strict=bool(samples)):
            sample.advantage *= weight
            sample.prompt = [{"role": "user", "content": str(sample.prompt)}]  # TRL's logs take messages.
        return samples


class _TurnSampler:
    """One episode's `TokenSampler`. It sends TRL's own requests, whose replies have more than a `Sample` holds."""

    def __init__(self, loop: RLMRolloutLoop) -> None:
        self._loop, self.traits, self.window = loop, loop.traits, loop.window
        self._turns: dict[tuple[int, ...], list[TurnRecord]] = defaultdict(list)

    async def sample(self, prompt_ids: list[int], *, max_tokens: int, stop: Sequence[str]) -> Sample:
        max_tokens = min(max_tokens, self._loop.config.max_completion_length)
        _limits.set({"max_tokens": max_tokens, "stop": list(stop), "skip_special_tokens": False})
        try:
            turn = await self._loop.generate_one_turn(prompt_ids)
        except Exception as error:  # The prompt fits the window, so the policy is not to blame.
            raise ModelUnavailableError(f"The vLLM server at {self._loop.vllm_server_url} failed: {error}") from error
        self._turns[tuple(prompt_ids)].append(turn)
        return Sample(turn.output_ids, turn.output_log_probs, truncated=len(turn.output_ids) >= max_tokens)

    def record_of(self, sequence: TokenSequence) -> TurnRecord:
        """Give a sequence as one record, with each sampled id's candidates and likeliest rivals, which the loss uses.

        Its prompt is a single id, so that TRL never takes it to continue the record before.
        """
        ids = sequence.ids
        candidates: list[list[int]] = [[] for _ in ids]
        rivals: list[dict[int, float]] = [{} for _ in ids]
        for start in {len(prompt) for prompt in self._turns}:
            is_reply = start < len(ids) and sequence.mask[start]
            for turn in self._turns.get(tuple(ids[:start]), []) if is_reply else []:
                if ids[reply := slice(start, start + len(turn.output_ids))] == turn.output_ids:
                    candidates[reply] = turn.output_sampling_mask or candidates[reply]
                    rivals[reply] = turn.output_sampler_logprobs or rivals[reply]
        return TurnRecord(ids[:1], ids[1:], sequence.logprobs[1:], sequence.mask[1:], candidates[1:], rivals[1:])


def _sampled_ids(sequence: TokenSequence) -> list[int]:
    return [token for token, own in zip(sequence.ids, sequence.mask, strict=True) if own]


class AsyncRLMTrainer(AsyncGRPOTrainer):
    """An `AsyncGRPOTrainer` that trains the root, its children and its sub-calls, while vLLM samples further episodes.

    Args:
        *args: Those of `AsyncGRPOTrainer`.
        rollouts: The tasks and their options. An episode's reward needs no reward function.
        **kwargs: Those of `AsyncGRPOTrainer`, with `train_dataset=rollouts.dataset()`.
    """

    loop_cls = RLMRolloutLoop

    def __init__(self, *args: Any, rollouts: RLMRollouts, **kwargs: Any) -> None:
        if rollouts._branch_at is not None:
            raise ConfigError("AsyncGRPOTrainer starts each episode on its own. For branch_at, use RLMTrainer.")
        if kwargs.get("tools") or kwargs.get("environment_factory"):
            raise ConfigError("Leave tools and environment_factory out of the trainer, and give RLMRollouts any tools.")
        functions = kwargs.get("reward_funcs")
        if rollouts.reward in (functions if isinstance(functions, list) else [functions]):
            raise ConfigError("AsyncRLMTrainer adds each episode's reward itself. Leave rollouts.reward out.")
        self._rollouts = rollouts
        super().__init__(*args, **kwargs)

    @property
    def _rollout_loop_kwargs(self) -> dict[str, Any]:  # type: ignore[override]
        """TRL reads this once it has loaded the model, and pickles it for the loop."""
        return {"rollouts": self._rollouts, "traits": ModelTraits.of(self.model, self.processing_class)}
