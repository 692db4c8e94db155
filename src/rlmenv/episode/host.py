"""The host's side of a running cell: check each request that the cell sends, and have it answered."""

import asyncio
import base64
import functools
import hashlib
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from rlmenv.concurrency import in_thread
from rlmenv.episode.answer_types import AnswerType
from rlmenv.episode.guest.image_headers import check_call, read_header
from rlmenv.episode.guest.labelling import labels_in
from rlmenv.episode.subcalls import PaidResults, Subcall, SubcallHandler, ToolCall, TruncatedReply
from rlmenv.episode.tools import Tool, raise_in_cell
from rlmenv.errors import FailureKind, SubcallError
from rlmenv.failures import Failure
from rlmenv.llm.images import Image
from rlmenv.text import one_line
from rlmenv.trace.events import EventSink, ImageInfo, SubcallFailed, SubcallsRequested, ToolCalled

MAX_BATCH = 100_000
MAX_FAILURES_PER_STEP = 10_000
_REPORTED_REASONS = 5


class Host(Protocol):
    """What answers the checked calls of one cell. One host may wrap another."""

    async def answer(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        """Give one result for each sub-call, as a `SubcallHandler` does."""

    async def call_tool(self, call: ToolCall, timeout_s: float) -> ToolCalled | None:
        """Run a tool, and give the event that reports it. With no time left, give `None`."""


class _NoModelError(Exception):
    """A cell made a sub-call in a REPL that has no handler."""


@dataclass(frozen=True)
class LiveHost:
    """The host that really makes a cell's calls, and reports them as events.

    `paid` has what the cell before this one bought before it was lost. An equal sub-call gets that result for nothing.
    """

    cell: str
    handler: SubcallHandler | None
    tools: Sequence[Tool]
    tool_limit_s: float
    emit: EventSink
    paid: PaidResults[Any]

    async def answer(self, calls: Sequence[Subcall], *, batched: bool) -> list[Any]:
        if self.handler is None:
            raise _NoModelError
        results = {
            call.id: self.paid.take(key) for call in calls if self.paid and (key := call.content_key()) in self.paid
        }
        unpaid = [call for call in calls if call.id not in results]
        keys = {call.id: call.key for call in calls if call.key}
        if unpaid or keys:
            self.emit(SubcallsRequested(id=self.cell, parent=None, count=len(unpaid), keys=keys))
        for call, result in zip(unpaid, await self.handler(unpaid, batched=batched) if unpaid else [], strict=True):
            results[call.id] = result
            if isinstance(result, SubcallError):
                self.emit(
                    SubcallFailed(id=call.id, parent=self.cell, error=str(result), failure=Failure.of(result).kind)
                )
        return [results[call.id] for call in calls]

    async def call_tool(self, call: ToolCall, timeout_s: float) -> ToolCalled | None:
        if timeout_s <= 0:
            return None
        tool, started = next(tool for tool in self.tools if tool.name == call.name), time.monotonic()
        try:  # In a task of its own, so that the step's clock does not take an async tool's work for the cell's.
            outcome = await asyncio.wait_for(asyncio.create_task(tool.call(call.args, call.kwargs)), timeout_s)
            failure = FailureKind.EXCEPTION if "raise" in outcome else None
        except TimeoutError:
            outcome, failure = _out_of_time(self.tool_limit_s), FailureKind.TIMEOUT
        called = ToolCalled(
            id=call.id,
            parent=self.cell,
            name=call.name,
            args=call.args,
            kwargs=call.kwargs,
            outcome=outcome,
            duration_s=time.monotonic() - started,
            failure=failure,
        )
        self.emit(called)
        return called


class _QueryMessage(BaseModel, strict=True, defer_build=True):
    op: Literal["query"]
    prompts: list[str] = Field(max_length=MAX_BATCH)
    model: Annotated[str, Field(max_length=200)] | None
    contexts: list[Any] | None
    output_schema: dict[str, Any] | None
    recursive: bool
    batched: bool
    images: list[list[str]] = Field([], max_length=MAX_BATCH)
    labels: list[str] = []
    counts: list[int] = []


class _ToolMessage(BaseModel, strict=True, defer_build=True):
    op: Literal["tool"]
    name: str
    args: list[Any]
    kwargs: dict[str, Any]


_MESSAGE: TypeAdapter[_QueryMessage | _ToolMessage] = TypeAdapter(
    Annotated[_QueryMessage | _ToolMessage, Field(discriminator="op")], config={"defer_build": True}
)


class CellRequests:
    """The receiver of one cell's messages, none of which is trusted. It checks and numbers them for `host`.

    Attributes:
        answered: Each sub-call that succeeded, with its result.
    """

    def __init__(self, cell: str, host: Host, tools: Iterable[Tool], tool_limit_s: float) -> None:
        self.answered: list[tuple[Subcall, Any]] = []
        self._cell = cell
        self._host = host
        self._tool_names = {tool.name for tool in tools}
        self._tool_limit_s = tool_limit_s
        self._tool_time_s = 0.0
        self._subcalls = self._tool_calls = 0
        self._failures: Counter[str] = Counter()

    async def __call__(self, message: Any) -> dict[str, Any]:
        try:
            request = _MESSAGE.validate_python(message)
        except ValidationError as error:
            problem = error.errors()[0]
            return raise_in_cell(ValueError(f"{'.'.join(map(str, problem['loc'][1:]))}: {problem['msg']}"))
        return await (self._query(request) if isinstance(request, _QueryMessage) else self._call_tool(request))

    def failure_report(self) -> str:
        """Give lines for stderr, so that a cell which ignores its errors cannot hide them."""
        lines = []
        if failed := self._failures.total():
            lines.append(f"{failed:,} of {self._subcalls:,} sub-calls failed and returned an error string:")
            commonest = sorted(self._failures.items(), key=lambda item: (-item[1], item[0]))[:_REPORTED_REASONS]
            lines += [f"  {count:,} x {reason}" for reason, count in commonest]
        if cut := sum(isinstance(result, TruncatedReply) for _, result in self.answered):
            lines.append(
                f"{cut:,} of {self._subcalls:,} replies were cut off at the token limit. Ask for less at once."
            )
        return "".join(f"{line}\n" for line in lines)

    async def _query(self, query: _QueryMessage) -> dict[str, Any]:
        try:
            calls = self._subcalls_in(query, await in_thread(_images_in, query) if query.images else [])
        except (ValueError, RuntimeError) as error:
            return raise_in_cell(error)
        try:
            results = await self._host.answer(calls, batched=query.batched)
        except _NoModelError:
            return raise_in_cell(
                RuntimeError(
                    "No model is configured for sub-calls. Start rlmenv serve with --model PROVIDER:NAME. In Python, "
                    "give the environment sub_model= or llm_query_fn=, or reset it with hf_token= and llm_model=."
                )
            )
        for call, result in zip(calls, results, strict=True):
            if isinstance(result, SubcallError):
                self._failures[one_line(result, 400)] += 1
            else:
                self.answered.append((_without_pixels(call), result))
        return {"value": [{"error": str(r)} if isinstance(r, SubcallError) else {"value": r} for r in results]}

    def _subcalls_in(self, query: _QueryMessage, images: list[tuple[Image, ...]]) -> list[Subcall]:
        if self._failures.total() >= MAX_FAILURES_PER_STEP:
            raise RuntimeError(f"{MAX_FAILURES_PER_STEP:,} sub-calls have failed in this cell, so it may make no more.")
        try:
            answer_type = None if query.output_schema is None else AnswerType.untrusted(query.output_schema)
        except Exception as error:  # The cell wrote the schema, so no failure to read it is an outage.
            raise ValueError(str(error)) from None
        pairs = zip(query.prompts, query.contexts or [None] * len(query.prompts), strict=True)
        calls = [
            Subcall(f"{self._cell}.s{number}", self._cell, prompt, query.model, query.recursive, context, answer_type)
            for number, (prompt, context) in enumerate(pairs, self._subcalls + 1)
        ]
        if images:
            calls = [replace(call, images=each) for call, each in zip(calls, images, strict=True)]
        if query.counts:
            checks = (functools.partial(_has_a_label, query.labels, count) for count in query.counts)
            calls = [replace(call, is_usable=check) for call, check in zip(calls, checks, strict=True)]
        self._subcalls += len(calls)
        return calls

    async def _call_tool(self, request: _ToolMessage) -> dict[str, Any]:
        if request.name not in self._tool_names:
            return raise_in_cell(NameError(f"No tool is called {one_line(request.name)!r}."))
        self._tool_calls += 1
        call = ToolCall(f"{self._cell}.f{self._tool_calls}", self._cell, request.name, request.args, request.kwargs)
        called = await self._host.call_tool(call, self._tool_limit_s - self._tool_time_s)
        if called is None:
            return _out_of_time(self._tool_limit_s)
        self._tool_time_s += called.duration_s
        return called.outcome


def _images_in(query: _QueryMessage) -> list[tuple[Image, ...]]:
    if query.recursive:
        raise ValueError("A child takes no images. Name their paths in its task, or use llm_query.")
    read, images = functools.cache(_image), []
    for encoded in query.images:
        images.append(tuple(map(read, encoded)))
        check_call([image.info.size for image in images[-1]])
    return images


def _image(encoded: str) -> Image:
    try:
        data = base64.b64decode(encoded, validate=True)
        return Image(ImageInfo(hashlib.sha256(data).hexdigest(), *read_header(data), len(data)), encoded)
    except ValueError as error:
        raise ValueError(f"An image cannot be sent: {error}.") from None


def _without_pixels(call: Subcall) -> Subcall:
    """A cell may send gigabytes of images in turn, and only their hashes are needed afterwards."""
    return replace(call, images=tuple(Image(image.info, "") for image in call.images)) if call.images else call


def _has_a_label(labels: list[str], count: int, reply: str) -> bool:
    return bool(labels_in(labels, count, reply))


def _out_of_time(limit_s: float) -> dict[str, Any]:
    return raise_in_cell(TimeoutError(f"This step's tool calls took over {limit_s:g} s (call_timeout_s)."))
