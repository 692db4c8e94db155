"""Serve the requests that one running cell sends to the host. All of them are untrusted."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rlmenv.episode.options import EpisodeOptions
from rlmenv.episode.schema import AnswerType
from rlmenv.episode.subcalls import CutReply, Subcall, SubcallHandler
from rlmenv.episode.tools import raise_in_cell
from rlmenv.errors import ConfigError, SubcallError
from rlmenv.text import one_line
from rlmenv.trace.events import EventSink, SubcallFailed, SubcallsAnswered, SubcallsRequested, ToolCalled
from rlmenv.trace.recall import Recall, content_key

MAX_BATCH = 100_000
MAX_FAILURES_PER_STEP = 10_000
_REPORTED_REASONS = 5

PaidResults: TypeAlias = Mapping[str, list[Any]]
"""Results by the fingerprint of the request that they answered."""


class _Query(BaseModel, strict=True, defer_build=True):
    op: Literal["query"]
    prompts: list[str] = Field(max_length=MAX_BATCH)
    model: Annotated[str, Field(max_length=200)] | None
    contexts: list[Any] | None
    output_schema: dict[str, Any] | None
    recursive: bool
    batched: bool


class _ToolCall(BaseModel, strict=True, defer_build=True):
    op: Literal["tool"]
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


_REQUEST: TypeAdapter[_Query | _ToolCall] = TypeAdapter(
    Annotated[_Query | _ToolCall, Field(discriminator="op")], config={"defer_build": True}
)


class CellRequests:
    """Numbers a cell's sub-calls and tool calls, and remembers what they cost and which failed."""

    def __init__(
        self,
        cell: str,
        options: EpisodeOptions,
        handler: SubcallHandler | None,
        emit: EventSink,
        reusable: PaidResults,
        recall: Recall,
    ) -> None:
        self._cell = cell
        self._options = options
        self._handler = handler
        self._emit = emit
        self._reusable = reusable
        self._reused: Counter[str] = Counter()
        self._paid: list[tuple[Subcall, Any]] = []
        self._failures: Counter[str] = Counter()
        self._recall = recall
        self._subcalls = self._cut_replies = 0
        self._last_subcall = recall.last_number(f"{cell}.s")
        self._last_tool_call = recall.last_number(f"{cell}.f")
        self._tool_time_s = 0.0

    async def __call__(self, message: Any) -> dict[str, Any]:
        try:
            request = _REQUEST.validate_python(message)
        except ValidationError as error:
            problem = error.errors()[0]
            return raise_in_cell(ValueError(f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}"))
        return await (self._query(request) if isinstance(request, _Query) else self._call_tool(request))

    def failure_report(self) -> str:
        """Lines for stderr, so that a cell which ignores its errors cannot hide them."""
        lines = []
        if failed := self._failures.total():
            lines.append(f"{failed:,} of {self._subcalls:,} sub-calls failed and returned an error string:")
            commonest = sorted(self._failures.items(), key=lambda item: (-item[1], item[0]))[:_REPORTED_REASONS]
            lines += [f"  {count:,} x {reason}" for reason, count in commonest]
        if cut := self._cut_replies:
            lines.append(
                f"{cut:,} of {self._subcalls:,} replies were cut off at the token limit. Ask for less at once."
            )
        return "".join(f"{line}\n" for line in lines)

    def paid_results(self) -> PaidResults:
        """What a retry of this cell need not buy again."""
        results = {key: list(values) for key, values in self._reusable.items()}
        for call, result in self._paid:
            results.setdefault(_fingerprint(call), []).append(result)
        return results

    async def _query(self, query: _Query) -> dict[str, Any]:
        try:
            calls, keys = self._number(query)
        except (ValueError, RuntimeError) as error:
            return raise_in_cell(error)
        assert self._handler is not None
        results = self._take_reusable(calls)
        reused = set(results)
        results |= (recalled := self._recall.settled(keys))
        fresh = [call for call in calls if call.id not in results]
        keys = {call: key for call, key in keys.items() if call not in recalled}
        if fresh or keys:
            self._emit(SubcallsRequested(id=self._cell, parent=None, count=len(fresh), keys=keys))
        if fresh:
            results.update(
                zip((call.id for call in fresh), await self._handler(fresh, batched=query.batched), strict=True)
            )
        for call in calls:
            if isinstance(result := results[call.id], SubcallError):
                self._failures[one_line(result, 400)] += 1
                if call.id not in recalled:
                    self._emit(SubcallFailed(id=call.id, parent=self._cell, error=str(result)))
                continue
            recorded = self._recall.reply(call.id) if call.answer_type is None else None
            self._cut_replies += isinstance(result, CutReply) or bool(recorded and recorded.truncated)
            if call.id not in reused:
                self._paid.append((call, result))
        if values := {call: results[call] for call in keys if not isinstance(results[call], SubcallError)}:
            if set_aside := self._recall.set_aside_answer(self._cell, values):
                self._emit(set_aside)
            self._emit(SubcallsAnswered(id=self._cell, parent=None, values=values))
        ordered = (results[call.id] for call in calls)
        return {"value": [{"error": str(r)} if isinstance(r, SubcallError) else {"value": r} for r in ordered]}

    def _number(self, query: _Query) -> tuple[list[Subcall], dict[str, str]]:
        """The sub-calls and, for a trace, their keys. One that the trace knows gets the id that it had there."""
        if self._handler is None:
            raise RuntimeError(
                "No model is configured for sub-calls. Give the environment sub_model= or llm_query_fn=, "
                "or reset it with hf_token= and llm_model=."
            )
        if self._failures.total() >= MAX_FAILURES_PER_STEP:
            raise RuntimeError(f"{MAX_FAILURES_PER_STEP:,} sub-calls have failed in this cell, so it may make no more.")
        try:
            answer_type = None if query.output_schema is None else AnswerType.untrusted(query.output_schema)
        except ConfigError as error:
            raise ValueError(str(error)) from None
        pairs = zip(query.prompts, query.contexts or [None] * len(query.prompts), strict=True)
        calls, keys = [], {}
        for prompt, context in pairs:
            key = self._recall.traced and _key(prompt, query.model, query.recursive, context, answer_type)
            if not (call_id := key and self._recall.claim(self._cell, key)):
                self._last_subcall += 1
                call_id = f"{self._cell}.s{self._last_subcall}"
            calls.append(Subcall(call_id, self._cell, prompt, query.model, query.recursive, context, answer_type))
            if key:
                keys[call_id] = key
        self._subcalls += len(calls)
        return calls, keys

    def _take_reusable(self, calls: list[Subcall]) -> dict[str, Any]:
        results = {}
        for call in calls if self._reusable else ():
            key = _fingerprint(call)
            if self._reused[key] < len(self._reusable.get(key, ())):
                results[call.id] = self._reusable[key][self._reused[key]]
                self._reused[key] += 1
        return results

    async def _call_tool(self, request: _ToolCall) -> dict[str, Any]:
        tool = next((tool for tool in self._options.tools if tool.name == request.name), None)
        if tool is None:
            return raise_in_cell(NameError(f"No tool is called {one_line(request.name)!r}."))
        if (recorded := self._recall.tool_result(self._cell, tool.name, request.args, request.kwargs)) is not None:
            self._tool_time_s += recorded.duration_s
            return recorded.outcome
        limit = self._options.call_timeout_s
        out_of_time = raise_in_cell(TimeoutError(f"This step's tool calls took over {limit:g} s (call_timeout_s)."))
        if self._tool_time_s >= limit:
            return out_of_time
        self._last_tool_call += 1
        call_id, started = f"{self._cell}.f{self._last_tool_call}", time.monotonic()
        try:
            outcome = await asyncio.wait_for(tool.call(request.args, request.kwargs), limit - self._tool_time_s)
        except TimeoutError:
            outcome = out_of_time
        duration = time.monotonic() - started
        self._tool_time_s += duration
        self._emit(
            ToolCalled(
                id=call_id,
                parent=self._cell,
                name=tool.name,
                args=request.args,
                kwargs=request.kwargs,
                outcome=outcome,
                duration_s=duration,
            )
        )
        return outcome


def _fingerprint(call: Subcall) -> str:
    return _key(call.prompt, call.model, call.recursive, call.context, call.answer_type)


def _key(prompt: str, model: str | None, recursive: bool, context: Any, answer_type: AnswerType | None) -> str:
    if model is None and not recursive and context is None and answer_type is None:
        return content_key(prompt)
    return content_key(prompt, model, recursive, context, answer_type and answer_type.json_schema)
