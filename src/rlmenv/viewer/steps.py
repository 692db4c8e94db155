"""What each kind of event says about its step."""

import json
import re
from typing import Any

from rlmenv.trace import events as ev
from rlmenv.trace.ids import SET_ASIDE
from rlmenv.viewer.nodes import Kind, Node

ATTEMPT = re.compile(rf"(\.a\d+)?({SET_ASIDE}\d+)*$")
"""The end of an id that tells one attempt at a call from another."""

_CALLS: dict[ev.Purpose, tuple[Kind, str]] = {
    ev.Purpose.TURN: ("turn", "Turn"),
    ev.Purpose.SUBCALL: ("call", "Sub-call"),
    ev.Purpose.SUMMARY: ("call", "Summary"),
}
_DEEPEST_SCORE = 50


def run(event: ev.RunStarted, now: float) -> Node:
    node = Node(event.id, "run", _label("Child" if event.parent else "Question", event.id), now)
    context = f"{event.context_type} of {event.context_length:,} characters"
    node.facts = {"Model": event.model, "Depth": str(event.depth), "Context": context}
    node.add("Task", event.task_prompt)
    node.summarise(event.task_prompt)
    if event.expected_answer is not None:
        node.add("Expected answer", _as_text(event.expected_answer))
    return node


def finish_run(node: Node, event: ev.RunFinished, now: float) -> None:
    node.facts |= {"Stop reason": event.stop_reason.value, "Turns": str(event.iterations)}
    node.score = _score(event.score)
    if event.final_answer is not None:
        node.add("Answer", event.final_answer or "(empty)", "answer")
    node.finish(now, None if event.final_answer is not None else event.error or "There is no answer.")


def bare_call(id: str, purpose: ev.Purpose, now: float) -> Node:
    kind, noun = _CALLS[purpose]
    return Node(id, kind, _label(noun, id), max(0.0, now))


def call(event: ev.CallStarted, now: float) -> Node:
    node = bare_call(event.id, event.purpose, now)
    node.facts["Model"] = event.model
    for message in event.new_messages:
        role, content = message.get("role", "user"), message.get("content")
        if event.purpose is ev.Purpose.SUBCALL:
            node.add("Prompt" if role == "user" else f"Prompt ({role})", content)
            node.summarise(content)
        else:
            node.add(f"New in the prompt ({role})", content, folded=True)
    return node


def finish_call(node: Node, event: ev.CallFinished, now: float) -> None:
    node.own_usage += event.usage
    node.add("Reasoning", event.reasoning, folded=True)
    node.add("Reply, cut off at the token limit" if event.truncated else "Reply", event.text)
    node.summarise(event.text.partition("```")[0] if node.kind == "turn" else event.text)
    node.finish(now, event.error)


def cell(event: ev.CellStarted, now: float) -> Node:
    node = Node(event.id, "cell", _label("Cell", event.id), now)
    node.add("Code", event.code)
    node.summarise(event.code)
    return node


def finish_cell(node: Node, event: ev.CellFinished, now: float) -> None:
    node.add("Output", event.stdout)
    node.add("Standard error", event.stderr, "plain" if event.success else "error")
    node.finish(now)
    if not event.success:
        node.status = "failed"


def finish_step(node: Node, event: ev.StepFinished) -> None:
    """`node` is the step's cell, or else its turn or its run."""
    if node.kind == "run":
        return  # How it gave up is told again when it finishes.
    node.add("Answer", event.answer, "answer")
    node.add("Variables", "\n".join(f"{name} = {value}" for name, value in event.variables.items()), folded=True)
    node.score = _score(event.score)
    if event.exception is not None and node.kind == "turn":
        node.fail(event.exception)


def tool(event: ev.ToolCalled, now: float) -> Node:
    node = Node(event.id, "tool", _label("Tool call", event.id), max(0.0, now - event.duration_s))
    arguments = [*map(repr, event.args), *(f"{name}={value!r}" for name, value in event.kwargs.items())]
    node.add("Call", written := f"{event.name}({', '.join(arguments)})")
    node.summarise(written)
    match event.outcome:
        case {"raise": raised}:
            node.finish(now, ": ".join(map(str, raised.values())) if isinstance(raised, dict) else str(raised))
        case outcome:
            node.add("Result", _as_text(outcome.get("value")))
            node.finish(now)
    return node


def unseen_subcall(id: str, now: float, result: object = None) -> Node:
    """One that led to no recorded model call: it was refused, or a callback answered it."""
    node = Node(id, "subcall", _label("Sub-call", id), now, "ok")
    if result is not None:
        node.add("Result", text := _as_text(result))
        node.summarise(text)
    return node


def notice(id: str, label: str, text: str, now: float) -> Node:
    node = Node(id, "notice", label, now, "ok")
    node.add("Details", text)
    node.summarise(text)
    return node


def _label(noun: str, id: str) -> str:
    first_attempt = ATTEMPT.sub("", id)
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
