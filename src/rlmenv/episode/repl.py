"""The REPL: a sandbox with the RLM's helpers in it. It knows nothing of turns, endings or rewards."""

import asyncio
import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from rlmenv.concurrency import in_thread
from rlmenv.context import ContextShape
from rlmenv.episode.citations import CellCitations, Citations
from rlmenv.episode.guest.repl import HELPER_NAMES, RESERVED_NAMES
from rlmenv.episode.host import CellRequests, Host, LiveHost
from rlmenv.episode.outputs import OutputFolder
from rlmenv.episode.subcalls import PaidResults, SubcallHandler
from rlmenv.episode.tools import Tool, as_tools
from rlmenv.episode.workspace import Workspace
from rlmenv.errors import EpisodeError, FailureKind, SandboxLostError
from rlmenv.failures import kind_of_cell_exception
from rlmenv.options import Amount, Checked, CountOrZero
from rlmenv.sandbox.limits import SandboxOptions
from rlmenv.sandbox.results import CellStatus
from rlmenv.sandbox.sandbox import Sandbox
from rlmenv.text import one_line, printable
from rlmenv.trace.events import EventSink, discard
from rlmenv.types import CodeBlockResult

HostWrapper: TypeAlias = Callable[[LiveHost], Host]
"""A function that gives the host for a cell, which stands between the cell and its live host."""

_EXTENSION = "rlmenv.episode.guest.repl:Repl"
_STOPPED = {
    CellStatus.TIMEOUT: FailureKind.STEP_TIMEOUT,
    CellStatus.MEMORY: FailureKind.MEMORY,
    CellStatus.CRASHED: FailureKind.CRASH,
}


@dataclass(frozen=True)
class EpisodeOptions(Checked):
    """The options of an episode's REPL. `call_timeout_s` bounds one model call, and one step's tool calls together."""

    context_preview_length: CountOrZero = 500
    call_timeout_s: Amount = 900.0
    tools: tuple[Tool, ...] = ()
    sandbox: SandboxOptions = field(default_factory=SandboxOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "tools", as_tools(self.tools))


@dataclass(frozen=True, slots=True)
class Submission:
    """An answer as it was given, before its type is checked."""

    text: str
    as_json: str | None = None


@dataclass(slots=True)
class CellOutcome:
    """What came of a cell: its result, the answer that it submitted, and the kind of its failure."""

    result: CodeBlockResult = field(default_factory=CodeBlockResult)
    submission: Submission | None = None
    failure: FailureKind | None = None


class ReplHandle:
    """The host's handle on a REPL that holds one context. Get one from `open`.

    Attributes:
        shape: The context's type and size.
        names: The names that are defined, helpers included.
        output: Its `output/`, if it was opened in a workspace.
    """

    def __init__(self, sandbox: Sandbox | None, options: EpisodeOptions, shape: ContextShape) -> None:
        self.options = options
        self.shape = shape
        self.names = [*RESERVED_NAMES, *(tool.name for tool in options.tools)]
        self.output: OutputFolder | None = None
        self._sandbox = sandbox
        self._helpers = {*HELPER_NAMES, *(tool.name for tool in options.tools)}
        self._payload: dict[str, Any] = {}
        self._paid: list[tuple[str, Any]] = []

    @classmethod
    async def open(
        cls,
        context: Any,
        options: EpisodeOptions,
        seed: int | None,
        workspace: Workspace | None = None,
        *,
        runs_code: bool = True,
    ) -> "ReplHandle":
        """Start a REPL whose `random` has this seed. With `runs_code` false, no process starts."""
        sandbox = await _open_sandbox(context, options, seed, workspace) if runs_code else None
        try:
            if isinstance(context, str):
                shape = ContextShape.of(context, options.context_preview_length)
            else:
                shape = await in_thread(ContextShape.of, context, options.context_preview_length)
            repl = cls(sandbox, options, shape)
            repl.output = OutputFolder(sandbox.open_folder()) if sandbox and workspace else None
        except (Exception, asyncio.CancelledError):
            if sandbox is not None:
                sandbox.close()
            raise
        return repl

    def begin_question(self, *, typed: bool) -> None:
        """Have the next cell start with no answer, and submit JSON if the answer is `typed`."""
        self._payload |= {"new_question": True, "typed": typed}

    def score_every_window(self) -> None:
        """Have `find_passages` rank a huge input as version 0.1.0 did, for the cells of a trace that it wrote."""
        self._payload["score_every_window"] = True

    def set_variable(self, name: str, value: Any) -> None:
        """Have the next cell find `value` under `name`."""
        self._payload["variables"] = self._payload.get("variables", {}) | {name: value}

    async def run(
        self,
        cell: str,
        code: str,
        subcalls: SubcallHandler | None = None,
        *,
        citations: Citations,
        emit: EventSink = discard,
        timeout_s: float | None = None,
        wrap_host: HostWrapper | None = None,
    ) -> CellOutcome:
        """Run `code` as the cell with this id."""
        assert self._sandbox is not None
        tools, limit_s = self.options.tools, self.options.call_timeout_s
        live = LiveHost(cell, subcalls, tools, limit_s, emit, PaidResults(self._paid))
        requests = CellRequests(cell, live if wrap_host is None else wrap_host(live), tools, limit_s)
        citing = CellCitations(citations, timeout_s or self.options.sandbox.step_timeout_s)

        async def on_call(message: Any) -> dict[str, Any]:
            return await (citing if isinstance(message, dict) and message.get("op") == "cite" else requests)(message)

        try:
            ran = await self._sandbox.run(code, on_call=on_call, timeout_s=timeout_s, payload=self._payload or None)
        except SandboxLostError as loss:
            lost = CodeBlockResult(stderr=f"{loss}\n", success=False, exception=str(loss))
            return CellOutcome(lost, None, FailureKind.SANDBOX_LOST)

        # A model whose cell was stopped usually sends it again, and must not pay for its sub-calls twice.
        stopped = _STOPPED.get(ran.status)
        bought = ((call.content_key(), result) for call, result in requests.answered)
        self._paid = [*bought, *live.paid] if stopped else []
        if not ran.rolled_back:
            self._payload = {}
        self.names = list(ran.variables) or self.names

        # Code in the cell can forge this report, which gains it nothing: it may give any answer anyway.
        report = ran.report if isinstance(ran.report, dict) else {}
        error = printable(one_line(str(report["error"]), 400)) if "error" in report else None
        notes = [ran.stderr, requests.failure_report(), error or "", self._restored_note(report.get("restored"))]
        result = CodeBlockResult(
            stdout=ran.stdout,
            stderr="".join(note if note.endswith("\n") else note + "\n" for note in notes if note),
            locals_snapshot={name: value for name, value in ran.variables.items() if name not in self._helpers},
            execution_time=ran.duration_s,
            success=ran.status is CellStatus.OK and error is None,
            exception=ran.exception or error,
        )
        if stopped:
            return CellOutcome(result, None, stopped)
        failure = None if result.success else kind_of_cell_exception(result.exception or "")
        return CellOutcome(result, _submission(report.get("answer")), failure)

    async def read_variable(self, name: str) -> Any:
        """Give a variable's value as JSON data, the only form in which a value leaves the sandbox."""
        assert self._sandbox is not None
        if name not in self.names or name in self._helpers:
            known = one_line(", ".join(each for each in self.names if each not in self._helpers), 400)
            raise KeyError(f"The REPL has no variable {name!r}. It has: {known}.")
        ran = await self._sandbox.run("", payload={"read": name})
        report = ran.report if isinstance(ran.report, dict) else {}
        if "value" not in report:
            problem = printable(one_line(str(report.get("error") or ran.exception), 400))
            raise EpisodeError(f"The variable {name!r} cannot be read. {problem}")
        return report["value"]

    async def fork(self) -> "ReplHandle":
        """Branch the REPL, with its variables and files."""
        assert self._sandbox is not None
        branch = copy.copy(self)
        branch._payload = dict(self._payload)
        branch._sandbox = await self._sandbox.fork()
        branch.output = self.output and self.output.branch(branch._sandbox.open_folder())
        return branch

    def close(self) -> None:
        """End the REPL's process."""
        if self._sandbox is not None:
            self._sandbox.close()
        if self.output is not None:
            self.output.close()

    def _restored_note(self, restored: object) -> str:
        if not isinstance(restored, list):
            return ""
        names = ", ".join(f"`{name}`" for name in ("context", *sorted(self._helpers)) if name in restored)
        return f"Note: this cell rebound {names}, which the REPL has restored. Use another name for your own values."


async def _open_sandbox(
    context: Any, options: EpisodeOptions, seed: int | None, workspace: Workspace | None
) -> Sandbox:
    settings: dict[str, Any] = {"tools": {tool.name: tool.description for tool in options.tools}, "workspace": None}
    inputs: list[str] = []
    if workspace is not None:
        folder = await in_thread(workspace.folder.path, options.sandbox) if workspace.inputs.files else None
        inputs = [folder, *workspace.inputs.files.values()] if folder else []
        is_root = context is workspace.inputs.context
        settings["workspace"] = {
            "folder": folder,
            "name": workspace.inputs.name if is_root else None,
            "is_root": is_root,
            "has_objects": is_root and workspace.has_objects,
        }
    return await Sandbox.open(
        options.sandbox,
        context=context,
        seed=seed,
        extension=_EXTENSION,
        settings=settings,
        inputs=inputs,
        shares_folder=workspace is not None,
    )


def _submission(answer: object) -> Submission | None:
    match answer:
        case {"text": str(text), "json": str(as_json)}:
            return Submission(text, as_json)
        case {"text": str(text)}:
            return Submission(text)
    return None
