"""A trace's header: the settings and the input that a run records there, and that a resume or a replay reads.

A trace is data. It may name files and limits, but it cannot grant itself anything.
"""

import os
import re
from dataclasses import replace
from typing import Any, Final

from pydantic import BaseModel, ValidationError

from rlmenv.context import context_sha256
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs import Inputs, load_as_release_1, load_inputs
from rlmenv.inputs.sources import name_of
from rlmenv.llm.base import LLMClient
from rlmenv.llm.request_options import request_options_of
from rlmenv.options import flatten_options
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rubrics import REPLRubric, Rubric, TaskInfo
from rlmenv.tasks import METRICS
from rlmenv.text import one_line
from rlmenv.trace.events import CellStarted, RunStarted
from rlmenv.trace.format import FORMAT
from rlmenv.trace.reader import Trace

FROM_TRACE: Final[Any] = object()
"""Passed as `context`, it means the one that the trace holds or names. (`None` is a valid context.)"""

LOADER = 2
"""The version of the rules by which files become a context. The first release's traces, which state none, have 1."""

_USERS_OWN = frozenset({"tools", "cache", "cache_max_bytes", "max_out_bytes"})
_SANDBOX_LIMITS = ("step_timeout_s", "memory_limit_mb", "max_processes", "disk_limit_mb")
_TRACE_OPENING = re.compile(rf'\{{"format":"{FORMAT}",[^\n]{{0,80}}"created":(\d+\.\d+)')


class InputChangedError(InputError):
    """The context is not the one with which the trace was recorded."""


class _Loading(BaseModel, defer_build=True):
    encoding: str | None = None
    html: str | None = None
    max_bytes: int | None = None
    exclude: str | list[str] | None = None
    skip: list[str] | None = None


class _Input(BaseModel, defer_build=True):
    sha256: str
    stored: bool = False
    source: str | None = None
    paths: list[str] = []
    loading: _Loading = _Loading.model_construct()


class _Workspace(BaseModel, defer_build=True):
    name: str | None = None
    files: str | None = None
    was_loaded: bool = False


class Header(BaseModel, defer_build=True):
    """The entries of a header that a resume or a replay acts on."""

    rlmenv: str = ""
    python: str = ""
    created: float = 0.0
    seed: int | None = None
    model: str = ""
    sub_model: str = ""
    request_options: dict[str, Any] = {}
    sub_request_options: dict[str, Any] = {}
    context: _Input
    loader: int = 1
    workspace: _Workspace | None = None
    tools: dict[str, str] = {}
    options: dict[str, str | int | float | list[str] | None] = {}
    metadata: dict[str, Any] = {}

    @classmethod
    def of(cls, trace: Trace) -> "Header":
        """Check and read the header of a trace."""
        if not trace.questions:
            raise InputError(f"The trace {trace.path} ends before its first question. Remove it, and ask again.")
        try:
            return cls.model_validate(trace.settings)
        except ValidationError as error:
            entry = ".".join(map(str, error.errors()[0]["loc"][:2]))
            raise InputError(f"The trace {trace.path} is damaged: its header has no valid {entry}.") from None

    @property
    def input_name(self) -> str | None:
        """What the recorded input was called."""
        return self.workspace.name if self.workspace else name_of(self.context.paths)

    def require_tools(self, options: RunOptions) -> None:
        """Raise `ConfigError` unless a run with these options has every tool that the recorded code may call."""
        if missing := self.tools.keys() - {tool.name for tool in options.episode.tools}:
            raise ConfigError(
                f"The recorded run had tools that this one lacks: {one_line(', '.join(sorted(missing)))}. "
                "Use it from Python, with LocalRLMRunner(model, tools=[...])."
            )

    def safe_options(self) -> dict[str, Any]:
        """Give the recorded options, without any that would loosen the sandbox or reach the user's disk."""
        known, loose = flatten_options(RunOptions()).keys() - _USERS_OWN, self.loose_options()
        return {name: value for name, value in self.options.items() if name in known and name not in loose}

    def loose_options(self) -> dict[str, Any]:
        """Give the recorded options that allow code more than the defaults. They apply only if a user repeats them."""
        defaults, loose = flatten_options(RunOptions()), {}
        for name, value in self.options.items():
            raised = name in _SANDBOX_LIMITS and isinstance(value, int | float) and value > defaults[name]
            if raised or (name == "readable_paths" and value) or (name == "isolation" and value == "none"):
                loose[name] = value
        return loose

    def load(self, *paths: str) -> Inputs:
        """Read `paths` as the recorded input was read."""
        loading = self.context.loading.model_dump(exclude_none=True)
        if self.loader == 1:
            inputs = Inputs(
                load_as_release_1(*paths, **{name: loading[name] for name in loading.keys() - {"exclude", "skip"}})
            )
        else:
            inputs = load_inputs(*paths, on_notice=lambda notice: None, **loading)
        if isinstance(inputs.context, str):
            return inputs
        context = self._without_later_traces(inputs.context)
        files = {key: path for key, path in inputs.files.items() if key in context or key in inputs.only_files}
        return replace(inputs, context=context, files=files)

    def _without_later_traces(self, context: dict[str, str]) -> dict[str, str]:
        # A trace that was written into the folder that it is about is no change to that folder.
        created = {key: float(match[1]) for key, text in context.items() if (match := _TRACE_OPENING.match(text))}
        traces = {key for key, time in created.items() if time >= self.created}
        context = {key: text for key, text in context.items() if key not in traces}
        # Nor is the page that `view` put beside it, unless a file of that name was part of the input.
        pages = {f"{os.path.splitext(key)[0]}.html" for key in traces}
        if pages.isdisjoint(context) or context_sha256(context) == self.context.sha256:
            return context
        return {key: text for key, text in context.items() if key not in pages}


def settings_of(scope: Scope, rubric: Rubric) -> dict[str, Any]:
    """Give the entries that a run writes to a new trace's header, or that a resume replaces there."""
    options = flatten_options(scope.options)
    return {
        "model": scope.model.label,
        "sub_model": scope.sub_model.label,
        "request_options": _request_options(scope.model.client),
        "sub_request_options": _request_options(scope.sub_model.client),
        "rubric": type(rubric).__name__,
        "tools": {tool.name: tool.description for tool in options.pop("tools")},
        "options": options,
    }


def input_entries(workspace: Workspace | None) -> dict[str, Any]:
    """Give the entries that a new trace's header has on its input, besides the context's own. This reads files."""
    if workspace is None:
        return {"loader": LOADER}
    described = _Workspace(name=workspace.inputs.name, files=workspace.files_digest(), was_loaded=workspace.was_loaded)
    return {"loader": LOADER, "workspace": described.model_dump()}


def _request_options(client: LLMClient) -> dict[str, Any]:
    sampling = {"max_tokens": client.max_tokens, "temperature": getattr(client, "temperature", None)}
    numbers = {name: value for name, value in sampling.items() if isinstance(value, int | float)}
    return numbers | request_options_of(client).recorded()


def recorded_task(trace: Trace, run: RunStarted) -> TaskInfo:
    """Give what a question's rubric was told of its task."""
    task_id, metric = run.task_id, run.metric
    match Header.of(trace).metadata:  # The first release's evaluations recorded these only in the header.
        case {"task_id": str(id), "metric": str(name), "method": _} if task_id is None and run.id == "q1":
            task_id, metric = id, name
    return TaskInfo(run.task_prompt, run.expected_answer, run.task_metadata, task_id, metric)


def default_rubric(task: TaskInfo) -> Rubric:
    """Give the rubric for a recorded task where the user names none: the task's own, if it came from a task set."""
    if task.metric is not None and task.metric not in METRICS:
        raise InputError(f"The trace's task has the unknown metric {one_line(task.metric)!r}. Give a rubric.")
    return REPLRubric(outcome=METRICS[task.metric or "exact"]())


def recorded_input(trace: Trace, context: Any = FROM_TRACE) -> Workspace:
    """Give the trace's input, or `context`. Either must have the recorded hashes, so a trace cannot fish for a file."""
    recorded = Header.of(trace)
    known, what = recorded.context, "the one given"
    if context is FROM_TRACE and known.stored:
        context, what = trace.stored_context(), "the copy in the trace (it was edited, or a credential in it is hidden)"
    elif context is FROM_TRACE and known.paths and all(map(can_be_read_again, known.paths)):
        what = one_line(", ".join(known.paths), 300)
        try:
            context = recorded.load(*known.paths)
        except InputError as error:
            raise InputError(f"The trace's input cannot be loaded: {error} If it has moved, give it.") from None
    elif context is FROM_TRACE:
        label = one_line(known.source or ", ".join(known.paths), 300)
        raise InputError(f"The trace {trace.path} only refers to its input, as {label!r}. Give that input.")
    then = recorded.workspace or _Workspace()
    now = replace(Workspace.of(context, recorded.input_name), was_loaded=then.was_loaded)
    if then.files is None:
        now = now.without_files()
    elif not now.inputs.files and (now.has_objects or _names_input_folder(trace)):
        raise InputError(f"The run used files that the trace {trace.path} does not hold. Give its input.")
    if context_sha256(now.inputs.context) != known.sha256 or now.files_digest() not in (None, then.files):
        raise InputChangedError(f"The input has changed: {what} differs from what the run read. Give the original.")
    return now


def _names_input_folder(trace: Trace) -> bool:
    return any(isinstance(event, CellStarted) and "input" in event.code for event in trace.events)


def can_be_read_again(path: str) -> bool:
    """Say whether `path` is a file, a folder or a glob, rather than a pipe or a device."""
    if path == "-" or re.match(r"/+(?:proc/|dev/(?:fd/|std))", os.path.abspath(path)):
        return False
    return os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path)
