"""Serve the requests that one running cell sends to the host. All of them are untrusted."""

import asyncio
import hashlib
import json
import time
from collections import Counter
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rlmenv.episode.options import EpisodeOptions
from rlmenv.episode.schema import AnswerType
from rlmenv.episode.subcalls import Subcall, SubcallHandler
from rlmenv.episode.tools import raise_in_cell
from rlmenv.errors import ConfigError, SubcallError
from rlmenv.text import one_line
from rlmenv.trace.events import EventSink, SubcallFailed, SubcallsRequested, ToolCalled

MAX_BATCH = 100_000
MAX_FAILURES_PER_STEP = 10_000
_REPORTED_REASONS = 5

PaidResults: TypeAlias = Mapping[bytes, list[Any]]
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
    ) -> None:
        self._cell = cell
        self._options = options
        self._handler = handler
        self._emit = emit
        self._reusable = reusable
        self._reused: Counter[bytes] = Counter()
        self._paid: list[tuple[Subcall, Any]] = []
        self._failures: Counter[str] = Counter()
        self._subcalls = self._tool_calls = 0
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
        if not self._failures:
            return ""
        lines = [f"{self._failures.total():,} of {self._subcalls:,} sub-calls failed and returned an error string:"]
        lines += [f"  {count:,} x {reason}" for reason, count in self._failures.most_common(_REPORTED_REASONS)]
        return "\n".join(lines) + "\n"

    def paid_results(self) -> PaidResults:
        """What a retry of this cell need not buy again."""
        results = {key: list(values) for key, values in self._reusable.items()}
        for call, result in self._paid:
            results.setdefault(_fingerprint(call), []).append(result)
        return results

    async def _query(self, query: _Query) -> dict[str, Any]:
        try:
            calls = self._number(query)
        except (ValueError, RuntimeError) as error:
            return raise_in_cell(error)
        assert self._handler is not None
        results = self._take_reusable(calls)
        if fresh := [call for call in calls if call.id not in results]:
            self._emit(SubcallsRequested(id=self._cell, parent=None, count=len(fresh)))
            for call, result in zip(fresh, await self._handler(fresh, batched=query.batched), strict=True):
                results[call.id] = result
                if isinstance(result, SubcallError):
                    self._failures[one_line(result, 400)] += 1
                    self._emit(SubcallFailed(id=call.id, parent=self._cell, error=str(result)))
                else:
                    self._paid.append((call, result))
        ordered = (results[call.id] for call in calls)
        return {"value": [{"error": str(r)} if isinstance(r, SubcallError) else {"value": r} for r in ordered]}

    def _number(self, query: _Query) -> list[Subcall]:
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
        calls = [
            Subcall(f"{self._cell}.s{number}", self._cell, prompt, query.model, query.recursive, context, answer_type)
            for number, (prompt, context) in enumerate(pairs, self._subcalls + 1)
        ]
        self._subcalls += len(calls)
        return calls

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
        limit = self._options.call_timeout_s
        out_of_time = raise_in_cell(TimeoutError(f"This step's tool calls took over {limit:g} s (call_timeout_s)."))
        if self._tool_time_s >= limit:
            return out_of_time
        self._tool_calls += 1
        call_id, started = f"{self._cell}.f{self._tool_calls}", time.monotonic()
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


def _fingerprint(call: Subcall) -> bytes:
    schema = call.answer_type and call.answer_type.json_schema
    return hashlib.sha256(json.dumps([call.prompt, call.model, call.recursive, call.context, schema]).encode()).digest()
