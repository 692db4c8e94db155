"""Run cells in one RLM REPL, and read what the worker reports about them."""

import asyncio
import copy
from dataclasses import dataclass
from typing import Any

from rlmenv.concurrency import in_thread
from rlmenv.episode.context import ContextShape
from rlmenv.episode.guest.repl import HELPER_NAMES, RESERVED_NAMES
from rlmenv.episode.options import EpisodeOptions
from rlmenv.episode.requests import CellRequests, PaidResults
from rlmenv.episode.subcalls import SubcallHandler
from rlmenv.sandbox.result import CellStatus
from rlmenv.sandbox.session import Sandbox
from rlmenv.text import one_line
from rlmenv.trace.events import EventSink
from rlmenv.trace.recall import Recall
from rlmenv.types import CodeBlockResult

_EXTENSION = "rlmenv.episode.guest.repl:Repl"
_NO_TRACE = Recall()


@dataclass(frozen=True, slots=True)
class Submission:
    """An answer as it was given, before its type is checked."""

    text: str
    as_json: str | None = None


class Cells:
    """A sandbox with the REPL's helpers in it. It knows nothing of turns, endings or rewards."""

    def __init__(self, sandbox: Sandbox, options: EpisodeOptions, shape: ContextShape) -> None:
        self.options = options
        self.shape = shape
        self.names = [*RESERVED_NAMES, *(tool.name for tool in options.tools)]
        self._sandbox = sandbox
        self._helpers = {*HELPER_NAMES, *(tool.name for tool in options.tools)}
        self._payload: dict[str, Any] = {}
        self._reusable: PaidResults = {}

    @classmethod
    async def open(cls, context: Any, options: EpisodeOptions, seed: int | None) -> "Cells":
        settings = {"tools": {tool.name: tool.description for tool in options.tools}}
        sandbox = await Sandbox.open(
            options.sandbox, context=context, seed=seed, extension=_EXTENSION, settings=settings
        )
        try:
            if isinstance(context, str):
                shape = ContextShape.of(context, options.context_preview_length)
            else:
                shape = await in_thread(ContextShape.of, context, options.context_preview_length)
        except (Exception, asyncio.CancelledError):
            sandbox.close()
            raise
        return cls(sandbox, options, shape)

    def begin_question(self, *, typed: bool) -> None:
        self._payload |= {"new_question": True, "typed": typed}

    def set_variable(self, name: str, value: Any) -> None:
        """Have the next cell find `value` under `name`."""
        self._payload["variables"] = self._payload.get("variables", {}) | {name: value}

    async def run(
        self,
        cell: str,
        code: str,
        handler: SubcallHandler | None,
        emit: EventSink,
        timeout_s: float | None,
        recall: Recall | None = None,
    ) -> tuple[CodeBlockResult, Submission | None]:
        requests = CellRequests(cell, self.options, handler, emit, self._reusable, recall or _NO_TRACE)
        ran = await self._sandbox.run(code, on_call=requests, timeout_s=timeout_s, payload=self._payload or None)
        lost = ran.status not in (CellStatus.OK, CellStatus.ERROR)
        self._reusable = requests.paid_results() if lost else {}
        if not ran.rolled_back:
            self._payload = {}
        self.names = list(ran.variables) or self.names

        # Code in the cell can forge this report, which gains it nothing: it may give any answer anyway.
        report = ran.report if isinstance(ran.report, dict) else {}
        error = one_line(str(report["error"]), 400) if "error" in report else None
        notes = [ran.stderr, requests.failure_report(), error or "", self._restored_note(report.get("restored"))]
        result = CodeBlockResult(
            stdout=ran.stdout,
            stderr="".join(note if note.endswith("\n") else note + "\n" for note in notes if note),
            locals_snapshot={name: value for name, value in ran.variables.items() if name not in self._helpers},
            execution_time=ran.duration_s,
            success=ran.status is CellStatus.OK and error is None,
            exception=ran.exception or error,
        )
        return result, None if lost else _submission(report.get("answer"))

    async def fork(self) -> "Cells":
        branch = copy.copy(self)
        branch._payload = dict(self._payload)
        branch._sandbox = await self._sandbox.fork()
        return branch

    def close(self) -> None:
        self._sandbox.close()

    def _restored_note(self, restored: object) -> str:
        if not isinstance(restored, list):
            return ""
        names = ", ".join(f"`{name}`" for name in ("context", *sorted(self._helpers)) if name in restored)
        return f"Note: this cell rebound {names}, which the REPL has restored. Use another name for your own values."


def _submission(answer: object) -> Submission | None:
    match answer:
        case {"text": str(text), "json": str(as_json)}:
            return Submission(text, as_json)
        case {"text": str(text)}:
            return Submission(text)
    return None
