"""The tree of steps that the viewer shows, rebuilt from a trace's flat list of events."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rlmenv.text import one_line
from rlmenv.trace import events as ev
from rlmenv.trace.events import SET_ASIDE
from rlmenv.trace.excerpts import omitted_from
from rlmenv.types import Evidence, Usage

Kind = Literal["run", "turn", "call", "cell", "tool", "subcall", "notice"]
Status = Literal["ok", "failed", "unfinished"]
Tone = Literal["plain", "answer", "right", "wrong", "evidence", "error"]
Gap = Literal["shortened", "no_context", "no_prompt", "too_long"]

_ATTEMPT = re.compile(rf"(\.a\d+)?({SET_ASIDE}\d+)*$")  # The end of an id, which tells attempts at one call apart.
_CALLS: dict[ev.Purpose, tuple[Kind, str]] = {
    ev.Purpose.TURN: ("turn", "Turn"),
    ev.Purpose.SUBCALL: ("call", "Sub-call"),
    ev.Purpose.SUMMARY: ("call", "Summary"),
}
_NO_USAGE = Usage()
_PREVIEW_LENGTH = 140
_PLACE_LENGTH = 500
_DEEPEST_SCORE = 50


@dataclass(slots=True)
class Text:
    """A titled block of text in a step's details. A `folded` one is closed until the reader opens it.

    `gap` is the reason why some or all of it is left out.
    """

    title: str
    text: str
    tone: Tone = "plain"
    folded: bool = False
    gap: Gap | None = None


@dataclass(slots=True, eq=False)
class Node:
    """One step of a run, such as a turn, a cell or a sub-call, as the page shows it.

    `own_end` and `own_usage` are those of the step itself, and `end` and `usage` include its descendants. Only a run
    has a `task` and a `stop_reason`. `facts` and `texts` are for display, by their headings.
    """

    id: str
    kind: Kind
    label: str
    start: float
    status: Status = "unfinished"
    preview: str = ""
    model: str = ""
    task: str = ""
    stop_reason: str | None = None
    own_end: float = 0.0
    end: float = 0.0
    own_usage: Usage = _NO_USAGE
    usage: Usage = _NO_USAGE
    facts: dict[str, str] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)
    score: dict[str, Any] | None = None
    children: list["Node"] = field(default_factory=list)

    def add(self, title: str, text: str | None, tone: Tone = "plain", *, folded: bool = False) -> None:
        """Add a block of text to the details, unless it is empty."""
        if text:
            self.texts.append(Text(title, text, tone, folded))

    def add_sent(self, title: str, kept: str, whole: str | None, *, folded: bool = False) -> None:
        """Add a text that a cell sent: the `whole` of it if that was rebuilt, or else what the trace `kept`."""
        gap: Gap | None = "shortened" if whole is None and omitted_from(kept) else None
        self.texts.append(Text(title, whole or kept, folded=folded, gap=gap))

    def summarise(self, text: str | None) -> None:
        """Show the start of `text` beside the label, if there is any."""
        self.preview = one_line(text or "", _PREVIEW_LENGTH) or self.preview

    def finish(self, time: float, error: str | None = None) -> None:
        """Mark the step as ended at `time`."""
        self.own_end, self.status = time, "ok"
        if error is not None:
            self.fail(error)

    def fail(self, error: str) -> None:
        """Mark the step as failed, and show the error unless its details have it already."""
        self.status = "failed"
        self.summarise(error)
        if not any(text.tone == "error" and text.text in error for text in self.texts):
            self.texts.insert(0, Text("Error", error, "error"))


def build_tree(events: Iterable[ev.Event], prompts: Mapping[str, str] | None = None) -> list[Node]:
    """Build a tree for each question. Times are seconds from the first event, and usage is summed at every level.

    `prompts` has, by id, the whole of texts that the events have only in part.
    """
    builder = _TreeBuilder(prompts or {})
    for event in events:
        builder.add_event(event)
    builder.stop_clock()
    for node, _ in reversed(list(depth_first(builder.roots))):
        node.own_end = max(node.own_end, node.start)
        node.end = max([node.own_end, *(child.end for child in node.children)])
        node.usage = sum((child.usage for child in node.children), node.own_usage)
        if node.kind == "cell":
            node.children.sort(key=lambda child: _batch_order(child.id))  # As the batch had them, not as they started.
    return builder.roots


def depth_first(roots: list[Node]) -> Iterator[tuple[Node, int | None]]:
    """Yield each node before its children, with its parent's position in that order."""
    pending: list[tuple[Node, int | None]] = [(root, None) for root in reversed(roots)]
    position = 0
    while pending:
        node, parent = pending.pop()
        yield node, parent
        pending += [(child, position) for child in reversed(node.children)]
        position += 1


def _batch_order(id: str) -> tuple[int, str]:
    """Sorts `s2` before `s10`, and a retry after the call that it repeats."""
    first_attempt = _ATTEMPT.sub("", id)
    return len(first_attempt), first_attempt


class _TreeBuilder:
    """Turns each event into a new node, or into the ending of an earlier one."""

    def __init__(self, prompts: Mapping[str, str]) -> None:
        self.roots: list[Node] = []
        self._prompts = prompts
        self._nodes: dict[str, Node] = {}
        self._unfinished: list[Node] = []
        self._origin: float | None = None
        self._now = 0.0

    def add_event(self, event: ev.Event) -> None:
        now = self._time_of(event)
        node = self._nodes.get(event.id)
        match event:
            case ev.RunStarted():
                self._add(_run_node(event, now, self._prompts.get(event.id)), event.parent)
            case ev.CallStarted():
                self._add(_call_node(event, now, self._prompts.get(event.id)), event.parent)
            case ev.CellStarted():
                self._add(_cell_node(event, now), event.parent)
            case ev.ToolCalled():
                self._add(_tool_node(event, now), event.parent)
            case ev.RunFinished() if node:
                _finish_run(node, event, now)
            case ev.CallFinished():  # Its cost must show even if the start is missing.
                node = node or self._add(_bare_call_node(event.id, event.purpose, now - event.duration_s), event.parent)
                _finish_call(node, event, now)
            case ev.CellFinished() if node:
                _finish_cell(node, event, now)
            case ev.StepFinished() if owner := node or self._nodes.get(event.parent or ""):
                _finish_step(owner, event)
            case ev.SubcallFailed():
                (node or self._add(_subcall_node(event.id, now), event.parent)).fail(event.error)
            case ev.SubcallsAnswered():
                for call in (call for call in event.values if call not in self._nodes):
                    self._add(_subcall_node(call, now, event.values[call]), event.id)
            case ev.HistoryCompacted():
                sizes = f"from {event.tokens_before:,} to {event.tokens_after:,} tokens"
                self._add(_notice_node(f"{event.turn or event.id}.compacted", "Compacted", sizes, now), event.id)
            case ev.Resumed():
                changes = ", ".join(f"{name}={value}" for name, value in event.settings.items())
                self._add(_notice_node(f"{event.id}.resumed", "Resumed", changes, now), event.id)

    def stop_clock(self) -> None:
        """Whatever is still running has lasted at least until now."""
        self._unfinished = [node for node in self._unfinished if node.status == "unfinished"]
        for node in self._unfinished:
            node.own_end = self._now

    def _time_of(self, event: ev.Event) -> float:
        """Leaves out the pause before a resume or a new question, which may be days long."""
        is_resume = isinstance(event, ev.Resumed)
        if self._origin is None or is_resume or _is_question(event):
            self.stop_clock()
            self._unfinished = [node for node in self._unfinished if is_resume and SET_ASIDE not in node.id]
            self._origin = event.time - self._now
        now = max(0.0, event.time - self._origin)
        self._now = max(self._now, now)
        return now

    def _add(self, node: Node, parent: str | None) -> Node:
        while parent and parent not in self._nodes:
            parent = parent.rpartition(".")[0]
        (self._nodes[parent].children if parent else self.roots).append(node)
        self._nodes[node.id] = node
        if SET_ASIDE not in node.id:  # Cells and failures name the first attempt, and belong to the last.
            self._nodes[_ATTEMPT.sub("", node.id)] = node
        self._unfinished.append(node)
        return node


def _is_question(event: ev.Event) -> bool:
    return isinstance(event, ev.RunStarted) and event.parent is None


def _run_node(event: ev.RunStarted, now: float, whole_context: str | None) -> Node:
    node = Node(event.id, "run", _label("Child" if event.parent else "Question", event.id), now)
    context = f"{event.context_type} of {event.context_length:,} characters"
    node.model, node.task = event.model, event.task_prompt
    node.facts = {"Depth": str(event.depth), "Context": context}
    node.add("Task", event.task_prompt)
    node.summarise(event.task_prompt)
    if isinstance(event.context, str):
        node.add_sent("Context", event.context, whole_context, folded=True)
    elif event.parent:
        node.texts.append(Text("Context", "", folded=True, gap="no_context"))
    if event.expected_answer is not None:
        node.add("Expected answer", _as_text(event.expected_answer))
    return node


def _finish_run(node: Node, event: ev.RunFinished, now: float) -> None:
    node.stop_reason = event.stop_reason.value
    node.facts |= {"Stop reason": node.stop_reason, "Turns": str(event.iterations)}
    if event.final_answer is not None:
        title = "Answer" if event.reward is None else f"Answer (reward {event.reward:.4g})"
        node.add(title, event.final_answer or "(empty)", _answer_tone(event.reward))
    node.add("Files delivered", "\n".join(event.files))
    _add_evidence(node, event.evidence)
    problem = None if event.final_answer is not None else event.error or "There is no answer."
    if event.outage is None:
        node.score = _score(event.score)
    elif event.outage != event.error:
        problem = f"The run met an outage, so it has no reward: {event.outage}"
    node.finish(now, problem)


def _answer_tone(reward: float | None) -> Tone:
    """Each built-in metric gives 0 to a wrong answer and 1 to a right one. Any other answer may be either."""
    if reward is None or 0 < reward < 1:
        return "answer"
    return "right" if reward >= 1 else "wrong"


def _bare_call_node(id: str, purpose: ev.Purpose, now: float) -> Node:
    kind, noun = _CALLS[purpose]
    return Node(id, kind, _label(noun, id), max(0.0, now))


def _call_node(event: ev.CallStarted, now: float, whole_prompt: str | None) -> Node:
    node = _bare_call_node(event.id, event.purpose, now)
    node.model = event.model
    for position, message in enumerate(event.new_messages):
        role, content = message.get("role", "user"), message.get("content") or ""
        if event.purpose is ev.Purpose.SUBCALL:
            title = "Prompt" if role == "user" else f"Prompt ({role})"
            if position == 0:
                node.add_sent(title, content, whole_prompt)
            else:  # A reply of the wrong type, or the reason why it was sent back.
                node.add(title, content)
            node.summarise(content)
        else:
            node.add(f"New in the prompt ({role})", content, folded=True)
    node.add("Images", "\n".join(map(_describe_image, event.images)))
    return node


def _describe_image(image: ev.ImageInfo) -> str:
    return f"{image.media_type}, {image.width} × {image.height}, {image.size:,} bytes, SHA-256 {image.sha256}"


def _finish_call(node: Node, event: ev.CallFinished, now: float) -> None:
    node.own_usage += event.usage
    if event.cached:
        node.label += " (cached)"
        node.facts["Cache"] = "The reply came from the cache, and cost nothing"
    node.add("Reasoning", event.reasoning, folded=True)
    node.add("Reply, cut off at the token limit" if event.truncated else "Reply", event.text)
    node.summarise(event.text.partition("```")[0] if node.kind == "turn" else event.text)
    node.finish(now, event.error)


def _cell_node(event: ev.CellStarted, now: float) -> Node:
    node = Node(event.id, "cell", _label("Cell", event.id), now)
    node.add("Code", event.code)
    node.summarise(event.code)
    return node


def _finish_cell(node: Node, event: ev.CellFinished, now: float) -> None:
    node.add("Output", event.stdout)
    node.add("Standard error", event.stderr, "plain" if event.success else "error")
    node.finish(now)
    if not event.success:
        node.status = "failed"


def _finish_step(node: Node, event: ev.StepFinished) -> None:
    """`node` is the step's cell, or else its turn or its run."""
    if node.kind == "run":
        return  # The run's own ending repeats what this step says.
    node.add("Answer", event.answer, "answer")
    _add_evidence(node, event.evidence)
    node.add("Variables", "\n".join(f"{name} = {value}" for name, value in event.variables.items()), folded=True)
    node.score = _score(event.score)
    if event.exception is not None and node.kind == "turn":
        node.fail(event.exception)


def _add_evidence(node: Node, evidence: Sequence[Evidence]) -> None:
    """Each passage has a block of its own, so that its text cannot pass for another passage's place."""
    for number, each in enumerate(evidence, start=1):
        node.add(f"Evidence {number}: {one_line(each.place, _PLACE_LENGTH)}", each.quote, "evidence")


def _tool_node(event: ev.ToolCalled, now: float) -> Node:
    node = Node(event.id, "tool", _label("Tool call", event.id), max(0.0, now - event.duration_s))
    arguments = [*map(repr, event.args), *(f"{name}={value!r}" for name, value in event.kwargs.items())]
    node.add("Call", written := f"{event.name}({', '.join(arguments)})")
    node.summarise(written)
    match event.outcome:
        case {"raise": {"name": name, "message": message}}:
            node.finish(now, f"{name}: {message}")
        case {"raise": raised}:
            node.finish(now, str(raised))
        case outcome:
            node.add("Result", _as_text(outcome.get("value")))
            node.finish(now)
    return node


def _subcall_node(id: str, now: float, result: object = None) -> Node:
    """A sub-call with no recorded model call, because it was refused or a callback answered it."""
    node = Node(id, "subcall", _label("Sub-call", id), now, "ok")
    if result is not None:
        node.texts.append(Text("Prompt", "", gap="no_prompt"))
        node.add("Result", text := _as_text(result))
        node.summarise(text)
    return node


def _notice_node(id: str, label: str, text: str, now: float) -> Node:
    node = Node(id, "notice", label, now, "ok")
    node.add("Details", text)
    node.summarise(text)
    return node


def _label(noun: str, id: str) -> str:
    first_attempt = _ATTEMPT.sub("", id)
    number = first_attempt[len(first_attempt.rstrip("0123456789")) :]
    remark = " (before a resume)" if SET_ASIDE in id.rpartition(".")[2] else " (retry)" if id != first_attempt else ""
    return f"{noun} {number}".rstrip() + remark


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def _score(score: object, depth: int = 0) -> dict[str, Any] | None:
    """A reward tree in exactly the shape that the page draws, whatever the file held."""
    if not isinstance(score, dict) or depth > _DEEPEST_SCORE:
        return None
    value, children = score.get("value"), score.get("children")
    below = [_score(child, depth + 1) for child in children] if isinstance(children, list) else []
    return {
        "name": str(score.get("name", "reward")),
        "value": value if type(value) in (int, float) else None,
        "status": score["status"] if score.get("status") in ("skipped", "failed") else "scored",
        "reason": str(score.get("reason") or ""),
        "children": [child for child in below if child],
    }
