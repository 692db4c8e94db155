"""`LocalRLMRunner`, which turns flat keywords into a `Setup` and opens conversations with it."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any

from rlmenv.budget import Budget
from rlmenv.concurrency import in_thread
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.episode.tools import Tools
from rlmenv.episode.workspace import Workspace
from rlmenv.options import CountOrZero, FlatOptions, Text, check, flatten_options, with_options
from rlmenv.replay.header import Header, default_rubric, recorded_task
from rlmenv.replay.recorded_input import FROM_TRACE, recorded_input
from rlmenv.rlm.loop import model_subcalls
from rlmenv.rlm.models import Facts, Model, ModelLike, PriceLike, SubModelChoice, resolve_client
from rlmenv.rlm.prompts import RLM_SYSTEM_PROMPT
from rlmenv.rlm.run import RLMRunResult
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rubrics import REPLRubric, as_rubric
from rlmenv.runner.backends import BackendLimits, LocalChildRLMBackend, MeteredChat, RecursiveBackend, subcalls_through
from rlmenv.runner.conversation import Conversation, Reopened, Setup
from rlmenv.runner.observers import EventCallbacks
from rlmenv.trace.events import Event
from rlmenv.trace.log import PlainLog
from rlmenv.trace.reader import Trace, as_trace
from rlmenv.trace.writer import TraceFile, TraceLike


class LocalRLMRunner(FlatOptions):
    """A runner has a model answer tasks about contexts of any size. One runner can serve many runs at once.

    Each limit is also an attribute, which later runs obey. `None` lifts a limit that allows it.

    Args:
        llm_chat_fn: The root model: a model string, an `LLMClient`, or `fn(messages[, model]) -> str`, sync or async.
        system_prompt: By default, each model gets the built-in prompt that suits its size.
        max_iterations: Model turns in each run.
        max_depth: Levels of runs. With 1 there are no children, and `rlm_query` is a plain `llm_query`.
        max_batch_workers: Model calls in flight in the whole tree.
        max_children_total: Child runs in the whole tree.
        max_children_per_batch: Children from one batch. Each further prompt gets an error.
        max_llm_calls: Model calls in the whole tree.
        max_total_tokens: Tokens in the whole tree.
        max_cost_usd: Dollars for the whole tree. It needs a price for each model.
        result_truncation_limit: Characters of a sub-call's reply.
        per_child_timeout_s: Seconds for each child run.
        env_max_iterations_multiplier: Times `max_iterations`, the most cells in a run.
        tools: Your own functions for the model's code to call, as a list or by name.
        sub_model: The model for sub-calls and children. A bare name is another model where the root runs.
        base_url: The server of a model string.
        price: Dollars per million input and output tokens, as `(IN, OUT)`.
        sub_price: The same for `sub_model`.
        context_window: The root model's window in tokens, if its server does not say.
        sub_context_window: The same for `sub_model`.
        rubric: The reward. By default, `REPLRubric()`.
        backend_factory: `fn(llm_chat_fn, **kwargs)`, which gives the `RecursiveBackend` that answers sub-calls.
        on_subcall_start: Gets `(depth, model, prompt_preview)` when a child starts.
        on_subcall_complete: Gets `(depth, model, duration, error)` when a child ends.
        on_event: Gets every event of `rlmenv.trace.events`.
        trace: Where to record runs that name no trace. Give a folder, since a file holds only one run.
        verbose: Describe each run on standard error.
        depth: The depth at which the root stands.
        cache: A folder in which sub-calls' replies are kept across runs, up to `cache_max_bytes`.
        **options: The fields of `SandboxOptions`, `call_timeout_s`, `cache_max_bytes` and `max_out_bytes`.
    """

    options: RunOptions

    def __init__(
        self,
        llm_chat_fn: ModelLike,
        *,
        system_prompt: str | None = None,
        max_iterations: int = RunOptions.max_iterations,
        max_depth: int = RunOptions.max_depth,
        max_batch_workers: int = Budget.max_batch_workers,
        max_children_total: int | None = Budget.max_children_total,
        max_children_per_batch: int | None = None,
        max_llm_calls: int | None = Budget.max_llm_calls,
        max_total_tokens: int | None = Budget.max_total_tokens,
        max_cost_usd: float | None = None,
        result_truncation_limit: int | None = None,
        per_child_timeout_s: float | None = None,
        env_max_iterations_multiplier: int = RunOptions.env_max_iterations_multiplier,
        tools: Tools | None = None,
        sub_model: ModelLike | None = None,
        base_url: str | None = None,
        price: PriceLike | None = None,
        sub_price: PriceLike | None = None,
        context_window: int | None = None,
        sub_context_window: int | None = None,
        rubric: Any = None,
        backend_factory: Callable[..., RecursiveBackend] | None = None,
        on_subcall_start: Callable[[int, str, str], Any] | None = None,
        on_subcall_complete: Callable[[int, str, float, str | None], Any] | None = None,
        on_event: Callable[[Event], Any] | None = None,
        trace: TraceLike | None = None,
        verbose: bool = False,
        depth: int = 0,
        cache: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        given, defaults = locals(), RunOptions()
        named = {name: given[name] for name in flatten_options(defaults) if name in given}
        self.options = with_options(defaults, named | options)
        check("depth", depth, CountOrZero)
        self._llm_chat_fn = llm_chat_fn
        self._default_rubric = REPLRubric()
        self.rubric = self._default_rubric if rubric is None else rubric
        self.backend_factory = backend_factory or self._default_backend_factory
        self.trace = trace
        self.verbose = verbose
        self.depth = depth
        self._callbacks = EventCallbacks(on_subcall_start, on_subcall_complete, on_event)
        self._base_url = base_url
        client = resolve_client(llm_chat_fn, "llm_chat_fn", base_url=base_url)
        self._model = Model(client, stated=Facts.of(price, context_window))
        self._sub_model = SubModelChoice.of(sub_model, llm_chat_fn, base_url, Facts.of(sub_price, sub_context_window))

    @property
    def llm_chat_fn(self) -> ModelLike:
        """The root model, as it was given. Assign another to use that in later runs."""
        return self._llm_chat_fn

    @llm_chat_fn.setter
    def llm_chat_fn(self, model: ModelLike) -> None:
        self._model = replace(self._model, client=resolve_client(model, "llm_chat_fn", base_url=self._base_url))
        self._llm_chat_fn = model

    def run(
        self,
        context: Any,
        task_prompt: str,
        *,
        model: str | None = None,
        timeout_s: float | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
        seed: int | None = None,
        trace: TraceLike | None = None,
        task_metadata: Mapping[str, Any] | None = None,
        context_name: str | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> RLMRunResult:
        """Answer `task_prompt` about `context`.

        A context is text, the `Inputs` of `load_inputs`, or a JSON-like value that may hold frames, arrays, bytes and
        paths. What the run writes under `output/` is delivered to the folder `out`, or else to a temporary one.

        Reaching a limit gives a result whose `stop_reason` says so. A failure of the root model, the sandbox or the
        rubric raises. `model` names another model at the same endpoint; `seed` seeds the REPL's `random`; `trace` is a
        new file in which to record the run. `expected_answer` and `task_metadata` go to the rubric alone.
        `context_name`, such as a file's name, tells the model what its input is.
        """
        with self.conversation(
            context, model=model, seed=seed, trace=trace, context_name=context_name, out=out
        ) as conversation:
            return conversation.ask(
                task_prompt,
                timeout_s=timeout_s,
                expected_answer=expected_answer,
                output_type=output_type,
                task_metadata=task_metadata,
            )

    async def run_async(
        self,
        context: Any,
        task_prompt: str,
        *,
        model: str | None = None,
        timeout_s: float | None = None,
        expected_answer: Any = None,
        output_type: Any = None,
        seed: int | None = None,
        trace: TraceLike | None = None,
        task_metadata: Mapping[str, Any] | None = None,
        context_name: str | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> RLMRunResult:
        """Answer a task as `run` does, for async callers."""
        with await in_thread(
            self.conversation, context, model=model, seed=seed, trace=trace, context_name=context_name, out=out
        ) as conversation:
            return await conversation.ask_async(
                task_prompt,
                timeout_s=timeout_s,
                expected_answer=expected_answer,
                output_type=output_type,
                task_metadata=task_metadata,
            )

    def conversation(
        self,
        context: Any,
        *,
        model: str | None = None,
        seed: int | None = None,
        trace: TraceLike | None = None,
        context_name: str | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> Conversation:
        """Open `context` for several questions that share variables and history."""
        trace = self.trace if trace is None else trace
        target = trace if isinstance(trace, TraceFile | None) else TraceFile(trace)
        check("context_name", context_name, Text | None)
        workspace = Workspace.of(context, context_name)
        inputs = workspace.inputs
        return Conversation(self._setup(model), inputs.context, seed, target, inputs.name, workspace, out)

    def resume(
        self,
        trace: str | os.PathLike[str] | Trace,
        *,
        context: Any = FROM_TRACE,
        out: str | os.PathLike[str] | None = None,
        **question: Any,
    ) -> RLMRunResult:
        """Finish the last question of `trace`, repeating no model call that it holds, and record the rest there.

        This runner's models, tools and limits apply, and its budget counts what was spent before. `context` is for a
        trace that neither holds nor names its input. `question` takes `timeout_s`, `expected_answer`, `output_type`.
        """
        with self.reopen(trace, context=context, out=out) as conversation:
            return conversation.resume(**question)

    async def resume_async(
        self,
        trace: str | os.PathLike[str] | Trace,
        *,
        context: Any = FROM_TRACE,
        out: str | os.PathLike[str] | None = None,
        **question: Any,
    ) -> RLMRunResult:
        """Finish a trace's last question as `resume` does, for async callers."""
        with await in_thread(self.reopen, trace, context=context, out=out) as conversation:
            return await conversation.resume_async(**question)

    def reopen(
        self,
        trace: str | os.PathLike[str] | Trace,
        *,
        context: Any = FROM_TRACE,
        model: str | None = None,
        metadata: Mapping[str, Any] | None = None,
        out: str | os.PathLike[str] | None = None,
    ) -> Conversation:
        """Open the conversation in `trace`, to `resume` it or to `ask` more. `metadata` replaces the trace's own."""
        trace = as_trace(trace)
        recorded = Header.of(trace)
        recorded.require_tools(self.options)
        given = recorded_input(trace, context)
        setup, task = self._setup(model), recorded_task(trace, trace.questions[-1])
        if self.rubric is self._default_rubric and task.metric is not None:
            setup = replace(setup, rubric=default_rubric(task))
        inputs, workspace = given.inputs, given if recorded.workspace else None
        return Conversation(
            setup, inputs.context, recorded.seed, Reopened(trace, metadata), inputs.name, workspace, out
        )

    def _setup(self, model: str | None = None) -> Setup:
        custom = self.backend_factory != self._default_backend_factory
        root = self._model.renamed(model)
        return Setup(
            self.options,
            root,
            self._sub_model.under(root),
            as_rubric(self.rubric),
            self.depth,
            self._callbacks,
            sinks=(PlainLog(sys.stderr.write),) if self.verbose else (),
            make_subcalls=self._custom_subcalls if custom else model_subcalls,
        )

    def _custom_subcalls(self, scope: Scope) -> SubcallHandler:
        options = scope.options
        backend = self.backend_factory(
            MeteredChat(scope),
            system_prompt=options.system_prompt or RLM_SYSTEM_PROMPT,
            max_iterations=options.max_iterations,
            max_depth=options.max_depth,
            depth=scope.depth,
            env_max_iterations_multiplier=options.env_max_iterations_multiplier,
        )
        return subcalls_through(backend, scope)

    def _default_backend_factory(self, llm_chat_fn: ModelLike, **kwargs: Any) -> RecursiveBackend:
        flat: dict[str, Any] = flatten_options(self.options) | {"depth": self.depth} | kwargs
        return LocalChildRLMBackend(
            llm_chat_fn,
            system_prompt=flat["system_prompt"],
            max_iterations=flat["max_iterations"],
            env_max_iterations_multiplier=flat["env_max_iterations_multiplier"],
            depth=flat["depth"],
            limits=BackendLimits(**{limit.name: flat[limit.name] for limit in fields(BackendLimits)}),
        )


def make_setup(model: ModelLike, runner_options: Mapping[str, Any]) -> Setup:
    """Check a runner's keywords and make its clients, for code that plays tasks itself."""
    return LocalRLMRunner(model, **runner_options)._setup()
