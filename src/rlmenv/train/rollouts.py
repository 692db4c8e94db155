"""Play a task with the policy, through the loop of `rlmenv ask`, and give what to train on. It knows no trainer."""

import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from rlmenv.concurrency import gather_or_cancel, in_thread
from rlmenv.context import ContextCache
from rlmenv.errors import ConfigError, ContextWindowError
from rlmenv.llm.base import LLMClient
from rlmenv.options import Count, check
from rlmenv.rlm.branching import Branching
from rlmenv.rlm.models import Model, resolve_client
from rlmenv.rlm.run import RLMRunResult
from rlmenv.rlm.scope import Scope
from rlmenv.rubrics.score import ScoreError
from rlmenv.runner.conversation import Setup, play_for_reward, unless_permanent
from rlmenv.runner.runner import make_setup
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.tasks import TaskSet, TaskSpec
from rlmenv.trace.events import Event, StepFinished
from rlmenv.train.outcomes import NO_SCORE, Outcome, unscored
from rlmenv.train.policy import Policy
from rlmenv.train.recording import OneSequenceRecorder, Recorder
from rlmenv.train.step_rewards import RewardChoice
from rlmenv.train.types import KINDS, Kind, Rollout, TokenSampler, TokenSequence
from rlmenv.types import StopReason

_contexts = ContextCache(max_entries=1)  # The rollouts of a group share one copy of their context.


async def roll_out(
    task: TaskSpec,
    sampler: TokenSampler,
    tokenizer: Any,
    *,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    **options: Any,
) -> Rollout:
    """Play `task` with `sampler` as the model at every depth, and give its reward and its sequences.

    Args:
        task: The task, whose metric is the rubric unless `options` name one.
        sampler: The policy.
        tokenizer: The policy's tokenizer, with its chat template.
        chat_template_kwargs: The template's variables, such as `enable_thinking`.
        seed: Seeds the REPL's `random`.
        **options: `max_tokens` (256), which bounds one reply; `train_on`, the kinds of sequence that get a weight;
            `step_rewards`, which makes the reward the sum of all the steps'; and the options of `LocalRLMRunner`.
    """
    player = RolloutPlayer(**options)
    player.require_hidden([task])
    return await player.play(task, Policy(sampler, tokenizer, chat_template_kwargs=chat_template_kwargs), seed=seed)


async def roll_out_branches(
    task: TaskSpec,
    sampler: TokenSampler,
    tokenizer: Any,
    *,
    turn: int,
    count: int,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    **options: Any,
) -> list[Rollout]:
    """Play the turns before `turn` once, then fork the REPL and play on `count` times. The rest is as in `roll_out`.

    The shared turns are the same in every branch, so they are context with a mask of 0, and their sub-calls are left
    out. If the episode ends before `turn`, or cannot be forked, its first branch fills the missing places.
    """
    player = RolloutPlayer(**options)
    player.require_hidden([task])
    policy = Policy(sampler, tokenizer, chat_template_kwargs=chat_template_kwargs)
    return await player.branch(task, policy, turn=turn, count=count, seed=seed)


class RolloutPlayer:
    """The checked options of `roll_out`, for an adapter that plays many tasks with them."""

    def __init__(
        self, *, max_tokens: int = 256, train_on: Collection[Kind] = KINDS, step_rewards: bool = False, **options: Any
    ) -> None:
        check("max_tokens", max_tokens, Count)
        if isinstance(train_on, str) or not train_on or not set(train_on) <= set(KINDS):
            raise ConfigError(f"train_on must list one or more of {', '.join(KINDS)}, not {train_on!r}.")
        if options.get("trace") is not None:
            raise ConfigError("Rollouts are not traced. Leave `trace` out, and watch them with `on_event`.")
        self._max_tokens, self._train_on = max_tokens, tuple(train_on)
        self._options = {name: value for name, value in options.items() if name != "rubric" or value is not None}
        if isinstance(sub_model := options.get("sub_model"), str):  # One client for all episodes, not one each.
            base_url = self._options.pop("base_url", None)
            self._options["sub_model"] = resolve_client(sub_model, "sub_model", base_url=base_url)
        setup = make_setup(LLMClient(), self._options)  # A bad option fails here, not after the model has loaded.
        self._sandbox, self._depth = setup.options.episode.sandbox, setup.depth
        self._rewards = RewardChoice(step_rewards, options.get("rubric"))

    def require_hidden(self, tasks: TaskSet | Sequence[TaskSpec]) -> None:
        """Raise if cells could read the files that hold these tasks' answers."""
        files = tasks.files if isinstance(tasks, TaskSet) else {task.file for task in tasks if task.file}
        require_out_of_reach(self._sandbox, files)

    async def play(
        self,
        task: TaskSpec,
        policy: Policy,
        *,
        seed: int | None = None,
        one_sequence: bool = False,
        max_completion_length: int | None = None,
    ) -> Rollout:
        """Play one episode. With `one_sequence`, only the root is kept, as one sequence of a bounded length."""
        root = below = Recorder(policy, self._max_tokens, self._depth)
        if one_sequence:
            root = OneSequenceRecorder(policy, self._max_tokens, self._depth, max_completion_length)
        return self._rollout(task, root, await self._run(task, self._setup(task, root, below), seed))

    async def branch(
        self, task: TaskSpec, policy: Policy, *, turn: int, count: int, seed: int | None = None
    ) -> list[Rollout]:
        """Play `count` episodes that share the turns before `turn`."""
        check("turn", turn, Count)
        check("count", count, Count)
        recorders = [first := Recorder(policy, self._max_tokens, self._depth)]

        def split(scope: Scope) -> list[Scope]:
            first.forget_samples()
            recorders.extend(first.branch() for _ in range(count - 1))
            return [_with_client(scope.branch(), first, recorder) for recorder in recorders[1:]]

        setup = self._setup(task, first, first)
        branching = Branching(turn, split, setup.make_subcalls)
        try:
            results = [await self._run(task, replace(setup, strategy=branching), seed)]
            results += map(unless_permanent, await gather_or_cancel(branching.branches))
        finally:
            for branch in branching.branches:
                branch.cancel()
        rollouts = [self._rollout(task, *pair) for pair in zip(recorders, results, strict=False)]
        return rollouts + rollouts[:1] * (count - len(rollouts))

    def _setup(self, task: TaskSpec, root: Recorder, below: Recorder) -> Setup:
        options = {"rubric": task.rubric()} | self._options
        if below is not root and options.get("sub_model") is None:
            options["sub_model"] = below
        setup = make_setup(root, options)
        return replace(setup, sinks=(*setup.sinks, self._note_reward))

    def _note_reward(self, event: Event) -> None:
        if isinstance(event, StepFinished) and event.stop_reason is None and event.reward is not None:
            self._rewards.note_earlier([event.reward])

    async def _run(self, task: TaskSpec, setup: Setup, seed: int | None) -> RLMRunResult:
        async with _contexts.holding(task.context_key, partial(in_thread, task.load_context)) as context:
            seed = secrets.randbits(48) if seed is None else seed
            return await play_for_reward(setup, task.as_task(context), seed=seed)

    def _rollout(self, task: TaskSpec, recorder: Recorder, result: RLMRunResult) -> Rollout:
        reward = result.total_reward if self._rewards.sums_steps else result.reward
        if cause := why_unplayable(result):
            return Rollout([], unscored(task.id, cause), result.usage, ContextWindowError(cause))
        if reward is None or result.score is None:
            error = result.exception or ScoreError(f"{task.id}: {result.outage or NO_SCORE}")
            return Rollout(weighted(recorder.sequences, ()), unscored(task.id, result.outage), result.usage, error)
        scores = result.score.as_metadata()["scores"]
        outcome = Outcome(reward, scores, result.final_answer is not None, result.iterations)
        return Rollout(weighted(recorder.sequences, self._train_on), outcome, result.usage)


def why_unplayable(result: RLMRunResult) -> str | None:
    """Say why the policy never had a turn, if its first prompt did not fit. Such an episode must get no reward."""
    if result.stop_reason is StopReason.CONTEXT_WINDOW and not result.iterations:
        return f"The first prompt, in which the policy has no part, is too long. {result.error}"
    return None


def weighted(sequences: Sequence[TokenSequence], train_on: Collection[Kind]) -> list[TokenSequence]:
    """Give each sequence its weight. Together, the sampled tokens below the root weigh at most as much as its own."""
    root = sum(sum(each.mask) for each in sequences if each.kind == "root")
    below = sum(sum(each.mask) for each in sequences if each.kind != "root" and each.kind in train_on)
    weights = {kind: 1.0 if kind == "root" or below <= root else root / below for kind in train_on}
    return [replace(each, weight=weights.get(each.kind, 0.0)) for each in sequences]


def _with_client(scope: Scope, old: LLMClient, new: LLMClient) -> Scope:
    def moved(model: Model) -> Model:
        return replace(model, client=new) if model.client is old else model

    return replace(scope, model=moved(scope.model), sub_model=moved(scope.sub_model))
