"""The resettable REPL environment: one `Episode` after another."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from rlmenv import __version__
from rlmenv.budget import Budget
from rlmenv.concurrency import in_thread, run_blocking
from rlmenv.env.base import Environment, EnvironmentMetadata
from rlmenv.env.subcall_source import SubcallSource
from rlmenv.episode.answer_types import AnswerType
from rlmenv.episode.citations import Citations
from rlmenv.episode.episode import Episode, Task
from rlmenv.episode.repl import EpisodeOptions, ReplHandle
from rlmenv.episode.tools import Tools
from rlmenv.errors import ConfigError, EpisodeError
from rlmenv.options import Amount, Checked, Count, CountOrZero, FlatOptions, check, with_options
from rlmenv.rlm.models import ModelLike, PriceLike
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rubrics import REPLRubric, TaskInfo, as_rubric
from rlmenv.rubrics.scoring import is_quick
from rlmenv.sandbox.limits import SandboxOptions
from rlmenv.types import DEFAULT_MAX_STEPS, REPLAction, REPLObservation, REPLState, StopReason, Usage


@dataclass(frozen=True)
class EnvOptions(Checked):
    """The options of the REPL environment.

    `max_iterations` counts the agent's steps. The `rlm_` options shape the children that its cells start.
    """

    max_iterations: Count = DEFAULT_MAX_STEPS
    rlm_max_depth: CountOrZero = 1
    rlm_max_iterations: Count | None = None
    run: RunOptions = field(default_factory=RunOptions)

    def for_children(self) -> RunOptions:
        """Give the options of the tree in which the episode's sub-calls are made."""
        turns = self.rlm_max_iterations or self.max_iterations
        return replace(self.run, max_depth=self.rlm_max_depth, max_iterations=turns)


@dataclass(frozen=True)
class ClientLimits:
    """The limits on a server's clients. With these, the environment's options are ceilings for `reset` and `step`.

    Attributes:
        max_iterations: The most steps that a client may ask for. `None` leaves that to the client.
        models: Models at the operator's endpoint that a client or a cell may name, besides the operator's own.
    """

    max_iterations: int | None = None
    models: tuple[str, ...] = ()

    def require_within(self, asked: EnvOptions, operator: EnvOptions) -> None:
        """Raise `ConfigError` if a client has asked for more than the operator allows."""
        ceilings = {
            "max_iterations": self.max_iterations,
            "rlm_max_depth": operator.rlm_max_depth,
            "rlm_max_iterations": operator.rlm_max_iterations or self.max_iterations,
        }
        for name, ceiling in ceilings.items():
            value = getattr(asked, name)
            if value is not None and ceiling is not None and value > ceiling:
                raise ConfigError(
                    f"{name}={value} is above this server's limit of {ceiling}. Ask for less, or have the operator "
                    f"raise --{name.replace('_', '-')} (REPL_{name.upper()})."
                )


class REPLEnvironment(FlatOptions, Environment[REPLAction, REPLObservation, REPLState]):
    """The environment in which an agent explores `context` in a sandboxed Python REPL, and submits an answer.

    Sub-calls go to the callbacks, each `fn(prompt[, model])` or `fn(prompts[, model])`, or to `sub_model`. `options`
    are the sandbox's options and the runner's limits, which apply to each episode. With `client_limits`, which a
    server sets, a reset or a step may lower those limits but not raise them, and may not choose the operator's model.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True

    options: EnvOptions

    def __init__(
        self,
        context: Any = None,
        task_prompt: str | None = None,
        max_iterations: int = EnvOptions.max_iterations,
        max_output_length: int = SandboxOptions.max_output_length,
        context_preview_length: int = EpisodeOptions.context_preview_length,
        rubric: Any = None,
        llm_query_fn: Callable[..., Any] | None = None,
        llm_batch_fn: Callable[..., Any] | None = None,
        subcall_fn: Callable[..., Any] | None = None,
        subcall_batch_fn: Callable[..., Any] | None = None,
        rlm_max_depth: int = EnvOptions.rlm_max_depth,
        rlm_max_iterations: int | None = None,
        *,
        max_llm_calls: int | None = Budget.max_llm_calls,
        tools: Tools | None = None,
        sub_model: ModelLike | None = None,
        sub_price: PriceLike | None = None,
        client_limits: ClientLimits | None = None,
        **options: Any,
    ) -> None:
        if "max_depth" in options:
            raise TypeError("Unknown option 'max_depth'. Did you mean 'rlm_max_depth'?")
        super().__init__(rubric=REPLRubric() if rubric is None else rubric)
        options |= {
            "max_iterations": max_iterations,
            "max_output_length": max_output_length,
            "context_preview_length": context_preview_length,
            "rlm_max_depth": rlm_max_depth,
            "rlm_max_iterations": rlm_max_iterations,
            "max_llm_calls": max_llm_calls,
            "tools": tools or (),
        }
        self.options = with_options(EnvOptions(), options)
        self.client_limits = client_limits
        self.initial_context = context
        self.initial_task_prompt = task_prompt
        self._source = SubcallSource.of(sub_model, sub_price, llm_query_fn, llm_batch_fn, subcall_fn, subcall_batch_fn)
        # Each episode clones this template. `self.rubric` shows the clone that is scoring now.
        self._template = self._shown = self.rubric = as_rubric(self.rubric).clone()
        self._episode: Episode | None = None
        self._scope: Scope | None = None

    def reset(self, seed: int | None = None, episode_id: str | None = None, **kwargs: Any) -> REPLObservation:
        """Start an episode. The keywords are those of `reset_async`."""
        return run_blocking(self.reset_async(seed, episode_id, **kwargs))

    async def reset_async(  # type: ignore[override]
        self,
        seed: int | None = None,
        episode_id: str | None = None,
        *,
        context: Any = None,
        task_prompt: str | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
        max_iterations: int | None = None,
        rlm_max_depth: int | None = None,
        rlm_max_iterations: int | None = None,
        hf_token: str | None = None,
        llm_model: str | None = None,
        task_metadata: Mapping[str, Any] | None = None,
        task_info: TaskInfo | None = None,
    ) -> REPLObservation:
        """Start an episode. Overrides last for it alone, but a token and a model are kept until replaced.

        `expected_answer` and `task_metadata` go to the rubric alone. `task_info` stands in for those two and for
        `task_prompt`, and adds a task's id and metric. If this raises, the episode before it goes on as it was.
        """
        if not isinstance(episode_id, str | None):
            raise ConfigError(f"episode_id must be text, not a {type(episode_id).__name__}.")
        limits = {
            "max_iterations": max_iterations,
            "rlm_max_depth": rlm_max_depth,
            "rlm_max_iterations": rlm_max_iterations,
        }
        options = with_options(self.options, {name: value for name, value in limits.items() if value is not None})
        if self.client_limits is not None:
            self.client_limits.require_within(options, self.options)
        context = self.initial_context if context is None else context
        if not isinstance(task_info, TaskInfo | None):
            raise ConfigError(f"task_info must be a TaskInfo, not a {type(task_info).__name__}. Use task_metadata.")
        info = task_info or TaskInfo()
        task_prompt = info.task_prompt if task_prompt is None else task_prompt
        task = Task(
            "" if context is None else context,
            self.initial_task_prompt if task_prompt is None else task_prompt,
            info.expected_answer if expected_answer is None else expected_answer,
            None if output_type is None else self._answer_type(output_type),
            metadata=info.metadata if task_metadata is None else task_metadata,
            id=info.id,
            metric=info.metric,
        )
        if self.client_limits is None:
            source = self._source.after_reset(hf_token, llm_model)
        else:
            source = self._source.after_client_reset(hf_token, llm_model, self.client_limits.models)
        citations = Citations(task.context)
        scope = source.scope(options.for_children(), seed, citations)
        if scope is not None and scope.options.budget.max_cost_usd is not None:
            await scope.sub_model.client.prepare()
            scope.caller.require_price(scope.sub_model)  # Else every sub-call would fail.
        template = self._template if self.rubric is self._shown else as_rubric(self.rubric)

        repl = await ReplHandle.open(task.context, options.run.episode, seed)
        try:
            begin = partial(
                Episode,
                repl,
                task,
                max_steps=options.max_iterations,
                subcalls=source.handler(scope),
                outages=scope.outages if scope else None,
                usage_at=partial(_usage_in, scope),
                rubric=template,
                episode_id=episode_id,
                citations=citations,
            )
            # This resets the rubric. A user's sync one may block, and an async one may start tasks.
            episode = begin() if template.is_awaitable or is_quick(template, None) else await in_thread(begin)
        except BaseException:
            repl.close()
            raise
        self.close()
        self._source, self._template = source, template
        self._adopt(episode, scope)
        return episode.first_observation()

    def step(self, action: REPLAction, timeout_s: float | None = None, **kwargs: Any) -> REPLObservation:
        """Run one cell, or submit an answer. `timeout_s` replaces `step_timeout_s` for this step."""
        return run_blocking(self.step_async(action, timeout_s))

    async def step_async(self, action: REPLAction, timeout_s: float | None = None, **kwargs: Any) -> REPLObservation:
        """Take a step as `step` does, for async code."""
        if not isinstance(action, REPLAction):
            raise TypeError(f"step takes a REPLAction, not a {type(action).__name__}. Write REPLAction(code=...).")
        if self.client_limits is not None and timeout_s is not None:
            check("timeout_s", timeout_s, Amount)
            timeout_s = min(timeout_s, self.options.run.episode.sandbox.step_timeout_s)
        return await self._live().step(action, timeout_s=timeout_s)

    def give_up(self) -> REPLObservation:
        """End the episode with no answer, for an agent that has stopped. It is scored as if its steps had run out."""
        return run_blocking(self.give_up_async())

    async def give_up_async(self) -> REPLObservation:
        """End the episode as `give_up` does, for async code."""
        episode = self._live()
        episode.require_idle()
        return await episode.give_up(StopReason.MAX_ITERATIONS, episode.max_iterations)

    def fork(self) -> "REPLEnvironment":
        """Branch the live episode, with its variables, counters and rubric state. The branch may outlive this one."""
        return run_blocking(self.fork_async())

    async def fork_async(self) -> "REPLEnvironment":
        """Branch the live episode as `fork` does, for async code."""
        scope = self._scope and self._scope.branch()
        episode = await self._live().fork(
            self._source.handler(scope),
            scope.outages if scope else None,
            partial(_usage_in, scope),
            scope.citations if scope else None,
        )
        branch = copy.copy(self)
        branch._adopt(episode, scope)
        return branch

    @property
    def state(self) -> REPLState:
        """The episode so far. Raises `EpisodeError` before `reset` and after `close`."""
        return self._live().state()

    def close(self) -> None:
        """End the episode and its process. A later `reset` starts another."""
        episode, self._episode = self._episode, None
        if episode is not None:
            episode.repl.close()

    def get_metadata(self) -> EnvironmentMetadata:
        """Describe the environment for a server's `/metadata` route."""
        description = "A sandboxed Python REPL for Recursive Language Models"
        return EnvironmentMetadata(name="repl_env", description=description, version=__version__)

    def _answer_type(self, output_type: Any) -> AnswerType:
        if self.client_limits is None:
            return AnswerType(output_type)
        if not isinstance(output_type, dict):
            raise ConfigError(f"A server takes output_type as a JSON Schema, not as a {type(output_type).__name__}.")
        return AnswerType.untrusted(output_type)

    def _adopt(self, episode: Episode, scope: Scope | None) -> None:
        self._episode, self._scope = episode, scope
        assert episode.scorer is not None
        self._shown = self.rubric = episode.scorer.rubric

    def _live(self) -> Episode:
        if self._episode is None:
            raise EpisodeError("The environment is not initialized: it has no episode. Call reset() first.")
        return self._episode


def _usage_in(scope: Scope | None, step: str) -> Usage:
    return scope.ledger.used if scope else Usage()
