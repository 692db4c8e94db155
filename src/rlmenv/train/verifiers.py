"""rlmenv's tasks and engine as a plugin for `verifiers.v1`, which prime-rl trains with.

The taskset names the tasks. The harness plays and scores one, and sends every model call of its tree to the endpoint
at which verifiers records them. The task then hands verifiers that score.
"""

# verifiers cannot be installed beside our other test dependencies, so mypy sees its names as `Any`.
# mypy: allow-subclassing-any, allow-untyped-decorators, disable-error-code="import-not-found, import-untyped"

import functools
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

import verifiers.v1 as vf
from pydantic import Field, Json, PositiveFloat, PositiveInt

from rlmenv.budget import Budget
from rlmenv.concurrency import in_thread
from rlmenv.context import ContextCache
from rlmenv.errors import ConfigError, EpisodeError
from rlmenv.llm.base import Reply
from rlmenv.llm.hosted_apis import OpenAIClient
from rlmenv.options import with_options
from rlmenv.rlm.run import RLMRunResult
from rlmenv.rlm.scope import RunOptions
from rlmenv.rubrics.loading import load_rubric
from rlmenv.runner.conversation import Setup, play_for_reward
from rlmenv.runner.runner import make_setup
from rlmenv.sandbox.reach import require_out_of_reach
from rlmenv.tasks import TaskSet, TaskSpec, load_tasks
from rlmenv.train.rollouts import why_unplayable
from rlmenv.types import Message

PLUGIN_ID = "rlmenv-verifiers"
RESULT_KEY = "rlmenv"  # The entry of `trace.info` in which the harness leaves its result.
DEFAULT_REPLY_TOKENS = 8192


@functools.cache
def _tasks_of(source: str) -> TaskSet:
    return load_tasks(source)


class RLMTaskData(vf.TaskData):
    """What verifiers sends to its workers and stores in each trace. It holds neither the context nor the answer."""

    source: str
    """The source in which a worker finds the task by its `id`."""


class RLMTask(vf.Task[RLMTaskData]):
    """A task whose reward and metrics are those that rlmenv's rubric gave while the harness played it."""

    @vf.reward
    async def rubric(self, trace: vf.Trace) -> float:
        return float(_result_in(trace)["reward"])

    @vf.metric
    async def components(self, trace: vf.Trace) -> dict[str, float]:
        return dict(_result_in(trace)["scores"])


def _result_in(trace: vf.Trace) -> Any:
    """verifiers also scores a rollout that it cut short, and would count a missing reward as 0."""
    if RESULT_KEY not in trace.info:
        raise EpisodeError(
            f"rlmenv gave this rollout no reward (it stopped as {trace.stop_condition}). "
            f"Play it with the harness {PLUGIN_ID}, and limit its time with that harness's timeout_s."
        )
    return trace.info[RESULT_KEY]


class RLMTasksetConfig(vf.TasksetConfig):
    """The options under `--env.taskset`."""

    source: str = "needle"
    """Task families or a task file, with any settings, as in `needle,count?split=train&size=1MB`."""


class RLMTaskset(vf.Taskset[RLMTask, RLMTasksetConfig]):
    """The tasks of any source that `load_tasks` takes."""

    def load(self) -> Iterator[RLMTask]:
        source = self.config.source
        for task in _tasks_of(source):
            yield RLMTask(RLMTaskData(id=task.id, prompt=task.task_prompt, source=source), self.config.task)


class RLMHarnessConfig(vf.HarnessConfig):
    """The options under `--env.agent.harness`."""

    id: str = PLUGIN_ID
    max_iterations: int = RunOptions.max_iterations
    """Model turns in each run."""
    max_depth: int = RunOptions.max_depth
    """Levels of runs. With 1 there are no children."""
    max_llm_calls: int | None = Budget.max_llm_calls
    """Model calls in the whole tree."""
    options: dict[str, Any] | Json[dict[str, Any]] = Field(default_factory=dict)
    """The runner's other limits and the sandbox's options, by name. On the command line, this is JSON."""
    context_window: PositiveInt | None = None
    """The model's window in tokens. By default, the one that its server lists."""
    briefing: Literal["full", "compact", "bare"] | None = None
    """The built-in prompt. By default, the one that suits the model's size."""
    timeout_s: PositiveFloat | None = None
    """Seconds for a rollout. One that reaches them is scored as having no answer, unless its model stalled."""
    rubric: str | None = None
    """A rubric to replace every task's own metric, as `FILE.py:NAME`."""


class RLMHarness(vf.Harness[RLMHarnessConfig]):
    """A harness that runs rlmenv's engine in verifiers' own process, and the model's code in rlmenv's sandbox."""

    APPENDS_SYSTEM_PROMPT = True
    # Both of these are about verifiers' runtime, in which this harness runs nothing.
    EXECUTES_CODE = False
    NEEDS_CONTAINER = False

    def __init__(self, config: RLMHarnessConfig) -> None:
        super().__init__(config)
        limits = config.model_dump(include={"max_iterations", "max_depth", "max_llm_calls"})
        self._options = with_options(RunOptions(), limits | config.options)
        self._rubric = None if config.rubric is None else load_rubric(config.rubric)
        self._contexts = ContextCache()
        self._checked_sources: set[str] = set()

    async def launch(
        self,
        ctx: vf.ModelContext,
        trace: vf.Trace,
        runtime: vf.Runtime,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: vf.TaskData,
    ) -> vf.ProgramResult:
        """Play one task. verifiers records an exception from here as the rollout's error, and does not score it."""
        task = await self._find(data)
        setup = self._setup(task, ctx, endpoint, secret, data.system_prompt)
        async with self._contexts.holding(task.context_key, lambda: in_thread(task.load_context)) as context:
            result = await play_for_reward(
                setup, task.as_task(context), seed=secrets.randbits(48), timeout_s=self.config.timeout_s
            )
        if (unplayable := why_unplayable(result)) or result.reward is None:
            reason = unplayable or result.outage or result.error or "The task has no expected answer."
            raise EpisodeError(f"The rollout has no reward. {setup.credentials().clean_error(reason)}")
        trace.info[RESULT_KEY] = _summary(result)
        trace.root_reply = result.final_answer or ""  # Otherwise verifiers could take a sub-call's reply for it.
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    async def _find(self, data: vf.TaskData) -> TaskSpec:
        """A worker is sent only the task's data, so it loads the source for itself, once."""
        if not isinstance(data, RLMTaskData):
            raise ConfigError(f"The harness {PLUGIN_ID} plays only the taskset {PLUGIN_ID}.")
        tasks = _tasks_of(data.source)
        if data.source not in self._checked_sources:
            require_out_of_reach(self._options.episode.sandbox, tasks.files)
            self._checked_sources.add(data.source)
        return await in_thread(tasks.get, data.id)

    def _setup(self, task: TaskSpec, ctx: vf.ModelContext, endpoint: str, secret: str, prompt: str | None) -> Setup:
        """The secret tells verifiers which trace a call belongs to, so each rollout has a client of its own."""
        client = _TrainingClient if ctx.client.type == "train" else OpenAIClient
        max_tokens = ctx.sampling.max_tokens or DEFAULT_REPLY_TOKENS
        model = client(endpoint, None, ctx.model, secret, temperature=None, max_tokens=max_tokens)
        model.briefing = self.config.briefing
        rubric = task.rubric() if self._rubric is None else self._rubric
        setup = make_setup(model, {"rubric": rubric, "context_window": self.config.context_window})
        options = self._options if prompt is None else replace(self._options, system_prompt=prompt)
        return replace(setup, options=options)


class _TrainingClient(OpenAIClient):
    """In training, verifiers sends an empty reply as `null`. A policy can cause that, so it must not be an outage."""

    async def chat(self, messages: Sequence[Message], **options: Any) -> Reply:
        reply = await super().chat(messages, **options)
        return replace(reply, text=reply.text or "")


def _summary(result: RLMRunResult) -> dict[str, Any]:
    parts = result.score.walk() if result.score else ()
    return {
        "reward": result.reward,
        "scores": {name: part.value for name, part in parts if part.value is not None},
        "stop_reason": result.stop_reason.value,
        "iterations": result.iterations,
    }


class RLMEnvConfig(vf.SingleAgentEnvConfig):
    """verifiers' own defaults would rent a remote machine for each rollout, and give harness options to `bash`."""

    # The constructor would look this plugin up by its id, while it is still being imported.
    agent: vf.AgentConfig = vf.AgentConfig.model_construct(harness=RLMHarnessConfig(), runtime=vf.SubprocessConfig())


class RLMEnv(vf.Env[RLMEnvConfig]):
    """An environment in which one agent plays each task."""

    async def run(self, task: vf.Task, agents: vf.Agents) -> None:
        await agents.agent.run(task)
