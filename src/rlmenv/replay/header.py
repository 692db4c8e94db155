"""A trace's header: the settings and the input that a run records there, and that a resume or a replay reads.

A trace is data. It may name files and limits, but it cannot grant itself anything.
"""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from rlmenv.episode.workspace import Workspace
from rlmenv.errors import ConfigError, InputError
from rlmenv.inputs.sources import name_of
from rlmenv.llm.base import LLMClient
from rlmenv.llm.request_options import request_options_of
from rlmenv.options import flatten_options
from rlmenv.rlm.scope import RunOptions, Scope
from rlmenv.rubrics import Rubric, TaskInfo
from rlmenv.text import one_line
from rlmenv.trace.events import RunStarted
from rlmenv.trace.reader import Trace

LOADER = 2
"""The version of the rules by which files become a context. The first release's traces, which state none, have 1."""

_USERS_OWN = frozenset({"tools", "cache", "cache_max_bytes", "max_out_bytes"})
_SANDBOX_LIMITS = ("step_timeout_s", "memory_limit_mb", "max_processes", "disk_limit_mb")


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


class RecordedWorkspace(BaseModel, defer_build=True):
    """What a header says of a workspace. `key` is the name under `input/` of an input that is one file."""

    name: str | None = None
    key: Annotated[str, Field(pattern="^[^/\\x00]+$")] | None = None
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
    workspace: RecordedWorkspace | None = None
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

    @property
    def task_id(self) -> str | None:
        """The id of the task whose context is the input, if this is an evaluation's trace."""
        return self.context.source if self.metadata.get("task_id") == self.context.source else None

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
    inputs = workspace.inputs
    described = RecordedWorkspace(
        name=inputs.name, key=inputs.key, files=workspace.files_digest(), was_loaded=workspace.was_loaded
    )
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
    from rlmenv.tasks.metrics import METRICS, rubric_of_metric  # The runner starts sooner without the tasks.

    if task.metric is not None and task.metric not in METRICS:
        raise InputError(f"The trace's task has the unknown metric {one_line(task.metric)!r}. Give a rubric.")
    return rubric_of_metric(task.metric or "exact")
